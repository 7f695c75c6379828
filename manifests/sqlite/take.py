"""Take a database in two steps: `pin` fixes its content quickly, and `take` does the slow rest.

Never call this from the agent's process: closing any descriptor of a file drops all
the POSIX locks that the process holds on it.
"""

import os
import sqlite3
import struct
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from manifests.base.errors import UnavailableError
from manifests.base.findings import finding
from manifests.model.manifest import DatabaseState
from manifests.sqlite import locks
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
    InPlace,
    Original,
    Recovered,
    Unconfirmed,
    Unusable,
)
from manifests.sqlite.recovery import recover
from manifests.sqlite.wal import WalIndex, read_index
from manifests.system.disk import opened
from manifests.system.scan import FileStat
from manifests.system.scratch import Scratch

PATIENCE_SECONDS = 30.0
# A lock held this long means exclusive locking mode, so copy without waiting for it to end.
_LOCK_WAIT_SECONDS = 0.5
# A read lock stops every commit in rollback-journal mode, and a writer may not wait long.
_LONGEST_LOCK_SECONDS = 0.02
# Nothing larger can be compared in that time, so it is never locked.
_LARGEST_LOCKED = 64 * 2**20
_LOCKED_AT_ONCE = 2**20
_BACKUP_STEP_PAGES = 4096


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
    copy: bool,
    patience: float = PATIENCE_SECONDS,
) -> Pinned:
    """Calls `at_instant` at the moment whose commits the result holds. `copy` rules out InPlace."""
    started, waited, draft = time.monotonic(), 0.0, Draft(source, scratch)
    while True:
        file_stat = FileStat.of(source.lstat())
        original = Original(path, source, file_stat, live=locks.lock_holder(source) is not None)
        if not (copy or original.live or file_stat.is_fresh() or logs_of(source)):
            draft.clear()
            at_instant()
            return InPlace(original, source, read_index(source))
        if pinned := _try_to_copy(original, draft, at_instant, waited > _LOCK_WAIT_SECONDS):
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


def _try_to_copy(
    original: Original, draft: Draft, at_instant: Callable[[], None], lock_optional: bool
) -> Pinned | None:
    """None means that a writer was in the way, and the caller should try again."""
    source = original.file
    with opened(source, os.O_NOFOLLOW) as descriptor:
        if not _uses_wal(source, descriptor):
            return _copy_between_commits(original, descriptor, draft, at_instant, lock_optional)
        locked = locks.take_read_lock(descriptor)
        if not (locked or lock_optional) or not _uses_wal(source, descriptor):
            return None
        if locked and locks.wal_user(source) is not None:
            return _back_up(original, descriptor, draft, at_instant)
        if pinned := _copy_if_unchanged(original, descriptor, draft, at_instant):
            return pinned
        # A writer opened it meanwhile. Our lock kept its sidecars, so the backup creates none.
        if locked and all(os.path.exists(f"{source}{end}") for end in ("-wal", "-shm")):
            return _back_up(original, descriptor, draft, at_instant)
        return None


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
    if not (original.file_stat.is_fresh() and size <= _LOCKED_AT_ONCE):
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
    unsettled_ns = max(file_stat.settled_at_ns for file_stat in before) - time.time_ns()
    time.sleep(min(max(unsettled_ns / 1e9, 0), 2))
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
    draft.clear()
    source, target = original.file, draft.file
    original = original._replace(file_stat=FileStat.of(source.lstat()), live=True)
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
