"""Open a database without changing it, and find out whether it is sound."""

import errno
import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from manifests.base.findings import Finding, finding
from manifests.model.manifest import DatabaseState
from manifests.sqlite.header import DatabaseHeader
from manifests.sqlite.schema import is_only_too_new, load_readable_schema

Connection = TypeVar("Connection", bound=sqlite3.Connection)

_NEEDS_EXTENSION = ("no such collation", "no such module", "unknown function", "no such function")
_USE_NEWER_SQLITE = "Use a Python with a newer SQLite, or pass --accept database-unchecked."
_NO_ACTION = "Resume where the agent has that extension."
_IMMUTABLE = "mode=ro&immutable=1"
_DISK_ERRORS = {sqlite3.SQLITE_FULL: errno.ENOSPC, sqlite3.SQLITE_IOERR: errno.EIO}


def uri(file: Path, options: str) -> str:
    return f"file:{quote(os.fsencode(file))}?{options}"


def connect_immutable(file: Path) -> sqlite3.Connection:
    """Open in immutable mode: SQLite takes no lock, ignores any WAL and creates no file."""
    connection = _connect(file, _IMMUTABLE, sqlite3.Connection)
    with suppress(sqlite3.Error, UnicodeError):  # the caller's first query fails in the same way
        load_readable_schema(connection)
    return connection


def connect_live(file: Path, kind: type[Connection]) -> Connection:
    """Open beside the agent, with SQLite's locks. Only one thread at a time may use the result."""
    return _connect(file, "mode=ro", kind)


def _connect(file: Path, options: str, kind: type[Connection]) -> Connection:
    try:
        connection = kind(uri(file, options), timeout=2, uri=True, check_same_thread=False)
    except sqlite3.OperationalError:
        file.open("rb").close()  # raises the real cause, such as a limit on open files
        raise
    connection.text_factory = lambda raw: raw.decode("utf-8", "replace")
    return connection


def quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def table_names(connection: sqlite3.Connection) -> list[str]:
    """The ordinary tables that this SQLite can read."""
    return [name for name in _declared_tables(connection) if column_names(connection, name)]


def _declared_tables(connection: sqlite3.Connection) -> list[str]:
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
    return [name for (name,) in connection.execute(query)]


def column_names(connection: sqlite3.Connection, table: str) -> set[str]:
    return {row[1] for row in connection.execute(f"PRAGMA table_info({quoted(table)})")}


def has_deleted_rows(connection: sqlite3.Connection, table: str, first: int, last: int) -> bool:
    """Whether a rowid in that range is unused. VACUUM may renumber the rows and hide that."""
    query = f"SELECT count(*) FROM {quoted(table)} WHERE rowid BETWEEN ? AND ?"
    return bool(connection.execute(query, [first, last]).fetchone()[0] <= last - first)


def raise_if_disk_error(error: Exception, file: Path) -> None:
    """Raise a full or failing disk as OSError, so that it is not reported as corruption."""
    if number := _DISK_ERRORS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF):
        raise OSError(number, str(error), str(file)) from error


def examine(file: Path, path: str, *, deep: bool = False, check: bool = True) -> DatabaseState:
    """Check the database in `file`, whose name in the manifest is `path`."""
    header = DatabaseHeader.read(file)
    size, length = file.stat().st_size, header.length
    try:
        with closing(_connect(file, _IMMUTABLE, sqlite3.Connection)) as connection:
            check = check and size >= length
            state = examine_connected(connection, header, file, path, deep=deep, check=check)
    except sqlite3.Error as error:
        raise_if_disk_error(error, file)
        state = DatabaseState(problem=_problem(path, str(error)))
    return cut_short(state, path, size, length) if size < length else state


def cut_short(state: DatabaseState, path: str, size: int, length: int) -> DatabaseState:
    """SQLite reads zeros beyond the end of a file, so its own check may pass."""
    cut = finding("database-corrupt", f"is cut short: {size:,} of {length:,} bytes", path)
    return state.model_copy(update={"problem": cut})


def examine_connected(
    connection: sqlite3.Connection,
    header: DatabaseHeader,
    file: Path,
    path: str,
    *,
    deep: bool,
    check: bool,
) -> DatabaseState:
    """Without `check`, only the schema and the first row of a table are read."""
    problem = None
    try:
        if check:
            problem = _check(connection, path, "integrity_check" if deep else "quick_check", header)
        else:
            load_readable_schema(connection)
    except sqlite3.Error as error:
        raise_if_disk_error(error, file)
        problem = _problem(path, str(error))
    except UnicodeError:
        problem = _problem(path, "its schema is garbled")
    try:
        return _describe(connection, header).model_copy(update={"problem": problem})
    except (sqlite3.Error, UnicodeError) as error:
        return DatabaseState(problem=problem or _problem(path, str(error)))


def describe(file: Path) -> DatabaseState:
    with closing(connect_immutable(file)) as connection:
        return _describe(connection, DatabaseHeader.read(file))


def _describe(connection: sqlite3.Connection, header: DatabaseHeader) -> DatabaseState:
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


def _check(
    connection: sqlite3.Connection, path: str, pragma: str, header: DatabaseHeader
) -> Finding | None:
    """What this SQLite cannot read is not corrupt. It only warns unless a table is affected."""
    if complaint := load_readable_schema(connection):
        if not is_only_too_new(connection, complaint):
            return _problem(path, complaint)
        message = f"has a schema that SQLite {sqlite3.sqlite_version} cannot read: {complaint}"
        found = finding("database-unchecked", message, path, remedy=_USE_NEWER_SQLITE)
        # Unless a newer SQLite wrote the file, the cause may be a flipped bit that stops the agent.
        is_explained = header.written_by > sqlite3.sqlite_version_info
        readable = [name for name in table_names(connection) if f"({name})" not in complaint]
        has_all_tables = readable == _declared_tables(connection)
        gap = found.as_warning() if is_explained and has_all_tables else found
        return _check_tables(connection, path, pragma) or gap
    return _check_whole(connection, path, pragma)


def check_indexes(connection: sqlite3.Connection, path: str) -> Finding | None:
    """Compare each index with its table, which `examine` does only with `deep`."""
    # The pages of an index that SQLite has skipped would look lost to a check of the whole file.
    (has_skipped,) = connection.execute("PRAGMA writable_schema").fetchone()
    problem = (_check_tables if has_skipped else _check_whole)(connection, path, "integrity_check")
    return problem if problem and problem.severity != "warns" else None  # `examine` has warned


def _check_whole(connection: sqlite3.Connection, path: str, pragma: str) -> Finding | None:
    try:
        return _answer(connection, path, f"PRAGMA {pragma}(1)")
    except sqlite3.OperationalError as error:
        # A new SQLite also checks virtual tables, and fails if one needs an absent extension.
        query = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND rootpage = 0"
        if (
            error.sqlite_errorcode != sqlite3.SQLITE_ERROR
            or not connection.execute(query).fetchone()
        ):
            raise
        message = "has a virtual table that needs an extension, so only its storage was checked"
        gap = finding("database-unchecked", message, path, severity="warns", remedy=_NO_ACTION)
        return _check_tables(connection, path, pragma) or gap


def _check_tables(connection: sqlite3.Connection, path: str, pragma: str) -> Finding | None:
    checks = (f"PRAGMA {pragma}({quoted(table)})" for table in table_names(connection))
    return next(filter(None, (_answer(connection, path, check) for check in checks)), None)


def _answer(connection: sqlite3.Connection, path: str, check: str) -> Finding | None:
    (answer,) = connection.execute(check).fetchone()
    return None if answer == "ok" else _problem(path, answer.splitlines()[-1])


def _problem(path: str, complaint: str) -> Finding:
    if any(sign in complaint for sign in _NEEDS_EXTENSION):
        return finding("database-unchecked", f"needs an extension: {complaint}", path)
    return finding("database-corrupt", f"fails SQLite's check: {complaint}", path)
