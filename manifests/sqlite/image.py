"""A database's committed content at one instant, and the forms in which runsync holds it."""

import io
import os
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from manifests.base.findings import Finding, finding
from manifests.model.manifest import DatabaseState
from manifests.sqlite.health import connect_immutable, examine
from manifests.sqlite.recovery import missing_wal
from manifests.sqlite.wal import WalExtent, WalIndex
from manifests.system.files import OPEN_FLAGS
from manifests.system.scan import FileStat, stat_of


class Original(NamedTuple):
    """The agent's own database file, as it was when it was pinned."""

    path: str  # its name in the manifest
    file: Path
    file_stat: FileStat
    live: bool  # another process held a lock on it
    holder: int | None  # that process, if it stayed for long enough to be identified


class Stream(io.BufferedIOBase, BinaryIO):
    """For an image that is not a file. `read_at` takes a length and an offset."""

    def __init__(self, read_at: Callable[[int, int], bytes], size: int) -> None:
        self._read_at, self._size, self._offset = read_at, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def read(self, size: int | None = -1) -> bytes:
        data = self._read_at(self._size if size is None or size < 0 else size, self._offset)
        self._offset += len(data)
        return data


class DatabaseImage:
    """A taken database. Callers use only these methods, and never the file behind them."""

    wal_extent: WalExtent | None = None  # known only for a WAL that a crash left behind
    holds_locks = False  # on the original, until `release`

    def __init__(self, original: Original, file: Path, index: WalIndex | None = None) -> None:
        self.original, self._file, self._index = original, file, index

    def open(self) -> BinaryIO:
        """A seekable stream of the bytes that are hashed and stored."""
        return open(os.open(self._file, OPEN_FLAGS), "rb")

    def connect(self) -> sqlite3.Connection:
        return connect_immutable(self._file)

    def examine(self, *, deep: bool, check: bool = True) -> DatabaseState:
        """Runs on another thread, while the image is hashed. `check`: run SQLite's own check."""
        state = examine(self._file, self.original.path, deep=deep, check=check)
        return state.model_copy(update={"problem": state.problem or self.lost_wal()})

    def lost_wal(self) -> Finding | None:
        return missing_wal(self._file, self.original.path, self._index)

    def as_file(self) -> Path:
        """For pull and diff, which work on whole local files."""
        return self._file

    def with_logins(self) -> "DatabaseImage":
        """The agent's own content, even if this image leaves out its logins."""
        return self

    def is_cacheable(self) -> bool:
        """Whether the original's stat alone identifies the content and the result of `examine`."""
        return False

    def is_still_valid(self) -> bool:
        """False if the content may have changed since it was pinned: the capture must restart."""
        return True

    def release(self) -> None:
        """Drop any locks. From then on only `open` works, and its bytes may have changed."""


class Copied(DatabaseImage):
    """A private copy, made by SQLite's backup API or byte for byte."""


class Unconfirmed(Copied):
    """Copied under a writer's exclusive lock, with no journal to undo an unfinished transaction."""

    def examine(self, *, deep: bool, check: bool = True) -> DatabaseState:
        state = super().examine(deep=deep, check=check)
        message = "is locked by a writer that keeps no journal, so it may hold half a transaction"
        remedy = "Try again once that program has closed it, or pass --accept database-unchecked."
        doubt = finding("database-unchecked", message, self.original.path, remedy=remedy)
        return state if not state.is_sound else state.model_copy(update={"problem": doubt})


class InPlace(DatabaseImage):
    """The original itself, which nobody had open. It is read without a lock or a copy."""

    def is_cacheable(self) -> bool:
        return self.lost_wal() is None

    def is_still_valid(self) -> bool:
        return stat_of(self._file) == self.original.file_stat


class Guarded(InPlace):
    """A closed WAL database under a read lock. A writer that comes and goes leaves it unchanged.

    Its commits stay in the WAL, because the lock keeps it from checkpointing as it closes.
    """

    holds_locks = True

    def __init__(self, original: Original, index: WalIndex | None, locked: int) -> None:
        super().__init__(original, original.file, index)
        self._locked: int | None = os.dup(locked)  # shares the lock

    def release(self) -> None:
        if self._locked is not None:
            os.close(self._locked)
            self._locked = None


class Recovered(DatabaseImage):
    """A private copy to which its WAL or journal was applied. The recovery examined it."""

    def __init__(
        self, original: Original, file: Path, state: DatabaseState, extent: WalExtent | None
    ) -> None:
        super().__init__(original, file)
        self._state, self.wal_extent = state, extent

    def examine(self, *, deep: bool, check: bool = True) -> DatabaseState:
        return self._state


class Unusable(NamedTuple):
    """No image can be made; `state.problem` says why."""

    original: Original
    state: DatabaseState
