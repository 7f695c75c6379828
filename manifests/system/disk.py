"""Durable, private changes to the local disk."""

import fcntl
import os
import shutil
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

TEMPORARY_SUFFIX = ".runsync-tmp"
_SYNC_FILE_RANGE_WRITE = 2


def flush(descriptor: int) -> None:
    if sys.platform == "darwin":  # its fsync stops at the drive's cache
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def flush_path(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        flush(descriptor)
    finally:
        os.close(descriptor)


def flush_filesystem(folder: Path) -> None:
    """One call for a whole tree: an fsync per file would cost more than the download."""
    if sys.platform != "linux":
        os.sync()
        flush_path(folder)
        return
    import ctypes

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if _libc().syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(folder))
    finally:
        os.close(descriptor)


def hand_over(path: Path | str, like: Path) -> None:
    """What root creates in a user's folder belongs to that user, or they could not go on."""
    if os.geteuid() == 0 and (owner := like.stat()).st_uid != 0:
        with suppress(PermissionError):
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def make_folders(folder: Path, mode: int = 0o700) -> None:
    if folder.is_dir():
        return
    make_folders(folder.parent, 0o777)
    with suppress(FileExistsError):
        folder.mkdir(mode)
        hand_over(folder, folder.parent)
        flush_path(folder.parent)


def open_private(path: Path, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    hand_over(path, path.parent)
    return descriptor


def write_new(path: Path, parts: Iterable[bytes], *, durable: bool = True) -> None:
    """Write a private file that must not exist yet; leave nothing if that fails."""
    with open(open_private(path, os.O_WRONLY | os.O_EXCL), "wb") as file:
        try:
            file.writelines(parts)
            file.flush()
            if durable:
                flush(file.fileno())
        except BaseException:
            path.unlink()
            raise


def replace_file(path: Path, parts: Iterable[bytes], *, durable: bool = True) -> None:
    """Readers and crashes see the old file or the new one. One writer at a time."""
    temporary = path.with_name(path.name + TEMPORARY_SUFFIX)
    temporary.unlink(missing_ok=True)
    write_new(temporary, parts, durable=durable)
    os.replace(temporary, path)
    if durable:
        flush_path(path.parent)


def remove_tree(folder: Path) -> None:
    """Remove one of our own folders, read-only parts included."""
    if not os.path.lexists(folder):
        return
    try:
        shutil.rmtree(folder)
    except PermissionError:
        folder.chmod(0o700)
        for parent, names, _ in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                if stat.S_ISDIR(os.lstat(path).st_mode):
                    os.chmod(path, 0o700)
        shutil.rmtree(folder)


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def start_flush(descriptor: int, offset: int, length: int) -> None:
    """Have the kernel begin to write a range out, so that the flush at the end is short."""
    if sys.platform == "linux":
        import ctypes

        span = ctypes.c_int64(offset), ctypes.c_int64(length)
        _libc().sync_file_range(descriptor, *span, _SYNC_FILE_RANGE_WRITE)


@cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)
