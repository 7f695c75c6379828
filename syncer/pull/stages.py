"""The stages of a pull, in order: plan, stage, adapt, keep logins, judge, install.

Only `install` changes the user's files, so a refusal at any earlier stage leaves them as they were.
"""

import stat
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, NewType

from blake3 import blake3

from manifests.base.errors import NotResumableError
from manifests.base.findings import Finding
from manifests.capture.capture import Captured, CaptureRequest, capture
from manifests.contract.adaptation import Adaptation, Adapted
from manifests.contract.agent import Agent
from manifests.contract.view import RunView
from manifests.directory.run import Run
from manifests.directory.stat_cache import StatCache
from manifests.directory.state import Journal
from manifests.judge.rejudge import database_states, origin_view, rejudged
from manifests.judge.rules import judge_machine, run_rule
from manifests.model.compare import RESTORED_MODE_BITS
from manifests.model.manifest import CHUNK_SIZE, DatabaseState, Entry, Manifest
from manifests.model.paths import split_root
from manifests.model.report import report_fields
from manifests.system.scan import stat_of
from manifests.system.scratch import Scratch
from syncer.pull.clearance import Clearance
from syncer.pull.guards import refuse_changes_since, refuse_live_agent
from syncer.pull.install import Installer
from syncer.pull.logins import LocalLogins, keep_logins
from syncer.pull.patch import can_be_patched
from syncer.pull.placement import Placement, adapted_header, refuse_collisions
from syncer.pull.plan import PullPlan, journal_states, plan_pull, possible_prefixes, to_write
from syncer.pull.source import Source
from syncer.pull.target import PullTarget, publish


class Job(NamedTuple):
    """What is settled before the first stage."""

    run: Run
    source: Source
    agent: Agent
    placement: Placement
    target: PullTarget
    as_is: bool
    salvage: bool
    take: Collection[str] = ()  # the settings that the user wants in place of this machine's
    homes: Agent = Agent()  # says which setting a path belongs to

    def is_taken(self, path: str) -> bool:
        return bool(self.take) and self.homes.machine_part(path) in self.take

    def is_shared(self, path: str) -> bool:
        """Whether `path` is in a folder that also holds files which are not the run's."""
        if root := split_root(path)[0]:
            return root not in self.agent.own_roots
        return self.agent.shares_directory and not self.is_taken(path)


class Staged(NamedTuple):
    """The run as it will be once it is installed."""

    manifest: Manifest
    locate: Callable[[Entry], Path]  # the staged copy, or the local file if that is to stay
    notes: Sequence[Adapted]
    after_install: Sequence[Callable[[], list[Adapted]]] = ()


class Outcome(NamedTuple):
    manifest: Manifest
    written: int
    notes: Sequence[Adapted]
    findings: Sequence[Finding] = ()  # in addition to the manifest's


Judged = NewType("Judged", Staged)  # only `judge` makes one, and `install` takes nothing else
Recorder = Callable[[Manifest], None]  # writes the installed manifest to `.runsync/`


def capture_local(job: Job, replaceable: Mapping[str, Entry]) -> AbstractContextManager[Captured]:
    """Capture what the directory holds now, including any excluded file that a pull may touch."""
    here, state = job.target.here, job.target.state
    request = CaptureRequest(
        verdict=False,
        cache=state.stat_cache(),
        scratch_parent=None if job.target.is_read_only else state.folder,
        wanted=job.placement.entries.keys() | job.target.unfinished().keys(),
        agent=job.agent,
        excludes=[*here.excludes, *job.source.manifest.header.excludes],
        attachments=job.placement.attachments(job.agent, replaceable),
    )
    return capture(here, request)


def plan(
    job: Job, local: Captured, replaceable: Mapping[str, Entry], clearance: Clearance
) -> PullPlan:
    """Decide what to remove, what to set aside and what conflicts."""
    refuse_live_agent(local.view, job.placement)
    agent, wanted, failures = job.agent, job.placement.entries, list[Finding]()
    journal = job.target.unfinished()
    unread = {e.path for e in job.source.manifest.header.left_out if e.reason == "unreadable"}
    found = plan_pull(
        wanted, local.manifest, replaceable, journal, job.is_shared, clearance, unread
    )
    growing = filter(agent.is_append_only, found.aside)
    harmless = set(_extended(job, local, possible_prefixes(wanted, local.manifest, growing)))
    rules = local.file_rules
    harmless.update(path for path in found.aside if path not in wanted and rules.is_login(path))
    unasked = {
        path
        for path in found.conflicts.keys() - harmless
        if job.is_taken(path) or run_rule(partial(agent.is_expendable, local.view, path), failures)
    }
    _refuse_if(job, failures, "could not be compared with the directory")
    settled = harmless | unasked
    return PullPlan(
        {path: why for path, why in found.conflicts.items() if path not in settled},
        [path for path in (*found.strays, *unasked) if path not in harmless],
        [path for path in found.remove if not (rules.is_login(path) or rules.login_tables(path))],
    )


def _extended(job: Job, local: Captured, entries: Sequence[Entry]) -> list[str]:
    """The files whose stored bytes begin with all the local ones, so that a pull loses nothing."""
    paths = []
    for entry, pieces in job.source.files(entries, local.view) if entries else ():
        here, hasher = local.manifest.entries[entry.path], blake3()
        left = here.size
        for piece in pieces:
            hasher.update(piece[:left])
            left = max(0, left - len(piece))
        if hasher.hexdigest() == here.blake3 and entry.path not in job.source.damaged:
            paths.append(entry.path)
    return paths


def preview(job: Job, local: Captured) -> Outcome:
    """What a dry run reports in place of the remaining stages."""
    wanted = job.placement.entries
    written = sum(entry.kind != "directory" for entry in to_write(wanted, local.manifest))
    return Outcome(Manifest(job.source.manifest.header, wanted), written, job.placement.renames)


def stage(job: Job, local: Captured, plan: PullPlan) -> Staged:
    """Download the files that differ from the local ones, and check each database."""
    run, source, staging, wanted = job.run, job.source, job.target.staging, job.placement.entries
    refuse_collisions(wanted, job.target.state.folder)
    unsettled = _left_with_logs(job, local)
    files = [entry for entry in to_write(wanted, local.manifest, unsettled) if entry.has_bytes]
    run.meter.start("Downloading", sum(entry.size for entry in files))
    examined = dict(_stage_patches(job, local, files, set(plan.aside)))
    files = [entry for entry in files if entry.path not in examined]
    staging.refuse_if_too_large(files, source)
    examined |= staging.fill(files, source, local.view, deep=run.options.deep)
    _refuse_if(job, list(source.damaged.values()), "is damaged in the store")
    run.meter.start("Checking")
    entries = {path: entry for path, entry in wanted.items() if path not in source.damaged}
    for path in (entries.keys() & local.view.databases.keys()) - staging.staged:
        # A database that stays has the wanted content, but its header's counters may differ.
        examined[path], kept = local.view.databases[path], local.manifest.entries[path]
        entries[path] = replace(entries[path], size=kept.size, blake3=kept.blake3)
    stored = source.manifest.header
    header = stored.model_copy(update={"databases": database_states(stored, entries, examined)})

    def locate(entry: Entry) -> Path:
        is_staged = entry.path in staging.staged
        return staging.whole(entry.path) if is_staged else local.view.source(entry)

    return Staged(Manifest(header, entries), locate, job.placement.renames)


def _left_with_logs(job: Job, local: Captured) -> list[str]:
    """The databases that an interrupted patch may have committed, but not checkpointed."""
    return [path for path in job.target.unfinished() if f"{path}-wal" in local.listing.stats]


def _stage_patches(
    job: Job, local: Captured, files: Sequence[Entry], aside: Collection[str]
) -> Iterator[tuple[str, DatabaseState]]:
    """The databases that need not be written whole, with their states."""
    for entry in files if local.view.images and not job.target.is_new else ():
        path, image = entry.path, local.view.images.get(entry.path)
        if image is None or entry.kind != "database" or path in aside:
            continue
        if local.file_rules.login_tables(path) or not can_be_patched(image.original):
            continue
        image.release()  # a read lock would hold up the checkpoint
        staging, deep = job.target.staging, job.run.options.deep
        if state := staging.patch(entry, image.original, job.source, local.view, deep=deep):
            job.run.meter.advance(entry.size)
            yield path, state


def adapt(job: Job, staged: Staged) -> Staged:
    """Let the agent's rules edit the staged files to fit this machine's paths."""
    if job.as_is:
        return staged
    header, entries = staged.manifest.header, dict(staged.manifest.entries)
    staging, failures = job.target.staging, list(job.placement.failures)

    def staged_copy(path: str) -> Path:
        if path not in staging.staged:
            staging.copy_in(entries[path], staged.locate(entries[path]))
        return staging.whole(path)

    # Each edit also updates its entry in `entries`, which is this stage's own copy.
    with closing(_view(job, Manifest(header, entries), staged.locate)) as view:
        edits = Adaptation(view, job.source.manifest.header, job.placement.to, staged_copy)
        run_rule(lambda: job.agent.adapt(edits), failures)
    _refuse_if(job, failures, "could not be adapted to this machine (--as-is skips that)")
    manifest = Manifest(adapted_header(header, job.placement), entries)
    return Staged(manifest, staged.locate, [*staged.notes, *edits.notes], edits.afterwards)


def with_local_logins(job: Job, local: Captured, staged: Staged) -> Staged:
    """Copy this machine's login rows into each database that is about to be replaced."""
    staging, scratch = job.target.staging, Scratch(job.target.state.folder)
    manifest = Manifest(staged.manifest.header, dict(staged.manifest.entries))
    with closing(_view(job, manifest, staged.locate)) as view, scratch:
        header, to = job.source.manifest.header, job.placement.to
        edits = Adaptation(view, header, to, staging.whole)
        logins = LocalLogins(local.view, job.target.state.folder)
        for path in manifest.header.databases.keys() & staging.staged:
            if (tables := local.file_rules.login_tables(path)) and view.database(path):
                keep_logins(edits, logins, path, tables, scratch)
    return staged._replace(manifest=manifest, notes=[*staged.notes, *edits.notes])


def judge(job: Job, staged: Staged) -> Judged:
    """Run the agent's rules on the staged bytes, because the stored verdict is untrusted."""
    header, entries, options = staged.manifest.header, staged.manifest.entries, job.run.options
    view = _view(job, staged.manifest, staged.locate)
    if job.as_is:
        view = origin_view(header, entries, staged.locate, header.databases)
    with closing(view):
        manifest = Manifest(rejudged(header, job.agent, view, options.accept), entries)
    report = report_fields(manifest, session=options.session)
    if report["verdict"] == "not-resumable":
        _refuse_if(job, report["findings"], "is not resumable")
    return Judged(staged._replace(manifest=manifest))


def install(
    job: Job, local: Captured, plan: PullPlan, staged: Judged, aside_in: Path, record: Recorder
) -> Outcome:
    """Put the files in place, in an order that lets the next pull finish after a crash."""
    target, manifest, here = job.target, staged.manifest, local.manifest.entries
    staging, entries = target.staging, manifest.entries
    placement = job.placement._replace(entries=entries)
    for entry in to_write(entries, local.manifest):
        if entry.kind == "link":
            staging.link(entry)
    if target.is_new:
        staging.complete_tree(entries)
    job.run.meter.start("Flushing")
    staging.flush()
    # A new directory has no local files that could have changed; only attached roots do.
    touched = (p for p in (*staging.staged, *plan.remove) if not target.is_new or split_root(p)[0])
    refuse_changes_since(local, placement, touched, staging.relinked)
    logins = LocalLogins(local.view, target.state.folder)
    if not target.is_new:
        for path in manifest.header.databases.keys() & staging.staged:
            if tables := local.file_rules.login_tables(path):
                logins.save(path, tables)
        written = [e for e in entries.values() if e.path in staging.staged or e.kind == "directory"]
        states = journal_states(target.unfinished(), written, plan.remove, here, plan.aside)
        journal = Journal(
            url=job.source.url, states=states, replaced=aside_in.name, as_typed=job.source.as_typed
        )
        target.state.begin_pull(journal)
    aside = [path for path in plan.aside if path not in job.source.damaged]
    kept_in = target.state.folder / aside_in
    installer = partial(
        Installer, placement, staging, here, kept_in, job.is_shared, job.agent.is_index
    )
    if placement.roots:  # attached roots go first, because the run's own files refer to them
        installer().install(aside, plan.remove, attached=True)
    if not target.is_new:
        installer().install(aside, plan.remove, attached=False)
    record(manifest)
    if target.is_new:
        staging.tree.chmod(manifest.header.mode & RESTORED_MODE_BITS | stat.S_IRWXU)
        publish(target, job.run.directory)
    notes = [*staged.notes, *(note for action in staged.after_install for note in action())]
    if not target.is_new:
        logins.discard()
        target.state.end_pull()
    return Outcome(manifest, len(staging.staged), notes, _judge_installed(job, local, manifest))


def known_files(job: Job, local: Captured, installed: Manifest) -> StatCache:
    """The files that stayed, and the large ones just written, need not be hashed next time."""
    target, known = job.target, local.cache.still_true_of(installed)
    for path in filter(local.file_rules.login_tables, installed.header.databases):
        known.keys.pop(path, None)  # its hash may or may not cover the logins
    for path in target.staging.staged:
        entry = installed.entries[path]
        is_as_checked = entry.size > CHUNK_SIZE and entry == job.placement.entries.get(path)
        if is_as_checked and not local.file_rules.login_tables(path):
            is_in_place = not target.is_new or split_root(path)[0]
            place = job.placement.location(path) if is_in_place else target.staging.location(path)
            known.remember_dated(entry, stat_of(place))
    return known


def _judge_installed(job: Job, local: Captured, manifest: Manifest) -> list[Finding]:
    """The findings that depend on this machine, and so need the files to be in place."""
    header, options = manifest.header, job.run.options

    def locate(entry: Entry) -> Path:
        # A database that stayed may have commits in its WAL, so read the capture's copy.
        if entry.path in local.view.databases and entry.path not in job.target.staging.staged:
            return local.view.source(local.manifest.entries[entry.path])
        return job.placement.location(entry.path)

    found = list(job.source.damaged.values())
    with closing(_view(job, manifest, locate)) as view:
        if job.as_is:
            found += rejudged(header, job.agent, view, options.accept).findings
        found += judge_machine(job.agent, view, header, options.expect)
    known = {finding.identity for finding in header.findings}
    return [finding for finding in (*found, *job.source.warnings) if finding.identity not in known]


def _view(job: Job, manifest: Manifest, locate: Callable[[Entry], Path]) -> RunView:
    return RunView(
        job.run.directory,
        manifest.entries,
        locate,
        roots=job.placement.roots,
        databases=manifest.header.databases,
        left_out=manifest.header.left_out,
        on_disk=False,
        images=job.target.staging.patches,
    )


def _refuse_if(job: Job, findings: list[Finding], problem: str) -> None:
    if findings and not job.salvage:
        raise NotResumableError(f"{job.source.name} {problem}", "", findings)
