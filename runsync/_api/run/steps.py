"""The steps of `run` that touch the agent's files, and so happen in a worker process."""

from pathlib import Path
from typing import NamedTuple

from manifests.base.progress import Meter, OnProgress
from manifests.directory.run import Run, RunOptions
from manifests.directory.state import Position
from manifests.system.watch import Watch
from runsync._api.arguments import reopen_remote
from runsync._process.isolation import isolated
from syncer import resume
from syncer.maintain.prune import DEFAULT_GRACE, prune
from syncer.maintain.retention import Policy
from syncer.push.plan import PushRequest
from syncer.push.push import PushResult, push
from syncer.resume import StartRequest, StartResult
from syncer.stores.options import StoreOptions


class Target(NamedTuple):
    url: str
    options: RunOptions
    store: StoreOptions
    encrypt: bool


@isolated
def prepare(
    place: Path, target: Target, request: StartRequest, *, progress: OnProgress | None = None
) -> StartResult:
    remote = reopen_remote(target.url, target.store)
    return resume.start(place, remote, target.options, request, Meter(progress))


@isolated
def push_checkpoint(
    directory: Path, target: Target, follows: Position | None, *, mid_run: bool
) -> tuple[PushResult, Watch | None]:
    run = Run.existing(directory, target.options, Meter())
    remote = reopen_remote(target.url, target.store)
    run.remembered.update(remote.store.settings())
    if not run.is_empty() and run.state.settings.url != remote.url:
        # Save the URL now, so that a restart finds this directory even if every checkpoint fails.
        with run.state.locked(run.meter, writing=True):
            run.remember_choices()
        if follows is not None:
            resume.follow_on(run, remote.url, follows)
    request = PushRequest(encrypt=target.encrypt, only_resumable=True, mid_run=mid_run)
    result = push(run, remote.continued() if mid_run else remote, request)
    manifest = run.state.intact_manifest()
    return result, Watch.of(manifest) if manifest else None


@isolated
def keep_only(last: int, target: Target) -> None:
    """Nobody chose to delete the work that this job started over, so that stays."""
    policy = Policy(last=last, overridden=True)
    prune(reopen_remote(target.url, target.store), policy, DEFAULT_GRACE, dry_run=False)
