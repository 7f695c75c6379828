"""SQLite's POSIX locks, probed and taken from outside SQLite."""

import fcntl
import os
import struct
import sys
from pathlib import Path

_PENDING = (2**30, 1)
_SHARED = (2**30 + 2, 510)
_ANY = (2**30, 512)
_WRITE_INTENT = (2**30, 2)
_SHM_OPEN = (128, 1)
_SHM_WRITE = (120, 1)

# A lock on the open file survives the closing of other descriptors; macOS has none to offer.
_SET = getattr(fcntl, "F_OFD_SETLK", fcntl.F_SETLK)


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
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    try:
        kind, pid = _lock_call(descriptor, fcntl.F_GETLK, fcntl.F_WRLCK, span)
    except OSError:
        return None  # a filesystem without locks
    finally:
        os.close(descriptor)
    return None if kind == fcntl.F_UNLCK else pid


def wal_user(database: Path) -> int | None:
    """The pid of a process that has the database open in WAL mode."""
    return _holder(f"{database}-shm", _SHM_OPEN)


def lock_holder(database: Path) -> int | None:
    """The pid of a process that holds any of SQLite's locks on the database."""
    pid = wal_user(database)
    if pid is None:
        pid = _holder(database, _ANY)
    return None if pid == -1 else pid  # -1 is a lock like ours: another runsync, reading


def write_lock_holder(database: Path) -> int | None:
    pid = _holder(f"{database}-shm", _SHM_WRITE)
    return _holder(database, _WRITE_INTENT) if pid is None else pid


def take_read_lock(descriptor: int) -> bool:
    """Become a reader, as SQLite would, until `descriptor` is closed.

    A rollback-mode file then cannot change, and a WAL cannot be deleted, so no writer can
    come and go unseen.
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
