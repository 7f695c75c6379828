"""The steps of `run`. They happen in a worker process, since most touch the agent's files."""

from pathlib import Path
from typing import NamedTuple

from manifests.base.findings import finding
from manifests.base.progress import Meter, OnProgress
from manifests.directory.run import Run, RunOptions
from manifests.directory.state import Position
from manifests.sqlite.wal import is_committing
from manifests.system.watch import Watch
from runsync._api.arguments import reopen_remote
from runsync._process.isolation import isolated
from syncer.format.records import Job, JobStatus
from syncer.maintain.prune import CONDEMNED_WORTH_CARRYING, DEFAULT_GRACE, prune
from syncer.maintain.retention import Policy
from syncer.many.neighbours import neighbours_are_encrypted
from syncer.push.plan import PushRequest
from syncer.push.push import PushResult, push
from syncer.repository.remote import Remote
from syncer.resume.start import Started, StartRequest, follow_on, start
from syncer.stores.options import StoreOptions
from syncer.tracking import job_log
from syncer.tracking.takeover import Claim


class Target(NamedTuple):
    url: str
    options: RunOptions
    store: StoreOptions
    encrypt: bool

    def open(self) -> Remote:
        return reopen_remote(self.url, self.store)


class Attempt(NamedTuple):
    claim: Claim
    follows: Position | None
    is_first: bool  # the job has no snapshot yet
    is_final: bool
    mid_run: bool
    wal_databases: tuple[Path, ...]


class Pushed(NamedTuple):
    result: PushResult
    watch: Watch | None
    # One that no later stat will show: a commit that could not be read yet, or one to a mapping.
    may_lack_write: bool


@isolated
def prepare(
    place: Path, target: Target, request: StartRequest, *, progress: OnProgress | None = None
) -> tuple[Started, Target]:
    """The target comes back with its password command's output, so that checkpoints reuse it."""
    remote = target.open()
    has_password = remote.keyring.is_given
    is_beside_encrypted = not request.encrypt and neighbours_are_encrypted(remote)
    request = request._replace(encrypt=request.encrypt or (is_beside_encrypted and has_password))
    result, claim = start(place, remote, target.options, request, Meter(progress))
    is_warned = any(found.code == "not-encrypted" for found in result.findings)
    if (has_password or is_beside_encrypted) and not (result.encrypted or is_warned):
        why = "a password is set" if has_password else "the runs beside it are"
        warning = finding("not-encrypted", f"the run is not encrypted, although {why}")
        result = result.model_copy(update={"findings": [*result.findings, warning]})
    return Started(result, claim), target


@isolated
def push_checkpoint(directory: Path, target: Target, attempt: Attempt) -> Pushed:
    may_lack_commit = any(map(is_committing, attempt.wal_databases))
    run, remote = Run.existing(directory, target.options, Meter()), target.open()
    run.remembered.update(remote.store.settings())
    claim, has_files = attempt.claim, not run.is_empty()
    if has_files and run.state.settings.url != remote.url:
        # Save the URL now, so that a restart finds this directory even if every checkpoint fails.
        with run.state.locked(run.meter, writing=True):
            run.remember_choices()
        if attempt.follows is not None:
            follow_on(run, remote.url, attempt.follows)
    if has_files and attempt.is_first:
        claim = job_log.heed_tickets(remote, claim)
    request = PushRequest(
        encrypt=target.encrypt,
        only_resumable=not attempt.is_final,
        mid_run=attempt.mid_run,
        claim=claim,
    )
    result = push(run, remote.continued() if attempt.mid_run else remote, request)
    if attempt.is_first and result.snapshot is not None:
        job_log.discard_tickets(remote, claim.job)
    manifest = run.state.intact_manifest()
    watch = Watch.of(manifest) if manifest else None
    return Pushed(result, watch, may_lack_commit or result.has_mapped_file)


@isolated
def record_end(target: Target, job: Job, state: JobStatus, snapshot_id: str | None) -> None:
    job_log.record_end(target.open(), job, state, snapshot_id)


@isolated
def thin(target: Target, policy: Policy) -> int:
    """Returns how many snapshots are kept."""
    remote = target.open()
    result = prune(remote, policy, DEFAULT_GRACE, dry_run=False)
    if result.packs_waiting > CONDEMNED_WORTH_CARRYING:  # or every checkpoint's record lists them
        result = prune(remote, policy, DEFAULT_GRACE, dry_run=False)
    return len(result.kept)
