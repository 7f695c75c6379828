"""Pull from a repository: choose a snapshot, run the stages, and record the new position."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from blake3 import blake3

from manifests.agents import table
from manifests.base.documents import Text
from manifests.base.errors import ConflictError, NotResumableError, UsageError
from manifests.base.findings import Finding, finding
from manifests.base.text import command, count
from manifests.capture.exclusions import merged_excludes
from manifests.contract.adaptation import Adapted
from manifests.directory.run import Run
from manifests.directory.stat_cache import StatCache
from manifests.directory.state import Position
from manifests.model.manifest import CHUNK_SIZE, Entry, Manifest, Time
from manifests.model.report import Report, report_fields
from manifests.system.machine import host_name
from syncer.format.records import Snapshot, within
from syncer.format.stored_manifest import DamagedSnapshotError, read_index, read_manifest
from syncer.pull import stages
from syncer.pull.placement import destination, place
from syncer.pull.plan import PullPlan
from syncer.pull.stages import Job
from syncer.pull.target import REPLACED, replaced_folder, target_for
from syncer.repository.assembly import Assembly
from syncer.repository.confirm import confirm_packs
from syncer.repository.history import At, history, snapshots_at, with_snapshot
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository
from syncer.tracking.cache import StoreCache, recording
from syncer.tracking.relation import Ancestry, find_ancestry, position_at

_MAX_FALLBACKS = 20


@dataclass(frozen=True)
class PullRequest:
    at: At | None = None
    force: bool = False
    fallback: bool = False
    salvage: bool = False
    as_is: bool = False
    dry_run: bool = False

    def __post_init__(self) -> None:
        if self.fallback and self.salvage:
            raise UsageError("--fallback and --salvage ask for different snapshots", "Choose one.")


class PullResult(Report):
    """`instead_of` is the snapshot that --fallback passed over."""

    directory: Text
    url: Text
    snapshot: int
    snapshot_id: str
    created: Time
    host: Text
    instead_of: int | None
    written: int
    removed: int
    bytes_received: int
    set_aside: list[Text]
    set_aside_in: Text | None
    adapted: list[Adapted]
    salvaged: bool
    resume_command: Text | None
    dry_run: bool


class _SnapshotSource(Assembly):
    """A stored snapshot as a `Source`. With --fallback, `instead_of` is the one passed over."""

    def __init__(
        self, run: Run, repository: Repository, snapshot: Snapshot, instead_of: int | None = None
    ) -> None:
        self.repository, self.snapshot, self.instead_of = repository, snapshot, instead_of
        self.url, self.name = repository.url, f"Snapshot {snapshot.number} of {repository.url}"
        self.warnings = repository.unencrypted_warning()
        self.reader = repository.pack_reader(run.options.threads)
        pieces = StoreCache(run.state, self.url).pieces()
        # Always fetch the root, or the cache would hide that the store has lost the snapshot.
        for chunk in snapshot.root:
            pieces.pop(chunk.blake3, None)
        self.manifest, self.index = read_manifest(snapshot, recording(self.reader.read, pieces))
        self.index_pieces = [pieces[chunk.blake3] for chunk in self.index.own_chunks]
        super().__init__(self.index.contents, self.reader, run.meter)

    def size_without_holes(self, entries: Sequence[Entry]) -> int:
        hole = blake3(bytes(CHUNK_SIZE)).hexdigest()
        chunks = (chunk for entry in entries for chunk in self.index.contents.chunks_of(entry))
        return sum(chunk.size for chunk in chunks if chunk.blake3 != hole)


def pull(run: Run, remote: Remote, request: PullRequest) -> PullResult:
    return with_snapshot(remote, request.at, partial(_pull_or_fall_back, run, request))


def _pull_or_fall_back(
    run: Run, request: PullRequest, repository: Repository, wanted: Snapshot
) -> PullResult:
    try:
        if request.at is None and repository.head.unreadable and not request.salvage:
            message = f"The newest record of {repository.url} is damaged"
            raise NotResumableError(message, "", repository.record_damage())
        return _pull_snapshot(run, request, _SnapshotSource(run, repository, wanted))
    except NotResumableError as refusal:
        # The position records the tip that --fallback passed over, so the next push may follow it.
        skipped = repository.head.tip if request.at is None else ""
        repository = repository.refreshed()
        if repository.has_pruned(wanted):
            raise
        if request.fallback:
            for earlier in islice(_fallbacks(repository, wanted), _MAX_FALLBACKS):
                with suppress(NotResumableError):
                    source = _SnapshotSource(run, repository, earlier, wanted.number)
                    return _pull_snapshot(run, request, source, skipped)
        if refusal.findings and not request.salvage:
            refusal.remedy = _alternatives(run, repository, wanted, tried=request.fallback)
        raise


def _pull_snapshot(
    run: Run, request: PullRequest, source: _SnapshotSource, skipped: str = ""
) -> PullResult:
    header, damage = source.manifest.header, source.repository.scrub_damage(source.snapshot)
    report_on = partial(report_fields, accept=run.options.accept, session=run.options.session)
    stored = report_on(source.manifest, damage)
    if stored["verdict"] == "not-resumable" and not request.salvage:
        raise NotResumableError(f"{source.name} is not resumable", "", stored["findings"])
    agent = run.chosen_agent or table.recorded(header.agent)
    to = destination(header, run.directory, run.options.path_map)
    placement = place(source.manifest, agent, to, as_is=request.as_is)

    with target_for(run, dry_run=request.dry_run) as target:
        job = Job(run, source, agent, placement, target, request.as_is, request.salvage)
        ancestry = find_ancestry(target.state.ledger, source.repository)
        replaceable = _replaceable(job, source, ancestry.position)
        with stages.capture_local(job, replaceable) as local:
            plan = stages.plan(job, local, replaceable)
            if not request.force:
                _refuse_to_lose_work(job, plan, ancestry)
            aside_in = replaced_folder(target.state, plan.aside)
            if request.dry_run:
                outcome = stages.preview(job, local)
            else:
                staged = stages.stage(job, local)
                adapted = stages.with_local_logins(job, local, stages.adapt(job, staged))
                judged = stages.judge(job, adapted)
                record = partial(_record, job, source, skipped, local.cache)
                outcome = stages.install(job, local, plan, judged, aside_in, record)

    report = report_on(outcome.manifest, outcome.findings)
    resume = agent.resume_command(run.directory, outcome.manifest.header, run.options.session)
    return PullResult(
        **{**report, "live": False},
        directory=str(run.directory),
        url=source.url,
        snapshot=source.snapshot.number,
        snapshot_id=source.snapshot.id,
        created=source.snapshot.created,
        host=source.snapshot.host,
        instead_of=source.instead_of,
        written=outcome.written,
        removed=len(plan.remove),
        bytes_received=source.reader.received,
        set_aside=plan.aside,
        set_aside_in=str(run.state.folder / aside_in) if plan.aside else None,
        adapted=list(outcome.notes),
        salvaged=request.salvage and report["verdict"] == "not-resumable",
        resume_command=resume if report["verdict"] == "resumable" else None,
        dry_run=request.dry_run,
    )


def _replaceable(job: Job, source: _SnapshotSource, position: Position | None) -> dict[str, Entry]:
    """The files as last pushed or pulled, which a pull may overwrite if the store has them too."""
    if position is None or not _is_still_stored(source, position):
        return {}
    manifest = job.target.state.kept_manifest(position.manifest)
    return manifest.entries if manifest else {}


def _is_still_stored(source: _SnapshotSource, position: Position) -> bool:
    repository, head = source.repository, source.repository.head
    if position.record in head.unreadable or within(head.damaged, position.record):
        return False
    is_marked_resumable = head.newest and head.newest.verdict == "resumable"
    if source.instead_of == position.snapshot and is_marked_resumable:
        return False  # --fallback passed over it despite its verdict, so its packs are damaged
    if position.record <= source.snapshot.record:  # a newer snapshot supersedes these files
        return True
    own = [s for s in snapshots_at(repository, position.record) or () if s.id == position.id]
    if own and within(head.kept, position.record):
        with suppress(DamagedSnapshotError):
            needed = read_index(own[0], source.reader.read).contents
            confirmed = confirm_packs(repository, needed.packs, needed.chunks.values)
            return len(confirmed) == len(needed.packs)
    return False


def _refuse_to_lose_work(job: Job, plan: PullPlan, ancestry: Ancestry) -> None:
    url, directory = job.source.url, job.run.directory
    force = f"{command('runsync', 'pull', url, directory)} --force"
    if ancestry.status == "lost":
        raise ConflictError(
            f"{url} no longer holds the snapshot that {directory} descends from",
            f"The store was rolled back or recreated. Push with --force to keep yours, or {force}",
        )
    if plan.conflicts:
        raise ConflictError(
            f"Not pulled: {directory} has {count(len(plan.conflicts), 'local change')}",
            f"Push them, or set them aside in .runsync/{REPLACED}/ with {force}",
            [finding("local-change", why, path) for path, why in plan.conflicts.items()],
        )


def _record(
    job: Job, source: _SnapshotSource, skipped: str, cache: StatCache, installed: Manifest
) -> None:
    """Write to `.runsync/` what the directory now holds, and which snapshot it came from."""
    state, snapshot, url = job.target.state, source.snapshot, source.url
    header, entries = installed.header, installed.entries
    here = {
        "host": host_name(),
        "directory": str(job.run.directory),
        "home": os.path.expanduser("~"),
        "roots": {root: str(location) for root, location in job.placement.roots.items()},
        "moved": [],
        "excludes": merged_excludes(header.excludes, job.target.here.excludes, entries),
    }
    job.run.remember_choices(state)
    state.update(encrypted=state.ledger.encrypted or source.repository.is_encrypted)
    if source.damaged:
        # The directory equals no snapshot, so it gets no position. Its manifest still lists the
        # lost files, so that `verify` keeps reporting them as missing.
        lost = {path: job.placement.entries[path] for path in source.damaged}
        manifest = Manifest(source.manifest.header.model_copy(update=here), entries | lost)
        state.forget_position(url)
        state.adopt(state.keep(manifest), manifest)
        state.update(salvaged=_salvage_note(snapshot.number, source.damaged.values()))
        return
    manifest = Manifest(header.model_copy(update=here), entries)
    position = position_at(snapshot, state.keep(manifest), skipped)
    state.adopt(position.manifest, manifest, cache.still_true_of(manifest), (url, position))
    findings = report_fields(manifest, session=job.run.options.session)["findings"]
    state.update(salvaged=_salvage_note(snapshot.number, findings) if job.salvage else "")
    StoreCache(state, url).save_index(snapshot, source.index_pieces)


def _salvage_note(snapshot: int, findings: Iterable[Finding]) -> str:
    losses = [f"{f.path or 'the run'} [{f.code}]" for f in findings if f.severity == "blocks"]
    more = f" and {len(losses) - 3:,} more" if len(losses) > 3 else ""
    named = ", ".join(losses[:3]) + more
    return f"it was salvaged from snapshot {snapshot}, with a loss in {named}" if losses else ""


def _fallbacks(repository: Repository, wanted: Snapshot) -> Iterator[Snapshot]:
    """Newest first. If the newest record is damaged, `wanted` is itself the first fallback."""
    last = wanted.record if repository.head.unreadable else wanted.record - 1
    marked = repository.head.resumable
    if marked and marked.record <= last:
        yield marked
        last = marked.record - 1
    older = (snapshot for snapshot in history(repository) if snapshot.record <= last)
    yield from (each for each in older if repository.head.verdict_of(each) == "resumable")


def _alternatives(run: Run, repository: Repository, wanted: Snapshot, *, tried: bool) -> str:
    again = command("runsync", "pull", repository.url, run.directory)
    if tried or (earlier := next(_fallbacks(repository, wanted), None)) is None:
        return f"No earlier snapshot is resumable. {again} --salvage takes whatever is intact."
    return (
        f"The last resumable snapshot is {earlier.number}, from "
        f"{earlier.created:%Y-%m-%d %H:%M:%S} UTC: {again} --fallback takes it. "
        "--salvage takes whatever is intact of this one."
    )
