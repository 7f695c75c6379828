"""Take a database in two steps: `pin` fixes its content quickly, and `take` does the slow rest.

Never call this from the agent's process: closing any descriptor of a file drops all
the POSIX locks that the process holds on it.
"""

import os
import sqlite3
import struct
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from manifests.base.errors import UnavailableError
from manifests.base.findings import finding
from manifests.model.manifest import DatabaseState
from manifests.sqlite import locks, transaction, wal
from manifests.sqlite.draft import Draft, logs_of
from manifests.sqlite.header import (
    HEADER_SIZE,
    SCHEMA_COOKIE_OFFSET,
    VERSION_OFFSET,
    DatabaseHeader,
)
from manifests.sqlite.health import raise_if_disk_error, uri
from manifests.sqlite.image import (
    Copied,
    DatabaseImage,
    Guarded,
    InPlace,
    Original,
    Recovered,
    Unconfirmed,
    Unusable,
)
from manifests.sqlite.recovery import recover
from manifests.sqlite.wal import WalIndex, read_index
from manifests.system.disk import opened
from manifests.system.scan import FileStat, stat_of
from manifests.system.scratch import Scratch

PATIENCE_SECONDS = 30.0
# A lock held this long means exclusive locking mode, so copy without waiting for it to end.
_LOCK_WAIT_SECONDS = 0.5
# A read lock stops every commit in rollback-journal mode, and a writer may not wait long.
_LONGEST_LOCK_SECONDS = 0.02
# Nothing larger can be compared in that time, so it is never locked.
_LARGEST_LOCKED = 64 * 2**20
_SMALL = 2**20  # copied in less time than it takes to wait for a pause
_BACKUP_STEP_PAGES = 4096
_LARGEST_REJOINED_WAL = 32 * 2**20  # beyond it, checking a WAL in Python is slower than a copy


class Leeway(NamedTuple):
    """The ways of sparing a copy that a caller allows."""

    unlocked: bool = True  # read a closed database in place, and fail if a writer comes
    hold: bool = False  # keep locks on a WAL database until its image is released
    rejoin: bool = False  # with `hold`: open a WAL that nobody has open, which rebuilds its -shm
    after_another: bool = False  # the last hold may have ended only a moment ago


class DatabaseBusyError(UnavailableError):
    """A writer never paused for long enough."""


class _Unrecovered(NamedTuple):
    """A private copy, with copies of the WAL or journal that still have to be applied to it."""

    original: Original
    file: Path
    wal_index: WalIndex | None


Pinned = DatabaseImage | _Unrecovered | Unusable


def take(pinned: Pinned, *, deep: bool) -> DatabaseImage | Unusable:
    if not isinstance(pinned, _Unrecovered):
        return pinned
    state, extent = recover(pinned.file, pinned.original.path, pinned.wal_index, deep=deep)
    if state.problem and state.problem.severity == "blocks":
        return Unusable(pinned.original, state)
    return Recovered(pinned.original, pinned.file, state, extent)


def pin(
    path: str,
    source: Path,
    scratch: Scratch,
    at_instant: Callable[[], None],
    *,
    leeway: Leeway,
    patience: float = PATIENCE_SECONDS,
) -> Pinned:
    """Calls `at_instant` at the moment whose commits the result holds, until `scratch` ends."""
    if leeway.after_another:
        transaction.await_overdue_checkpoint(source)
    if leeway.unlocked:
        _let_settle(source)
    started, waited, draft = time.monotonic(), 0.0, Draft(source, scratch)
    while True:
        file_stat, holder = FileStat.of(source.lstat()), locks.lock_holder(source)
        original = Original(path, source, file_stat, holder is not None, holder)
        if leeway.unlocked and not (original.live or file_stat.is_fresh() or logs_of(source)):
            draft.clear()
            at_instant()
            return InPlace(original, source, read_index(source))
        # A writer may never leave time for a transaction to begin, but a backup needs no pause.
        if not locks.CAN_HOLD or waited > patience / 4:
            leeway = leeway._replace(hold=False)
        lock_optional = waited > _LOCK_WAIT_SECONDS
        if pinned := _try_to_pin(original, draft, at_instant, leeway, lock_optional):
            return pinned
        if waited > patience:
            break
        time.sleep(0.003)
        waited = time.monotonic() - started
    draft.clear()
    raise DatabaseBusyError(
        f"{source} kept changing for {patience:.0f} s, and cannot be copied while it does",
        "Pause the program that writes it, or have it use WAL mode without an exclusive lock. "
        "If a resume does not need the file, leave it out with --exclude.",
    )


def _let_settle(source: Path) -> None:
    """For a large database that was just closed, a tick of the clock costs less than a copy."""
    file_stat = FileStat.of(source.lstat())
    if file_stat.size > _SMALL and file_stat.is_fresh() and not logs_of(source):
        _wait_until_settled([file_stat])


def _wait_until_settled(stats: list[FileStat]) -> None:
    unsettled_ns = max(file_stat.settled_at_ns for file_stat in stats) - time.time_ns()
    time.sleep(min(max(unsettled_ns / 1e9, 0), 2))


def _try_to_pin(
    original: Original,
    draft: Draft,
    at_instant: Callable[[], None],
    leeway: Leeway,
    lock_optional: bool,
) -> Pinned | None:
    """None means that a writer was in the way, and the caller should try again."""
    source = original.file
    with opened(source, os.O_NOFOLLOW) as descriptor:
        if not _uses_wal(source, descriptor):
            return _copy_between_commits(original, descriptor, draft, at_instant, lock_optional)
        locked = locks.take_read_lock(descriptor)
        if not (locked or lock_optional) or not _uses_wal(source, descriptor):
            return None
        may_hold = locked and leeway.hold
        if locked and locks.wal_user(source) is not None:
            return _join(_in_use(original), descriptor, draft, at_instant, may_hold)
        if may_hold and leeway.rejoin and _has_intact_wal(source):
            return _join(original, descriptor, draft, at_instant, may_hold)
        if may_hold and original.file_stat.size > _SMALL and not logs_of(source):
            pinned: Pinned | None = _guard(original, descriptor, draft.scratch, at_instant)
        else:
            pinned = _copy_if_unchanged(original, descriptor, draft, at_instant)
        # A writer opened it meanwhile. Our lock kept its sidecars, so SQLite creates none.
        if not pinned and locked and all(os.path.exists(f"{source}{e}") for e in ("-wal", "-shm")):
            return _join(_in_use(original), descriptor, draft, at_instant, may_hold)
        return pinned


def _in_use(original: Original) -> Original:
    return original._replace(live=True, holder=original.holder or locks.lock_holder(original.file))


def _join(
    original: Original, descriptor: int, draft: Draft, at_instant: Callable[[], None], hold: bool
) -> Pinned | None:
    """Become one of the database's readers."""
    draft.clear()
    if hold:
        # The backup reports what is wrong with the database, if anything is.
        with suppress(sqlite3.Error, UnicodeError, wal.MismatchError, FileNotFoundError):
            return transaction.begin(original, descriptor, draft.scratch, at_instant)
        if not locks.take_read_lock(descriptor):
            return None
    return _back_up(original, descriptor, draft, at_instant)


def _has_intact_wal(source: Path) -> bool:
    """Whether a recovery would find every commit, so that no evidence is lost with the -shm."""
    logs, index = logs_of(source), read_index(source)
    if logs.keys() != {"-wal"} or logs["-wal"].size > _LARGEST_REJOINED_WAL or index is None:
        return False
    with opened(f"{source}-wal") as log:
        return os.access(f"{source}-shm", os.W_OK) and wal.is_intact(log, index)


def _guard(
    original: Original, descriptor: int, scratch: Scratch, at_instant: Callable[[], None]
) -> Guarded | None:
    source, file_stat = original.file, FileStat.of(os.fstat(descriptor))
    _wait_until_settled([file_stat])
    index = read_index(source)
    at_instant()
    if logs_of(source) or locks.wal_user(source) is not None or stat_of(source) != file_stat:
        return None
    image = Guarded(original._replace(file_stat=file_stat), index, descriptor)
    scratch.on_exit(image.release)
    return image


def _uses_wal(source: Path, descriptor: int) -> bool:
    header = DatabaseHeader.parse(os.pread(descriptor, HEADER_SIZE, 0))
    return header.uses_wal or "-wal" in logs_of(source)


def _copy_between_commits(
    original: Original,
    descriptor: int,
    draft: Draft,
    at_instant: Callable[[], None],
    lock_optional: bool,
) -> Pinned | None:
    """For rollback-journal mode: without a lock if the writer pauses, or else with a brief one."""
    size = original.file_stat.size
    if not (original.file_stat.is_fresh() and size <= _SMALL):
        pinned = _copy_if_unchanged(original, descriptor, draft, at_instant, lock_optional)
        if pinned or size > _LARGEST_LOCKED:
            return pinned
    draft.update(descriptor)
    if not locks.take_read_lock(descriptor):
        if lock_optional:
            return _copy_if_unchanged(original, descriptor, draft, at_instant)
        return None
    deadline = time.monotonic() + _LONGEST_LOCK_SECONDS
    try:
        at_instant()
        if not _uses_wal(original.file, descriptor) and draft.update(descriptor, deadline):
            return _pinned(original, FileStat.of(os.fstat(descriptor)), draft)
    finally:
        locks.release_read_lock(descriptor)
    time.sleep(5 * _LONGEST_LOCK_SECONDS)  # or the writer's next try could meet the next lock
    return None


def _copy_if_unchanged(
    original: Original,
    descriptor: int,
    draft: Draft,
    at_instant: Callable[[], None],
    lock_optional: bool = True,
) -> Pinned | None:
    def stats() -> list[FileStat]:
        return [FileStat.of(os.fstat(descriptor)), *logs_of(original.file).values()]

    def is_unchanged() -> bool:
        return stats() == before and locks.wal_user(original.file) is None

    before = stats()
    _wait_until_settled(before)
    # A writer that has paused halfway through a commit still holds its exclusive lock.
    is_exclusive = locks.is_exclusive(descriptor)
    if (is_exclusive and not lock_optional) or not is_unchanged():
        return None
    at_instant()
    draft.update(descriptor)
    may_be_torn = is_exclusive and not _keeps_log(original.file, descriptor)
    if not is_unchanged():
        return None
    if may_be_torn:
        return Unconfirmed(original._replace(file_stat=before[0]), draft.file)
    return _pinned(original, before[0], draft)


def _keeps_log(source: Path, descriptor: int) -> bool:
    """False in the journal modes MEMORY and OFF, and before a transaction's first write."""
    return _uses_wal(source, descriptor) or os.path.exists(f"{source}-journal")


def _pinned(original: Original, file_stat: FileStat, draft: Draft) -> Pinned:
    kind = _Unrecovered if draft.has_logs else Copied
    return kind(original._replace(file_stat=file_stat), draft.file, read_index(original.file))


def _back_up(
    original: Original, descriptor: int, draft: Draft, at_instant: Callable[[], None]
) -> Pinned | None:
    source, target = original.file, draft.file
    original = original._replace(file_stat=FileStat.of(source.lstat()))
    try:
        with (
            closing(sqlite3.connect(uri(source, "mode=ro"), uri=True, timeout=2)) as reader,
            closing(sqlite3.connect(uri(target, "mode=rwc"), uri=True)) as writer,
        ):
            writer.executescript("PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF")
            # Outside a read transaction, every commit would restart the backup.
            reader.execute("BEGIN")
            (cookie,) = reader.execute("PRAGMA schema_version").fetchone()
            at_instant()
            # Python handles Ctrl-C only in the callback, which runs between steps.
            reader.backup(writer, pages=_BACKUP_STEP_PAGES, progress=lambda *_: None)
    except sqlite3.Error as error:
        target.unlink(missing_ok=True)
        raise_if_disk_error(error, target)
        if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            problem = finding("database-corrupt", f"cannot be read: {error}", original.path)
            return Unusable(original, DatabaseState(problem=problem))
        return None
    # The backup has its own schema cookie. Restore the source's, which rollback detection compares.
    with target.open("r+b") as file:
        os.pwrite(file.fileno(), struct.pack(">i", cookie), SCHEMA_COOKIE_OFFSET)
        # Likewise the writer's version, which explains a schema that this SQLite cannot parse.
        os.pwrite(file.fileno(), os.pread(descriptor, 4, VERSION_OFFSET), VERSION_OFFSET)
    return Copied(original, target)
