"""The databases beside Codex's index. It rebuilds a missing one, but stops at a damaged one."""

import re
import sqlite3
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from manifests.agents.kit.json_values import as_count, as_text
from manifests.base.findings import Finding, finding
from manifests.contract.view import RunView
from manifests.sqlite.health import column_names, table_names

HISTORY = "thread_history_1.sqlite"
# For each migration, from number 1 on, the CRC-32 of its checksum in `_sqlx_migrations`.
_MIGRATIONS = {
    "state_5.sqlite": """
        3a8d53cc fab80415 06e2b8d6 1943a5a1 115a8643 c1b438ee 9afcc277 2da6eef3 ca274483 f318c093
        6a2be3ab af695be1 5e4f57a7 dc399b9e dd017e21 54ccfc05 cb9175a4 e50b9fdd b3a526d9 df684730
        28858ed4 75574367 8d1fd401 7c4f6025 2a30bbad 9744fd2c ec59423c fc4f8f13 6a2c9866 ef36d4e9
        8efe7a97 200b8115 a5cf9bc0 84b5acfc 1ecf282a 08efe484 856e7262 27b5fc6e 0a5f01f7 32d69444
        09485508 175c6a68 29e73084 f0c66b5c a18e0313 28f95f76 024f6c70 4f94927f e90b04f6 8ddf7d0d
        d5d5e198 e5e434a1 f72f06f1 67827b70 091d83a7 eeaf7fa5 84b4ccc2 c0e66b89 fe599860 28c5a2d0
        e9ff0723 5ff16f3f fd19468c d087c83d
    """,
    "thread_history_1.sqlite": """
        dec5759d 5c29732b 2e601493 ae54a871 2d7b675f 469852ec 66cd906c 8408e449 9c760de2 4edc4099
    """,
    "goals_1.sqlite": "dedd8323 013afd52",
    "logs_2.sqlite": "a873f8f0 fb5fe41d",
    "memories_1.sqlite": "09e8f2b6 9a0ada42",
    "queue_1.sqlite": "74921f4d 13051d1f",
}
# Snapshots from earlier releases of runsync may record this of a sound history database.
_FALSE_ALARM = "unsafe use of json_extract"
_REBUILD = "Restore it, or move it away with its -wal and -shm files, and Codex makes a new one."


class Position(NamedTuple):
    """How far the history database has read a rollout."""

    offset: int
    ordinal: int  # the next one


def check_databases(view: RunView, folder: str) -> Iterator[Finding]:
    for name, known in _MIGRATIONS.items():
        family, _, number = name.removesuffix(".sqlite").rpartition("_")
        pattern = rf"{re.escape(folder)}{family}_(\d{{1,9}})\.sqlite"
        paths = sorted(view.files(pattern), key=lambda path: (len(path), path))
        if not paths:
            continue
        path = paths[-1]  # an upgrade leaves the earlier ones behind, unused
        state = view.databases.get(path)
        if state and state.problem and state.problem.code == "database-corrupt":
            if _FALSE_ALARM not in state.problem.message:
                yield finding("database-corrupt", state.problem.message, path, remedy=_REBUILD)
        elif state is None and view.entries[path].size > 1:
            message = "does not begin with SQLite's header"
            yield finding("database-corrupt", message, path, remedy=_REBUILD)
        elif int(re.findall(r"\d+", path)[-1]) > int(number):
            yield finding("schema-newer", f"is newer than {name}, the last that is known", path)
        elif path == folder + name and (database := view.database(path)):
            yield from _check_migrations(database, path, known.split())


def _check_migrations(
    database: sqlite3.Connection, path: str, known: list[str]
) -> Iterator[Finding]:
    if not column_names(database, "_sqlx_migrations") >= {"version", "success", "checksum"}:
        return
    query = "SELECT version, success, CAST(checksum AS BLOB) FROM _sqlx_migrations"
    rows = database.execute(query).fetchall()
    matching = {
        version: f"{zlib.crc32(checksum or b''):08x}" == known[version - 1]
        for version, _, checksum in rows
        if 0 < as_count(version) <= len(known)
    }
    problem = None
    if not rows and len(table_names(database)) > 1:
        problem = "has tables but no record of their migrations"
    elif len(matching) < max(matching, default=0) or not all(row[1] for row in rows):
        problem = "has a missing or failed migration"
    # If none matches, another build of Codex wrote them all.
    elif any(matching.values()) and not all(matching.values()):
        problem = "has a migration with a wrong checksum"
    if problem:
        yield finding("schema-mismatch", f"{problem}, so Codex fails", path, remedy=_REBUILD)
    elif len(rows) > len(matching):
        yield finding("schema-newer", f"has migrations after number {len(known)}", path)


def read_positions(view: RunView, path: str) -> dict[str, Position]:
    """By the rollout's key. Empty if the database is absent or has another schema."""
    table = "thread_history_projection_state"
    columns = ("thread_id", "next_rollout_byte_offset", "next_rollout_ordinal")
    database = view.database(path)
    if database is None or not column_names(database, table) >= set(columns):
        return {}
    return {
        as_text(key): Position(as_count(offset), as_count(ordinal))
        for key, offset, ordinal in database.execute(f"SELECT {', '.join(columns)} FROM {table}")
    }
