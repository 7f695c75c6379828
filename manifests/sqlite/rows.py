"""Read rows by their owner, and copy them unchanged into another database."""

import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from manifests.sqlite.health import column_names, has_deleted_rows, quoted, table_names, uri
from manifests.system.disk import make_folders, write_new

Row = dict[str, Any]
Database = sqlite3.Connection
_SHORTEST_PATTERN = 3
_RARE_TO_COMMON = "zqjxkvbywgfpmuhcdlrsnioate "
_ESCAPE = re.compile(rb"\\u").search
_MAKES_LARGE_VALUES = ("zeroblob", "randomblob", "printf", "format", "replace")


class Table(NamedTuple):
    name: str
    owner: str = "session_id"  # the column that names the session
    key: tuple[str, ...] = ("id",)


class _RawText(bytes):
    """Text that is not UTF-8, such as a Latin-1 file's content. It is copied as it is."""


def _decode(raw: bytes) -> str | _RawText:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return _RawText(raw)


def rowids_of(database: Database, table: Table, owners: Iterable[str]) -> list[int]:
    is_table = "SELECT 1 FROM sqlite_master WHERE name = ? AND type = 'table' AND rootpage > 0"
    if not database.execute(is_table, [table.name]).fetchone():  # a view could run any query
        return []
    query = f"SELECT rowid FROM {quoted(table.name)} WHERE {table.owner} = ? COLLATE BINARY"
    return sorted(rowid for owner in owners for (rowid,) in database.execute(query, [owner]))


def rows_at(database: Database, table: str, rowids: Iterable[int]) -> Iterator[tuple[int, Row]]:
    names = sorted(column_names(database, table))
    query = f"SELECT {', '.join(map(quoted, names))} FROM {quoted(table)} WHERE rowid = ?"
    for rowid in rowids:
        usual, database.text_factory = database.text_factory, _decode
        values = database.execute(query, [rowid]).fetchone()
        database.text_factory = usual
        yield rowid, dict(zip(names, values, strict=True))


def rows_of(database: Database, table: Table, owners: Iterable[str]) -> Iterator[Row]:
    """In the order in which they were written, and none if there is no such table."""
    return (row for _, row in rows_at(database, table.name, rowids_of(database, table, owners)))


def insert(database: Database, table: str, row: Row, verb: str = "INSERT") -> None:
    marks = ", ".join("CAST(? AS TEXT)" if isinstance(v, _RawText) else "?" for v in row.values())
    names = ", ".join(map(quoted, row))
    database.execute(f"{verb} INTO {quoted(table)} ({names}) VALUES ({marks})", list(row.values()))


def rows_with(database: Database, table: str, column: str, text: str) -> Iterator[tuple[str, str]]:
    """The session and the JSON of each row that may hold `text`, so that few need parsing."""
    # LIKE ignores the case only of ASCII letters, and JSON writers may escape what is left out.
    plain = max(re.findall(r"[ !#$(-.0-;=?-\[\]^`-~]*", text), key=len)[:200].lower()
    if len(plain) < _SHORTEST_PATTERN and not text.isascii():
        rows = database.execute(f"SELECT session_id, CAST({column} AS BLOB) FROM {table}")
        rows_beyond_ascii = (r for r in rows if r[1] and (not r[1].isascii() or _ESCAPE(r[1])))
        return ((session, raw.decode(errors="replace")) for session, raw in rows_beyond_ascii)
    # LIKE stops wherever the pattern's first letter occurs, so a rare one makes it much faster.
    starts = range(max(len(plain) - _SHORTEST_PATTERN, 0) + 1)
    rarest = min(starts, key=lambda at: _RARE_TO_COMMON.find(plain[at : at + 1]))
    query = f"SELECT session_id, {column} FROM {table} WHERE {column} LIKE ? AND {column} LIKE ?"
    return database.execute(query, [f"%{plain[rarest:]}%", f"%{plain}%"])


def plain_schema(database: Database) -> list[str]:
    """The statements for tables and then indexes. Triggers and views are code, and are left out."""
    query = (
        "SELECT sql FROM sqlite_master WHERE type IN ('table', 'index') AND rootpage > 0 "
        "AND sql NOT NULL AND name NOT LIKE 'sqlite!_%' ESCAPE '!' ORDER BY type DESC, rowid"
    )
    return [statement for (statement,) in database.execute(query)]


@contextmanager
def new_database(file: Path, schema: Iterable[str]) -> Iterator[Database]:
    """A private file in which no other row ever was, so its free pages hold nothing."""

    def only_declare(action: int, _: str | None, name: str | None, *__: str | None) -> int:
        is_large = action == sqlite3.SQLITE_FUNCTION and name in _MAKES_LARGE_VALUES
        return sqlite3.SQLITE_DENY if is_large or action == sqlite3.SQLITE_SELECT else 0

    make_folders(file.parent)
    file.unlink(missing_ok=True)  # `read_consistently` may call its reader twice
    write_new(file, [], durable=False)
    with closing(sqlite3.connect(uri(file, "mode=rw"), uri=True, isolation_level=None)) as database:
        database.executescript("PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; BEGIN")
        database.set_authorizer(only_declare)
        for statement in schema:
            database.execute(statement)
        database.set_authorizer(None)
        yield database
        database.execute("COMMIT")


def copy_rows(
    source: Database, target: Database, table: Table, owners: Iterable[str], *, gaps: bool = False
) -> None:
    """`gaps` skips a rowid just where the source lost a row, which is how the rules see a loss."""
    before, number = None, 0
    for rowid, row in rows_at(source, table.name, rowids_of(source, table, owners)):
        is_gap = gaps and before is not None and has_deleted_rows(source, table.name, before, rowid)
        before, number = rowid, number + 1 + is_gap
        insert(target, table.name, row | {"rowid": number} if gaps else row)


def copy_table(source: Database, target: Database, table: str) -> None:
    if table in table_names(source):
        rowids = [rowid for (rowid,) in source.execute(f"SELECT rowid FROM {quoted(table)}")]
        for _, row in rows_at(source, table, sorted(rowids)):
            insert(target, table, row)
