"""Push: capture the run, upload what is new, read it back, and only then commit the record."""

from contextlib import suppress
from typing import Literal, NamedTuple

from manifests.base.documents import Text
from manifests.base.errors import NotResumableError, UnavailableError
from manifests.base.findings import finding
from manifests.base.workers import Pool
from manifests.capture.capture import Captured, CaptureRequest, capture
from manifests.directory.run import Run
from manifests.directory.state import Position
from manifests.judge.rules import filesystem_warnings
from manifests.model.compare import differences
from manifests.model.manifest import LeftOut, Manifest
from manifests.model.report import Report, report_fields, stored_verdict
from syncer.format.records import Snapshot
from syncer.format.stored_manifest import DamagedSnapshotError, read_entries, read_root
from syncer.push.commit import Retry, commit, position_at, record_position
from syncer.push.plan import PushRequest, diverged_error, plan_push
from syncer.push.preflight import Preflight
from syncer.push.upload import Upload
from syncer.repository.log import RecordGarbledError
from syncer.repository.nesting import refuse_store_inside
from syncer.repository.pack_writer import PACKS_IN_FLIGHT
from syncer.repository.remote import COMMIT_ROUNDS, Remote
from syncer.repository.repository import Repository

Outcome = Literal["pushed", "healed", "unchanged", "behind", "skipped"]

_CAPTURES = 4


class PushResult(Report):
    """`snapshot` is the one that holds this directory's files; None if none does."""

    directory: Text
    url: Text
    outcome: Outcome
    snapshot: int | None
    snapshot_id: str | None
    bytes_sent: int
    encrypted: bool
    left_out: list[LeftOut]
    dry_run: bool


class _Ending(NamedTuple):
    outcome: Outcome
    repository: Repository | None  # None if a skipped push could not reach the store
    position: Position | None = None


def push(run: Run, remote: Remote, request: PushRequest) -> PushResult:
    refuse_store_inside(run.directory, remote.store.address)
    if run.is_empty():
        raise _empty_error(run)
    state = run.state
    with state.locked(run.meter, writing=not request.dry_run):
        run.refuse_unfinished_pull()
        if request.encrypt or state.ledger.encrypted:
            is_new = remote.url not in state.ledger.positions
            remote.keyring.require_password(remote.url, for_new_key=is_new)
        stat_cache, bytes_sent = state.stat_cache(), 0
        if not request.dry_run:
            state.remember()
        for attempt in range(_CAPTURES):
            with Pool(PACKS_IN_FLIGHT + 2) as pool:
                head_start = attempt == 0 and not request.force
                upload = Upload(run, remote, request, pool, head_start=head_start)
                wanted = CaptureRequest(
                    sink=upload.writer,
                    cache=stat_cache,
                    scratch_parent=None if request.dry_run else state.folder,
                    baseline=_borrow_baseline(run, upload, request) if request.force else None,
                )
                with capture(run, wanted) as got:
                    if ending := _conclude(run, request, upload, got):
                        return _result(run, request, upload, got, ending, bytes_sent)
            bytes_sent += upload.bytes_sent
    raise UnavailableError(
        f"{remote.url} and {run.directory} kept changing during the push", "Run the command again."
    )


def _conclude(run: Run, request: PushRequest, upload: Upload, got: Captured) -> _Ending | None:
    """Act on one capture until the store accepts the outcome. None: capture again."""
    if not got.manifest.files and not got.manifest.header.left_out:
        raise _empty_error(run)
    if request.only_resumable and stored_verdict(got.manifest.header) != "resumable":
        failed = upload.preflight.exception()
        return _Ending("skipped", None if failed else upload.preflight.result().repository)
    found, was_garbled = upload.preflight.result(), False
    for _ in range(COMMIT_ROUNDS):
        try:
            ending = _act(run, request, upload, got, found)
        except RecordGarbledError:
            if was_garbled:  # once may be the network, but twice is the store
                raise
            ending, was_garbled = Retry.ASK_AGAIN, True
        if ending is not Retry.ASK_AGAIN:
            return None if ending is Retry.CAPTURE_AGAIN else ending
        found = upload.preflight_again(found.repository)
    raise upload.remote.too_busy()


def _act(
    run: Run, request: PushRequest, upload: Upload, got: Captured, found: Preflight
) -> _Ending | Retry:
    repository, position = found.repository, found.ancestry.position
    before = run.state.kept_manifest(position.manifest) if position else None
    match plan_push(upload.assumed, found, before, got.manifest, force=request.force):
        case "capture-again":
            return Retry.CAPTURE_AGAIN
        case "diverged":
            return _adopt_or_refuse(run, request, got, found)
        case "unchanged" | "behind" as outcome:
            if position and not request.dry_run:
                _keep_position(run, repository, got, position)
            return _Ending(outcome, repository, position)
        case action:
            committed = None if request.dry_run else commit(run, found, upload, got)
            if isinstance(committed, Retry):
                return committed
            return _Ending("healed" if action == "heal" else "pushed", repository, committed)


def _keep_position(run: Run, repository: Repository, got: Captured, position: Position) -> None:
    """With nothing to commit, write the directory's state only if it is out of date."""
    state = run.state
    is_recorded = state.ledger.positions.get(repository.url) == position
    if not is_recorded or got.cache.keys != state.stat_cache().keys:
        record_position(run, repository, got, state.keep(got.manifest), position)
    run.remember_choices()


def _adopt_or_refuse(
    run: Run, request: PushRequest, got: Captured, found: Preflight
) -> _Ending | Retry:
    """A directory that equals the newest snapshot, such as a copy by rsync, is no conflict."""
    repository, head = found.repository, found.repository.head
    newest = head.newest
    if not (newest and head.tip == newest.id and _equals(run, repository, newest, got.manifest)):
        repository.refuse_fork()
        raise diverged_error(head, found.ancestry, repository.url, run.directory)
    if request.dry_run:
        return _Ending("unchanged", repository, position_at(newest, ""))
    position = position_at(newest, run.state.keep(got.manifest))
    record_position(run, repository, got, position.manifest, position)
    return Retry.CAPTURE_AGAIN  # as that snapshot's descendant, to see whether it needs healing


def _equals(run: Run, repository: Repository, snapshot: Snapshot, manifest: Manifest) -> bool:
    if (snapshot.files, snapshot.verdict) != (manifest.files, stored_verdict(manifest.header)):
        return False
    stored = _stored_manifest(run, repository, snapshot)
    return stored is not None and not any(differences(stored.entries, manifest.entries))


def _borrow_baseline(run: Run, upload: Upload, request: PushRequest) -> Manifest | None:
    """A copy without `.runsync/` may have lost history too, so compare it with the store's."""
    repository = upload.preflight.result().repository
    if repository.head.resumable is None or run.state.baseline() is not None:
        return None
    baseline = _stored_manifest(run, repository, repository.head.resumable)
    if baseline is not None and not request.dry_run:
        run.state.update(baseline=run.state.keep(baseline))
    return baseline


def _stored_manifest(run: Run, repository: Repository, snapshot: Snapshot) -> Manifest | None:
    fetch = repository.pack_reader(run.options.threads).read
    with suppress(DamagedSnapshotError):
        return read_entries(snapshot, read_root(snapshot, fetch), fetch)
    return None


def _result(
    run: Run, request: PushRequest, upload: Upload, got: Captured, ending: _Ending, sent_before: int
) -> PushResult:
    outcome, repository, position = ending
    upload.writer.wait()
    unencrypted = repository.unencrypted_warning() if repository else []
    return PushResult(
        **report_fields(got.manifest, [*filesystem_warnings(got.view), *unencrypted]),
        directory=str(run.directory),
        url=upload.remote.url,
        outcome=outcome,
        snapshot=position.snapshot if position else None,
        snapshot_id=position.id if position else None,
        bytes_sent=sent_before + upload.bytes_sent,
        encrypted=repository.is_encrypted if repository else upload.assumed.encrypted,
        left_out=got.manifest.header.left_out,
        dry_run=request.dry_run,
    )


def _empty_error(run: Run) -> NotResumableError:
    found = finding("run-empty", "the directory holds no file")
    return NotResumableError(f"{run.directory} is empty; nothing was stored", found.remedy, [found])
