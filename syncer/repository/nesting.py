"""A run, its store and other stored runs must not lie inside one another."""

from contextlib import suppress
from pathlib import Path

from manifests.base.errors import RunsyncError, UsageError
from manifests.base.text import command
from manifests.base.workers import in_order
from manifests.model.paths import parents_of
from syncer.repository.log import is_run
from syncer.stores.address import Address
from syncer.stores.store import Store

_LISTINGS_AT_ONCE = 8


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


def refuse_run_above(store: Store) -> None:
    """`ls`, `restore` and `scrub` do not search inside a run, and would miss one there."""

    def run_at(path: str) -> Address | None:
        address = Address(store.address.service, path)
        with suppress(RunsyncError, OSError):  # the credentials may cover only our prefix
            return address if is_run(Store(address, store.options)) else None
        return None

    above = filter(None, parents_of(store.address.path))
    for outer in filter(None, in_order(run_at, above, _LISTINGS_AT_ONCE)):
        raise UsageError(
            f"{store.url} lies inside the stored run {outer}",
            "Choose a URL outside it. If that was meant as a prefix, push its run to a name of "
            f"its own, then remove it: {command('runsync', 'rm', outer)}",
        )
