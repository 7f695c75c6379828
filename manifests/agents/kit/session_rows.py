"""Move one session's rows out of a database that many sessions share, and into another."""

import os
import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3

from manifests.base.errors import ConflictError, NotFoundError, NotResumableError
from manifests.contract.transfer import MergeOutcome
from manifests.sqlite.health import (
    column_names,
    has_deleted_rows,
    quoted,
    raise_if_disk_error,
    table_names,
    uri,
)
from manifests.sqlite.live import read_consistently
from manifests.system.disk import flush_path, make_folders, write_new
from manifests.system.scratch import Scratch

Row = dict[str, Any]
Database = sqlite3.Connection
_LOCK_WAIT_SECONDS = 10
_MAKES_LARGE_VALUES = ("zeroblob", "randomblob", "printf", "format", "replace")


class Table(NamedTuple):
    name: str
    owner: str = "session_id"  # the column that names the session
    key: tuple[str, ...] = ("id",)


class Layout(NamedTuple):
    sessions: Table
    parent: str  # the column in which a sub-agent names its session
    history: tuple[Table, ...]  # compared, to tell which copy of a session went on
    state: tuple[Table, ...]  # replaced together with the history

    @property
    def tables(self) -> tuple[Table, ...]:
        return (self.sessions, *self.history, *self.state)


class _RawText(bytes):
    """Text that is not UTF-8, such as a Latin-1 file's content. It is copied as it is."""


def _decode(raw: bytes) -> str | _RawText:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return _RawText(raw)


def _rowids(database: Database, table: Table, owners: Iterable[str]) -> list[int]:
    if table.name not in table_names(database):  # a view could run any query
        return []
    query = f"SELECT rowid FROM {quoted(table.name)} WHERE {table.owner} = ? COLLATE BINARY"
    return sorted(rowid for owner in owners for (rowid,) in database.execute(query, [owner]))


def _read(database: Database, table: str, rowids: Iterable[int]) -> Iterator[tuple[int, Row]]:
    names = sorted(column_names(database, table))
    query = f"SELECT {', '.join(map(quoted, names))} FROM {quoted(table)} WHERE rowid = ?"
    for rowid in rowids:
        usual, database.text_factory = database.text_factory, _decode
        values = database.execute(query, [rowid]).fetchone()
        database.text_factory = usual
        yield rowid, dict(zip(names, values, strict=True))


def rows_of(database: Database, table: Table, owners: Iterable[str]) -> Iterator[Row]:
    """In the order in which they were written, and none if there is no such table."""
    return (row for _, row in _read(database, table.name, _rowids(database, table, owners)))


def insert(database: Database, table: str, row: Row, verb: str = "INSERT") -> None:
    marks = ", ".join("CAST(? AS TEXT)" if isinstance(v, _RawText) else "?" for v in row.values())
    names = ", ".join(map(quoted, row))
    database.execute(f"{verb} INTO {quoted(table)} ({names}) VALUES ({marks})", list(row.values()))


def family_of(database: Database, layout: Layout, session: str) -> list[str]:
    """The session's id, and then those of its sub-agents at any depth."""
    family, seen = [session], {session}
    for parent in family:
        children = rows_of(database, layout.sessions._replace(owner=layout.parent), [parent])
        for name in (child["id"] for child in children):
            if isinstance(name, str) and name not in seen:
                seen.add(name)
                family.append(name)
    return family


def top_row(database: Database, layout: Layout, session: str) -> Row | None:
    """None also for a sub-agent."""
    rows = list(rows_of(database, layout.sessions, [session]))
    return rows[0] if len(rows) == 1 and rows[0].get(layout.parent) is None else None


def top_sessions(parents: Mapping[str, str | None]) -> dict[str, str]:
    """Map each session and sub-agent to the session that a user resumes, if that still exists."""
    tops = {name: name for name, parent in parents.items() if parent is None}
    while found := {n: tops[p] for n, p in parents.items() if n not in tops and p in tops and p}:
        tops |= found
    return tops


def rows_with(
    database: Database, table: str, column: str, text: str, wanted: str = "session_id"
) -> Iterator[tuple[Any, ...]]:
    """`wanted` and `column` of the rows whose JSON may hold `text`, so that few need parsing."""
    # LIKE ignores the case only of ASCII letters, and JSON writers may escape what is left out.
    plain = max(re.findall(r"[ !#$(-.0-;=?-\[\]^`-~]*", text), key=len)[:200]
    test, values = f"{column} LIKE ?", [f"%{plain}%"]
    if len(plain) < 3 and not text.isascii():
        test += (
            f" AND (length({column}) < length(CAST({column} AS BLOB)) OR instr({column}, '\\u'))"
        )
    return database.execute(f"SELECT {wanted}, {column} FROM {table} WHERE {test}", values)


@contextmanager
def explained(file: Path) -> Iterator[None]:
    """Turn SQLite's errors about `file` into ones with a remedy."""
    try:
        yield
    except sqlite3.Error as error:
        raise_if_disk_error(error, file)
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            remedy = "Stop the program that keeps the lock, then run the command again."
            raise ConflictError(f"{file} stayed locked", remedy) from error
        if code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN):
            raise PermissionError(0, str(error), str(file)) from error
        remedy = "Use the same release of the agent on both machines, and `runsync check` the home."
        if code != sqlite3.SQLITE_CONSTRAINT:
            remedy = "Run `runsync check` on its folder."
        raise NotResumableError(f"{file} does not fit the session: {error}", remedy) from error


def no_such_session(file: Path, session: str) -> NotFoundError:
    return NotFoundError(f"{file} has no session {session}", "List them with `runsync sessions`.")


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
    file.unlink(missing_ok=True)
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
    for rowid, row in _read(source, table.name, _rowids(source, table, owners)):
        is_gap = gaps and before is not None and has_deleted_rows(source, table.name, before, rowid)
        before, number = rowid, number + 1 + is_gap
        insert(target, table.name, row | {"rowid": number} if gaps else row)


def copy_table(source: Database, target: Database, table: str) -> None:
    if table in table_names(source):
        rowids = [rowid for (rowid,) in source.execute(f"SELECT rowid FROM {quoted(table)}")]
        for _, row in _read(source, table, sorted(rowids)):
            insert(target, table, row)


class Step(NamedTuple):
    """A row of history, as far as two copies of it are compared."""

    content: bytes
    unfinished_at: int | None  # when it last changed, if the agent was still writing it

    @classmethod
    def of(cls, content: object, unfinished_at: int | None = None) -> "Step":
        return cls(blake3(ascii(content).encode()).digest(16), unfinished_at)

    def is_in(self, other: "Step | None") -> bool:
        if other is None or other == self or self.unfinished_at is None:
            return other is not None and other.content == self.content
        is_later = other.unfinished_at is None or other.unfinished_at > self.unfinished_at
        return is_later or other.content == self.content


History = dict[tuple[Any, ...], Step]  # by table, session and key


def relate(here: History, incoming: History) -> MergeOutcome:
    has_ours = all(step.is_in(incoming.get(key)) for key, step in here.items())
    if all(step.is_in(here.get(key)) for key, step in incoming.items()):
        return "unchanged" if has_ours else "older"
    return "extended" if has_ours else "forked"


class Plan(NamedTuple):
    outcome: MergeOutcome
    session: str
    names: dict[str, str]  # the new id of each row, if the session is a fork here
    here: Row | None  # the session's row in the home

    @property
    def writes(self) -> bool:
        return self.outcome in ("added", "extended", "forked")


class RowMerge(ABC):
    """Adds a session, whose every value is untrusted, to an agent's database."""

    def __init__(self, source: Database, layout: Layout, session: str) -> None:
        self.source, self.layout, self.session = source, layout, session
        self.family = family_of(source, layout, session)

    @abstractmethod
    def step(self, table: Table, row: Row) -> Step:
        """What counts of a row of history: nothing that `arriving` or a later turn rewrites."""

    @abstractmethod
    def new_id(self, old: str, fork: int) -> str:
        """The same arguments give the same id, so that a repeated import finds its fork."""

    @abstractmethod
    def renamed(self, row: Row, names: Mapping[str, str]) -> Row: ...

    @abstractmethod
    def arriving(self, table: Table, row: Row, here: Row | None) -> Row:
        """The row to write. `here` is the row with its key that it replaces."""

    @abstractmethod
    def schema(self) -> list[str]:
        """Trusted statements for a home that has no database yet."""

    @abstractmethod
    def admit(self, database: Database, plan: Plan) -> None:
        """Raise if the plan must not be carried out. It writes nothing."""

    @abstractmethod
    def prepare(self, database: Database, scratch: Scratch, *, is_new: bool) -> None:
        """Write what the session's rows refer to."""

    def run(self, file: Path, *, dry_run: bool) -> Plan:
        with explained(file):
            if exists := os.path.lexists(file):
                plan = read_consistently(file.resolve(), self._plan)
            elif os.path.lexists(f"{file}-wal"):
                message = f"{file} is missing, but its -wal is there and may hold sessions"
                raise ConflictError(message, "Put the database back, or move the -wal away.")
            else:
                with Scratch() as scratch, new_database(scratch.new_file(), self.schema()) as empty:
                    plan = self._plan(empty)
            if dry_run:
                return plan
            make_folders(file.parent)
            with Scratch(file.parent) as scratch:  # entering removes what a killed import left
                if not plan.writes or (not exists and self._create(file, plan, scratch)):
                    return plan
                return self._update(file, scratch)

    def _create(self, file: Path, plan: Plan, scratch: Scratch) -> bool:
        """False if the agent created its database meanwhile."""
        with new_database(draft := scratch.new_file(), self.schema()) as database:
            self.prepare(database, scratch, is_new=True)
            self._write(database, plan)
        flush_path(draft)
        try:
            os.link(draft, file)
        except FileExistsError:
            return False
        flush_path(file.parent)
        return True

    def _update(self, file: Path, scratch: Scratch) -> Plan:
        address, wait = uri(file, "mode=rw"), _LOCK_WAIT_SECONDS
        with closing(sqlite3.connect(address, wait, uri=True, isolation_level=None)) as database:
            # With foreign keys on, replacing a session's row would delete all that refers to it.
            database.executescript(
                "PRAGMA foreign_keys=OFF; PRAGMA synchronous=FULL; PRAGMA fullfsync=ON;"
                "BEGIN IMMEDIATE"
            )
            if (plan := self._plan(database)).writes:  # the agent may have written meanwhile
                self.prepare(database, scratch, is_new=False)
                self._write(database, plan)
                database.execute("COMMIT")
            return plan

    def _incoming(self, table: Table, names: Mapping[str, str]) -> Iterator[Row]:
        rows = rows_of(self.source, table, self.family)
        return (self.renamed(row, names) for row in rows) if names else rows

    def _history(self, rows: Callable[[Table], Iterable[Row]]) -> History:
        tables = self.layout.history
        return {_key(table, row): self.step(table, row) for table in tables for row in rows(table)}

    def _plan(self, database: Database) -> Plan:
        ids = {
            row["id"] for t in self.layout.tables for row in self._incoming(t, {}) if "id" in row
        }
        if not all(isinstance(each, str) for each in ids):
            raise NotResumableError(
                "the session has a row whose id is not text", "Export it again."
            )
        forks = ({old: self.new_id(old, n) for old in ids} if n else {} for n in count())
        plan = next(filter(None, (self._plan_as(database, names) for names in forks)))
        self.admit(database, plan)
        return plan

    def _plan_as(self, database: Database, names: dict[str, str]) -> Plan | None:
        """None if these ids are taken, by other sessions or by a copy that went another way."""
        session = names.get(self.session, self.session)
        family = family_of(database, self.layout, session)
        here = top_row(database, self.layout, session)
        if here is None and _rowids(database, self.layout.sessions, [session]):
            return None
        if any(self._is_taken(database, table, names, set(family)) for table in self.layout.tables):
            return None
        ours = self._history(lambda table: rows_of(database, table, family))
        outcome = relate(ours, self._history(lambda table: self._incoming(table, names)))
        if here is None and outcome in ("unchanged", "extended"):
            return Plan("forked" if names else "added", session, names, None)
        return Plan(outcome, session, names, here) if here and outcome != "forked" else None

    def _is_taken(
        self, database: Database, table: Table, names: Mapping[str, str], ours: Collection[str]
    ) -> bool:
        if _rowids(database, table, {names.get(each, each) for each in self.family} - set(ours)):
            return True
        if "id" not in column_names(database, table.name):
            return False
        query = f"SELECT {table.owner} FROM {table.name} WHERE id = ?"
        ids = (row.get("id") for row in self._incoming(table, names))
        return any(
            owner not in ours for each in ids for (owner,) in database.execute(query, [each])
        )

    def _write(self, database: Database, plan: Plan) -> None:
        """The rows of sessions are out of the table meanwhile, so that no trigger changes them."""
        family = [plan.names.get(each, each) for each in self.family]
        sessions = self._take_out(database, self.layout.sessions, family)
        for table in self.layout.history:
            self._write_history(database, table, family, plan)
        for table in (*self.layout.state, self.layout.sessions):
            old = (
                sessions
                if table is self.layout.sessions
                else self._take_out(database, table, family)
            )
            columns = column_names(database, table.name)
            for row in self._incoming(table, plan.names) if columns else ():
                arriving = self.arriving(table, row, old.get(_key(table, row)))
                insert(database, table.name, {n: v for n, v in arriving.items() if n in columns})

    def _take_out(self, database: Database, table: Table, family: list[str]) -> dict[Any, Row]:
        old = {_key(table, row): row for row in rows_of(database, table, family)}
        for rowid in _rowids(database, table, family):
            database.execute(f"DELETE FROM {table.name} WHERE rowid = ?", [rowid])
        return old

    def _write_history(
        self, database: Database, table: Table, family: list[str], plan: Plan
    ) -> None:
        """Rows keep their rowids, as the rules would take a gap among them for a lost message."""
        columns, appended = column_names(database, table.name), set()
        rows = _read(database, table.name, _rowids(database, table, family))
        old = {_key(table, row): (rowid, self.step(table, row)) for rowid, row in rows}
        for row in self._incoming(table, plan.names):
            rowid, step = old.get(_key(table, row), (None, None))
            is_in_order = row[table.owner] not in appended
            if is_in_order and step == self.step(table, row):
                continue
            values = {n: v for n, v in self.arriving(table, row, None).items() if n in columns}
            database.execute(f"DELETE FROM {table.name} WHERE rowid = ?", [rowid])
            if rowid is None:
                appended.add(row[table.owner])
            insert(database, table.name, values | {"rowid": rowid if is_in_order else None})


def _key(table: Table, row: Row) -> tuple[Any, ...]:
    return (table.name, row[table.owner], *map(row.get, table.key))
