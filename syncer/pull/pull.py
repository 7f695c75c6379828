"""Pull from a repository: choose a snapshot, run the stages, and record the new position."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from blake3 import blake3

from manifests.agents import table
from manifests.base.documents import Text
from manifests.base.errors import ConflictError, NotResumableError, UsageError
from manifests.base.findings import Finding, finding
from manifests.base.text import command, count
from manifests.capture.capture import Captured
from manifests.capture.exclusions import merged_excludes
from manifests.contract.adaptation import Adapted
from manifests.directory.run import Run
from manifests.directory.state import Position
from manifests.model.manifest import CHUNK_SIZE, Entry, Manifest, Time
from manifests.model.paths import REPLACED
from manifests.model.report import Report, report_fields
from manifests.system.machine import host_name
from syncer.format.chunk_map import ChunkMap
from syncer.format.lineage import descends_from
from syncer.format.records import Snapshot, within
from syncer.format.stored_manifest import read_manifest
from syncer.pull import machine_files, stages
from syncer.pull.clearance import Clearance, Direction, Storage, clear
from syncer.pull.placement import destination, place
from syncer.pull.plan import PullPlan
from syncer.pull.stages import Job
from syncer.pull.target import replaced_folder, target_for
from syncer.repository.assembly import Assembly
from syncer.repository.confirm import is_intact
from syncer.repository.history import At, history, with_snapshot
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository
from syncer.tracking.cache import StoreCache, recording
from syncer.tracking.relation import Ancestry, find_ancestry, position_at, snapshot_of

_MAX_FALLBACKS = 20


@dataclass(frozen=True)
class PullRequest:
    at: At | None = None
    force: bool = False
    fallback: bool = False
    salvage: bool = False
    as_is: bool = False
    dry_run: bool = False
    take: Sequence[str] = ()
    at_once: int = 1  # the pulls of a restore share one pull's memory

    def __post_init__(self) -> None:
        if self.fallback and self.salvage:
            raise UsageError("--fallback and --salvage ask for different snapshots", "Choose one.")


class PullResult(Report):
    """`instead_of` is the snapshot that --fallback passed over.

    `kept` are the snapshot's settings that were not written, since this machine keeps its own.
    """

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
    kept: list[Text]
    adapted: list[Adapted]
    salvaged: bool
    resume_command: Text | None
    dry_run: bool


class UnfitHereError(NotResumableError):
    """The run is sound, but this machine or this command line cannot resume it."""


class _SnapshotSource(Assembly):
    """A stored snapshot as a `Source`. With --fallback, `instead_of` is the one passed over."""

    def __init__(
        self,
        run: Run,
        request: PullRequest,
        repository: Repository,
        snapshot: Snapshot,
        instead_of: int | None = None,
    ) -> None:
        self.repository, self.snapshot, self.instead_of = repository, snapshot, instead_of
        self.url, self.name = repository.url, f"Snapshot {snapshot.number} of {repository.url}"
        self.as_typed = repository.store.as_typed
        self.warnings = repository.unencrypted_warning()
        self.reader = repository.pack_reader(run.options.threads, request.at_once)
        self._cache = StoreCache(run.state, self.url)
        pieces = self._cache.pieces()
        # Always fetch the root, or the cache would hide that the store has lost the snapshot.
        for chunk in snapshot.root:
            pieces.pop(chunk.blake3, None)
        self.manifest, self.index = read_manifest(snapshot, recording(self.reader.read, pieces))
        self.index_pieces = [pieces[chunk.blake3] for chunk in self.index.own_chunks]
        super().__init__(self.index.contents, self.reader, run.meter)

    def earlier_contents(self) -> ChunkMap:
        return cached.snapshot_index.contents if (cached := self._cache.index()) else ChunkMap()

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
        if request.at is None and not request.salvage:
            repository.refuse_damaged_head()
        return _pull_snapshot(run, request, _SnapshotSource(run, request, repository, wanted))
    except NotResumableError as refusal:
        # The position records the tip that --fallback passed over, so the next push may follow it.
        skipped = repository.head.tip if request.at is None else ""
        repository = repository.refreshed()
        if repository.has_pruned(wanted):
            raise
        is_sound = wanted.verdict == "resumable" and not _is_store_damage(refusal)
        if request.fallback:
            for earlier in islice(_fallbacks(repository, wanted), _MAX_FALLBACKS):
                try:
                    source = _SnapshotSource(run, request, repository, earlier, wanted.number)
                    return _pull_snapshot(run, request, source, skipped)
                except NotResumableError as other:
                    is_sound = is_sound or not _is_store_damage(other)
        if refusal.findings and not request.salvage:
            refusal.remedy = _alternatives(run, repository, wanted, tried=request.fallback)
        if is_sound:
            raise UnfitHereError(refusal.message, refusal.remedy, refusal.findings) from None
        raise


def _is_store_damage(refusal: NotResumableError) -> bool:
    return any(f.code in ("stored-bytes-damaged", "record-damaged") for f in refusal.findings)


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
        homes = machine_files.homes_in(run, agent, placement, header.excludes)
        kept = machine_files.parts_to_keep(placement, homes, request.take, target.unfinished())
        incoming = machine_files.without(placement, homes, kept)
        job = Job(
            run,
            source,
            agent,
            incoming,
            target,
            request.as_is,
            request.salvage,
            request.take,
            homes,
        )
        ancestry = find_ancestry(target.state.ledger, source.repository)
        replaceable, clearance = _replaceable(job, source, ancestry.position)
        with stages.capture_local(job, replaceable) as local:
            here = local.manifest.entries
            job = job._replace(placement=machine_files.with_local(incoming, homes, here))
            plan = stages.plan(job, local, replaceable, clearance)
            if not request.force:
                _refuse_to_lose_work(job, plan, ancestry, clearance)
            aside_in = replaced_folder(target.state, plan.aside)
            if request.dry_run:
                outcome = stages.preview(job, local)
            else:
                staged = stages.stage(job, local, plan)
                adapted = stages.with_local_logins(job, local, stages.adapt(job, staged))
                judged = stages.judge(job, adapted)
                own = machine_files.not_stored(homes, job.placement, placement)
                record = partial(_record, job, source, skipped, own, local)
                outcome = stages.install(job, local, plan, judged, aside_in, record)

    found = list(outcome.findings)
    if clearance.removed in ("spare", "set-aside") and plan.strays:
        found.append(
            finding("work-set-aside", f"snapshot {source.snapshot.number} {clearance.why}")
        )
    report = report_on(outcome.manifest, found)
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
        kept=machine_files.differing(homes, kept, placement.entries, here),
        adapted=list(outcome.notes),
        salvaged=request.salvage and report["verdict"] == "not-resumable",
        resume_command=resume if report["verdict"] == "resumable" else None,
        dry_run=request.dry_run,
    )


def _replaceable(
    job: Job, source: _SnapshotSource, position: Position | None
) -> tuple[dict[str, Entry], Clearance]:
    """The files as last pushed or pulled, and what may become of those that are still the same."""
    manifest = job.target.state.kept_manifest(position.manifest) if position else None
    if position is None or manifest is None:
        return {}, Clearance()
    direction = _direction(source.snapshot, position)
    storage = _storage(source, position, is_needed=direction == "earlier")
    sessions = manifest.header.sessions, source.manifest.header.sessions
    # A position lists this machine's own settings, which its snapshot may not hold.
    entries = {p: e for p, e in manifest.entries.items() if not job.is_taken(p)}
    return entries, clear(direction, storage, *sessions, job.run.options.session)


def _direction(pulled: Snapshot, position: Position) -> Direction:
    if position.aside and pulled.id != position.id and not pulled.aside:
        return "override"
    if pulled.record <= position.record:
        return "earlier" if pulled.id != position.id else "same"
    # A lineage does not list the snapshots that are stored aside, so it cannot vouch for one.
    descends = not position.aside and descends_from(pulled, position.record)
    return "later" if descends is None else "descendant" if descends else "override"


def _storage(source: _SnapshotSource, position: Position, *, is_needed: bool) -> Storage:
    """`is_needed`: only the position's own snapshot has the files, so its packs are confirmed."""
    repository, head = source.repository, source.repository.head
    if position.record in head.unreadable or within(head.damaged, position.record):
        return "damaged"
    is_marked_resumable = head.newest and head.newest.verdict == "resumable"
    if source.instead_of == position.snapshot and is_marked_resumable:
        return "damaged"  # --fallback passed over it despite its verdict
    if not within(head.kept, position.record):
        return "pruned"
    if is_needed and not (
        (own := snapshot_of(position, repository)) and is_intact(repository, own)
    ):
        return "damaged"
    return "intact"


def _refuse_to_lose_work(
    job: Job, plan: PullPlan, ancestry: Ancestry, clearance: Clearance
) -> None:
    url, directory = job.source.as_typed, job.run.directory
    force = f"{command('runsync', 'pull', url, directory)} --force"
    changes = [finding("local-change", why, path) for path, why in plan.conflicts.items()]
    if ancestry.status == "lost":
        raise ConflictError(
            f"{url} no longer holds the snapshot that {directory} descends from",
            f"The store was rolled back or recreated. Push with --force to keep yours, or {force}",
        )
    if clearance.why in plan.conflicts.values():
        raise ConflictError(
            f"Not pulled: {count(len(changes), 'file')} in {directory} would lose work",
            f"Pull to another directory, or add --force to set them aside in .runsync/{REPLACED}/",
            changes,
        )
    if changes:
        raise ConflictError(
            f"Not pulled: {directory} has {count(len(changes), 'local change')}",
            f"Push them, or set them aside in .runsync/{REPLACED}/ with {force}",
            changes,
        )


def _record(
    job: Job,
    source: _SnapshotSource,
    skipped: str,
    kept: list[str],
    local: Captured,
    installed: Manifest,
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
    job.run.remember_choices(state, header.excludes)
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
    position = position.model_copy(update={"kept": kept})
    known = stages.known_files(job, local, manifest)
    state.adopt(position.manifest, manifest, known, (url, position))
    findings = report_fields(manifest, session=job.run.options.session)["findings"]
    state.update(salvaged=_salvage_note(snapshot.number, findings) if job.salvage else "")
    cache = StoreCache(state, url)
    cache.save_index(snapshot, source.repository.cipher.key, source.index_pieces)
    cache.save_derivation(source.repository.cipher.key)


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
    older = (each for each in history(repository) if each.record <= last and not each.aside)
    yield from (each for each in older if repository.head.verdict_of(each) == "resumable")


def _alternatives(run: Run, repository: Repository, wanted: Snapshot, *, tried: bool) -> str:
    again = command("runsync", "pull", repository.store.as_typed, run.directory)
    if tried or (earlier := next(_fallbacks(repository, wanted), None)) is None:
        return f"No earlier snapshot is resumable. {again} --salvage takes whatever is intact."
    return (
        f"Snapshot {earlier.number} was resumable at {earlier.created:%Y-%m-%d %H:%M:%S} UTC. "
        f"{again} --fallback takes the newest that still is; "
        "--salvage takes whatever is intact of this one."
    )
