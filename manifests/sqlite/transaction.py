"""Read a live WAL database in place: its main file, overlaid with the WAL's committed frames.

Three facts from SQLite's `wal.c` and https://sqlite.org/walformat.html make that a committed state:

- A checkpoint writes to the main file only under an exclusive lock on read-mark 0. We share that
  lock, so the main file and the count of checkpointed frames stay as they are.
- The WAL restarts only once all its frames are checkpointed. We read only frames that are not, so
  either we need none, or they cannot be overwritten.
- Every commit changes the `-shm` header. If it is the same before and after a read transaction
  begins, it describes exactly that transaction's snapshot.

SQLite's own locks are lost as soon as this process closes any descriptor of the file, so each is
doubled by an open file description lock, which is not.
"""

import os
import sqlite3
import threading
import time
from bisect import bisect
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from shutil import copyfileobj
from typing import BinaryIO, NamedTuple

from manifests.model.manifest import DatabaseState
from manifests.sqlite import locks, wal
from manifests.sqlite.header import HEADER_SIZE, DatabaseHeader
from manifests.sqlite.health import connect_live, cut_short, examine_connected
from manifests.sqlite.image import DatabaseImage, Original, Stream
from manifests.sqlite.schema import load_readable_schema
from manifests.system.disk import opened
from manifests.system.files import BLOCK_SIZE, read_fully
from manifests.system.scan import FileStat, stat_of
from manifests.system.scratch import Scratch

WAL_GROWTH_LIMIT = 16 * 2**20
_TRIES_BETWEEN_COMMITS = 50
_CHECKPOINT_WAIT_SECONDS = 1.0


class _Descriptors(NamedTuple):
    main: int
    wal: int
    shm: int


class _Connection(sqlite3.Connection):
    """Outlives its borrowers, because a new connection would see later commits."""

    def close(self) -> None:
        pass


class _Session(NamedTuple):
    """The locks, and two connections whose transactions both see `commit`."""

    rules: _Connection
    checker: _Connection  # for another thread, and with its schema not yet loaded
    commit: wal.WalIndex
    end: Callable[[], None]


class _Pages:
    """Where each page of one committed state is."""

    def __init__(self, files: _Descriptors, session: _Session) -> None:
        self._files, self.page_size = files, _pragma(session.rules, "page_size")
        self.size = _pragma(session.rules, "page_count") * self.page_size
        # The start of each newer page in the database, and in the WAL.
        offsets = wal.page_offsets(files.wal, session.commit, self.page_size).items()
        self.in_wal = sorted(((number - 1) * self.page_size, at) for number, at in offsets)
        self.ignores_wal = False

    def bytes_lost(self, main_size: int) -> int:
        """Those in neither file. SQLite writes every page but the one that it takes locks on."""
        beyond = range(main_size - main_size % self.page_size, self.size, self.page_size)
        lost = set(beyond).difference((page for page, _ in self.in_wal), [locks.LOCK_PAGE_OFFSET])
        return sum(page + self.page_size - max(page, main_size) for page in lost)

    def read(self, length: int, offset: int) -> bytes:
        end, parts = min(offset + length, self.size), []
        first, last = (bisect(self.in_wal, (at, 0)) for at in (offset - self.page_size + 1, end))
        for page, at in () if self.ignores_wal or end <= offset else self.in_wal[first:last]:
            start, stop = max(page, offset), min(page + self.page_size, end)
            parts.append(_read_padded(self._files.main, start - offset, offset))
            parts.append(_read_padded(self._files.wal, stop - start, at + start - page))
            offset = stop
        return b"".join([*parts, _read_padded(self._files.main, end - offset, offset)])


class InTransaction(DatabaseImage):
    """The original and its WAL, held at one commit while the agent goes on writing."""

    holds_locks = True

    def __init__(
        self, original: Original, files: _Descriptors, session: _Session, scratch: Scratch
    ) -> None:
        super().__init__(original, original.file)
        self._files, self._session, self._scratch = files, session, scratch
        self._pages = _Pages(files, session)
        self._main_written = _written(files.main)
        self._was_settled = not original.file_stat.is_fresh()
        self._checking = threading.Lock()
        self._copy: Path | None = None
        self._is_held = self._is_connected = True

    def open(self) -> BinaryIO:
        return Stream(self._pages.read, self._pages.size)

    def connect(self) -> sqlite3.Connection:
        if not self._is_connected:
            raise sqlite3.OperationalError("the read transaction has ended")
        return self._session.rules

    def examine(self, *, deep: bool, check: bool = True) -> DatabaseState:
        header = DatabaseHeader.parse(self._pages.read(HEADER_SIZE, 0))
        with self._checking:
            checker, original = self._session.checker, self.original
            state = examine_connected(
                checker, header, original.file, original.path, deep=deep, check=check
            )
        size = self._pages.size
        lost = self._pages.bytes_lost(original.file_stat.size)
        return cut_short(state, original.path, size - lost, size) if lost else state

    def as_file(self) -> Path:
        if self._copy is None:
            copy = self._scratch.new_file(self._pages.size)
            with copy.open("wb") as target:
                copyfileobj(self.open(), target, BLOCK_SIZE)
            self._copy = copy
        return self._copy

    def is_still_valid(self) -> bool:
        # The file is checked too, for a filesystem whose locks do not stop every writer.
        is_held = self._is_held and self._session.rules.in_transaction
        return is_held and _written(self._files.main) == self._main_written

    def blocks_in_main(self, block_size: int) -> set[int]:
        """The numbers of the whole blocks whose bytes the main file's stat alone identifies."""
        pages, file_stat = self._pages, self.original.file_stat
        if not self._was_settled:
            return set()
        in_wal = {page // block_size for page, _ in pages.in_wal}
        return set(range(min(pages.size, file_stat.size) // block_size)) - in_wal

    def wal_growth(self) -> int:
        """The bytes that were committed since the pin, none of which can be checkpointed."""
        then, now = self._session.commit, wal.read_open_index(self._files.shm)
        frames = now.frames - then.frames * (now.salt == then.salt) if now else 0
        return frames * self._pages.page_size

    def is_checkpoint_running(self) -> bool:
        return locks.is_checkpointing(self._files.shm)

    def let_checkpoints_pass(self) -> None:
        """Give up the committed state, from any thread. Streams go on with the main file alone."""
        self._is_held, self._pages.ignores_wal = False, True
        locks.release_read_marks(self._files.shm)

    def release(self) -> None:
        if self._is_connected:
            self._is_held = self._is_connected = False
            # After an error or Ctrl-C, the check may still be running on its thread.
            while not self._checking.acquire(timeout=0.01):
                self._session.checker.interrupt()
            try:
                self._session.end()
            finally:
                self._checking.release()


def await_overdue_checkpoint(file: Path) -> None:
    """Holds that follow each other closely would otherwise add up to one that never ends.

    A writer checkpoints as it commits, so there is no use in waiting for one that has paused.
    """
    deadline = time.monotonic() + _CHECKPOINT_WAIT_SECONDS
    while (index := wal.read_index(file)) and time.monotonic() < deadline:
        log = stat_of(f"{file}-wal")
        is_written = log and time.time() - log.mtime_ns / 1e9 < _CHECKPOINT_WAIT_SECONDS
        backlog = (index.frames - index.checkpointed) * DatabaseHeader.read(file).page_size
        if not is_written or backlog <= WAL_GROWTH_LIMIT:
            return
        time.sleep(0.01)


def begin(
    original: Original, locked: int, scratch: Scratch, at_instant: Callable[[], None]
) -> InTransaction | None:
    """None if a writer was in the way. Raises sqlite3.Error, or `wal.MismatchError`.

    `locked` is a descriptor of the database with a read lock, which keeps both sidecars there.
    """
    with ExitStack() as cleanup:
        main = os.dup(locked)  # shares the lock
        cleanup.callback(os.close, main)
        names = [f"{original.file}{end}" for end in ("", "-wal", "-shm")]
        files = _Descriptors(main, *(cleanup.enter_context(opened(name)) for name in names[1:]))
        if (session := _start_session(original.file, files)) is None:
            return None
        cleanup.callback(session.end)
        at_instant()
        # SQLite opened the files by name, and they may have been replaced since we did.
        for name, descriptor in zip(names, files, strict=True):
            if (named := stat_of(name)) is None or named.inode != os.fstat(descriptor).st_ino:
                raise wal.MismatchError
        original = original._replace(file_stat=FileStat.of(os.fstat(main)))
        image = InTransaction(original, files, session, scratch)
        cleanup.callback(image.release)
        scratch.on_exit(cleanup.pop_all().close)
        return image


def _start_session(file: Path, files: _Descriptors) -> _Session | None:
    with ExitStack() as cleanup:
        # Last of all, or a writer in exclusive mode could outdate a `-shm` file that seems in use.
        cleanup.callback(locks.release_read_lock, files.main)
        cleanup.callback(locks.release_wal, files.shm)
        rules, checker = (connect_live(file, _Connection) for _ in range(2))
        for connection in (rules, checker):
            cleanup.callback(sqlite3.Connection.close, connection)
            _pragma(connection, "schema_version")  # opens the WAL, and recovers it if need be
        if not locks.hold_checkpoints(files.shm):
            return None
        for _ in range(_TRIES_BETWEEN_COMMITS):
            if index := _begin_together(files.shm, rules, checker):
                with suppress(sqlite3.Error, UnicodeError):  # as in `connect_immutable`
                    load_readable_schema(rules)
                return _Session(rules, checker, index, cleanup.pop_all().close)
        return None


def _begin_together(shm: int, *connections: sqlite3.Connection) -> wal.WalIndex | None:
    """The commit that all the new transactions see, unless another one came meanwhile."""
    for connection in connections:
        connection.rollback()
        connection.execute("BEGIN")
    index = wal.read_open_index(shm)
    for connection in connections:
        _pragma(connection, "schema_version")  # the first read fixes the snapshot
    return index if index == wal.read_open_index(shm) else None


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    with closing(connection.execute(f"PRAGMA {name}")) as answer:
        return int(answer.fetchone()[0])


def _read_padded(descriptor: int, length: int, offset: int) -> bytes:
    """As SQLite does, read zeros beyond the end of a file."""
    return read_fully(descriptor, length, offset).ljust(length, b"\0") if length > 0 else b""


def _written(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
