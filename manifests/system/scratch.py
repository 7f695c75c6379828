"""Private temporary folders. The next command removes any that a crash left behind."""

import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Self

from manifests.system.disk import hand_over, opened, remove_tree, try_lock
from manifests.system.room import free_bytes, require_room

_PREFIX = "runsync-scratch-"
_REMEDY = "Free some space there, or set TMPDIR to a folder on another disk."


class Scratch:
    """Folders made on first use and locked while in use, so an unlocked one is abandoned.

    Files go under `parent`, or to the temp folder if there is none or its disk is short of space.
    """

    def __init__(self, parent: Path | None = None) -> None:
        self._parent = parent
        self._folders: dict[Path, Path] = {}
        self._taken: dict[Path, int] = {}
        self._cleanup = ExitStack()
        self._numbers = count()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        if self._parent is not None:
            _remove_abandoned(self._parent)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def on_exit(self, release: Callable[[], None]) -> None:
        """For what stands in for a copy, and must last just as long."""
        self._cleanup.callback(release)

    def new_file(self, size: int = 0) -> Path:
        """A name for a file of up to `size` bytes. Raises rather than let it fill a disk."""
        with self._lock:
            place = self._place_for(size)
            earlier = self._taken.get(place, 0)
            require_room(place, size, "A temporary copy", _REMEDY, earlier)
            self._taken[place] = earlier + size
            while place not in self._folders:
                self._create(place)
            return self._folders[place] / str(next(self._numbers))

    def _place_for(self, size: int) -> Path:
        """`parent` is on the agent's disk, so the copies take at most half of its free space."""
        parent = self._parent
        if parent and self._taken.get(parent, 0) + 2 * size <= free_bytes(parent):
            return parent
        if parent is None:
            return Path(tempfile.gettempdir())
        with suppress(FileNotFoundError):  # no temp folder is writable
            return max(parent, Path(tempfile.gettempdir()), key=free_bytes)
        return parent

    def _create(self, place: Path) -> None:
        _remove_abandoned(place)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=place))
        # Until it is locked, another process may remove it as abandoned.
        with suppress(FileNotFoundError):
            descriptor = self._cleanup.enter_context(opened(folder))
            if try_lock(descriptor) and folder.exists():
                self._cleanup.callback(remove_tree, folder)
                if place == self._parent:
                    hand_over(folder, place)
                self._folders[place] = folder


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(_PREFIX + "*"):
        with suppress(OSError), opened(folder, os.O_DIRECTORY | os.O_NOFOLLOW) as descriptor:
            if try_lock(descriptor):
                remove_tree(folder)
