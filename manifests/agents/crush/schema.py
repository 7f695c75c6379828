"""Crush's migrations, and whether a database's tables match the migrations that it records."""

import sqlite3
from collections.abc import Collection, Iterator

from manifests.base.codes import Severity
from manifests.base.findings import Finding, finding
from manifests.sqlite.health import column_names

VERSION_TABLE = "goose_db_version"
_FIRST_COLUMNS = {
    "sessions": "id parent_session_id title message_count prompt_tokens completion_tokens cost "
    "updated_at created_at",
    "messages": "id session_id role parts model created_at updated_at finished_at",
    "files": "id session_id path content version created_at updated_at",
}
# Every migration up to Crush 0.90, with the columns that it adds.
_MIGRATIONS = {
    20250424200609: [f"{t}.{c}" for t, names in _FIRST_COLUMNS.items() for c in names.split()],
    20250515105448: ["sessions.summary_message_id"],
    20250624000000: [],
    20250627000000: ["messages.provider"],
    20250810000000: ["messages.is_summary_message"],
    20250812000000: ["sessions.todos"],
    20260127000000: ["read_files.session_id", "read_files.path", "read_files.read_at"],
}


def new_schema() -> list[str]:
    """The database after all of `_MIGRATIONS`. A later Crush migrates it further."""
    times = "created_at INTEGER NOT NULL, updated_at INTEGER NOT NULL"
    owner = "session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE"
    counts = (
        f"{name} INTEGER NOT NULL DEFAULT 0 CHECK ({name} >= 0)"
        for name in ("message_count", "prompt_tokens", "completion_tokens")
    )
    tables = {
        VERSION_TABLE: "id INTEGER PRIMARY KEY AUTOINCREMENT, version_id INTEGER NOT NULL, "
        "is_applied INTEGER NOT NULL, tstamp TIMESTAMP DEFAULT (datetime('now'))",
        "sessions": "id TEXT PRIMARY KEY, parent_session_id TEXT, title TEXT NOT NULL, "
        f"{', '.join(counts)}, cost REAL NOT NULL DEFAULT 0.0 CHECK (cost >= 0.0), "
        "updated_at INTEGER NOT NULL, created_at INTEGER NOT NULL, summary_message_id TEXT, "
        "todos TEXT",
        "files": f"id TEXT PRIMARY KEY, {owner}, path TEXT NOT NULL, content TEXT NOT NULL, "
        f"version INTEGER NOT NULL DEFAULT 0, {times}, UNIQUE (path, session_id, version)",
        "messages": f"id TEXT PRIMARY KEY, {owner}, role TEXT NOT NULL, "
        f"parts TEXT NOT NULL DEFAULT '[]', model TEXT, {times}, finished_at INTEGER, "
        "provider TEXT, is_summary_message INTEGER NOT NULL DEFAULT 0",
        "read_files": f"{owner} CHECK (session_id != ''), path TEXT NOT NULL CHECK (path != ''), "
        "read_at INTEGER NOT NULL, PRIMARY KEY (path, session_id)",
    }
    indexed = {
        "sessions": ("created_at",),
        "files": ("session_id", "path", "created_at"),
        "messages": ("session_id", "created_at"),
        "read_files": ("session_id", "path"),
    }
    return [
        *(f"CREATE TABLE {name} ({columns})" for name, columns in tables.items()),
        *(f"CREATE INDEX idx_{t}_{c} ON {t} ({c})" for t, names in indexed.items() for c in names),
        *(
            f"CREATE TRIGGER update_{table}_updated_at AFTER UPDATE ON {table} BEGIN "
            f"UPDATE {table} SET updated_at = strftime('%s', 'now') WHERE id = new.id; END"
            for table in _FIRST_COLUMNS
        ),
        *(
            f"CREATE TRIGGER update_session_message_count_on_{event} AFTER {event} ON messages "
            f"BEGIN UPDATE sessions SET message_count = message_count {change} "
            f"WHERE id = {row}.session_id; END"
            for event, change, row in (("insert", "+ 1", "new"), ("delete", "- 1", "old"))
        ),
        *(
            f"INSERT INTO {VERSION_TABLE} (version_id, is_applied) VALUES ({version}, 1)"
            for version in (0, *_MIGRATIONS)
        ),
    ]


def applied_migrations(database: sqlite3.Connection) -> set[int]:
    if not column_names(database, VERSION_TABLE) >= {"id", "version_id", "is_applied"}:
        return set()
    # A migration that was rolled back can have two rows, and the last one gives its state.
    rows = dict(database.execute(f"SELECT version_id, is_applied FROM {VERSION_TABLE} ORDER BY id"))
    return {version for version, applied in rows.items() if applied and isinstance(version, int)}


def present_columns(database: sqlite3.Connection) -> set[str]:
    tables = (*_FIRST_COLUMNS, "read_files")
    return {f"{table}.{name}" for table in tables for name in column_names(database, table)}


def is_readable(columns: set[str]) -> bool:
    return columns.issuperset(_MIGRATIONS[min(_MIGRATIONS)])


def is_newer(applied: Collection[int]) -> bool:
    return max(applied, default=0) > max(_MIGRATIONS)


def check_schema(applied: set[int], columns: set[str], path: str) -> Iterator[Finding]:
    newest = max(applied, default=0)
    if is_newer(applied):
        yield finding("schema-newer", f"has migration {newest}, from after Crush 0.90", path)
    if skipped := [v for v in _MIGRATIONS if v < newest and v not in applied]:
        message = f'skips migration {skipped[0]}; Crush would stop with "missing migrations"'
        yield finding("schema-mismatch", message, path)
        return
    for version, added in _MIGRATIONS.items():
        if version in applied and (absent := [name for name in added if name not in columns]):
            message = f"records migration {version} but lacks its column {absent[0]}"
            # A newer migration may have dropped the column on purpose.
            severity: Severity = "unchecked" if is_newer(applied) else "blocks"
            yield finding("schema-mismatch", message, path, severity=severity)
            return
        if version not in applied and (early := [name for name in added if name in columns]):
            message = f"has {early[0]} without migration {version}, which Crush would run again"
            yield finding("schema-mismatch", message, path)
            return
