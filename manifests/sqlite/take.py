"""Take a database in two steps: `pin` fixes its content quickly, and `take` does the slow rest.

Never call this from the agent's process: closing any descriptor of a file drops all
the POSIX locks that the process holds on it.
"""

import os
import shutil
import sqlite3
import stat
import struct
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from manifests.base.errors import UnavailableError
from manifests.base.findings import finding
from manifests.model.manifest import DatabaseState
from manifests.sqlite import locks
from manifests.sqlite.header import (
    HEADER_SIZE,
    SCHEMA_COOKIE_OFFSET,
    VERSION_OFFSET,
    DatabaseHeader,
)
from manifests.sqlite.health import raise_if_disk_error, uri
from manifests.sqlite.image import Copied, DatabaseImage, InPlace, Original, Recovered, Unusable
from manifests.sqlite.recovery import recover
from manifests.sqlite.wal import WalIndex, read_index
from manifests.system.disk import opened
from manifests.system.scan import FileStat, stat_of
from manifests.system.scratch import Scratch

_TIMEOUT_SECONDS = 30.0
# A lock held this long means exclusive locking mode, so copy without waiting for a read lock.
_LOCK_WAIT_SECONDS = 1.0
_COPY_BLOCK = 2**20
_BACKUP_STEP_PAGES = 4096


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
    path: str, source: Path, scratch: Scratch, at_instant: Callable[[], None], *, copy: bool
) -> Pinned:
    """Calls `at_instant` at the moment whose commits the result holds. `copy` rules out InPlace."""
    started = time.monotonic()
    while (waited := time.monotonic() - started) < _TIMEOUT_SECONDS:
        file_stat = FileStat.of(source.lstat())
        original = Original(path, source, file_stat, live=locks.lock_holder(source) is not None)
        if not (copy or original.live or file_stat.is_fresh() or _logs(source)):
            at_instant()
            return InPlace(original, source, read_index(source))
        if pinned := _try_to_copy(original, scratch, at_instant, waited > _LOCK_WAIT_SECONDS):
            return pinned
        time.sleep(0.003)
    raise UnavailableError(
        f"{source} stayed locked and kept changing for {_TIMEOUT_SECONDS:.0f} s",
        "Pause or stop the program that writes it, then run the command again.",
    )


def _try_to_copy(
    original: Original, scratch: Scratch, at_instant: Callable[[], None], lock_optional: bool
) -> Pinned | None:
    """None means that a writer was in the way, and the caller should try again."""
    source = original.file
    with opened(source, os.O_NOFOLLOW) as descriptor:
        locked = locks.take_read_lock(descriptor)
        if not (locked or lock_optional):
            return None
        if locked and locks.wal_user(source) is not None:
            return _back_up(original, descriptor, scratch.new_file(), at_instant)
        uses_wal = DatabaseHeader.parse(os.pread(descriptor, HEADER_SIZE, 0)).uses_wal
        if locked and not uses_wal and "-wal" not in _logs(source):
            at_instant()
            return _copy(original, descriptor, scratch.new_file())
        if pinned := _copy_if_unchanged(original, descriptor, scratch.new_file(), at_instant):
            return pinned
        # A writer opened it meanwhile. Our lock kept its sidecars, so the backup creates none.
        if locked and all(os.path.exists(f"{source}{end}") for end in ("-wal", "-shm")):
            return _back_up(original, descriptor, scratch.new_file(), at_instant)
        return None


def _logs(source: Path) -> dict[str, FileStat]:
    """The WAL and the rollback journal, if they exist and are not empty."""
    stats = {end: stat_of(f"{source}{end}") for end in ("-wal", "-journal")}
    return {end: log for end, log in stats.items() if log and log.size and stat.S_ISREG(log.mode)}


def _copy_if_unchanged(
    original: Original, descriptor: int, target: Path, at_instant: Callable[[], None]
) -> Pinned | None:
    def stats() -> list[FileStat]:
        return [FileStat.of(os.fstat(descriptor)), *_logs(original.file).values()]

    def is_unchanged() -> bool:
        return stats() == before and locks.wal_user(original.file) is None

    before = stats()
    unsettled_ns = max(file_stat.settled_at_ns for file_stat in before) - time.time_ns()
    time.sleep(min(max(unsettled_ns / 1e9, 0), 2))
    if not is_unchanged():
        return None
    at_instant()
    pinned = _copy(original, descriptor, target)
    if is_unchanged():
        return pinned
    for end in ("", "-wal", "-journal"):
        Path(f"{target}{end}").unlink(missing_ok=True)
    return None


def _copy(original: Original, descriptor: int, target: Path) -> Pinned:
    source, original = original.file, original._replace(file_stat=FileStat.of(os.fstat(descriptor)))
    with open(descriptor, "rb", closefd=False) as file, target.open("wb") as duplicate:
        shutil.copyfileobj(file, duplicate, _COPY_BLOCK)
    logs = _logs(source)
    for end in logs:
        with suppress(FileNotFoundError):  # a writer rolled back and deleted its journal
            shutil.copyfile(f"{source}{end}", f"{target}{end}")
    return (_Unrecovered if logs else Copied)(original, target, read_index(source))


def _back_up(
    original: Original, descriptor: int, target: Path, at_instant: Callable[[], None]
) -> Pinned | None:
    source = original.file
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
