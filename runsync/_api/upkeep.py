"""backup, restore, prune, scrub and rm."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial

from manifests.base.errors import NotFoundError, UnavailableError, UsageError, disk_errors_explained
from manifests.base.progress import Meter, OnProgress
from manifests.directory.run import RunOptions
from runsync._api.arguments import (
    Moves,
    StrPath,
    local_path,
    open_remote,
    open_run,
    run_options,
    setting_names,
)
from runsync._api.durations import Seconds, duration
from runsync._api.metrics import with_metrics
from runsync._api.two_stores import options_for_both
from runsync._process.isolation import isolated
from syncer.maintain.prune import DEFAULT_GRACE, PruneResult
from syncer.maintain.prune import prune as prune_run
from syncer.maintain.remove import RemoveResult, remove
from syncer.maintain.retention import Policy
from syncer.maintain.scrub import ScrubResult
from syncer.maintain.scrub import scrub as scrub_run
from syncer.many.backup import backup as backup_all
from syncer.many.backup import restore_all
from syncer.many.fleet import RunsResult, for_each, require_runs
from syncer.pull.pull import PullRequest, PullResult
from syncer.push.plan import PushRequest
from syncer.push.push import PushResult
from syncer.repository.remote import Counterpart
from syncer.stores.options import StoreOptions

_PRUNES_AT_ONCE = 8
_SCRUBS_AT_ONCE = 2  # each scrub already makes several requests at once


@isolated
@with_metrics
def backup(
    root: StrPath | None = None,
    url: StrPath | None = None,
    *,
    agents: bool = False,
    glob: str | Sequence[str] = "*",
    agent: StrPath | None = None,
    exclude: Sequence[str] = (),
    reset_excludes: bool = False,
    include_logins: bool = False,
    accept: Sequence[str] = (),
    path_map: Moves | None = None,
    encrypt: bool = False,
    deep: bool = False,
    jobs: int | None = None,
    metrics: StrPath | None = None,
    dry_run: bool = False,
    store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> RunsResult[PushResult]:
    """Push each folder of `root` that matches any `glob` to `url`/NAME, even if some fail.

    `backup(url, agents=True)` pushes every agent's home on this machine instead.
    """
    options, meter, patterns = run_options(locals()), Meter(progress), _patterns(glob)
    request = PushRequest(dry_run=dry_run, encrypt=encrypt)
    places = [place for place in (root, url) if place is not None]
    if len(places) != (1 if agents else 2) or (agents and patterns != ["*"]):
        raise UsageError(
            "--agents takes one URL, and no ROOT or --glob" if agents else "ROOT or URL is missing",
            "Use runsync backup ROOT URL, or runsync backup --agents URL",
        )
    if agents:
        from syncer.sessions.stored_homes import backup_homes

        return backup_homes(open_remote(places[0], store), options, request, meter)
    folder = open_run(places[0], options, None).directory
    return backup_all(folder, open_remote(places[1], store), patterns, options, request, meter)


@isolated
def restore(
    url: StrPath,
    root: StrPath,
    *,
    glob: str | Sequence[str] | None = None,
    at: int | str | datetime | None = None,
    agent: StrPath | None = None,
    accept: Sequence[str] = (),
    path_map: Moves | None = None,
    as_is: bool = False,
    fallback: bool = False,
    salvage: bool = False,
    take: Sequence[str] = (),
    force: bool = False,
    deep: bool = False,
    jobs: int | None = None,
    dry_run: bool = False,
    store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> RunsResult[PullResult]:
    """Pull each run under `url` into `root`/NAME. A run that fails does not stop the others."""
    options = run_options(locals())
    request = PullRequest(at, force, fallback, salvage, as_is, dry_run, setting_names(take))
    prefix, folder = open_remote(url, store), local_path(root).resolve()
    return restore_all(prefix, folder, _patterns(glob), options, request, Meter(progress))


def _patterns(glob: str | Sequence[str] | None) -> list[str]:
    return [glob] if isinstance(glob, str) else list(glob or ())


def prune(
    url: StrPath,
    *,
    keep_last: int | None = None,
    keep_within: Seconds | None = None,
    keep_hourly: int | None = None,
    keep_daily: int | None = None,
    keep_weekly: int | None = None,
    keep_monthly: int | None = None,
    drop_aside: bool = False,
    grace: Seconds = DEFAULT_GRACE,
    scheduler: str | None = None,
    dry_run: bool = False,
    store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> RunsResult[PruneResult]:
    """Drop the snapshots that no rule keeps, from one run or all under a prefix, and free space.

    The newest snapshot and the newest resumable one always stay.
    """
    within = None if keep_within is None else duration(keep_within, "keep_within")
    policy = Policy(keep_last, within, keep_hourly, keep_daily, keep_weekly, keep_monthly)
    policy = replace(policy, drop_aside=drop_aside or None)
    job = partial(prune_run, policy=policy, grace=duration(grace, "grace"), dry_run=dry_run)
    prefix, meter = open_remote(url, store), Meter(progress)
    with disk_errors_explained():
        return for_each(job, prefix, require_runs(prefix), meter, _PRUNES_AT_ONCE, scheduler)


@with_metrics
def scrub(
    url: StrPath,
    *,
    sample: float = 100,
    repair_from: StrPath | None = None,
    repair_store: StoreOptions | None = None,
    scheduler: str | None = None,
    jobs: int | None = None,
    metrics: StrPath | None = None,
    dry_run: bool = False,
    store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> RunsResult[ScrubResult]:
    """Read back `sample` percent of the packs of one run or many, and record any damage.

    With `repair_from`, it first heals damaged packs from that copy. `store` serves that too, unless
    it has `repair_store` or is a named store.
    """
    if not 0 < sample <= 100:
        raise UsageError(f"--sample is {sample}", "Give a percentage above 0, up to 100.")
    if repair_from is not None:
        store, repair_store = options_for_both(url, repair_from, store, repair_store)
    elif repair_store is not None:
        raise UsageError("The --repair options are for a copy", "Name it with --repair-from URL.")
    prefix, meter, options = open_remote(url, store), Meter(progress), RunOptions(jobs=jobs)
    with disk_errors_explained():
        copy, without_copy = None, None
        if repair_from is not None:
            other = open_remote(repair_from, repair_store)
            try:
                require_runs(other)
            except (NotFoundError, UnavailableError) as error:  # this must not hide any damage
                without_copy = error
            other.keyring.share_file_with(prefix.keyring)
            copy = Counterpart.of(other, for_workers=scheduler is not None)
        names = require_runs(prefix)
        own_meter = meter if names == [""] and scheduler is None else None
        job = partial(
            scrub_run,
            percent=sample,
            jobs=options.jobs,
            meter=own_meter,
            dry_run=dry_run,
            repair_from=copy,
        )
        result = for_each(job, prefix, names, meter, _SCRUBS_AT_ONCE, scheduler)
    if without_copy and not result.exit_code:
        raise without_copy
    return result


def rm(
    url: StrPath,
    *,
    dry_run: bool = False,
    store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> RemoveResult:
    """Delete one stored run with all its snapshots. It does not ask for confirmation."""
    Meter(progress).start("Removing")
    return remove(open_remote(url, store), dry_run=dry_run)
