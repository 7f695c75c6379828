"""Bring a large database up to date by one commit that holds the pages which differ.

The commit is staged as a write-ahead log beside a second name for the user's file. Through that
name SQLite shows the new database, read-only, while the user's own name still shows the old one.
Installing links the log to the user's name. From that instant any SQLite finds the new database,
however far the checkpoint that follows has got.
"""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from manifests.base.errors import ConflictError
from manifests.model.manifest import CHUNK_SIZE, DatabaseState, Entry
from manifests.model.paths import SIDECARS
from manifests.sqlite import wal
from manifests.sqlite.header import DatabaseHeader
from manifests.sqlite.health import connect_live, examine_connected, raise_if_disk_error, uri
from manifests.sqlite.image import DatabaseImage, Original, Stream
from manifests.sqlite.schema import load_readable_schema
from manifests.system import disk
from manifests.system.files import OPEN_FLAGS, read_fully
from manifests.system.machine import is_on_network_filesystem
from manifests.system.scan import FileStat, stat_of

_SMALLEST = 16 * 2**20  # a smaller database is copied in a few hundredths of a second
_MOST_CHANGED = 32 * 2**20  # the pages are held in memory
_LARGEST_SHARE = 1 / 8  # a log's checksums take about that many times as long as a copy


def most_worth_patching(entry: Entry) -> int:
    """The number of changed bytes up to which a patch is quicker than a copy."""
    return min(int(entry.size * _LARGEST_SHARE), _MOST_CHANGED) if entry.size >= _SMALLEST else 0


def can_be_patched(original: Original) -> bool:
    """A cleanly closed WAL database with no other name, which may be a backup's."""
    file = original.file
    return (
        _is_closed(file)
        and stat_of(file) == original.file_stat
        and file.lstat().st_nlink == 1
        and os.access(file, os.W_OK)
        and (header := DatabaseHeader.read(file)).uses_wal
        and header.length == original.file_stat.size  # or else its page size may be damaged
        and not is_on_network_filesystem(file.parent)
    )


def _is_closed(file: Path) -> bool:
    return not any(os.path.lexists(f"{file}{end}") for end in SIDECARS)


class Patch(DatabaseImage):
    """`entry`'s database: `original` with each of `changes`, an offset and its bytes, applied."""

    def __init__(
        self, entry: Entry, original: Original, alias: Path, changes: Iterable[tuple[int, bytes]]
    ) -> None:
        super().__init__(original, alias)
        self.entry, self._log = entry, Path(f"{alias}-wal")
        self._page_size = DatabaseHeader.read(original.file).page_size
        self._pages = _changed_pages(original.file, self._page_size, entry.size, changes)
        self._header = DatabaseHeader.parse(self._pages[0])
        self.file_stat = original.file_stat  # with the ctime that the second name gave it

    def stage(self) -> bool:
        """False if the new database does not fit the old file, or the filesystem has no links."""
        header, size = self._header, self._page_size
        if not (header.uses_wal and header.page_size == size and header.length == self.entry.size):
            return False
        is_unchanged = stat_of(self.original.file) == self.file_stat
        try:
            os.link(self.original.file, self._file)
        except OSError:
            return False
        if is_unchanged and (linked := stat_of(self.original.file)):
            self.file_stat = self.file_stat._replace(ctime_ns=linked.ctime_ns)
        disk.write_new(self._log, wal.one_commit(self._pages, size, header.pages))
        self._log.chmod(self.file_stat.mode & 0o777)
        disk.hand_over(self._log, self.original.file)
        # SQLite ignores a log that it cannot use, and would then show the old database.
        with suppress(sqlite3.Error), closing(self.connect()):
            index = wal.read_index(self._file)
            return index is not None and index[:2] == (len(self._pages), header.pages)
        return False

    def matches_hash(self) -> bool:
        hasher = blake3()
        for block in self.blocks():
            hasher.update(block)
        return hasher.hexdigest() == self.entry.blake3

    def blocks(self) -> Iterator[bytes]:
        with disk.opened(self._file, OPEN_FLAGS) as old:
            for offset in range(0, self.entry.size, CHUNK_SIZE):
                yield self._read(old, CHUNK_SIZE, offset)

    def open(self) -> BinaryIO:
        def read(length: int, offset: int) -> bytes:
            with disk.opened(self._file, OPEN_FLAGS) as old:
                return self._read(old, length, offset)

        return Stream(read, self.entry.size)

    def connect(self) -> sqlite3.Connection:
        connection = connect_live(self._file, sqlite3.Connection)
        with suppress(sqlite3.Error, UnicodeError):  # the caller's first query fails likewise
            load_readable_schema(connection)
        return connection

    def examine(self, *, deep: bool, check: bool = True) -> DatabaseState:
        with closing(connect_live(self._file, sqlite3.Connection)) as connection:
            path, header = self.entry.path, self._header
            return examine_connected(connection, header, self._file, path, deep=deep, check=check)

    def as_file(self) -> Path:
        raise NotImplementedError("`Staging.whole` makes a file of a patch")

    def install(self, apply_metadata: Callable[[], None]) -> None:
        file, staged = self.original.file, _log_stamp(self._file)
        try:
            if stat_of(file) != self.file_stat or not _is_closed(file):
                raise FileExistsError
            os.link(self._log, f"{file}-wal")  # unlike a rename, it spares an agent's own log
        except FileExistsError:
            remedy = "Stop the agent and pull again."
            raise ConflictError(f"{file} changed during the pull", remedy) from None
        self._log.unlink()
        self._file.unlink()
        disk.flush_path(file.parent)  # the log must outlast a power cut in mid-checkpoint
        with _checkpointed(file):
            apply_metadata()
            # An agent may have committed since the link. With the snapshot's mtime, the stat cache
            # would take its work for the snapshot. A later commit changes the mtime by itself.
            if _log_stamp(file) != staged:
                os.utime(file)

    def _read(self, old: int, length: int, offset: int) -> bytes:
        size, end = self._page_size, min(offset + length, self.entry.size)
        numbers = range(offset // size, -(-end // size))
        data = read_fully(old, len(numbers) * size, numbers.start * size)
        if not self._pages.keys().isdisjoint(numbers):
            places = zip(numbers, range(0, len(numbers) * size, size), strict=True)
            data = b"".join(self._pages.get(n) or data[at : at + size] for n, at in places)
        return data[offset % size :][: max(end - offset, 0)]


def _changed_pages(
    file: Path, page_size: int, size: int, changes: Iterable[tuple[int, bytes]]
) -> dict[int, bytes]:
    """By their numbers from 0. The first is always among them, since a commit needs a page."""
    with disk.opened(file, OPEN_FLAGS) as old:

        def before(number: int) -> bytes:
            return read_fully(old, page_size, number * page_size)

        added = range(os.fstat(old).st_size // page_size, size // page_size)
        pages = {number: before(number).ljust(page_size, b"\0") for number in (0, *added)}
        for offset, data in changes:
            for number in range(offset // page_size, -(-(offset + len(data)) // page_size)):
                page, start = pages.get(number) or before(number), number * page_size - offset
                piece, at = data[max(start, 0) : start + page_size], max(-start, 0)
                if (new := page[:at] + piece + page[at + len(piece) :]) != page:
                    pages[number] = new
        return pages


def _log_stamp(database: Path) -> FileStat | None:
    """Its log's stat without the ctime, which linking changes."""
    log = stat_of(f"{database}-wal")
    return log and log._replace(ctime_ns=0)


@contextmanager
def _checkpointed(file: Path) -> Iterator[None]:
    """The log is kept for the block. As the last connection closes, SQLite removes it."""
    try:
        with closing(sqlite3.connect(uri(file, "mode=rw"), uri=True)) as connection:
            load_readable_schema(connection)
            connection.execute("PRAGMA synchronous=FULL")
            connection.execute("PRAGMA checkpoint_fullfsync=ON")
            connection.execute("PRAGMA wal_checkpoint(FULL)").fetchall()
            yield
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    except sqlite3.Error as error:
        raise_if_disk_error(error, file)
        message = f"{file} could not be checkpointed: {error}"
        raise ConflictError(message, "Stop whatever uses it, and pull again.") from None
