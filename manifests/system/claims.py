"""Locks by which `runsync run` tells other commands here that it is at work.

An agent may have no file open, so nothing else would show it. The locks are not in the run's
directory, which the agent may insist on making itself.
"""

import fcntl
import os
from contextlib import ExitStack, suppress
from pathlib import Path

from blake3 import blake3

from manifests.base.errors import ConflictError
from manifests.system import disk


def claim(place: Path, url: str, *, for_agent: bool) -> ExitStack:
    """One checkpointer for a place and URL, and one agent for a place."""
    subjects = [f"{place}\0{url}"]
    if for_agent:
        subjects.append(str(place))
    with ExitStack() as held, suppress(OSError):  # a container without a home may still run
        for subject in subjects:
            disk.make_folders((file := _lock_file(subject)).parent)
            lock = disk.open_private(file, os.O_RDWR)
            held.callback(os.close, lock)
            if not disk.try_lock(lock):
                raise _in_use(place)
            held.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a forked child shares the lock
        return held.pop_all()
    return ExitStack()


def refuse_if_claimed(directory: Path) -> None:
    if directory.exists():
        with suppress(OSError), _lock_file(str(directory)).open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _in_use(directory) from None


def _lock_file(subject: str) -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("runsync") / "running" / blake3(os.fsencode(subject)).hexdigest(16)


def _in_use(place: Path) -> ConflictError:
    return ConflictError(
        f"{place} is in use: another `runsync run` is at work there",
        "Wait for that one, or stop it.",
    )
