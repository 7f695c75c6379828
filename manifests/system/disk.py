"""Durable, private changes to the local disk."""

import fcntl
import os
import shutil
import stat
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from blake3 import blake3

TEMPORARY_SUFFIX = ".runsync-tmp"
_SYNC_FILE_RANGE_WRITE = 2
_MAX_SINGLE_FLUSHES = 32


@contextmanager
def opened(path: Path | str, flags: int = 0) -> Iterator[int]:
    """A read-only descriptor that is closed after the block."""
    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(descriptor: int) -> None:
    if sys.platform == "darwin":  # fsync on macOS does not flush the drive's cache
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def flush_path(path: Path | str) -> None:
    with opened(path) as descriptor:
        flush(descriptor)


def flush_all(places: Collection[Path | str], filesystems: Iterable[Path]) -> None:
    """Flush files and folders. `filesystems` has a folder on each filesystem that they are on."""
    # Syncing a filesystem waits for other programs too, so a few files are flushed one by one.
    if sys.platform != "linux" or len(places) <= _MAX_SINGLE_FLUSHES:
        is_flushed = [_try_fsync(place) for place in places if not os.path.islink(place)]
        if all(is_flushed):
            # On macOS one F_FULLFSYNC makes every earlier fsync on that drive durable.
            for folder in filesystems if sys.platform == "darwin" else ():
                flush_path(folder)
            return
    for folder in filesystems:
        flush_filesystem(folder)


def _try_fsync(place: Path | str) -> bool:
    with suppress(PermissionError), opened(place) as descriptor:
        os.fsync(descriptor)
        return True
    return False


def flush_filesystem(folder: Path) -> None:
    """Flush a whole tree in one call. Only on Linux is it sure to have ended when this returns."""
    if sys.platform != "linux":
        os.sync()
        flush_path(folder)
        return
    import ctypes

    with opened(folder, os.O_DIRECTORY) as descriptor:
        if libc().syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(folder))


def hand_over(path: Path | str, like: Path) -> None:
    """When run as root, give `path` to the owner of `like`, who otherwise could not use it."""
    if os.geteuid() == 0 and (owner := like.stat()).st_uid != 0:
        with suppress(PermissionError):
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def cache_folder(kind: str) -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("runsync") / kind


def cache_path(kind: str, subject: Path | str) -> Path:
    """A path in the user's cache folder that is unique to `subject`."""
    return cache_folder(kind) / blake3(os.fsencode(subject)).hexdigest(16)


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


def bypass_cache(descriptor: int) -> None:
    """Make reads come from the drive. On macOS that holds only if the write bypassed it too."""
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
    else:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def write_new(
    path: Path, parts: Iterable[bytes], *, durable: bool = True, cached: bool = True
) -> None:
    """Write a private file that must not exist yet; leave nothing if that fails."""
    with open(open_private(path, os.O_WRONLY | os.O_EXCL), "wb") as file:
        try:
            if not cached:
                bypass_cache(file.fileno())
            file.writelines(parts)
            file.flush()
            if durable:
                flush(file.fileno())
        except BaseException:
            path.unlink()
            raise


def replace_file(
    path: Path, parts: Iterable[bytes], *, durable: bool = True, cached: bool = True
) -> None:
    """Replace a file atomically, even across a crash. The caller must be the only writer."""
    temporary = path.with_name(path.name + TEMPORARY_SUFFIX)
    temporary.unlink(missing_ok=True)
    write_new(temporary, parts, durable=durable, cached=cached)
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
    """Start writeback of a byte range without waiting, so that the final flush is short."""
    if sys.platform == "linux":
        import ctypes

        span = ctypes.c_int64(offset), ctypes.c_int64(length)
        libc().sync_file_range(descriptor, *span, _SYNC_FILE_RANGE_WRITE)


@cache
def libc() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)
