"""Locks that tell other commands on this machine that `runsync run` is using a directory.

A running agent may have no file open, so nothing else would reveal it. The locks are kept in the
user's cache folder, because some agents refuse to start if the run's directory already exists.
"""

import fcntl
import os
from contextlib import ExitStack, suppress
from pathlib import Path

from manifests.base.errors import ConflictError
from manifests.system import disk


def claim(place: Path, url: str, *, for_agent: bool) -> ExitStack:
    """Allow only one checkpointer per directory and URL, and only one agent per directory."""
    subjects = [f"{place}\0{url}", str(place)] if for_agent else [f"{place}\0{url}"]
    with ExitStack() as held, suppress(OSError):  # with no writable home, go on unlocked
        for subject in subjects:
            disk.make_folders((file := disk.cache_path("running", subject)).parent)
            lock = disk.open_private(file, os.O_RDWR)
            held.callback(os.close, lock)
            if not disk.try_lock(lock):
                raise _in_use(place)
            held.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # or a forked child keeps it
        return held.pop_all()
    return ExitStack()


def refuse_if_claimed(directory: Path) -> None:
    if directory.exists():
        with suppress(OSError), disk.cache_path("running", directory).open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _in_use(directory) from None


def _in_use(place: Path) -> ConflictError:
    return ConflictError(
        f"{place} is in use: another `runsync run` is at work there",
        "Wait for that one, or stop it.",
    )
