"""Leave out the logins that an agent keeps in database tables, and carry them over on a pull.

A manifest lists each such table that had rows as `DATABASE#TABLE`. It always lists the database's
free space, which can hold earlier logins, so that entry also records how the database was hashed.
"""

import os
import sqlite3
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from shutil import copyfileobj
from typing import BinaryIO, NamedTuple

from manifests.base.errors import UnavailableError
from manifests.base.findings import finding
from manifests.contract.agent import Agent
from manifests.contract.folds import Recall
from manifests.contract.view import FileMovedError
from manifests.model.manifest import DatabaseState, Header, LeftOut
from manifests.model.paths import sidecar_owner
from manifests.sqlite.blanking import Blanks, find_blanks, with_credential_tables
from manifests.sqlite.header import content_hash
from manifests.sqlite.health import column_names, examine, quoted, table_names
from manifests.sqlite.image import DatabaseImage, Stream
from manifests.sqlite.structure.pages import Pages
from manifests.system.files import BLOCK_SIZE
from manifests.system.scratch import Scratch


class LoginsStuckError(Exception):
    """A database is too damaged for its logins to be told from the rest."""

    def __init__(self, state: DatabaseState) -> None:
        self.state = state


def _free_space(path: str) -> LeftOut:
    return LeftOut(path=f"{path}#free-space", reason="login")


def is_without_logins(header: Header, path: str) -> bool:
    return _free_space(path) in header.left_out


class LoginPolicy(NamedTuple):
    """What one capture does with the databases that hold logins."""

    agent: Agent
    last: Header | None  # the directory's last manifest
    # None for a capture that is only compared. It follows `last`, or every database would differ.
    include: bool | None
    wanted: Container[str] = ()

    def tables_to_empty(self, path: str) -> Collection[str]:
        include = self._were_included(path) if self.include is None else self.include
        return () if include else self.agent.login_tables(path)

    def withholds(self, path: str) -> bool:
        """Whether to leave out a damaged database, or its sidecar, rather than take its logins."""
        owner = sidecar_owner(path) or path
        if owner in self.wanted or not self.tables_to_empty(owner):
            return False
        withheld = LeftOut(path=path, reason="login")
        return self.include is False or (self.last is not None and withheld in self.last.left_out)

    def trusts_cache(self, path: str) -> bool:
        """A cached hash does not say whether it covers the logins, so keep only one kind."""
        if not self.agent.login_tables(path):
            return True
        return bool(self.tables_to_empty(path)) and not self._were_included(path)

    def _were_included(self, path: str) -> bool:
        last = self.last
        if last is None or path not in last.databases or is_without_logins(last, path):
            return False
        return LeftOut(path=path, reason="login") not in last.left_out


class WithoutLogins(DatabaseImage):
    """Another image, blanked as it is read. A copy is made only for SQLite to check the result."""

    def __init__(
        self, whole: DatabaseImage, tables: Collection[str], scratch: Scratch, recall: Recall | None
    ) -> None:
        super().__init__(whole.original, whole.original.file)
        self._whole, self._tables, self._scratch, self._recall = whole, tables, scratch, recall
        self._state: DatabaseState | None = None
        self._blanks: Blanks | None = None
        self._copy: Path | None = None
        self._is_released = False

    def left_out(self) -> list[LeftOut]:
        path = self.original.path
        with closing(self.connect()) as database:
            tables = with_credential_tables(self._tables, database)
            filled = [table for table in tables if _has_rows(database, table)]
        return [*(LeftOut(path=f"{path}#{t}", reason="login") for t in filled), _free_space(path)]

    def with_logins(self) -> DatabaseImage:
        return self._whole

    def open(self) -> BinaryIO:
        self.examine(deep=False, check=False)
        return self._copy.open("rb") if self._copy else self._stream()

    def connect(self) -> sqlite3.Connection:
        return self._whole.connect()

    def examine(self, *, deep: bool, check: bool = True) -> DatabaseState:
        """`check` is for the result. The state is the original's, whose page count only grows."""
        if self._state is None:
            state = self._whole.examine(deep=deep)  # only a sound database can be blanked
            if not _is_corrupt(state):
                self._blanks = self._find_blanks()
            if not self.is_still_valid():
                raise FileMovedError(self.original.path)
            if self._blanks is None:
                raise LoginsStuckError(state)
            if check:
                state = self._with_result_checked(state)
            if state.without_wal:
                with self._whole.open() as stream:
                    if state.without_wal == content_hash(stream):  # the WAL added nothing
                        state = state.model_copy(update={"without_wal": ""})
            self._state = state
        return self._state

    def as_file(self) -> Path:
        self.examine(deep=False)
        return self._copy or self._write_copy()

    def is_cacheable(self) -> bool:
        return self._whole.is_cacheable()

    def is_still_valid(self) -> bool:
        return self._whole.is_still_valid()

    def release(self) -> None:
        self._is_released = True

    def _find_blanks(self) -> Blanks | None:
        recall, whole = self._recall, self._whole
        with closing(self.connect()) as database, whole.open() as source:
            pages = partial(recall.pages, whole, source) if recall else partial(Pages, source)
            return _blanks_of(self._tables, database, pages)

    def _stream(self) -> BinaryIO:
        if (blanks := self._blanks) is None:
            raise FileMovedError(self.original.path)

        def read_at(length: int, offset: int) -> bytes:
            with self._whole.open() as source:
                data = blanks.read(source, length, offset)
            # A page read during a write could hold anything, so none of it may reach a store.
            # After the release, callers take only the chunks that match their hashes.
            if not (self._is_released or self.is_still_valid()):
                raise FileMovedError(self.original.path)
            return data

        return Stream(read_at, blanks.size)

    def _write_copy(self) -> Path:
        with self._stream() as source:
            copy = self._scratch.new_file(source.seek(0, os.SEEK_END))
            source.seek(0)
            with copy.open("wb") as target:
                copyfileobj(source, target, BLOCK_SIZE)
        self._copy = copy
        return copy

    def _with_result_checked(self, state: DatabaseState) -> DatabaseState:
        try:
            copy = self._write_copy()
        except UnavailableError:
            message = "passed SQLite's check, but there was no room to repeat it without the logins"
            remedy = "Free space of its size there or in TMPDIR, or check it with a pull."
            path = self.original.path
            gap = finding("database-unchecked", message, path, severity="warns", remedy=remedy)
            return state.model_copy(update={"problem": state.problem or gap})
        if _is_corrupt(examine(copy, copy.name)):
            raise LoginsStuckError(state)
        return state


def _blanks_of(
    tables: Collection[str], database: sqlite3.Connection, pages: Callable[[], Pages]
) -> Blanks | None:
    """None if the database is too damaged."""
    try:
        with _listing_any_schema(database):
            return find_blanks(with_credential_tables(tables, database), database, pages())
    except (sqlite3.Error, ValueError):
        return None


@contextmanager
def _listing_any_schema(database: sqlite3.Connection) -> Iterator[None]:
    """Lets an old SQLite list a newer schema. The rules may use the same connection afterwards."""
    (before,) = database.execute("PRAGMA writable_schema").fetchone()
    database.execute("PRAGMA writable_schema=ON")
    try:
        yield
    finally:
        database.execute(f"PRAGMA writable_schema={before}")


def write_without_logins(
    tables: Collection[str], database: sqlite3.Connection, source: BinaryIO, target: Path
) -> bool:
    """False if the database is too damaged."""
    if (blanks := _blanks_of(tables, database, partial(Pages, source))) is None:
        return False
    with target.open("wb") as file:
        blanks.write(source, file)
    return not _is_corrupt(examine(target, target.name))


def _is_corrupt(state: DatabaseState) -> bool:
    return state.problem is not None and state.problem.code == "database-corrupt"


def _has_rows(database: sqlite3.Connection, table: str) -> bool:
    try:
        return bool(database.execute(f"SELECT 1 FROM {quoted(table)} LIMIT 1").fetchone())
    except sqlite3.Error:  # each version of an agent has only some of the tables
        return False


Logins = dict[str, list[dict[str, object]]]  # each table's rows


def read_logins(database: sqlite3.Connection, tables: Collection[str]) -> Logins:
    logins, tables = {}, with_credential_tables(tables, database)
    for table in (table for table in tables if _has_rows(database, table)):
        rows = database.execute(f"SELECT * FROM {quoted(table)}")
        names = [column[0] for column in rows.description]
        logins[table] = [dict(zip(names, row, strict=True)) for row in rows]
    return logins


def add_logins(database: sqlite3.Connection, logins: Logins) -> None:
    """Rows that are there already stay. Raises sqlite3.Error if the others do not fit."""
    present = [table.lower() for table in table_names(database)]
    for table, rows in logins.items():
        if table not in present:
            raise sqlite3.OperationalError(f"it has no table {table}")
        names = sorted(column_names(database, table) & rows[0].keys())
        columns, marks = ", ".join(map(quoted, names)), ", ".join("?" * len(names))
        insert = f"INSERT INTO {quoted(table)} ({columns}) VALUES ({marks}) ON CONFLICT DO NOTHING"
        database.executemany(insert, ([row[name] for name in names] for row in rows))
