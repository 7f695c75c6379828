"""Before `run` starts an agent: pull or check the run that it will resume, or refuse."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field

from manifests import local
from manifests.agents import table
from manifests.base.codes import CODES
from manifests.base.documents import Text
from manifests.base.errors import (
    ConflictError,
    NotResumableError,
    RunsyncError,
    UnavailableError,
)
from manifests.base.findings import Fact, Finding
from manifests.base.progress import Meter
from manifests.contract.agent import Agent, is_named_like_database
from manifests.directory.run import Run, RunOptions
from manifests.directory.state import Position
from manifests.model.manifest import GENERIC, Time
from manifests.model.report import Report, Result
from manifests.system import disk
from manifests.system.processes import writers_under
from manifests.system.scan import scan
from syncer.format.jobs import job_state
from syncer.inspect.status import status
from syncer.pull.pull import PullRequest, PullResult, UnfitHereError, pull
from syncer.pull.target import replaced_folder
from syncer.push.preflight import open_for_push
from syncer.repository.nesting import refuse_store_inside
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository
from syncer.resume.patterns import directory_for, is_pattern
from syncer.resume.set_aside import set_aside
from syncer.tracking import job_log
from syncer.tracking.relation import find_ancestry
from syncer.tracking.takeover import Claim, has_run

_NO_SESSION = "no-session"


class StartResult(Result):
    """`source` is where the run came from. `directory` is None until a pattern has a match.

    `overtakes` is the host of a job that the log still calls running, and that this one replaces.
    """

    directory: Text | None
    url: Text
    source: Literal["fresh", "store", "local"]
    snapshot: int | None = None
    created: Time | None = None
    host: Text | None = None
    facts: dict[str, Fact] = {}
    findings: list[Finding] = []
    lost: list[Text] = []
    encrypted: bool = False
    overtakes: Text | None = None
    follows: Position | None = Field(default=None, exclude=True, repr=False)

    @property
    def resumed(self) -> bool:
        return self.source != "fresh"


class StartRequest(NamedTuple):
    fallback: bool = False
    or_fresh: bool = False
    encrypt: bool = False
    attach: bool = False  # the agent is running already, so neither pull nor check its directory
    dry_run: bool = False
    admit: Callable[[StartResult], None] | None = None  # may raise, to refuse the start


class Started(NamedTuple):
    result: StartResult
    claim: Claim


def start(
    place: Path, remote: Remote, options: RunOptions, request: StartRequest, meter: Meter
) -> Started:
    """`place` is the run's directory, or a pattern if the agent chooses the directory's name."""
    run = Run(place, options, meter)
    refuse_store_inside(run.directory, remote.store.address)
    remote.store.refuse_config_inside(run.directory)
    # Open the store as a push would, so that bad credentials or keys fail before the agent runs.
    repository = open_for_push(run, remote, encrypt=request.encrypt or run.state.ledger.encrypted)
    if not request.dry_run:
        repository = job_log.settle_fork_of_jobs(repository)
    find_run = partial(_find_run, place, options, request, meter, is_pattern=is_pattern(place))
    # Check first and claim afterwards, so that a start which is refused overtakes nobody.
    result, claim = find_run(repository), Claim(job_log.new_job(), is_overtaken=True)
    if request.admit and not (request.dry_run and result.source == "store"):  # not pulled yet
        request.admit(result)
    earlier = job_state(repository.head)
    may_claim = not request.attach or _may_attach(run, repository)
    if may_claim and not request.dry_run:
        earlier = job_state((latest := repository.refreshed()).head)
        job, claimed = job_log.record_start(latest)
        claim = Claim(job)
        if claimed.head.tip != repository.head.tip:  # the earlier job saved more meanwhile
            try:
                result = _latest(result, find_run(claimed))
            except RunsyncError:
                with suppress(RunsyncError):
                    job_log.record_end(remote, job, "failed", None)
                raise
    overtakes = earlier.host if may_claim and earlier and earlier.state == "running" else None
    known = {"encrypted": repository.is_encrypted, "overtakes": overtakes}
    return Started(result.model_copy(update=known), claim)


def _may_attach(run: Run, repository: Repository) -> bool:
    """Nothing is pulled into an attached directory, so it takes over only a run that it is of."""
    head, ancestry = repository.head, find_ancestry(run.state.ledger, repository)
    is_behind_a_job = ancestry.status == "behind" and all(each.job for each in head.rivals)
    return not has_run(head) or ancestry.status == "current" or is_behind_a_job


def _latest(first: StartResult, second: StartResult) -> StartResult:
    if first.source == "store" and first.snapshot == second.snapshot:
        return first
    return second.model_copy(update={"lost": list(dict.fromkeys([*first.lost, *second.lost]))})


def _find_run(
    place: Path,
    options: RunOptions,
    request: StartRequest,
    meter: Meter,
    repository: Repository,
    *,
    is_pattern: bool,
) -> StartResult:
    remote = repository.remote
    directory = directory_for(place, repository) if is_pattern else place
    if directory is None:
        return StartResult(directory=None, url=remote.url, source="fresh")
    if request.attach:
        return StartResult(directory=str(directory), url=remote.url, source="local")
    run = Run(directory.resolve(), options, meter)
    run.remembered.update(repository.store.settings())
    if run.directory.exists() and (writers := writers_under(run.directory)):
        raise ConflictError(
            f"{run.directory} is in use: {writers[0]} has {writers[0].path} open",
            "Stop that agent first, or checkpoint it with `runsync run DIR URL` and no command.",
        )
    try:
        # An agent that names its own directory would not begin in this one, so that is set aside.
        return (_resume if is_pattern else _resume_or_begin)(run, repository, request)
    except NotResumableError as refusal:
        if isinstance(refusal, UnfitHereError) or not _is_damage(refusal.findings):
            raise
        if not (request.or_fresh or _never_began(run, repository, refusal)):
            can_go_back = repository.head.resumable is not None and not request.fallback
            also = (
                "--fallback takes an earlier snapshot" if can_go_back else "--or-fresh starts anew"
            )
            refusal.remedy = f"{refusal.remedy} With `runsync run`: {also}.".lstrip()
            raise
        return _start_afresh(run, repository, refusal, request, keep_name=not is_pattern)


def _is_damage(findings: Sequence[Finding]) -> bool:
    """Whether the run itself is damaged. --or-fresh must not replace one that is only misplaced."""
    codes = {found.code for found in findings if found.severity == "blocks"}
    is_local = all(code in CODES and CODES[code].is_local for code in codes)
    return not (codes and is_local) and "expectation-unmet" not in codes


def follow_on(run: Run, url: str, follows: Position) -> None:
    """Give a fresh run a position, so that its first push follows the run that it replaces."""
    with run.state.locked(run.meter, writing=True):
        if url not in run.state.ledger.positions:
            run.state.update(positions={**run.state.ledger.positions, url: follows})


def _holds_a_run(run: Run) -> bool:
    listing = scan(run.directory, ())
    files = (file for path in listing.stats if not (file := run.directory / path).is_dir())
    has_files = any(run.last_header is not None or not _is_own_output(file) for file in files)
    agent = run.chosen_agent
    spec = dict(table.specs()).get(agent.name) if agent else None
    if has_files and spec and spec.by_files and run.last_header is None:
        return spec.by_files(run.directory, listing.stats)  # False for a project with no run yet
    return has_files


def _is_own_output(file: Path) -> bool:
    """In `runsync run DIR ... >DIR/log`, the log file alone must not count as a run."""
    with suppress(OSError):
        return any(os.path.samestat(file.stat(), os.fstat(stream)) for stream in (1, 2))
    return False


def _resume_or_begin(run: Run, repository: Repository, request: StartRequest) -> StartResult:
    """A home that has settings and never had a session is a fresh start, and keeps its files."""
    try:
        result = _resume(run, repository, request)
    except NotResumableError as refusal:
        if not _never_began(run, repository, refusal):
            raise
        options = replace(run.options, accept=[*run.options.accept, _NO_SESSION])
        waived = Run(run.directory, options, run.meter)
        waived.remembered.update(run.remembered)
        result = _resume(waived, repository, request)
    if all(found.code != _NO_SESSION for found in result.findings):
        return result
    return StartResult(directory=result.directory, url=result.url, source="fresh", lost=result.lost)


def _never_began(run: Run, repository: Repository, refusal: NotResumableError) -> bool:
    codes = {found.code for found in refusal.findings if found.severity == "blocks"}
    return codes == {_NO_SESSION} and not _had_sessions(run, repository)


def _had_sessions(run: Run, repository: Repository) -> bool:
    baseline, stored = run.state.baseline(), repository.head.resumable
    return bool(baseline and baseline.header.sessions) or bool(
        stored and stored.facts.get("sessions") != 0
    )


def _resume(run: Run, repository: Repository, request: StartRequest) -> StartResult:
    is_here, newest = _holds_a_run(run), repository.head.newest
    if not (is_here or has_run(repository.head)):
        lost = [f"snapshot {newest.number}, which is not resumable"] if newest else []
        return StartResult(
            directory=str(run.directory), url=repository.url, source="fresh", lost=lost
        )
    # Any sound snapshot loses less than a fresh start would.
    fallback, dry_run = request.fallback or request.or_fresh, request.dry_run
    pulling = PullRequest(fallback=fallback, dry_run=dry_run)
    if not is_here:
        return _pulled(pull(run, repository.remote, pulling))
    lost = list(_drop_damaged_sessions(run, repository)) if fallback and not dry_run else []
    result = _resume_here(run, repository, pulling)
    if result.source == "store" and not dry_run:
        # A pull judges the snapshot. A home also keeps the sessions that were never pushed.
        lost += _drop_damaged_sessions(run, repository) if fallback else []
        _require_resumable(local.check(run), result.directory or "", is_broken=False)
    return result.model_copy(update={"lost": [*lost, *result.lost]})


def _drop_damaged_sessions(run: Run, repository: Repository) -> Iterator[str]:
    """Set aside the sessions that block and were never pushed, since no pull would remove them."""
    while repository.head.resumable and run.options.session is None:
        blocking = [f for f in local.check(run).findings if f.session and f.severity == "blocks"]
        changes = (
            status(run, repository.remote).changes if blocking and _is_damage(blocking) else []
        )
        added = {each.path for each in changes if each.change == "added" and "://" not in each.path}
        damaged = added.intersection(f.path for f in blocking if f.path)
        if not damaged or any(map(is_named_like_database, damaged)):
            return
        kept = run.state.folder / replaced_folder(run.state, damaged)
        for path in sorted(damaged):
            disk.make_folders((kept / path).parent)
            os.rename(run.directory / path, kept / path)
            yield f"a damaged session that was never pushed, which is now {kept / path}"


def _resume_here(run: Run, repository: Repository, pulling: PullRequest) -> StartResult:
    now, is_stored = status(run, repository.remote), has_run(repository.head)
    if now.state == "unfinished-pull" or (is_stored and now.state in ("behind", "diverged")):
        try:
            return _pulled(pull(run, repository.remote, pulling))
        except NotResumableError as refusal:
            if now.verdict == "not-resumable":
                raise
            raise UnfitHereError(refusal.message, refusal.remedy, refusal.findings) from None
    report = local.check(run)
    is_broken = report.verdict == now.verdict == "not-resumable"
    is_only_missing_files = bool(now.changes) and all(c.change == "removed" for c in now.changes)
    if is_stored and is_broken and pulling.fallback and _is_damage(report.findings):
        return _pulled(pull(run, repository.remote, replace(pulling, force=True)))
    if is_stored and is_only_missing_files and report.verdict == "not-resumable":
        return _pulled(pull(run, repository.remote, pulling))
    _require_resumable(report, str(run.directory), is_broken=is_broken)
    newest = now.newest if now.state == "up-to-date" else None
    return StartResult(
        directory=str(run.directory),
        url=repository.url,
        source="local",
        snapshot=now.snapshot,
        created=newest.created if newest else None,
        host=newest.host if newest else None,
        facts=report.facts,
        findings=[found for found in report.findings if found.code != "completeness-unchecked"],
    )


def _pulled(result: PullResult) -> StartResult:
    _require_resumable(result, result.directory, is_broken=False)
    lost = []
    if result.instead_of is not None:
        lost.append(f"the work after snapshot {result.snapshot}, which is not resumable")
    if result.set_aside:
        lost.append(f"the files that only this machine had, which are now in {result.set_aside_in}")
    return StartResult(
        directory=result.directory,
        url=result.url,
        source="store",
        snapshot=result.snapshot,
        created=result.created,
        host=result.host,
        facts=result.facts,
        findings=result.findings,
        lost=lost,
    )


def _require_resumable(report: Report, directory: str, *, is_broken: bool) -> None:
    """`is_broken`: the files alone fail, whatever the machine."""
    if not report.resumable:
        kind: type[RunsyncError] = NotResumableError if is_broken else UnfitHereError
        message = f"Not started: {directory} is not resumable"
        if report.verdict == "unchecked":
            kind, message = UnavailableError, f"Not started: {directory} could not be checked"
        raise kind(message, report.findings[0].remedy, report.findings)


def _start_afresh(
    run: Run,
    repository: Repository,
    refusal: NotResumableError,
    request: StartRequest,
    *,
    keep_name: bool,
) -> StartResult:
    codes = dict.fromkeys(found.code for found in refusal.findings if found.severity == "blocks")
    reasons = "".join(f" [{code}]" for code in codes)
    repository = repository.refreshed()
    url, head = repository.url, repository.head
    lost = [f"all earlier work ({refusal.message}{reasons})"]
    if run.directory.exists() and request.dry_run:
        lost.append("the old files, which would be set aside")
    elif run.directory.exists():
        kept_in = set_aside(run.directory, _agent_of(run, repository))
        lost.append(f"the old files, which are now in {kept_in}")
    follows = None
    if head.number and not request.dry_run:
        follows = Position(snapshot=0, record=head.number, id="", manifest="", skipped=head.tip)
        if run.directory.exists():
            follow_on(Run(run.directory, run.options, run.meter), url, follows)
    directory = str(run.directory) if keep_name else None
    return StartResult(directory=directory, url=url, source="fresh", lost=lost, follows=follows)


def _agent_of(run: Run, repository: Repository) -> Agent:
    if agent := run.known_agent:
        return agent
    paths, newest = scan(run.directory, ()).stats, repository.head.newest
    agent = table.detect(run.directory, paths)
    return table.recorded(newest.agent) if newest and agent.name == GENERIC else agent
