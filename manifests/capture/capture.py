"""Capture a run and judge it, retrying when a live agent changes it meanwhile."""

import sqlite3
import stat
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from manifests.agents import table
from manifests.base.errors import UnavailableError
from manifests.base.findings import Finding, finding
from manifests.base.workers import Pool
from manifests.capture.attempts import Attempts, IndexMovedError
from manifests.capture.collect import Collector
from manifests.capture.exclusions import (
    hold_back,
    leave_out_logins,
    leave_out_machine_files,
    refuse_needed_excludes,
)
from manifests.capture.git import Repositories, broken_by_excludes, collect_with_repositories
from manifests.capture.header import make_header
from manifests.capture.holds import Holds
from manifests.capture.login_rows import LoginPolicy
from manifests.capture.nested import (
    Nested,
    WithNested,
    as_outer_findings,
    find_by_files,
    find_by_tables,
    is_inside,
    notice,
    views,
)
from manifests.capture.owners import WithOwners
from manifests.capture.reading import Reader, Sink
from manifests.contract.agent import Agent, Attachment, Inspection
from manifests.contract.check_budget import CheckBudget
from manifests.contract.readings import Readings
from manifests.contract.view import FileMovedError, RunView
from manifests.directory.run import Run
from manifests.directory.stat_cache import StatCache
from manifests.judge.rules import judge_bytes, run_rule
from manifests.model.manifest import GENERIC, Header, Manifest
from manifests.model.paths import parent_of, parents_of, without_litter
from manifests.model.report import stored_verdict
from manifests.sqlite.take import Leeway
from manifests.system.scan import Listing, scan, stat_of
from manifests.system.scratch import Scratch

_ATTEMPTS = 8
_RULE_ATTEMPTS = 5
_FIRST_PAUSE_SECONDS = 0.02


@dataclass(frozen=True)
class CaptureRequest:
    """What a command needs from a capture."""

    hashes: bool = True
    verdict: bool = True
    only_compared: bool = False  # with the last manifest, so hash the files as that one did
    mid_run: bool = False  # neither the first checkpoint of a `run` nor its last
    sink: Sink | None = None
    cache: StatCache = field(default_factory=StatCache)
    readings: Readings = field(default_factory=Readings)
    scratch_parent: Path | None = None
    baseline: Manifest | None = None  # for a directory that has none of its own
    wanted: Container[str] = ()  # taken even if excluded or a login
    # A pull sets these, so that the directory is captured in the same way as the snapshot was.
    agent: Agent | None = None
    excludes: Sequence[str] | None = None
    attachments: Sequence[Attachment] | None = None


class NestedRun(NamedTuple):
    folder: str
    agent: Agent
    view: RunView
    header: Header


class Captured(NamedTuple):
    manifest: Manifest
    view: RunView
    agent: Agent
    cache: StatCache
    listing: Listing
    nested: list[NestedRun]
    file_rules: Agent  # `agent`'s, with those of nested runs and the logins of other owners
    has_mapped_file: bool  # so a change to the run may not show in any stat


@contextmanager
def capture(run: Run, request: CaptureRequest) -> Iterator[Captured]:
    """The result's view is readable only within the block, which keeps the copies alive."""
    budget = CheckBudget(run.directory, mid_run=request.mid_run)
    attempts, moving = Attempts(request.cache, budget), "A file"
    with Pool(run.options.threads + 1) as pool:
        for number in range(1, _ATTEMPTS + 1):
            attempts.number = number
            with ExitStack() as cleanup:
                try:
                    captured = _attempt(run, request, attempts, pool, cleanup)
                except IndexMovedError:
                    continue
                except FileMovedError as moved:
                    moving = str(moved)
                else:
                    if not _should_retry(captured, request, attempts):
                        request.readings.save()
                        yield captured
                        return
            time.sleep(_FIRST_PAUSE_SECONDS * 2 ** min(number, 5))
    raise UnavailableError(
        f"{moving} in {run.directory} changed during each of {_ATTEMPTS} captures",
        "Try again when the agent is quieter.",
    )


def _should_retry(captured: Captured, request: CaptureRequest, attempts: Attempts) -> bool:
    """Retry a failed verdict on a live run: a passing state, such as compaction, can cause it."""
    if not request.verdict or stored_verdict(captured.manifest.header) == "resumable":
        return False
    attempts.failed_rules += 1
    if attempts.failed_rules >= _RULE_ATTEMPTS or attempts.number >= _ATTEMPTS:
        return False
    view, scanned = captured.view, captured.listing.stats
    return view.live or any(stat_of(view.location(path)) != was for path, was in scanned.items())


def _attempt(
    run: Run, request: CaptureRequest, attempts: Attempts, pool: Pool, cleanup: ExitStack
) -> Captured:
    excludes = run.excludes if request.excludes is None else list(request.excludes)
    list_files = partial(scan, run.directory, excludes, request.wanted)

    # List the files and detect the agents first, so that logins and excluded files are never read.
    listing, known = list_files(), request.agent or run.known_agent
    paths = without_litter(listing.stats)
    fitting = list(table.fitting_files(run.directory, paths))
    agent = known or table.first_of(fitting)
    at_top = run.chosen_agent is None  # rules that the user named replace all others there
    nested = find_by_files(run.directory, paths, agent, fitting, at_top=at_top)
    if request.verdict:
        refuse_needed_excludes(listing, agent, run.directory)
        listing.findings += broken_by_excludes(listing)
    file_rules = WithOwners(WithNested(agent, nested) if nested else agent, run.directory, fitting)
    file_rules.add_links(listing)
    held_back = {}
    leave_out_machine_files(listing, file_rules)
    if not run.options.include_logins:
        leave_out_logins(listing, file_rules)
        held_back = hold_back(listing, file_rules.may_be_login)

    # Read the directory, then the attached files that its databases name.
    scratch = cleanup.enter_context(Scratch(request.scratch_parent))
    holds = cleanup.enter_context(Holds(_leeway(request), attempts, request.sink, scratch))
    reader = _start_reader(run, holds.sink, listing, pool) if request.hashes else None
    logins = _login_policy(run, request, file_rules)
    collector = Collector(run, file_rules, listing, scratch, pool, reader, attempts, logins, holds)
    view = cleanup.enter_context(closing(collector.view()))
    with _confirming(view, attempts):
        try:
            _collect_directory(collector, list_files)
            if held_back:
                run_rule(partial(_add_owners_by_tables, file_rules, view, nested), listing.findings)
            find = partial(_detect_by_tables, view, agent, nested, is_open=not known, at_top=at_top)
            agent, nested = run_rule(find, listing.findings) or (agent, nested)
            if held_back:
                listing.stats |= held_back
                leave_out_logins(listing, WithNested(agent, nested))
                leave_out_logins(listing, file_rules)
                collector.collect([path for path in held_back if path in listing.stats])
            if (attached := request.attachments) is None:
                attached = run_rule(lambda: agent.attachments(view), listing.findings)
            if attached:
                _collect_attached(collector, agent, attached, run.options.include_logins)
        finally:
            # A retry reuses these hashes, unless this attempt ended too early to have learnt much.
            if reader and len(collector.next_cache.keys) >= len(attempts.cache.keys) // 2:
                attempts.cache = collector.next_cache
        if reader:
            reader.finish()
        view.entries = {p: collector.entries[p] for p in listing.stats if p in collector.entries}
        view.readings = request.readings
        view.change_seen = collector.change_seen or attempts.number > 1

        header, inner = _judge(run, request, view, agent, nested, listing.findings, excludes)
    if view.recall:
        view.recall.save()
    holds.finish_upload(view.images.values())
    manifest = Manifest(header, view.entries)
    cache, has_mapped_file = collector.next_cache, collector.mapped.any_found
    return Captured(manifest, view, agent, cache, listing, inner, file_rules, has_mapped_file)


def _judge(
    run: Run,
    request: CaptureRequest,
    view: RunView,
    agent: Agent,
    nested: Nested,
    noticed: list[Finding],
    excludes: list[str],
) -> tuple[Header, list[NestedRun]]:
    """Judge what was read. `noticed` has the findings that arose in reading it."""
    baseline, inspection, inner = None, Inspection(), []
    if request.verdict:
        baseline = request.baseline or run.state.baseline()
        inspection = judge_bytes(agent, view, baseline)
        inner = list(_judge_nested(run, view, agent, nested, inspection.findings))
        inspection.findings += run_rule(lambda: agent.inspect_origin(view), noticed) or []
        if loss := run.state.ledger.salvaged:
            inspection.findings.append(finding("run-salvaged", loss))
    inspection.findings += noticed
    return make_header(run, agent, view, inspection, excludes, baseline), inner


@contextmanager
def _confirming(view: RunView, attempts: Attempts) -> Iterator[None]:
    """Restart if a database changed within the block, which also explains any error in reading."""
    try:
        yield
    except (FileMovedError, OSError, sqlite3.Error, UnicodeError):
        _confirm(view, attempts)
        raise
    _confirm(view, attempts)


def _confirm(view: RunView, attempts: Attempts) -> None:
    if not all(image.is_still_valid() for image in view.images.values()):
        attempts.disturbed += 1
        raise FileMovedError("A database")


def _detect_by_tables(
    view: RunView, agent: Agent, nested: Nested, *, is_open: bool, at_top: bool
) -> tuple[Agent, Nested]:
    """`is_open`: neither the user nor an earlier manifest has said which agent this is."""
    if is_open and agent.name == GENERIC:
        own = (path for path in view.databases if not is_inside(path, nested))
        agent = table.detect_by_tables(view, own)
    return agent, find_by_tables(view, agent, nested, at_top=at_top)


def _add_owners_by_tables(owners: WithOwners, view: RunView, nested: Nested) -> None:
    """As detection would without --agent: in an otherwise unknown folder, a database owns all."""
    is_unknown = table.detect(view.directory, view.entries).name == GENERIC
    own = [path for path in view.databases if is_unknown and not is_inside(path, nested)]
    owners.add_by_tables(view, owns_all=own)


def _judge_nested(
    run: Run, view: RunView, outer: Agent, nested: Nested, findings: list[Finding]
) -> Iterator[NestedRun]:
    """Judge each as `check` would there, with its own `.runsync/`, and add to `findings`."""
    for folder, agent, own_view in views(view, nested):
        own = Run(own_view.directory, run.options, run.meter)
        with closing(own_view):
            is_whole = not run_rule(partial(agent.attachments, own_view), findings)
            if agent.name != outer.name or table.is_known_by_files(agent):
                findings.append(notice(folder, agent, is_whole=is_whole))
            if not is_whole:
                continue
            baseline = own.state.baseline() if folder else None
            inspection = judge_bytes(agent, own_view, baseline)
            header = make_header(own, agent, own_view, inspection, [], baseline)
            # An agent that was only ever opened in a subfolder has no run there to lose.
            had_sessions = baseline is not None and bool(baseline.header.sessions)
            grave = (each for each in header.findings if had_sessions or each.code != "no-session")
            known = {each.identity for each in findings if each.severity != "warns"}
            added = as_outer_findings(folder, header, grave)
            findings += [each for each in added if each.identity not in known]
            yield NestedRun(folder, agent, own_view, header)


def _leeway(request: CaptureRequest) -> Leeway:
    """A pull or a diff needs whole files, and a pull must hold no lock on those it replaces."""
    hold = request.verdict or not request.hashes
    return Leeway(hold=hold, rejoin=request.mid_run, after_another=request.mid_run)


def _login_policy(run: Run, request: CaptureRequest, agent: Agent) -> LoginPolicy:
    if not request.hashes:  # nothing is stored or compared, so no copy is needed
        return LoginPolicy(agent, None, include=True)
    only_compared = request.only_compared or request.wanted or not request.verdict
    is_recorded = request.sink is not None or not only_compared
    include = run.options.include_logins if is_recorded else None
    return LoginPolicy(agent, run.last_header, include, request.wanted)


def _start_reader(run: Run, sink: Sink | None, listing: Listing, pool: Pool) -> Reader:
    sizes = (found.size for found in listing.stats.values() if stat.S_ISREG(found.mode))
    run.meter.start("Reading", sum(sizes))
    return Reader(pool, run.options.threads, sink, run.meter)


def _collect_directory(collector: Collector, scan_again: Callable[[], Listing]) -> None:
    agent, stats = collector.agent, collector.listing.stats
    if agent.follows_databases is None:
        collect_with_repositories(collector, list(stats))
        return
    collector.collect(
        Repositories(stats).without(p for p in stats if not agent.follows_databases(p))
    )
    later = scan_again().stats
    refreshed: set[str | None] = set()
    for path in filter(agent.follows_databases, later):
        if path in stats or not agent.is_login(path):
            folders = () if (folder := parent_of(path)) in refreshed else list(parents_of(path))
            refreshed.add(folder)
            for needed in (*reversed(folders), path):
                if needed not in collector.entries:
                    stats[needed] = later[needed]
    left_out = {left.path for left in collector.listing.left_out}
    rest = [path for path in stats if path not in collector.entries and path not in left_out]
    collect_with_repositories(collector, rest)


def _collect_attached(
    collector: Collector, agent: Agent, attachments: Sequence[Attachment], include_logins: bool
) -> None:
    listing = collector.listing
    already = len(listing.stats)
    for root, location, paths in attachments:
        collector.roots[root] = location
        listing.add_attached(root, location, paths)
    found = list(listing.stats)[already:]
    if not include_logins:
        leave_out_logins(listing, agent)
    collect_with_repositories(collector, [path for path in found if path in listing.stats])
