"""The directory that a pull writes to: lock it, give it a staging area, and clean up after."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from manifests.base.errors import ConflictError, UnavailableError, UsageError
from manifests.base.text import timestamp
from manifests.directory.run import Run
from manifests.directory.state import STAGING, State
from manifests.model.paths import REPLACED, STATE_FOLDER, split_root
from manifests.system import disk
from manifests.system.scratch import Scratch
from syncer.pull.staging import Staging, owner_for


class PullTarget(NamedTuple):
    here: Run  # for a new directory, an empty run in the folder that will be renamed to it
    state: State
    staging: Staging
    is_new: bool
    is_read_only: bool = False  # in a dry run

    def unfinished(self) -> dict[str, list[str]]:
        """The journal of an interrupted pull: the contents that it may have left at each path."""
        return journal.states if (journal := self.state.journal()) else {}


def target_for(run: Run, *, dry_run: bool) -> AbstractContextManager[PullTarget]:
    if os.path.lexists(run.directory) and not run.directory.is_dir():
        raise UsageError(f"{run.directory} is not a directory", "Pull to another path.")
    if dry_run:
        return _read_only(run)
    return _existing(run) if run.directory.exists() else _new(run)


def replaced_folder(state: State, paths: Iterable[str]) -> Path:
    """Where to set `paths` aside, relative to `.runsync/`.

    An interrupted pull's folder is reused if no name clashes, to keep a database with its WAL.
    """
    # A copied `.runsync` may hold symbolic links, which would send the files elsewhere.
    if (top := state.folder / REPLACED).is_symlink():
        raise UnavailableError(f"{top} is a symbolic link", "Remove it.")
    if journal := state.journal():
        folder, real_top = Path(REPLACED, journal.replaced), os.path.realpath(top)
        kept = (os.path.join(real_top, journal.replaced, kept_name(path)) for path in paths)
        if not any(os.path.lexists(place) or os.path.realpath(place) != place for place in kept):
            return folder
    return Path(REPLACED, timestamp())


def kept_name(path: str) -> str:
    root, below = split_root(path)
    return f"attached-{root}/{below}" if root else below


def publish(target: PullTarget, directory: Path) -> None:
    """Create a new directory in one atomic step, by renaming its staged tree."""
    disk.remove_tree(target.staging.attached.parent)
    try:
        if os.path.lexists(directory):
            raise FileExistsError
        os.rename(target.staging.tree, directory)
    except FileExistsError:
        raise ConflictError(f"{directory} appeared during the pull", "Pull again.") from None
    disk.flush_path(directory.parent)


@contextmanager
def _read_only(run: Run) -> Iterator[PullTarget]:
    with run.state.locked(run.meter, writing=False), Scratch() as scratch:
        (empty := scratch.new_file()).mkdir()
        here = run if run.directory.exists() else Run(empty, run.options, run.meter)
        yield PullTarget(here, run.state, Staging(empty, empty), here is not run, is_read_only=True)


@contextmanager
def _existing(run: Run) -> Iterator[PullTarget]:
    state = run.state
    if state.folder != run.directory / STATE_FOLDER:
        remedy = "Make it writable, or pull to another path."
        raise UnavailableError(f"{run.directory} is read-only", remedy)
    had_state, work = state.folder.exists(), state.folder / STAGING
    with state.locked(run.meter, writing=True):
        try:
            disk.make_folders(work)
            disk.make_folders(work / "run")
            staging = Staging(work / "run", work / "attached", owner_for(run.directory))
            yield PullTarget(run, state, staging, is_new=False)
        finally:
            disk.remove_tree(work)
            if not had_state and not state.holds_anything():
                disk.remove_tree(state.folder)


@contextmanager
def _new(run: Run) -> Iterator[PullTarget]:
    directory = run.directory
    missing = [parent for parent in directory.parents if not parent.exists()]
    disk.make_folders(directory.parent, 0o777)
    # The name depends only on the directory's, so the next pull can clean up after a crash.
    tree = directory.with_name(f".runsync-pull-{blake3(os.fsencode(directory.name)).hexdigest(6)}")
    if tree.is_symlink():
        raise UnavailableError(f"{tree} is a symbolic link", "Remove it.")
    disk.make_folders(tree)
    state = State(directory, tree / STATE_FOLDER)
    with state.locked(run.meter, writing=True):
        if directory.exists() or not state.folder.exists():
            raise ConflictError(f"Another pull was creating {directory}", "Pull again.")
        try:
            _empty(tree)
            state.forget()
            staging = Staging(tree, state.folder / STAGING / "attached", owner_for(tree.parent))
            yield PullTarget(Run(tree, run.options, run.meter), state, staging, is_new=True)
        finally:
            if tree.exists() and not directory.exists():
                _empty(tree)
                if not (state.folder / REPLACED).exists():
                    disk.remove_tree(tree)
                with suppress(OSError):
                    for parent in missing:
                        parent.rmdir()


def _empty(tree: Path) -> None:
    """Empty a staged tree, except for the lock and any user's files that were set aside."""
    tree.chmod(0o700)
    state = tree / STATE_FOLDER
    spared = {state, state / "lock", state / ".gitignore", state / REPLACED}
    for child in {*tree.iterdir(), *state.iterdir()} - spared:
        if child.is_dir() and not child.is_symlink():
            disk.remove_tree(child)
        else:
            child.unlink()
