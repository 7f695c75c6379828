"""Make a directory hold one snapshot: plan, stage, adapt, judge, and only then put in place."""

import os
import stat
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from manifests.agents import table
from manifests.base.documents import Text
from manifests.base.errors import ConflictError, NotResumableError, UsageError
from manifests.base.findings import Finding
from manifests.base.text import command, count
from manifests.capture.capture import Captured, CaptureRequest, capture
from manifests.capture.exclusions import merged_excludes
from manifests.contract.adaptation import Adaptation, Adapted
from manifests.contract.view import RunView
from manifests.directory.run import Run
from manifests.directory.stat_cache import StatCache
from manifests.directory.state import Journal, Position
from manifests.judge.rejudge import database_states, origin_view, rejudged
from manifests.judge.rules import judge_machine, run_rule
from manifests.model.compare import RESTORED_MODE_BITS
from manifests.model.manifest import DatabaseState, Entry, Header, Manifest, Time
from manifests.model.paths import split_root
from manifests.model.report import Report, report_fields
from manifests.system.machine import host_name
from syncer.format.stored_manifest import Index
from syncer.pull.guards import is_still_stored, refuse_changes_since, refuse_live_agent
from syncer.pull.install import Installer
from syncer.pull.placement import adapted_header, destination, place, refuse_collisions
from syncer.pull.plan import PullPlan, journal_states, plan_pull, to_write
from syncer.pull.target import REPLACED, PullTarget, publish, replaced_folder, target_for
from syncer.repository.assembly import Assembly
from syncer.repository.history import At
from syncer.repository.pack_reader import PackReader
from syncer.repository.repository import Repository
from syncer.tracking.cache import StoreCache
from syncer.tracking.relation import Ancestry, find_ancestry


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


@dataclass(frozen=True)
class Source:
    repository: Repository
    reader: PackReader
    index: Index
    manifest: Manifest
    index_pieces: list[bytes]
    skipped: str
    instead_of: int | None


def restore(run: Run, source: Source, request: PullRequest) -> PullResult:
    restoration = _Restoration(run, source, request)
    with target_for(run, dry_run=request.dry_run) as site:
        return restoration.run_at(site)


class _Restoration:
    def __init__(self, run: Run, source: Source, request: PullRequest) -> None:
        self._run, self._source, self._request = run, source, request
        self._stored = header = source.manifest.header
        self._agent = run.chosen_agent or table.recorded(header.agent)
        to = destination(header, run.directory, run.options.path_map)
        self._placement = place(source.manifest, self._agent, to, as_is=request.as_is)
        self._target = self._placement.entries
        self._assembly = Assembly(source.index.contents, source.reader, run.meter)
        self._notes = self._placement.renames()
        self._afterwards: list[Callable[[], list[Adapted]]] = []

    def run_at(self, site: PullTarget) -> PullResult:
        self._site, state = site, site.state
        ancestry = find_ancestry(state.ledger, self._source.repository)
        earlier = self._recoverable(ancestry)
        journal = state.journal()
        self._journal = journal.states if journal else {}
        purpose = CaptureRequest(
            verdict=False,
            cache=state.stat_cache(),
            scratch_parent=None if self._request.dry_run else state.folder,
            wanted=self._target.keys() | self._journal.keys(),
            agent=self._agent,
            excludes=[*site.here.excludes, *self._stored.excludes],
            attachments=self._placement.attachments(self._agent, earlier),
        )
        with capture(site.here, purpose) as local:
            plan = self._plan(local, ancestry, earlier)
            self._replaced = replaced_folder(state, [*plan.conflicts, *plan.strays])
            if self._request.dry_run:
                changing = to_write(self._target, local.manifest)
                return self._result(
                    self._stored, plan, sum(e.kind != "directory" for e in changing)
                )
            refuse_collisions(self._target, state.folder)
            header = self._prepare(local)
            self._install(local, plan, header)
            with closing(self._view(self._installed, header.databases)) as view:
                more = self._judge_here(view, header)
        return self._result(header, plan, len(site.staging.staged), more)

    def _recoverable(self, ancestry: Ancestry) -> dict[str, Entry]:
        """The files as they were put here, provided that the store could give them back."""
        position, source = ancestry.position, self._source
        if position is None:
            return {}
        newest = source.repository.head.newest
        if source.instead_of == position.snapshot and newest and newest.verdict == "resumable":
            return {}  # it was passed over for damage in the store
        if not is_still_stored(source.repository, position, source.index.snapshot, source.reader):
            return {}
        manifest = self._site.state.kept_manifest(position.manifest)
        return manifest.entries if manifest else {}

    def _is_shared(self, path: str) -> bool:
        root = split_root(path)[0]
        return root not in self._agent.own_roots if root else self._agent.shares_directory

    def _plan(self, local: Captured, ancestry: Ancestry, earlier: Mapping[str, Entry]) -> PullPlan:
        run, url = self._run, self._source.repository.url
        refuse_live_agent(local.view, self._placement)
        plan = plan_pull(self._target, local.manifest, earlier, self._journal, self._is_shared)
        plan.remove = [path for path in plan.remove if not self._agent.is_login(path)]
        for path in [
            p for p in plan.conflicts if self._agent.is_login(p) and p not in self._target
        ]:
            del plan.conflicts[path]
        if self._request.force or not (plan.conflicts or ancestry.status == "lost"):
            return plan
        force = f"{command('runsync', 'pull', url, run.directory)} --force"
        if ancestry.status == "lost":
            raise ConflictError(
                f"{url} no longer holds the snapshot that {run.directory} descends from",
                f"It was rolled back or recreated. Push with --force to keep yours, or {force}",
            )
        raise ConflictError(
            f"Not pulled: {run.directory} has {count(len(plan.conflicts), 'local change')}",
            f"Push them, or set them aside in .runsync/{REPLACED}/ with {force}",
            plan.findings(),
        )

    def _prepare(self, local: Captured) -> Header:
        """Stage, adapt and judge. Returns the header of the run as it will be."""
        run, staging, request = self._run, self._site.staging, self._request
        files = [entry for entry in to_write(self._target, local.manifest) if entry.has_bytes]
        staging.refuse_if_too_large(files, self._source.index.contents)
        run.meter.start("Downloading", sum(entry.size for entry in files))
        examined = staging.fill(files, self._assembly, local.view, deep=run.options.deep)
        self._refuse_if(list(self._assembly.damaged.values()), "is damaged in the store")
        run.meter.start("Checking")
        for path in self._assembly.damaged:
            del self._target[path]
        for path in self._target.keys() & local.view.databases.keys() - staging.staged:
            examined[path] = local.view.databases[path]
            self._target[path] = _with_bytes_of(self._target[path], local.manifest.entries[path])
        databases = database_states(self._stored, self._target, examined)

        def source(entry: Entry) -> Path:
            is_staged = entry.path in staging.staged
            return Path(staging.location(entry.path)) if is_staged else local.view.source(entry)

        view = self._view(source, databases)
        if request.as_is:
            view = origin_view(self._stored, self._target, source, databases)
        with closing(view):
            header = self._stored
            if not request.as_is:
                self._adapt(view, source)
                header = adapted_header(header, self._placement)
            header = rejudged(header, self._agent, view, run.options.accept)
        report = report_fields(Manifest(header, self._target), session=run.options.session)
        if report["verdict"] == "not-resumable":
            self._refuse_if(report["findings"], "is not resumable")
        for entry in to_write(self._target, local.manifest):
            if entry.kind == "link":
                staging.link(entry)
        return header

    def _refuse_if(self, findings: list[Finding], problem: str) -> None:
        if findings and not self._request.salvage:
            source = self._source
            subject = f"Snapshot {source.index.snapshot.number} of {source.repository.url}"
            raise NotResumableError(f"{subject} {problem}", "", findings)

    def _view(
        self, source: Callable[[Entry], Path], databases: dict[str, DatabaseState]
    ) -> RunView:
        return RunView(
            self._run.directory,
            self._target,
            source,
            roots=self._placement.roots,
            databases=databases,
            left_out=self._stored.left_out,
            on_disk=False,
        )

    def _installed(self, entry: Entry) -> Path:
        copy = self._kept_copies.get(entry.path)
        return copy or self._placement.location(entry.path)

    def _adapt(self, view: RunView, source: Callable[[Entry], Path]) -> None:
        staging, placement = self._site.staging, self._placement

        def stage(path: str) -> Path:
            if path not in staging.staged:
                staging.copy_in(self._target[path], source(self._target[path]))
            return Path(staging.location(path))

        adaptation = Adaptation(
            view, self._stored, placement.to, stage, self._notes, self._afterwards
        )
        failures: list[Finding] = []
        run_rule(lambda: self._agent.adapt(adaptation), failures)
        self._refuse_if(failures, "could not be adapted to this machine (--as-is skips that)")

    def _install(self, local: Captured, plan: PullPlan, header: Header) -> None:
        run, site, target = self._run, self._site, self._target
        state, staging, here = site.state, site.staging, local.manifest.entries
        self._kept_copies = {
            path: local.view.source(here[path])
            for path in local.view.databases.keys() & target.keys() - staging.staged
        }
        lost = self._assembly.damaged
        aside = [path for path in (*plan.conflicts, *plan.strays) if path not in lost]
        if site.is_new:
            staging.complete_tree(target)
        run.meter.start("Flushing")
        staging.flush()
        touched = [*staging.staged, *plan.remove] if not site.is_new or header.roots else []
        refuse_changes_since(local, self._placement, touched, is_new=site.is_new)
        if not site.is_new:
            written = [
                e for e in target.values() if e.path in staging.staged or e.kind == "directory"
            ]
            states = journal_states(self._journal, written, plan.remove, here, plan.conflicts)
            state.begin_pull(
                Journal(
                    url=self._source.repository.url, states=states, replaced=self._replaced.name
                )
            )
        # Attached roots first: the run's own files point to them.
        for attached in (True, False):
            if site.is_new and not (attached and header.roots):
                continue  # a new directory's own files are in place once it is published

            def part(path: str, attached: bool = attached) -> bool:
                return bool(split_root(path)[0]) == attached

            Installer(self._placement, staging, here, state.folder / self._replaced).install(
                {path: entry for path, entry in target.items() if part(path)},
                list(filter(part, aside)),
                list(filter(part, plan.remove)),
                self._agent.is_index,
                self._is_shared,
            )
        self._record(header, local.cache)
        if site.is_new:
            staging.tree.chmod(header.mode & RESTORED_MODE_BITS | stat.S_IRWXU)
            publish(site, run.directory)
        for action in self._afterwards:
            self._notes += action()
        if not site.is_new:
            state.end_pull()

    def _record(self, header: Header, cache: StatCache) -> None:
        state, source = self._site.state, self._source
        snapshot, url = source.index.snapshot, source.repository.url
        here = {
            "host": host_name(),
            "directory": str(self._run.directory),
            "home": os.path.expanduser("~"),
            "roots": {root: str(location) for root, location in self._placement.roots.items()},
            "moved": [],
            "excludes": merged_excludes(header.excludes, self._site.here.excludes, self._target),
        }
        self._run.remember_choices(state)
        state.update(encrypted=state.ledger.encrypted or source.repository.is_encrypted)
        if lost := self._assembly.damaged:
            # No position, and the manifest of the whole: `verify` goes on naming what is missing.
            whole = place(
                source.manifest, self._agent, self._placement.to, as_is=self._request.as_is
            )
            entries = {**self._target, **{path: whole.entries[path] for path in lost}}
            manifest = Manifest(self._stored.model_copy(update=here), entries)
            state.forget_position(url)
            state.adopt(state.keep(manifest), manifest)
            state.update(salvaged=_loss(snapshot.number, lost.values()))
            return
        manifest = Manifest(header.model_copy(update=here), self._target)
        position = Position(
            snapshot=snapshot.number,
            record=snapshot.record,
            id=snapshot.id,
            manifest=state.keep(manifest),
            skipped=source.skipped,
        )
        state.adopt(position.manifest, manifest, cache.still_true_of(manifest), (url, position))
        weighed = report_fields(manifest, session=self._run.options.session)["findings"]
        state.update(salvaged=_loss(snapshot.number, weighed) if self._request.salvage else "")
        StoreCache(state, url).save_index(snapshot, source.index_pieces)

    def _judge_here(self, view: RunView, header: Header) -> list[Finding]:
        run, more = self._run, list(self._assembly.damaged.values())
        if self._request.as_is:
            more += rejudged(header, self._agent, view, run.options.accept).findings
        known = {found.identity for found in header.findings}
        more += judge_machine(self._agent, view, header, run.options.expect)
        more += self._source.repository.unencrypted_warning()
        return [found for found in more if found.identity not in known]

    def _result(
        self, header: Header, plan: PullPlan, written: int, more: list[Finding] | None = None
    ) -> PullResult:
        run, source, snapshot = self._run, self._source, self._source.index.snapshot
        options, aside = run.options, sorted({*plan.conflicts, *plan.strays})
        manifest = Manifest(header, self._target)
        report = report_fields(manifest, more or [], accept=options.accept, session=options.session)
        resume = self._agent.resume_command(run.directory, header, options.session)
        return PullResult(
            **{**report, "live": False},
            directory=str(run.directory),
            url=source.repository.url,
            snapshot=snapshot.number,
            snapshot_id=snapshot.id,
            created=snapshot.created,
            host=snapshot.host,
            instead_of=source.instead_of,
            written=written,
            removed=len(plan.remove),
            bytes_received=source.reader.received,
            set_aside=aside,
            set_aside_in=str(run.state.folder / self._replaced) if aside else None,
            adapted=self._notes,
            salvaged=self._request.salvage and report["verdict"] == "not-resumable",
            resume_command=resume if report["verdict"] == "resumable" else None,
            dry_run=self._request.dry_run,
        )


def _loss(snapshot: int, findings: Iterable[Finding]) -> str:
    losses = [f"{f.path or 'the run'} [{f.code}]" for f in findings if f.severity == "blocks"]
    more = f" and {len(losses) - 3:,} more" if len(losses) > 3 else ""
    named = ", ".join(losses[:3]) + more
    return f"it was salvaged from snapshot {snapshot}, with a loss in {named}" if losses else ""


def _with_bytes_of(entry: Entry, local: Entry) -> Entry:
    """A database that stays has the same content, but may have other header counters."""
    return replace(entry, size=local.size, blake3=local.blake3)
