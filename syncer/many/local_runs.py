"""Which folders under a backup's ROOT are runs, and what is no ROOT or no run."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from manifests.agents import table
from manifests.base.errors import NotFoundError, UsageError
from manifests.base.progress import Meter
from manifests.base.text import command
from manifests.capture.capture import CaptureRequest, capture
from manifests.capture.owners import agent_at
from manifests.contract.agent import Agent
from manifests.directory.run import Run, RunOptions
from manifests.model.manifest import GENERIC
from manifests.model.paths import STATE_FOLDER, is_plain_relative, parents_of, without_litter
from syncer.repository.nesting import is_store
from syncer.stores.address import Address


class LocalRuns(NamedTuple):
    names: list[str]
    unreadable: set[str]  # the names that are closed folders, which may hide runs
    stores: set[str]  # the names that are stores, or parts of one
    top_files: list[str]  # in ROOT itself, and so in no run


def local_runs(root: Path, patterns: Sequence[str], store: Address, meter: Meter) -> LocalRuns:
    patterns = [pattern.removeprefix("./").rstrip("/") for pattern in patterns]
    for pattern in patterns or [""]:
        if not is_plain_relative(pattern):
            message = f"The pattern {pattern} is not below ROOT" if pattern else "--glob is empty"
            raise UsageError(message, "Give one such as '*/.crush'.")
    # Unlike glob, this raises if ROOT is unreadable.
    top_files = sorted(without_litter({p.name: p for p in root.iterdir() if not os.path.isdir(p)}))
    _refuse_one_run(root, patterns, has_files=bool(top_files))
    matches = {pattern: _matches(root, pattern, store) for pattern in patterns}
    readable = {name for names, _ in matches.values() for name in names}
    unreadable = {name for _, closed in matches.values() for name in closed} - readable
    if not (found := readable | unreadable):
        raise NotFoundError(
            f"No folder in {root} matches {' or '.join(patterns)}",
            "Check ROOT and --glob, and that it is mounted.",
        )
    for pattern in (pattern for pattern, both in matches.items() if not any(both)):
        meter.tell(f"No folder in {root} matches {pattern}")
    names = sorted(name for name in found if found.isdisjoint(parents_of(name)))
    stores = {name for name in names if is_store((root / name).resolve())}
    if len(stores) == len(names):
        raise store_refusal(root)
    return LocalRuns(names, unreadable, stores, top_files)


def store_refusal(folder: Path) -> UsageError:
    return UsageError(
        f"{folder} is a store, and a backup takes the runs' working directories",
        f"The order is backup ROOT URL. To list its runs: {command('runsync', 'ls', folder)}",
    )


def _refuse_one_run(root: Path, patterns: Sequence[str], *, has_files: bool) -> None:
    agent = agent_at(root) or (_agent_by_tables(root) if has_files else None)
    if agent is None or agent.name == GENERIC:
        return
    # A pattern that names a project's `.crush` takes all of that agent's state.
    if agent.own_folder(root) not in [pattern.removeprefix("**/") for pattern in patterns]:
        raise UsageError(
            f"{root} is one run of {agent.name}, and a backup of its subfolders would miss a part",
            f"Name the folder that holds it, or use {command('runsync', 'push', root, 'URL')}",
        )


def _agent_by_tables(root: Path) -> Agent:
    top_only = CaptureRequest(hashes=False, verdict=False, agent=Agent(), excludes=["/*/"])
    with capture(Run(root, RunOptions(), Meter(None)), top_only) as found:
        return table.detect_by_tables(found.view, found.view.databases)


def _matches(root: Path, pattern: str, store: Address) -> tuple[set[str], set[str]]:
    """The folders that match, and the unreadable ones that may hide more."""
    names = {name for name in _folders(root, pattern) if not _is_only_store(root / name, store)}
    unreadable, parts = set(), pattern.split("/")
    for depth, part in enumerate(parts):
        # glob silently skips the folders that it has no permission to enter.
        needed = os.X_OK | (os.R_OK if glob.escape(part) != part else 0)
        above = _folders(root, "/".join(parts[: depth + (part == "**")]))
        unreadable |= {name for name in above if not os.access(root / name, needed)}
    return names, unreadable


def _folders(root: Path, pattern: str) -> set[str]:
    found = {name.rstrip("/") for name in glob.glob(pattern, root_dir=root, recursive=True)}
    found = {name for name in found - {"", "lost+found"} if STATE_FOLDER not in name.split("/")}
    return {name for name in found if os.path.isdir(root / name)}


def _is_only_store(folder: Path, store: Address) -> bool:
    """If the folder has files of its own beside the store, it is a run and must be reported."""
    folder, place = folder.resolve(), Path(store.path)
    if store.service or not place.is_relative_to(folder):
        return False
    return folder == place or all(child.is_dir() for child in folder.iterdir())
