"""Push: capture the run, upload what is new, read it back, and only then commit the record."""

from typing import Literal, NamedTuple

from pydantic import Field

from manifests.base.documents import Text
from manifests.base.errors import NotResumableError, UnavailableError
from manifests.base.findings import Verdict, finding
from manifests.base.workers import Pool
from manifests.capture.capture import Captured, CaptureRequest, capture
from manifests.directory.reading_cache import ReadingCache
from manifests.directory.run import Run
from manifests.directory.state import Position
from manifests.judge.rules import filesystem_warnings
from manifests.model.manifest import LeftOut, Manifest
from manifests.model.report import Report, report_fields, stored_verdict
from syncer.push.assumed import assume, corrected
from syncer.push.commit import Retry, commit, record_position
from syncer.push.plan import PushRequest, diverged_error, plan_checkpoint, plan_push
from syncer.push.preflight import Preflight, open_for_push
from syncer.push.upload import Upload
from syncer.repository.log import RecordGarbledError
from syncer.repository.nesting import refuse_store_inside
from syncer.repository.pack_writer import PACKS_IN_FLIGHT
from syncer.repository.remote import COMMIT_ROUNDS, Remote
from syncer.repository.repository import Repository
from syncer.tracking.cache import StoreCache
from syncer.tracking.relation import equal_newest, position_at
from syncer.tracking.takeover import place

Outcome = Literal["pushed", "healed", "unchanged", "behind", "skipped"]

_CAPTURES = 4


class PushResult(Report):
    """`snapshot` is the one that holds this directory's files; None if none does."""

    directory: Text
    url: Text
    shorthand: Text | None = None  # `url` as NAME:PATH, if it is in a named store
    outcome: Outcome
    snapshot: int | None
    snapshot_id: str | None
    bytes_sent: int
    encrypted: bool
    left_out: list[LeftOut]
    dry_run: bool
    is_aside: bool = Field(default=False, exclude=True, repr=False)
    stored_verdict: Verdict = Field(default="resumable", exclude=True, repr=False)
    is_overtaken: bool = Field(default=False, exclude=True, repr=False)
    is_fully_checked: bool = Field(default=True, exclude=True, repr=False)
    has_mapped_file: bool = Field(default=False, exclude=True, repr=False)


class _Ending(NamedTuple):
    outcome: Outcome
    repository: Repository | None  # None if a skipped push could not reach the store
    position: Position | None = None
    is_overtaken: bool = False


def push(run: Run, remote: Remote, request: PushRequest) -> PushResult:
    refuse_store_inside(run.directory, remote.store.address)
    remote.store.refuse_config_inside(run.directory)
    request = request._replace(encrypt=request.encrypt or remote.store.options.must_encrypt)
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
                upload = _begin(run, remote, request, pool, attempt)
                capture_request = CaptureRequest(
                    sink=upload.sink,
                    cache=stat_cache,
                    readings=ReadingCache(state, writing=not request.dry_run),
                    mid_run=request.mid_run,
                    scratch_parent=None if request.dry_run else state.folder,
                    baseline=_borrow_baseline(upload) if request.force else None,
                )
                with capture(run, capture_request) as captured:
                    if isinstance(ending := _conclude(upload, captured), _Ending):
                        return _result(upload, captured, ending, bytes_sent)
            bytes_sent += upload.bytes_sent
    raise UnavailableError(
        f"{remote.url} and {run.directory} kept changing during the push", "Run the command again."
    )


def _begin(run: Run, remote: Remote, request: PushRequest, pool: Pool, attempt: int) -> Upload:
    """Start reading the head. A first attempt trusts the cache, and does not wait for it."""
    ledger, cache = run.state.ledger, StoreCache(run.state, remote.url)
    assumed = assume(cache, ledger, encrypt=request.encrypt)
    opening = pool.submit(open_for_push, run, remote, encrypt=assumed.encrypted, key=assumed.key)
    if assumed.encrypted and attempt == 0:
        expected = assumed.key.derivation if assumed.key else cache.derivation()
        if expected or remote.url not in ledger.positions:
            keyring = remote.keyring
            keyring.derive_now(expected or keyring.new_derivation(remote.url), remote.url)
    if request.force or attempt > 0 or (ledger.positions and assumed.parent is None):
        assumed = corrected(assumed, opening.result(), run.options.threads)
    return Upload(run, remote, request, cache, assumed, pool, opening)


def _conclude(upload: Upload, captured: Captured) -> _Ending | Retry:
    """Act on one capture until the store accepts the outcome, or a new capture is needed."""
    manifest, first = captured.manifest, upload.first_preflight
    if not manifest.files and not manifest.header.left_out:
        raise _empty_error(upload.run)
    if upload.request.only_resumable and stored_verdict(manifest.header) != "resumable":
        # Nothing is to be stored, so a store that cannot be reached does not fail this push.
        return _Ending("skipped", None if first.exception() else first.result().repository)
    found, was_garbled = first.result(), False
    for _ in range(COMMIT_ROUNDS):
        try:
            ending = _act(upload, captured, found)
        except RecordGarbledError:
            if was_garbled:  # once may be the network, but twice is the store
                raise
            ending, was_garbled = "ask-again", True
        if ending != "ask-again":
            return ending
        found = upload.preflight_again(found.repository)
    raise upload.remote.too_busy()


def _act(upload: Upload, captured: Captured, found: Preflight) -> _Ending | Retry:
    request, repository, position = upload.request, found.repository, found.ancestry.position
    before = upload.run.state.kept_manifest(position.manifest) if position else None
    if claim := request.claim:
        planned = plan_checkpoint(claim, upload.assumed, found, before, captured.manifest)
    else:
        planned = plan_push(upload.assumed, found, before, captured.manifest, force=request.force)
    is_overtaken = claim is not None and place(claim, repository.head, found.ancestry) == "aside"
    match planned:
        case "capture-again":
            return "capture-again"
        case "diverged":
            return _adopt_or_refuse(upload, captured, found)
        case "unchanged" | "behind" as outcome:
            if position and not request.dry_run:
                _stay_at(position, upload.run, repository, captured)
                if outcome == "unchanged":  # a pull leaves none
                    upload.save_part_hashes(captured.manifest)
            return _Ending(outcome, repository, position, is_overtaken)
        case action:
            committed = None if request.dry_run else commit(found, upload, captured)
            if isinstance(committed, str):
                return committed
            done: Outcome = "healed" if action == "heal" else "pushed"
            return _Ending(done, repository, committed, is_overtaken)


def _stay_at(position: Position, run: Run, repository: Repository, captured: Captured) -> None:
    """With nothing to commit, write the directory's state only if it is out of date."""
    is_recorded = run.state.ledger.positions.get(repository.url) == position
    last, now = run.state.intact_manifest(), captured.manifest
    # Keeping the earlier one spares later pushes the reading of two.
    manifest = last if last and last.equals_but_for_its_date(now) else now
    if manifest is now or not is_recorded or captured.cache.keys != run.state.stat_cache().keys:
        record_position(run, repository, captured, position, run.state.keep(manifest))
    run.remember_choices()


def _adopt_or_refuse(upload: Upload, captured: Captured, found: Preflight) -> _Ending | Retry:
    """A directory that equals the newest snapshot, such as a copy by rsync, is no conflict."""
    run, repository, head = upload.run, found.repository, found.repository.head
    if (newest := equal_newest(repository, captured.manifest, run.options.threads)) is None:
        repository.refuse_fork()
        raise diverged_error(head, found.ancestry, repository.store.as_typed, run.directory)
    if upload.request.dry_run:
        return _Ending("unchanged", repository, position_at(newest, ""))
    position = position_at(newest, run.state.keep(captured.manifest))
    record_position(run, repository, captured, position, position.manifest)
    return "capture-again"  # as that snapshot's descendant, to see whether it needs healing


def _borrow_baseline(upload: Upload) -> Manifest | None:
    """A copy without `.runsync/` may have lost history too, so compare it with the store's."""
    run, repository = upload.run, upload.first_preflight.result().repository
    if repository.head.resumable is None or run.state.baseline() is not None:
        return None
    baseline = repository.manifest_of(repository.head.resumable, run.options.threads)
    if baseline is not None and not upload.request.dry_run:
        run.state.update(baseline=run.state.keep(baseline))
    return baseline


def _result(upload: Upload, captured: Captured, ending: _Ending, sent_before: int) -> PushResult:
    outcome, repository, position, is_overtaken = ending
    upload.writer.wait()
    unencrypted = repository.unencrypted_warning() if repository else []
    warnings = [*filesystem_warnings(captured.view), *unencrypted]
    if position and position.kept and outcome == "unchanged":
        message = f"the snapshot does not hold this machine's {', '.join(position.kept)}"
        warnings.append(finding("setting-not-stored", message))
    return PushResult(
        **report_fields(captured.manifest, warnings),
        directory=str(upload.run.directory),
        url=upload.remote.url,
        shorthand=upload.remote.store.shorthand,
        outcome=outcome,
        snapshot=position.snapshot if position else None,
        snapshot_id=position.id if position else None,
        bytes_sent=sent_before + upload.bytes_sent,
        encrypted=repository.is_encrypted if repository else upload.assumed.encrypted,
        left_out=captured.manifest.header.left_out,
        dry_run=upload.request.dry_run,
        is_aside=position is not None and position.aside,
        is_overtaken=is_overtaken,
        is_fully_checked=not captured.view.budget.skipped,
        has_mapped_file=captured.has_mapped_file,
        stored_verdict=stored_verdict(captured.manifest.header),
    )


def _empty_error(run: Run) -> NotResumableError:
    found = finding("run-empty", "the directory holds no file")
    return NotResumableError(f"{run.directory} is empty; nothing was stored", found.remedy, [found])
