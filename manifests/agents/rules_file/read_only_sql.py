"""Run a user's query so that it can do nothing but read the one database."""

import re
import sqlite3
from contextlib import closing

_COMMENTS = r"(?:\s|--[^\n]*(?:\n|\Z)|/\*.*?\*/)*+"
_READING = (
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
)
# Read-only pragmas, as in `SELECT * FROM pragma_user_version`. Full-text tables use the last two.
_PRAGMAS = (
    "user_version",
    "application_id",
    "table_info",
    "foreign_key_check",
    "integrity_check",
    "quick_check",
    "data_version",
    "page_size",
)
_SYNTAX_ERRORS = ("syntax error", "incomplete input", "unrecognized token")


class NotAQueryError(ValueError):
    """The SQL is not a valid read-only query, whatever the database holds."""


def checked_query(sql: str) -> str:
    """Refuse anything but one read-only statement, as far as an empty database can show."""
    if not re.match(rf"{_COMMENTS}(SELECT|WITH|VALUES)\b", sql, re.IGNORECASE | re.DOTALL):
        raise NotAQueryError("must be a SELECT")
    for end in (found.end() for found in re.finditer(";", sql)):
        if sqlite3.complete_statement(sql[:end]):
            if re.fullmatch(_COMMENTS, sql[end:], re.DOTALL):
                break
            raise NotAQueryError("must be a single statement")
    with closing(sqlite3.connect(":memory:")) as empty:
        empty.set_authorizer(_only_reading)
        try:
            empty.execute(f"EXPLAIN {sql}")
        except sqlite3.Error as error:
            _raise_if_not_a_query(error)
    return sql


def holds(database: sqlite3.Connection, sql: str) -> bool:
    """Whether the query gives rows, and each is a number other than 0. Raises sqlite3.Error."""
    database.set_authorizer(_only_reading)
    try:
        with closing(database.execute(sql)) as rows:
            if len(rows.description) != 1:
                raise NotAQueryError("must select one column, true or false")
            answers = {isinstance(value, int | float) and value != 0 for (value,) in rows}
            return answers == {True}
    except sqlite3.Error as error:
        _raise_if_not_a_query(error)
        raise
    finally:
        database.set_authorizer(None)


def _raise_if_not_a_query(error: sqlite3.Error) -> None:
    if "not authorized" in str(error):
        raise NotAQueryError("must only read") from None
    if isinstance(error, sqlite3.ProgrammingError) or any(s in str(error) for s in _SYNTAX_ERRORS):
        raise NotAQueryError(f"is not valid SQL: {error}") from None


def _only_reading(action: int, subject: str | None, *_: str | None) -> int:
    allowed = (
        action in _READING
        or (action == sqlite3.SQLITE_PRAGMA and subject in _PRAGMAS)
        # SQLite asks for this to set up virtual tables such as json_each, but writes nothing.
        or (action == sqlite3.SQLITE_UPDATE and subject == "sqlite_master")
    )
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY
