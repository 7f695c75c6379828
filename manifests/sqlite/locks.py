"""SQLite's POSIX locks, probed and taken from outside SQLite."""

import fcntl
import os
import struct
import sys
from contextlib import suppress
from pathlib import Path

from manifests.system.disk import opened

LOCK_PAGE_OFFSET = 2**30
# The (offset, length) of the bytes that SQLite locks, in the database and in its -shm file.
_PENDING = (LOCK_PAGE_OFFSET, 1)
_SHARED = (LOCK_PAGE_OFFSET + 2, 510)
_ANY = (LOCK_PAGE_OFFSET, 512)
_WRITE_INTENT = (LOCK_PAGE_OFFSET, 2)
_SHM_OPEN = (128, 1)
_SHM_WRITE = (120, 1)
_SHM_CHECKPOINT = (121, 1)
_SHM_READ_MARK_0 = (123, 1)
_SHM_READ_MARKS = (123, 5)

# An open file description lock survives when other descriptors are closed. macOS lacks them.
_SET = getattr(fcntl, "F_OFD_SETLK", fcntl.F_SETLK)
CAN_HOLD = _SET != fcntl.F_SETLK


def _lock_call(descriptor: int, call: int, kind: int, span: tuple[int, int]) -> tuple[int, int]:
    """Returns the (kind, pid) that the kernel wrote back."""
    if sys.platform == "darwin":
        reply = fcntl.fcntl(descriptor, call, struct.pack("qqihh", *span, 0, kind, os.SEEK_SET))
        _, _, pid, kind, _ = struct.unpack("qqihh", reply)
    else:
        reply = fcntl.fcntl(descriptor, call, struct.pack("hhqqi4x", kind, os.SEEK_SET, *span, 0))
        kind, _, _, _, pid = struct.unpack("hhqqi4x", reply)
    return kind, pid


def _holder(path: Path | str, span: tuple[int, int]) -> int | None:
    """None also if the file is missing, or its filesystem has no locks."""
    with suppress(FileNotFoundError), opened(path, os.O_NONBLOCK) as descriptor, suppress(OSError):
        kind, pid = _lock_call(descriptor, fcntl.F_GETLK, fcntl.F_WRLCK, span)
        return None if kind == fcntl.F_UNLCK else pid
    return None


def wal_user(database: Path) -> int | None:
    """The pid of a process that has the database open in WAL mode."""
    return _holder(f"{database}-shm", _SHM_OPEN)


def lock_holder(database: Path) -> int | None:
    """The pid of a process that holds any of SQLite's locks on the database."""
    pid = wal_user(database)
    if pid is None:
        pid = _holder(database, _ANY)
    return None if pid == -1 else pid  # -1 is another runsync's read lock


def write_lock_holder(database: Path) -> int | None:
    pid = _holder(f"{database}-shm", _SHM_WRITE)
    return _holder(database, _WRITE_INTENT) if pid is None else pid


def take_read_lock(descriptor: int) -> bool:
    """Hold SQLite's SHARED lock until `descriptor` is closed.

    A rollback-mode file then cannot change, and a WAL cannot be deleted, so every writer leaves
    evidence that the caller can check for.
    """
    try:
        _lock_call(descriptor, _SET, fcntl.F_RDLCK, _PENDING)
        try:
            _lock_call(descriptor, _SET, fcntl.F_RDLCK, _SHARED)
        finally:
            _lock_call(descriptor, _SET, fcntl.F_UNLCK, _PENDING)
    except OSError:
        return False
    return True


def release_read_lock(descriptor: int) -> None:
    _lock_call(descriptor, _SET, fcntl.F_UNLCK, _SHARED)


def hold_checkpoints(shm: int) -> bool:
    """Keep the `-shm` file in use, and every checkpoint from writing. False while one is."""
    try:
        _lock_call(shm, _SET, fcntl.F_RDLCK, _SHM_OPEN)
        _lock_call(shm, _SET, fcntl.F_RDLCK, _SHM_READ_MARK_0)
    except OSError:
        return False
    return True


def release_read_marks(shm: int) -> None:
    """Those of this process's SQLite too, whose connections may be busy on other threads."""
    for call in (_SET, fcntl.F_SETLK):
        _lock_call(shm, call, fcntl.F_UNLCK, _SHM_READ_MARKS)


def release_wal(shm: int) -> None:
    for span in (_SHM_READ_MARK_0, _SHM_OPEN):
        _lock_call(shm, _SET, fcntl.F_UNLCK, span)


def is_checkpointing(shm: int) -> bool:
    return _lock_call(shm, fcntl.F_GETLK, fcntl.F_RDLCK, _SHM_CHECKPOINT)[0] != fcntl.F_UNLCK


def is_exclusive(descriptor: int) -> bool:
    """Whether another process holds SQLite's EXCLUSIVE lock. Asking takes no lock."""
    with suppress(OSError):
        return _lock_call(descriptor, fcntl.F_GETLK, fcntl.F_RDLCK, _SHARED)[0] != fcntl.F_UNLCK
    return False
