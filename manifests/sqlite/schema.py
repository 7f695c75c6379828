"""Load a schema that a newer SQLite wrote, and tell such a schema from a damaged one."""

import re
import sqlite3

# What an older parser says about syntax or functions that came after it.
_TOO_NEW = ("syntax error", "unrecognized token", "unknown table option", "no such function")
_STATEMENT = re.compile(r"CREATE (?:UNIQUE |VIRTUAL )?(?:TABLE|INDEX|VIEW|TRIGGER)\s", re.I)
_GARBAGE = re.compile("[\0-\x08\x0e-\x1f\x7f\ufffd]")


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
    """Skip the statements that cannot be parsed. Writing afterwards would corrupt the database."""
    if complaint := load_schema(connection):
        connection.execute("PRAGMA writable_schema=ON")
    return complaint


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
