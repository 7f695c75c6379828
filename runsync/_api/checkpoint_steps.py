"""The steps of `run` that touch the agent's files, and so happen in a worker process."""

from dataclasses import dataclass
from pathlib import Path

from manifests.base.progress import Meter, OnProgress
from manifests.directory.run import Run, RunOptions
from manifests.directory.state import Position
from manifests.system.watch import Watch
from runsync._api.arguments import open_log
from runsync._process.isolation import isolated
from syncer import resume as starting
from syncer.maintain.prune import DEFAULT_GRACE, prune
from syncer.maintain.retention import Policy
from syncer.push.push import PushRequest, PushResult, push
from syncer.resume import StartRequest, StartResult
from syncer.stores.options import StoreOptions


@dataclass(frozen=True)
class Target:
    url: str
    options: RunOptions
    store: StoreOptions
    encrypt: bool


@isolated
def prepare(
    place: Path, target: Target, request: StartRequest, *, progress: OnProgress | None = None
) -> StartResult:
    log = open_log(target.url, target.store)
    return starting.start(place, log, target.options, request, Meter(progress))


@isolated
def push_checkpoint(
    directory: Path, target: Target, follows: Position | None
) -> tuple[PushResult, Watch | None]:
    run, log = Run.existing(directory, target.options, Meter()), open_log(target.url, target.store)
    run.remembered.update(log.store.settings())
    if not run.is_empty() and run.state.settings.url != log.url:
        # Claim it now, so that a restart finds it even if no checkpoint ever succeeds.
        with run.state.locked(run.meter, writing=True):
            run.remember_choices()
        if follows is not None:
            starting.follow_on(run, log.url, follows)
    result = push(run, log, PushRequest(encrypt=target.encrypt, only_resumable=True))
    manifest = run.state.intact_manifest()
    return result, Watch.of(manifest) if manifest else None


@isolated
def keep_only(last: int, target: Target) -> None:
    prune(open_log(target.url, target.store), Policy(last=last), DEFAULT_GRACE, dry_run=False)
