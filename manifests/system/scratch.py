"""Private temporary folders. The next command removes any that a crash left behind."""

import os
import tempfile
import threading
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

from manifests.system.disk import hand_over, opened, remove_tree, try_lock

_PREFIX = "runsync-scratch-"


class Scratch:
    """A folder made on first use and locked while in use, so an unlocked one is abandoned."""

    def __init__(self, parent: Path | None = None) -> None:
        self._parent = parent
        self._folder: Path | None = None
        self._descriptor = -1
        self._numbers = count()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        if self._parent is not None:
            _remove_abandoned(self._parent)
        return self

    def __exit__(self, *_: object) -> None:
        if self._folder is not None:
            remove_tree(self._folder)
            os.close(self._descriptor)

    def new_file(self) -> Path:
        with self._lock:
            while self._folder is None:
                self._create()
            return self._folder / str(next(self._numbers))

    def _create(self) -> None:
        parent = self._parent or Path(tempfile.gettempdir())
        _remove_abandoned(parent)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        # Until it is locked, another process may remove it as abandoned.
        with suppress(FileNotFoundError):
            self._descriptor = os.open(folder, os.O_RDONLY)
            if try_lock(self._descriptor) and folder.exists():
                if self._parent is not None:
                    hand_over(folder, parent)
                self._folder = folder
            else:
                os.close(self._descriptor)


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(_PREFIX + "*"):
        with suppress(OSError), opened(folder, os.O_DIRECTORY | os.O_NOFOLLOW) as descriptor:
            if try_lock(descriptor):
                remove_tree(folder)
