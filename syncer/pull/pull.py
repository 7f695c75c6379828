"""Pull: choose a snapshot, and refuse one that could not be resumed."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from manifests.base.errors import NotResumableError
from manifests.base.text import command
from manifests.directory.run import Run
from manifests.model.report import report_fields
from syncer.format.records import Snapshot
from syncer.format.stored_manifest import read_manifest
from syncer.pull.stages import PullRequest, PullResult, Source, restore
from syncer.repository.history import resumable_history, with_snapshot
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository
from syncer.tracking.cache import StoreCache, recording

_MOST_FALLBACKS = 20


def pull(run: Run, remote: Remote, request: PullRequest) -> PullResult:
    return with_snapshot(
        remote, request.at, lambda found, wanted: _pull_or_fall_back(run, found, request, wanted)
    )


def _pull_or_fall_back(
    run: Run, repository: Repository, request: PullRequest, wanted: Snapshot
) -> PullResult:
    try:
        if request.at is None and repository.head.unreadable and not request.salvage:
            raise NotResumableError(
                f"The newest record of {repository.url} is damaged", "", repository.record_damage()
            )
        return _pull_snapshot(run, repository, request, wanted, skipped="")
    except NotResumableError as refusal:
        tip, repository = repository.head.tip, repository.refreshed()
        if repository.has_pruned(wanted):
            raise
        if request.fallback:
            for earlier in islice(_earlier(repository, wanted), _MOST_FALLBACKS):
                with suppress(NotResumableError):
                    skipped = tip if request.at is None else ""
                    return _pull_snapshot(run, repository, request, earlier, skipped, wanted.number)
        if refusal.findings and not request.salvage:
            refusal.remedy = _alternatives(run, repository, wanted, tried=request.fallback)
        raise


def _earlier(repository: Repository, wanted: Snapshot) -> Iterator[Snapshot]:
    """After a damaged record, the newest readable snapshot is itself a step back."""
    last = wanted.record if repository.head.unreadable else wanted.record - 1
    marked = repository.head.resumable
    if marked and marked.record <= last:
        yield marked
        last = marked.record - 1
    yield from (snapshot for snapshot in resumable_history(repository) if snapshot.record <= last)


def _alternatives(run: Run, repository: Repository, wanted: Snapshot, *, tried: bool) -> str:
    again = command("runsync", "pull", repository.url, run.directory)
    salvage = f"{again} --salvage takes whatever is intact."
    if tried or (earlier := next(_earlier(repository, wanted), None)) is None:
        return f"No earlier snapshot is resumable. {salvage}"
    return (
        f"The last resumable snapshot is {earlier.number}, from "
        f"{earlier.created:%Y-%m-%d %H:%M:%S} UTC: {again} --fallback takes it. "
        "--salvage takes whatever is intact of this one."
    )


def _pull_snapshot(
    run: Run,
    repository: Repository,
    request: PullRequest,
    snapshot: Snapshot,
    skipped: str,
    instead_of: int | None = None,
) -> PullResult:
    reader = repository.pack_reader(run.options.threads)
    pieces = StoreCache(run.state, repository.url).pieces()
    for chunk in snapshot.root:  # a snapshot that the store has lost must not pass for stored
        pieces.pop(chunk.blake3, None)
    manifest, index = read_manifest(snapshot, recording(reader.read, pieces))
    options = run.options
    stored = report_fields(
        manifest, repository.scrub_damage(snapshot), accept=options.accept, session=options.session
    )
    if stored["verdict"] == "not-resumable" and not request.salvage:
        raise NotResumableError(
            f"Snapshot {snapshot.number} of {repository.url} is not resumable",
            "",
            stored["findings"],
        )
    kept = [pieces[chunk.blake3] for chunk in index.own_chunks]
    pieces.clear()
    source = Source(repository, reader, index, manifest, kept, skipped, instead_of)
    return restore(run, source, request)
