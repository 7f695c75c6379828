"""opencode's two release lines, and whether a database's migrations match its tables."""

import re
import sqlite3
from collections.abc import Collection, Iterator
from typing import NamedTuple

from manifests.base.findings import Finding, finding
from manifests.base.text import as_fact, count
from manifests.sqlite.health import column_names, quoted, table_names


class Line(NamedTuple):
    """A release line. 2.x converts the sessions of 1.x once, and leaves their tables in place."""

    major: int
    tested: str
    sessions: str  # the table
    history: tuple[str, ...]  # the other tables without which it cannot load a session
    last_migration: str
    migrations: int  # how many there are up to that one
    schema_hash: str  # of the tables, indexes and migrations in a database that `tested` created


ONE = Line(
    1,
    "1.19.5",
    "session",
    ("message", "part"),
    "20260622202450_simplify_session_input",
    38,
    "fb8d769ba8363867a7161f96af32134d4edcfcbea2f1252dfa97ead2f0948e01",
)
TWO = Line(
    2,
    "2.2.5",
    "session_v2",
    ("session_message", "event_sequence"),
    "20261030054400_job",
    59,
    "c76b0d93919423aac3d77864b0f15cfd97b28eeaf69d0161cc87e9c43a6893a1",
)
CONVERSION = "migration.v1-v2"  # the key in `kv` that records how far it got
_MADE_BY_LAST_MIGRATION = "job"
_HISTORY_NAME = r"(?:session_)?(?:message|part|turn|item|history)s?(?:_v?\d+)?|session_v\d+"
_HISTORY_COLUMNS = {"data", "content", "parts", "role"}
# The known tables that have such a name or such columns.
_KNOWN = {"session_v2", "message", "part", "session_message", "session_part", "todo"}


def release(version: str) -> list[int]:
    """Empty for a build from source or a preview, which reports 0.0.0 or no number."""
    numbers = [int(number) for number in re.findall(r"[0-9]{1,9}", version)[:3]]
    return numbers if any(numbers) else []


def is_converted(database: sqlite3.Connection) -> bool:
    query = f"SELECT 1 FROM kv WHERE key = '{CONVERSION}' AND instr(value, 'completed')"
    return "kv" in table_names(database) and bool(database.execute(query).fetchone())


def lines_in(tables: Collection[str]) -> list[Line]:
    return [line for line in (ONE, TWO) if line.sessions in tables]


def applied_migrations(database: sqlite3.Connection) -> list[str]:
    if "id" not in column_names(database, "migration"):
        return []
    return sorted(str(name) for (name,) in database.execute("SELECT id FROM migration"))


def is_newer(applied: list[str], tables: Collection[str]) -> bool:
    line = ONE if lines_in(tables) == [ONE] else TWO
    return bool(applied) and applied[-1] > line.last_migration


def check_schema(applied: list[str], tables: Collection[str], path: str) -> Iterator[Finding]:
    if newer := is_newer(applied, tables):
        message = f"has migration {as_fact(applied[-1], 60)}, which the rules do not know"
        yield finding("schema-newer", message, path)
    absent = [name for line in lines_in(tables)[-1:] for name in line.history if name not in tables]
    if absent or not lines_in(tables):
        message = f"has no table {absent[0] if absent else 'of sessions'}"
        if newer:
            yield finding("session-unchecked", f"{message}, so the history is elsewhere", path)
        else:
            yield finding("schema-mismatch" if tables else "no-session", message, path)
    elif lost := _lost_migrations(applied, tables):
        message = f"has lost the record of {lost}, which opencode would run again and fail"
        yield finding("schema-mismatch", message, path)


def unknown_history(database: sqlite3.Connection, tables: Collection[str]) -> Iterator[str]:
    """The tables with rows that look like history, by their name or their columns."""
    for table in sorted(set(tables) - _KNOWN):
        columns = column_names(database, table)
        has_messages = "session_id" in columns and columns & _HISTORY_COLUMNS
        if (has_messages or re.fullmatch(_HISTORY_NAME, table)) and database.execute(
            f"SELECT 1 FROM {quoted(table)}"
        ).fetchone():
            yield table


def _lost_migrations(applied: list[str], tables: Collection[str]) -> str:
    if not applied:  # early releases kept the record in another table
        return "" if "__drizzle_migrations" in tables else "its migrations"
    if {_MADE_BY_LAST_MIGRATION, TWO.sessions} <= set(tables) and TWO.last_migration not in applied:
        return "a migration"
    for line in (line for line in (ONE, TWO) if line.last_migration in applied):
        if (lost := line.migrations - applied.index(line.last_migration) - 1) > 0:
            return count(lost, "migration")
    return ""
