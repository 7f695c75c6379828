"""A store in a local directory. fsspec's local filesystem has no fsync and no atomic create."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from manifests.base.errors import disk_errors_explained
from manifests.system import disk, room
from manifests.system.files import read_fully
from syncer.stores.base import (
    Backend,
    CreateUnsupportedError,
    KeyExistsError,
    MissingKeyError,
    Stored,
)

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
_NO_ROOM = "Free some space there, as `runsync prune` does, or push somewhere else."


class DiskBackend(Backend):
    def __init__(self) -> None:
        self._written = 0

    def read(self, key: str, offset: int, length: int) -> bytes:
        with _opened(key) as descriptor:
            left = os.fstat(descriptor).st_size - offset
            return read_fully(descriptor, max(min(length, left), 0), offset)

    def read_back(self, key: str, limit: int) -> tuple[bytes, str]:
        with _opened(key) as descriptor:
            disk.bypass_cache(descriptor)
            stored = _stored(key, os.fstat(descriptor))
            return read_fully(descriptor, min(limit, stored.size), 0), stored.tag

    def write(self, key: str, data: bytes, *, bulk: bool = False) -> None:
        path = Path(key)
        with disk_errors_explained():
            disk.make_folders(path.parent.parent)
            disk.make_folders(path.parent)
            if bulk:
                self._take_room(path.parent, len(data))
                disk.write_new(path, [data], cached=False)
                disk.flush_path(path.parent)
            else:
                disk.replace_file(path, [data], cached=False)

    def replace(self, key: str, data: bytes) -> None:
        path = Path(key)
        with disk_errors_explained():
            disk.make_folders(path.parent.parent)
            disk.make_folders(path.parent)
            self._take_room(path.parent, len(data))
            if os.path.lexists(path):
                return self.write(key, data)
        # `write` needs to be the only writer, which a hard link does not.
        try:
            self.create(key, data)
        except KeyExistsError:
            pass  # another writer got there first, with the same pack
        except CreateUnsupportedError:
            self.write(key, data)
        return None

    def _take_room(self, folder: Path, size: int) -> None:
        """The store may share the agent's disk, and a prune needs room for its record."""
        room.require_room(folder, size, "The next pack", _NO_ROOM, self._written)
        self._written += size

    def create(self, key: str, data: bytes) -> None:
        path = Path(key)
        with disk_errors_explained():
            disk.make_folders(path.parent)
            if os.path.lexists(path):
                raise KeyExistsError(key)
            with _unnamed_file(path.parent, data) as (source, folder):
                try:
                    os.link(source, path.name, dst_dir_fd=folder, follow_symlinks=True)
                except FileExistsError:
                    raise KeyExistsError(key) from None
                except OSError as error:
                    if error.errno in _NO_HARD_LINKS:
                        raise CreateUnsupportedError(key) from None
                    raise
                disk.hand_over(path, path.parent)
                disk.flush(folder)

    def stat(self, key: str) -> Stored | None:
        with disk_errors_explained(), suppress(FileNotFoundError):
            return _stored(key, os.stat(key))
        return None

    def objects(self, folder: str, prefix: str = "", limit: int | None = None) -> list[Stored]:
        found: list[Stored] = []
        for name in self.children(folder):
            if len(found) == limit:
                break
            wanted = name.startswith(prefix) and not name.endswith("/")
            if wanted and (stored := self.stat(f"{folder}/{name}")):
                found.append(stored)
        return found

    def children(self, folder: str, limit: int | None = None) -> list[str]:
        with disk_errors_explained(), suppress(FileNotFoundError), os.scandir(folder) as found:
            return sorted(child.name + "/" * child.is_dir() for child in found)[:limit]
        return []

    def delete(self, keys: Sequence[str]) -> None:
        with disk_errors_explained():
            for key in keys:
                Path(key).unlink(missing_ok=True)

    def remove_empty_folder(self, folder: str) -> None:
        with suppress(OSError):
            os.rmdir(folder)


def _stored(key: str, status: os.stat_result) -> Stored:
    return Stored(os.path.basename(key), status.st_size, _tag(status), status.st_mtime)


def _tag(status: os.stat_result) -> str:
    return f"{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"


@contextmanager
def _opened(key: str) -> Iterator[int]:
    with disk_errors_explained():
        try:
            descriptor = os.open(key, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            raise MissingKeyError(key) from None
        try:
            yield descriptor
        finally:
            os.close(descriptor)


@contextmanager
def _unnamed_file(parent: Path, data: bytes) -> Iterator[tuple[str, int]]:
    """Yield a flushed file to hard-link from, and its folder. On Linux a crash leaves no file."""
    folder = os.open(parent, os.O_RDONLY | os.O_DIRECTORY)
    temporary = parent / f".{os.urandom(8).hex()}{disk.TEMPORARY_SUFFIX}"
    try:
        descriptor = None
        if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
            with suppress(OSError):
                descriptor = os.open(parent, os.O_TMPFILE | os.O_WRONLY, 0o600)
        if descriptor is None:
            disk.write_new(temporary, [data], cached=False)
            yield str(temporary), folder
            return
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            disk.flush(descriptor)
            yield f"/proc/self/fd/{descriptor}", folder
    finally:
        with suppress(OSError):
            temporary.unlink()
        os.close(folder)
