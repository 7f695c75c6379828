"""Open a database that nobody is writing, and find out whether it is sound."""

import errno
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from manifests.base.findings import Finding, finding
from manifests.model.manifest import DatabaseState
from manifests.sqlite.header import DatabaseHeader

_NEEDS_EXTENSION = ("no such collation", "no such module", "unknown function", "no such function")
_DISK_ERRORS = {sqlite3.SQLITE_FULL: errno.ENOSPC, sqlite3.SQLITE_IOERR: errno.EIO}


def uri(file: Path, options: str) -> str:
    return f"file:{quote(os.fsencode(file))}?{options}"


def connect_immutable(file: Path) -> sqlite3.Connection:
    """Open in immutable mode: SQLite takes no lock, ignores any WAL and creates no file."""
    connection = sqlite3.connect(uri(file, "mode=ro&immutable=1"), uri=True)
    connection.text_factory = lambda raw: raw.decode("utf-8", "replace")
    connection.execute("PRAGMA trusted_schema=OFF")
    return connection


def quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def table_names(connection: sqlite3.Connection) -> list[str]:
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
    return [name for (name,) in connection.execute(query)]


def column_names(connection: sqlite3.Connection, table: str) -> set[str]:
    return {row[1] for row in connection.execute(f"PRAGMA table_info({quoted(table)})")}


def raise_if_disk_error(error: Exception, file: Path) -> None:
    """Raise a full or failing disk as OSError, so that it is not reported as corruption."""
    if number := _DISK_ERRORS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF):
        raise OSError(number, str(error), str(file)) from error


def examine(file: Path, path: str, *, deep: bool = False) -> DatabaseState:
    """Check the database in `file`, whose name in the manifest is `path`."""
    problem = _damage(file, path, deep)
    try:
        return describe(file).model_copy(update={"problem": problem})
    except (sqlite3.Error, UnicodeError) as error:
        return DatabaseState(problem=problem or _problem(path, str(error)))


def describe(file: Path) -> DatabaseState:
    header = DatabaseHeader.read(file)
    with closing(connect_immutable(file)) as connection:
        tables = table_names(connection)
        query = "SELECT name, seq FROM sqlite_sequence"
        counters = connection.execute(query) if "sqlite_sequence" in tables else ()
        return DatabaseState(
            pages=header.pages,
            schema_cookie=header.schema_cookie,
            shrinks=header.shrinks,
            sequences={str(name): seq for name, seq in counters if isinstance(seq, int)},
            has_rows=any(
                connection.execute(f"SELECT 1 FROM {quoted(table)} LIMIT 1").fetchone()
                for table in tables
            ),
        )


def rollback_reason(before: DatabaseState, after: DatabaseState) -> str | None:
    """Evidence that `after` is an older copy: a counter fell that normal use never lowers."""
    for table, reached in before.sequences.items():
        # A table that was dropped, or rebuilt by a migration, comes with a new schema cookie.
        now = after.sequences.get(table, 0 if before.schema_cookie >= after.schema_cookie else None)
        if now is not None and now < reached:
            return f"{table} had reached row {reached} and is back at {now}"
    # Deleting rows frees pages but keeps them; VACUUM changes the cookie.
    same_schema = before.schema_cookie == after.schema_cookie
    if same_schema and not after.shrinks and 0 < after.pages < before.pages:
        return f"it had grown to {before.pages} pages and is back at {after.pages}"
    return None


def _damage(file: Path, path: str, deep: bool) -> Finding | None:
    size, length = file.stat().st_size, DatabaseHeader.read(file).length
    if size < length:  # SQLite pads a truncated last page with zeros, so its check may pass
        return finding("database-corrupt", f"is cut short: {size:,} of {length:,} bytes", path)
    pragma = "integrity_check" if deep else "quick_check"
    try:
        with closing(connect_immutable(file)) as connection:
            (answer,) = connection.execute(f"PRAGMA {pragma}(1)").fetchone()
    except sqlite3.Error as error:
        raise_if_disk_error(error, file)
        return _problem(path, str(error))
    except UnicodeError:
        return _problem(path, "its schema is garbled")
    return None if answer == "ok" else _problem(path, answer.splitlines()[-1])


def _problem(path: str, complaint: str) -> Finding:
    if any(sign in complaint for sign in _NEEDS_EXTENSION):
        return finding("database-unchecked", f"needs an extension: {complaint}", path)
    return finding("database-corrupt", f"fails SQLite's check: {complaint}", path)
