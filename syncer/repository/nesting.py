"""A run, its store and other stored runs must not lie inside one another."""

import os
from contextlib import suppress
from pathlib import Path

from manifests.base.errors import RunsyncError, UsageError
from manifests.base.text import command
from manifests.base.workers import in_order
from manifests.model.paths import STATE_FOLDER, parents_of, without_litter
from manifests.system.disk import TEMPORARY_SUFFIX
from syncer.repository.log import LOG, OWN_NAMES, is_run
from syncer.stores.address import Address
from syncer.stores.options import StoreOptions
from syncer.stores.store import Store

_LISTINGS_AT_ONCE = 8
_HARMLESS_NAMES = {"lost+found/", ".DS_Store"}
DEEPEST_NAME = 8  # in folders below a prefix


def refuse_store_inside(directory: Path, store: Address) -> None:
    if not store.service and Path(store.path).is_relative_to(directory):
        outside = directory.parent / f"{directory.name}-store"
        raise UsageError(
            f"{store} lies inside the run",
            f"Push it elsewhere: {command('runsync', 'push', directory, outside)}",
        )


def refuse_overlap(directory: Path, store: Address) -> None:
    place = Path(store.path)
    if not store.service and (directory.is_relative_to(place) or place.is_relative_to(directory)):
        raise UsageError(
            f"{directory} and the store {store} would overlap", "Name another directory to pull to."
        )


def foreign_name(store: Store, children: list[str]) -> str | None:
    """Something at a new run's URL that is no part of a stored run."""
    foreign = [
        name
        for name in children
        if name not in OWN_NAMES | _HARMLESS_NAMES and not name.endswith(TEMPORARY_SUFFIX)
    ]
    if not foreign and "log/" in children:
        foreign = [f"log/{found.name}" for found in store.objects("log", limit=20)]
        foreign = [name for name in foreign if not name.endswith((TEMPORARY_SUFFIX, ".json"))]
    return next(iter(foreign), None)


def refuse_run_above(store: Store) -> None:
    """`ls`, `restore` and `scrub` do not search inside a run, and would miss one there."""

    def run_at(path: str) -> str | None:
        address = Address(store.address.service, path)
        with suppress(RunsyncError, OSError):  # the credentials may cover only our prefix
            return outer.as_typed if is_run(outer := Store(address, store.options)) else None
        return None

    above = filter(None, parents_of(store.address.path))
    for outer in filter(None, in_order(run_at, above, _LISTINGS_AT_ONCE)):
        raise UsageError(
            f"{store.url} lies inside the stored run {outer}",
            "Choose a URL outside it. If that was meant as a prefix, push its run to a name of "
            f"its own, then remove it: {command('runsync', 'rm', outer)}",
        )


def refuse_store_as_run(directory: Path) -> None:
    if not os.path.lexists(directory / STATE_FOLDER) and is_store(directory):
        raise UsageError(
            f"{directory} is a store, but a run's working directory is expected",
            f"The order is push DIR URL. To list its runs: {command('runsync', 'ls', directory)}",
        )


def is_store(folder: Path) -> bool:
    """Whether a folder on disk is a stored run, a part of one, or a prefix of nothing else."""
    return any(map(_is_stored_run, folder.parents[:2])) or _holds_only_stored_runs(folder, 0)


def _holds_only_stored_runs(folder: Path, depth: int) -> bool:
    if _is_stored_run(folder):
        return True
    with suppress(OSError):  # the push reports a folder that cannot be read
        children = without_litter({child.name: child for child in folder.iterdir()})
        children.pop(STATE_FOLDER, None)
        if any(child.is_file() for child in children.values()):
            return False
        used = [child for child in children.values() if os.listdir(child)]
        is_prefix = (_holds_only_stored_runs(c, depth + 1) for c in used)
        return bool(used) and depth < DEEPEST_NAME and all(is_prefix)
    return False


def _is_stored_run(folder: Path) -> bool:
    has_log = os.path.isdir(folder / LOG) and os.access(folder / LOG, os.R_OK | os.X_OK)
    return has_log and is_run(Store(Address("", str(folder)), StoreOptions()))
