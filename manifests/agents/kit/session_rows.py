"""Move one session's rows out of a database that many sessions share, and into another."""

import os
import re
import sqlite3
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from blake3 import blake3

from manifests.agents.kit.json_values import as_count
from manifests.agents.kit.sessions import top_sessions
from manifests.base.errors import ConflictError, NotFoundError, NotResumableError
from manifests.base.text import as_fact
from manifests.contract.transfer import MergeOutcome
from manifests.sqlite.health import (
    column_names,
    raise_if_disk_error,
    uri,
)
from manifests.sqlite.live import read_consistently
from manifests.sqlite.locks import lock_holder
from manifests.sqlite.rows import (
    Database,
    Row,
    Table,
    insert,
    new_database,
    rowids_of,
    rows_at,
    rows_of,
)
from manifests.system.disk import flush_path, make_folders
from manifests.system.processes import Writer, arguments_of, started_at, writers_under
from manifests.system.scan import FINE_TICK_NS
from manifests.system.scratch import Scratch

Answer = TypeVar("Answer")
_LOCK_WAIT_SECONDS = 10
_CLOCK_SLACK_SECONDS = 2


class Layout(NamedTuple):
    sessions: Table
    parent: str  # the column in which a sub-agent names its session
    history: tuple[Table, ...]  # compared, to tell which copy of a session went on
    state: tuple[Table, ...]  # replaced together with the history
    created: tuple[str, int]  # the column with a session's first time, and its units per second

    @property
    def tables(self) -> tuple[Table, ...]:
        return (self.sessions, *self.history, *self.state)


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
        message, remedy = f"{file} cannot be used: {error}", "Run `runsync check` on its folder."
        if code == sqlite3.SQLITE_CONSTRAINT:
            message = f"the session's rows do not fit {file}: {error}"
            remedy = "Start the same release of the agent on both machines, and export it again."
        raise NotResumableError(message, remedy) from error


def read_if_there(file: Path, read: Callable[[Database], Answer]) -> Answer | None:
    """A view in place of a table is an error, because its query might never end."""

    def read_tables(database: Database) -> Answer:
        database.set_authorizer(lambda *about: sqlite3.SQLITE_DENY if about[4] else 0)
        return read(database)

    with explained(file):
        return read_consistently(file, read_tables) if os.path.lexists(file) else None


def versions_of(rows: Iterable[tuple[Any, ...]]) -> dict[str, str]:
    """Each row has an id, a parent, a time, and then whatever else changes with the session."""
    listed = [row for row in rows if isinstance(row[0], str)]
    tops = top_sessions({row[0]: row[1] for row in listed})
    listed.sort(key=lambda row: as_count(row[2]), reverse=True)
    tokens = {row[0]: 0 for row in listed if row[1] is None}
    for row in (row for row in listed if row[0] in tops):
        tokens[tops[row[0]]] = zlib.crc32(ascii(row).encode(), tokens[tops[row[0]]])
    return {name: f"{token:x}" for name, token in tokens.items()}


def no_such_session(file: Path, session: str) -> NotFoundError:
    return NotFoundError(f"{file} has no session {session}", "List them with `runsync sessions`.")


class Step(NamedTuple):
    """A row of history, as far as two copies of it are compared."""

    content: bytes
    progress: int | None  # set while the agent is still writing the row, and rises as it does

    @classmethod
    def of(cls, content: object, progress: int | None = None) -> "Step":
        return cls(blake3(ascii(content).encode()).digest(16), progress)

    def is_in(self, other: "Step | None") -> bool:
        if other is None or other == self or self.progress is None:
            return other is not None and other.content == self.content
        is_later = other.progress is None or other.progress > self.progress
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
    notes: tuple[str, ...] = ()
    moves: bool = False  # the copy here is the same, but its project is missing

    @property
    def writes(self) -> bool:
        return self.moves or self.outcome in ("added", "extended", "forked")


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
    def arriving(self, table: Table, row: Row, here: Row | None, plan: Plan) -> Row | None:
        """The row to write; None leaves out one of `state`. `here` is the row that it replaces."""

    @abstractmethod
    def schema(self) -> list[str]:
        """Trusted statements for a home that has no database yet."""

    @abstractmethod
    def admit(self, database: Database, plan: Plan) -> None:
        """Raise if the plan must not be carried out. It writes nothing."""

    @abstractmethod
    def prepare(self, database: Database, scratch: Scratch, *, is_new: bool) -> None:
        """Write what the session's rows refer to."""

    def is_stranded(self, here: Row) -> bool:
        """Whether the session's row here names a project that is missing."""
        return False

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
            # Probing drops this process's own locks, so it cannot wait for the transaction.
            users = _users_of(file.resolve())
            self._refuse_if_open(plan, users)
            if dry_run:
                return plan
            make_folders(file.parent)
            with Scratch(file.parent) as scratch:  # entering removes what a killed import left
                if not plan.writes or (not exists and self._create(file, plan, scratch)):
                    return plan
                plan = self._update(file, scratch, users)
        # A reader would copy the whole database if it came within the clock tick of our change.
        time.sleep(FINE_TICK_NS / 1e9)
        return plan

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

    def _update(self, file: Path, scratch: Scratch, users: list[Writer]) -> Plan:
        address, wait = uri(file, "mode=rw"), _LOCK_WAIT_SECONDS
        database = sqlite3.connect(address, timeout=wait, uri=True, isolation_level=None)
        with closing(database):
            # With foreign keys on, replacing a session's row would delete all that refers to it.
            database.executescript(
                "PRAGMA foreign_keys=OFF; PRAGMA synchronous=FULL; PRAGMA fullfsync=ON;"
                "BEGIN IMMEDIATE"
            )
            if (plan := self._plan(database)).writes:  # the agent may have written meanwhile
                self._refuse_if_open(plan, users)
                self.prepare(database, scratch, is_new=False)
                self._write(database, plan)
                database.execute("COMMIT")
            return plan

    def _refuse_if_open(self, plan: Plan, users: list[Writer]) -> None:
        if not plan.writes or plan.here is None:
            return
        column, per_second = self.layout.created
        ours = [plan.names.get(each, each) for each in self.family]
        for user in users:
            if not _is_in_another_session(user.pid, ours, as_count(plan.here[column]) / per_second):
                message = f"the session {plan.session} may be open in {user}, which has {user.path}"
                raise ConflictError(message, "Stop that program, then import the session again.")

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
        return plan._replace(notes=self._unplaced(database)) if plan.writes else plan

    def _unplaced(self, database: Database) -> tuple[str, ...]:
        """Name the values that an older release's database has no column for."""
        lost: set[str] = set()
        for table in self.layout.tables:
            if absent := column_names(self.source, table.name) - column_names(database, table.name):
                rows = self._incoming(table, {})
                lost.update(f"{table.name}.{name}" for row in rows for name in absent if row[name])
        names = as_fact(", ".join(sorted(lost)))
        return (f"the database here is older, and has no place for {names}",) if lost else ()

    def _plan_as(self, database: Database, names: dict[str, str]) -> Plan | None:
        """None if these ids are taken, by other sessions or by a copy that went another way."""
        session = names.get(self.session, self.session)
        family = family_of(database, self.layout, session)
        here = top_row(database, self.layout, session)
        if here is None and rowids_of(database, self.layout.sessions, [session]):
            return None
        if any(self._is_taken(database, table, names, set(family)) for table in self.layout.tables):
            return None
        ours = self._history(lambda table: rows_of(database, table, family))
        outcome = relate(ours, self._history(lambda table: self._incoming(table, names)))
        if here is None and outcome in ("unchanged", "extended"):
            return Plan("forked" if names else "added", session, names, None)
        if here is None or outcome == "forked":
            return None
        moves = outcome == "unchanged" and self.is_stranded(here)
        return Plan(outcome, session, names, here, moves=moves)

    def _is_taken(
        self, database: Database, table: Table, names: Mapping[str, str], ours: set[str]
    ) -> bool:
        new = {names.get(each, each) for each in self.family} - ours
        # State without a session, such as a counter, was left by one that the user deleted.
        if table not in self.layout.state and rowids_of(database, table, new):
            return True
        ours = ours | new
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
                if arriving := self.arriving(table, row, old.get(_key(table, row)), plan):
                    insert(database, table.name, _only(columns, arriving))

    def _take_out(self, database: Database, table: Table, family: list[str]) -> dict[Any, Row]:
        old = {_key(table, row): row for row in rows_of(database, table, family)}
        for rowid in rowids_of(database, table, family):
            database.execute(f"DELETE FROM {table.name} WHERE rowid = ?", [rowid])
        return old

    def _write_history(
        self, database: Database, table: Table, family: list[str], plan: Plan
    ) -> None:
        """Rows keep their rowids, as the rules would take a gap among them for a lost message."""
        columns, appended = column_names(database, table.name), set()
        rows = rows_at(database, table.name, rowids_of(database, table, family))
        old = {_key(table, row): (rowid, self.step(table, row)) for rowid, row in rows}
        for row in self._incoming(table, plan.names):
            rowid, step = old.get(_key(table, row), (None, None))
            is_in_order = row[table.owner] not in appended
            if is_in_order and step == self.step(table, row):
                continue
            values = _only(columns, self.arriving(table, row, None, plan) or {})
            database.execute(f"DELETE FROM {table.name} WHERE rowid = ?", [rowid])
            if rowid is None:
                appended.add(row[table.owner])
            insert(database, table.name, values | {"rowid": rowid if is_in_order else None})


def _users_of(file: Path) -> list[Writer]:
    if (holder := lock_holder(file)) is None:
        return []
    pids = {holder, *(writer.pid for writer in writers_under(file))}
    return [Writer(pid, str(file)) for pid in sorted(pids)]


def _is_in_another_session(pid: int, family: list[str], created: float) -> bool:
    """Only the `run` command keeps to one session. A terminal or a server can open any."""
    words = arguments_of(pid)[1:] if pid > 0 else []
    line = " ".join(words)
    if words[:1] != ["run"] or any(each in line for each in family):
        return False
    if re.search(r" (?:--session|-s)[ =](?:ses_\w{26}|[0-9a-f-]{36})(?: |$)", line):
        return True
    started = started_at(pid)
    is_new = not re.search(r" (?:--session|--continue|-[a-zA-Z]*[scC])", line)
    return is_new and started is not None and created < started - _CLOCK_SLACK_SECONDS


def _only(columns: Collection[str], row: Row) -> Row:
    return {name: value for name, value in row.items() if name in columns}


def _key(table: Table, row: Row) -> tuple[Any, ...]:
    return (table.name, row[table.owner], *map(row.get, table.key))
