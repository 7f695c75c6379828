"""ls, cat and diff."""

from collections.abc import Sequence
from datetime import datetime
from itertools import islice
from typing import BinaryIO

from manifests.base.errors import NotFoundError, UsageError, disk_errors_explained
from manifests.base.progress import Meter, OnProgress
from manifests.directory.run import RunOptions
from runsync._api.arguments import (
    StrPath,
    is_stored_run,
    open_remote,
    open_run,
    required_remote_of,
)
from runsync._api.durations import Seconds, duration
from runsync._api.metrics import with_metrics
from runsync._process.isolation import isolated
from syncer.inspect import browse
from syncer.inspect.browse import CatResult, Comparand, DiffResult
from syncer.many.listing import LsResult, list_runs
from syncer.repository.history import At, history
from syncer.repository.remote import Remote
from syncer.repository.repository import open_repository
from syncer.stores.options import StoreOptions


@with_metrics
def ls(
    url: StrPath,
    *,
    files: bool = False,
    at: int | str | datetime | None = None,
    max_age: Seconds | None = None,
    metrics: StrPath | None = None,
    store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> LsResult:
    """List the run at `url`, or the runs under it, each at its newest snapshot or at `at`."""
    prefix = open_remote(url, store)
    limit = None if max_age is None else duration(max_age, "max_age")
    with disk_errors_explained():
        return list_runs(prefix, at, limit, Meter(progress), files=files)


def cat(
    url: StrPath,
    path: str,
    *,
    at: int | str | datetime | None = None,
    output: BinaryIO | None = None,
    store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> CatResult:
    """Read one stored file and check its hash. It goes to `output`, or else into the result."""
    return browse.cat(open_remote(url, store), path, at, output, Meter(progress))


@isolated
def diff(
    old: StrPath,
    new: StrPath | None = None,
    *,
    at: Sequence[int | str | datetime] = (),
    store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> DiffResult:
    """What differs between two directories or snapshots; `at` picks the stored sides, in order.

    A directory alone is compared with its store; a stored run alone, with its previous snapshot.
    """
    moments: list[At] = [at] if isinstance(at, int | str | datetime) else list(at)

    def side(place: StrPath) -> Comparand:
        if not is_stored_run(place):
            return open_run(place, RunOptions(), progress)
        return open_remote(place, store), moments.pop(0) if moments else None

    first = side(old)
    if new is not None:
        second = side(new)
    elif isinstance(first, tuple):
        second = side(old)
        first = first if first[1] is not None else (first[0], _previous(first[0]))
    else:
        remote = required_remote_of(first, None, store, "diff")
        first, second = (remote, moments.pop(0) if moments else None), first
    if moments:
        raise UsageError(f"--at {moments[0]} has no stored run to apply to", "Give one per URL.")
    return browse.diff(first, second, Meter(progress))


def _previous(remote: Remote) -> str:
    repository = open_repository(remote)
    repository.require_newest()
    newest = list(islice((each for each in history(repository) if not each.aside), 2))
    if len(newest) < 2:
        raise NotFoundError(
            f"{remote.url} has only one snapshot", "Name a directory to compare with."
        )
    return newest[1].id
