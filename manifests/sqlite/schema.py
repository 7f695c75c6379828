"""Load a schema that a newer SQLite wrote, and tell such a schema from a damaged one."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

# What an older parser says about syntax or functions that came after it.
_TOO_NEW = ("syntax error", "unrecognized token", "unknown table option", "no such function")
_STATEMENT = re.compile(r"CREATE (?:UNIQUE |VIRTUAL )?(?:TABLE|INDEX|VIEW|TRIGGER)\s", re.I)
_GARBAGE = re.compile("[\0-\x08\x0e-\x1f\x7f\ufffd]")
_WRITES = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)


class SchemaTooNewError(Exception):
    """A write needs a part of the schema that this SQLite cannot read. The text names it."""


def load_schema(connection: sqlite3.Connection) -> str:
    """Returns SQLite's complaint about the schema, or "" if it has none."""
    connection.execute("PRAGMA trusted_schema=OFF")
    complaint = _complaint(connection)
    # Older releases forgot to mark their own JSON functions as safe for use in a schema.
    if re.search(r"unsafe use of (json|->)", complaint):
        connection.execute("PRAGMA trusted_schema=ON")
        complaint = _complaint(connection)
    return complaint


def load_readable_schema(connection: sqlite3.Connection) -> str:
    """Skip the statements that cannot be parsed. To write afterwards, use `writable`."""
    if complaint := load_schema(connection):
        connection.execute("PRAGMA writable_schema=ON")
    return complaint


@contextmanager
def writable(connection: sqlite3.Connection) -> Iterator[None]:
    """Allow only the writes that do not depend on a statement which this SQLite skips.

    A write that missed an index would corrupt it, and one that missed a trigger would be partial.
    """
    skipped: dict[str, str] = {}  # by table
    refused: list[str] = []

    def authorize(action: int, table: str | None, *_: object) -> int:
        if action in _WRITES and (part := skipped.get((table or "").lower())):
            refused.append(part)
            return sqlite3.SQLITE_DENY
        return sqlite3.SQLITE_OK

    if complaint := load_readable_schema(connection):
        if not is_only_too_new(connection, complaint):
            raise sqlite3.DatabaseError(complaint)
        for kind, name, table in _skipped(connection):
            if kind == "table":
                raise SchemaTooNewError(f"table {name}")
            skipped[table.lower()] = f"{kind} {name}"
        connection.set_authorizer(authorize)
    try:
        yield
    except sqlite3.DatabaseError:
        if refused:
            raise SchemaTooNewError(refused[0]) from None
        raise


def _skipped(connection: sqlite3.Connection) -> Iterator[tuple[str, str, str]]:
    """Each one's kind, name and table. No pragma lists triggers, but EXPLAIN looks one up."""
    query = (
        "SELECT type, name, tbl_name FROM sqlite_master "
        "WHERE sql NOTNULL AND (type = 'trigger' OR rootpage > 0)"
    )
    for kind, name, table in connection.execute(query).fetchall():
        quoted = '"' + name.replace('"', '""') + '"'
        probe = {"table": "SELECT 1 FROM", "index": "DROP INDEX"}.get(kind, "DROP TRIGGER")
        try:
            connection.execute(f"EXPLAIN {probe} {quoted}").fetchall()
        except sqlite3.OperationalError:
            yield kind, name, table


def is_only_too_new(connection: sqlite3.Connection, complaint: str) -> bool:
    """Whether the schema is well-formed text, in a dialect that this SQLite does not know."""
    statements = connection.execute("SELECT CAST(sql AS TEXT) FROM sqlite_master WHERE sql NOTNULL")
    return any(sign in complaint for sign in _TOO_NEW) and all(
        _STATEMENT.match(sql) and not _GARBAGE.search(sql) for (sql,) in statements
    )


def _complaint(connection: sqlite3.Connection) -> str:
    try:
        connection.execute("SELECT count(*) FROM sqlite_master").fetchone()
    except sqlite3.DatabaseError as error:
        if str(error).startswith("malformed database schema"):
            return str(error)
        raise
    return ""
