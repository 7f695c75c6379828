"""Fix a database's committed content at one instant.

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
from dataclasses import dataclass
from pathlib import Path

from manifests.base.errors import UnavailableError
from manifests.sqlite import locks
from manifests.sqlite.header import HEADER_SIZE, SCHEMA_COOKIE_OFFSET, DatabaseHeader
from manifests.sqlite.health import raise_if_disk_trouble, uri
from manifests.sqlite.wal import WalIndex, read_index
from manifests.system.scan import FileStat, stat_of
from manifests.system.scratch import Scratch

_PATIENCE_SECONDS = 30.0
# A lock held this long is exclusive locking mode, which never lets a reader in.
_LOCK_WAIT_SECONDS = 1.0
_COPY_BLOCK = 2**20
_BACKUP_STEP_PAGES = 4096


@dataclass(frozen=True)
class Pinned:
    file: Path
    file_stat: FileStat  # of the source
    live: bool = False
    in_place: bool = False  # `file` is the source: confirm afterwards that it did not change
    needs_recovery: bool = False  # `file` is a private copy with sidecars
    index: WalIndex | None = None
    unreadable: str = ""  # why SQLite refused a live source


def pin(source: Path, scratch: Scratch, at_instant: Callable[[], None], *, copy: bool) -> Pinned:
    """Calls `at_instant` at the moment whose commits the result holds."""
    started = time.monotonic()
    while (waited := time.monotonic() - started) < _PATIENCE_SECONDS:
        if pinned := _try_pin(source, scratch, at_instant, copy, waited > _LOCK_WAIT_SECONDS):
            return pinned
        time.sleep(0.003)
    raise UnavailableError(
        f"{source} stayed locked and kept changing for {_PATIENCE_SECONDS:.0f} s",
        "Pause or stop the program that writes it, then run the command again.",
    )


def _try_pin(
    source: Path, scratch: Scratch, at_instant: Callable[[], None], copy: bool, impatient: bool
) -> Pinned | None:
    file_stat = FileStat.of(source.lstat())
    live = locks.lock_holder(source) is not None
    if not (copy or live or file_stat.is_fresh() or _logs(source)):
        at_instant()
        return Pinned(source, file_stat, in_place=True, index=read_index(source))
    descriptor = os.open(source, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        locked = locks.take_read_lock(descriptor)
        if not (locked or impatient):
            return None
        if locked and locks.wal_user(source) is not None:
            return _back_up(source, scratch, at_instant)
        uses_wal = DatabaseHeader.parse(os.pread(descriptor, HEADER_SIZE, 0)).uses_wal
        if locked and not uses_wal and "-wal" not in _logs(source):
            at_instant()
            return _copy(source, descriptor, scratch.new_file(), live)
        if pinned := _copy_if_still(source, descriptor, scratch.new_file(), at_instant, live):
            return pinned
        # A writer came by. Our lock kept its sidecars there, so SQLite will not create any.
        if locked and all(os.path.exists(f"{source}{end}") for end in ("-wal", "-shm")):
            return _back_up(source, scratch, at_instant)
        return None
    finally:
        os.close(descriptor)


def _logs(source: Path) -> dict[str, FileStat]:
    """The sidecars that can hold pages."""
    stats = {end: stat_of(f"{source}{end}") for end in ("-wal", "-journal")}
    return {
        end: file_stat
        for end, file_stat in stats.items()
        if file_stat and file_stat.size and stat.S_ISREG(file_stat.mode)
    }


def _copy_if_still(
    source: Path, descriptor: int, target: Path, at_instant: Callable[[], None], live: bool
) -> Pinned | None:
    def stats() -> list[FileStat]:
        return [FileStat.of(os.fstat(descriptor)), *_logs(source).values()]

    def is_still() -> bool:
        return stats() == before and locks.wal_user(source) is None

    before = stats()
    unsettled_ns = max(file_stat.settled_at_ns for file_stat in before) - time.time_ns()
    time.sleep(min(max(unsettled_ns / 1e9, 0), 2))
    if not is_still():
        return None
    at_instant()
    pinned = _copy(source, descriptor, target, live)
    if is_still():
        return pinned
    for end in ("", "-wal", "-journal"):
        Path(f"{target}{end}").unlink(missing_ok=True)
    return None


def _copy(source: Path, descriptor: int, target: Path, live: bool) -> Pinned:
    file_stat = FileStat.of(os.fstat(descriptor))
    with open(descriptor, "rb", closefd=False) as original, target.open("wb") as duplicate:
        shutil.copyfileobj(original, duplicate, _COPY_BLOCK)
    logs = _logs(source)
    for end in logs:
        with suppress(FileNotFoundError):  # the journal of a writer that has given up since
            shutil.copyfile(f"{source}{end}", f"{target}{end}")
    return Pinned(target, file_stat, live, needs_recovery=bool(logs), index=read_index(source))


def _back_up(source: Path, scratch: Scratch, at_instant: Callable[[], None]) -> Pinned | None:
    target, file_stat = scratch.new_file(), FileStat.of(source.lstat())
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
            # The callback lets Ctrl-C in between steps.
            reader.backup(writer, pages=_BACKUP_STEP_PAGES, progress=lambda *_: None)
    except sqlite3.Error as error:
        target.unlink(missing_ok=True)
        raise_if_disk_trouble(error, target)
        if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return Pinned(source, file_stat, live=True, unreadable=str(error))
        return None
    with target.open("r+b") as file:  # a backup counts its own cookie, but setbacks need the real
        os.pwrite(file.fileno(), struct.pack(">i", cookie), SCHEMA_COOKIE_OFFSET)
    return Pinned(target, file_stat, live=True)
