"""Codex holds a lock on a file for each open thread. Holding it instead keeps Codex out."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from manifests.agents.codex.moving.survey import LOCKS, Survey
from manifests.base.errors import ConflictError
from manifests.system.disk import make_folders, open_private, opened, try_lock
from manifests.system.processes import writers_under


@contextmanager
def keeping_closed(here: Survey, threads: list[str], *, dry_run: bool) -> Iterator[None]:
    """Raises ConflictError if one is open. A dry run makes no file, and holds only those there."""
    folder = here.home.path / LOCKS
    with ExitStack() as held:
        if not dry_run and not folder.exists():
            make_folders(folder)
            held.callback(_remove_if_empty, folder)
        for thread in threads:
            held.enter_context(_locked(folder / f"{thread}.lock", dry_run=dry_run))
        # Earlier releases take no lock, but keep the rollout open.
        for place in {Path(file.path).parent for file in here.files_of(threads)}:
            for writer in writers_under(place.resolve()):
                if thread := next((each for each in threads if each in writer.path), ""):
                    raise _open_error(thread)
        yield


@contextmanager
def _locked(file: Path, *, dry_run: bool) -> Iterator[None]:
    if dry_run and not file.exists():
        yield
        return
    with ExitStack() as held:
        with _coordinated(file.parent):
            descriptor = open_private(file, os.O_RDONLY)
            held.callback(os.close, descriptor)
            if not try_lock(descriptor):
                raise _open_error(file.stem)
        try:
            yield
        finally:
            if not dry_run:
                with _coordinated(file.parent):
                    file.unlink(missing_ok=True)


@contextmanager
def _coordinated(folder: Path) -> Iterator[None]:
    """Codex makes and deletes lock files only while it holds this one."""
    with ExitStack() as held:
        with suppress(FileNotFoundError):
            fcntl.flock(held.enter_context(opened(folder / ".coordination.lock")), fcntl.LOCK_EX)
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _open_error(thread: str) -> ConflictError:
    return ConflictError(
        f"Not imported: Codex has the thread {thread} open",
        "Quit it there and import again. Codex's daemon lets go about a minute later.",
    )
