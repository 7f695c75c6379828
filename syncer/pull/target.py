"""The place that a pull works in: locked while it does, and cleaned whatever happens."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from blake3 import blake3

from manifests.base.errors import ConflictError, UnavailableError, UsageError
from manifests.directory.run import Run
from manifests.directory.state import STAGING, State
from manifests.model.paths import STATE_FOLDER, split_root
from manifests.system import disk
from manifests.system.scratch import Scratch
from syncer.pull.staging import Staging, owner_for

REPLACED = "replaced"


@dataclass(frozen=True)
class PullTarget:
    """For a new directory, `here` is an empty run in the folder that will be renamed to it."""

    here: Run
    state: State
    staging: Staging
    is_new: bool


@contextmanager
def target_for(run: Run, *, dry_run: bool) -> Iterator[PullTarget]:
    directory = run.directory
    if os.path.lexists(directory) and not directory.is_dir():
        raise UsageError(f"{directory} is not a directory", "Pull to another path.")
    if dry_run:
        with run.state.locked(run.meter, writing=False), Scratch() as scratch:
            (empty := scratch.new_file()).mkdir()
            here = run if directory.exists() else Run(empty, run.options, run.meter)
            yield PullTarget(here, run.state, Staging(empty, empty), here is not run)
    elif directory.exists():
        with _existing(run) as site:
            yield site
    else:
        with _new(run) as site:
            yield site


def replaced_folder(state: State, paths: Iterable[str]) -> Path:
    """Where `paths` are set aside, below the state's folder.

    An unfinished pull's is used again if it has room: a database and its WAL belong together.
    """
    # A copied `.runsync` may hold links that lead anywhere.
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


def timestamp() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"


def publish(site: PullTarget, directory: Path) -> None:
    disk.remove_tree(site.staging.attached.parent)
    try:
        if os.path.lexists(directory):
            raise FileExistsError
        os.rename(site.staging.tree, directory)
    except FileExistsError:
        raise ConflictError(f"{directory} appeared during the pull", "Pull again.") from None
    disk.flush_path(directory.parent)


@contextmanager
def _existing(run: Run) -> Iterator[PullTarget]:
    state = run.state
    if state.folder != run.directory / STATE_FOLDER:
        raise UnavailableError(
            f"{run.directory} is read-only", "Mend that, or pull to another path."
        )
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
    # The name is fixed, so that the next pull clears away what a crash left.
    tree = directory.with_name(f".runsync-pull-{blake3(os.fsencode(directory.name)).hexdigest(6)}")
    if tree.is_symlink():
        raise UnavailableError(f"{tree} is a symbolic link", "Remove it.")
    disk.make_folders(tree)
    state = State(directory, tree / STATE_FOLDER)
    with state.locked(run.meter, writing=True):
        if directory.exists() or not state.folder.exists():
            raise ConflictError(f"Another pull was making {directory}", "Pull again.")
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
    """Spares the lock, and any of the user's files that an earlier try had set aside."""
    tree.chmod(0o700)
    state = tree / STATE_FOLDER
    spared = {state, state / "lock", state / ".gitignore", state / REPLACED}
    for child in {*tree.iterdir(), *state.iterdir()} - spared:
        if child.is_dir() and not child.is_symlink():
            disk.remove_tree(child)
        else:
            child.unlink()
