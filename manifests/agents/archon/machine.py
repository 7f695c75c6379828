"""Check an Archon run on this machine: its status, its repository and write access."""

import os
from collections.abc import Iterator, Mapping

from manifests.agents.archon import worktrees
from manifests.agents.archon.detect import DATABASE
from manifests.agents.archon.place import old_home
from manifests.agents.archon.rows import Rows, WorkflowRun
from manifests.agents.archon.sessions import ProviderSessions
from manifests.agents.archon.stores import PROVIDERS
from manifests.agents.claude_code import expiry as claude_expiry
from manifests.agents.claude_code.provider import CLAUDE
from manifests.agents.kit.home import check_writable
from manifests.agents.kit.json_values import as_dict, as_text
from manifests.base.findings import Finding, finding
from manifests.base.text import command
from manifests.system.machine import is_read_only

_IN_PROGRESS = ("pending", "running")
_START_ANEW = "Start the workflow anew, or choose another run with --session."


def branch_tips(rows: Rows, earlier: Mapping[str, str]) -> dict[str, str]:
    """The commit that each run needs. A recorded commit is kept if this repository lacks it."""
    tips = {}
    for run in rows.unfinished:
        admin, known = _admin(rows, run), earlier.get(run.id, "")
        is_missing_here = known and not (admin and worktrees.has_commit(admin, known))
        if tip := known if is_missing_here or not admin else worktrees.tip_of(admin) or known:
            tips[run.id] = tip
    return tips


def _admin(rows: Rows, run: WorkflowRun) -> str:
    recorded = run.working_path and worktrees.admin_of(rows.here(run.working_path))
    return rows.here(recorded) if recorded else ""


def check_machine(rows: Rows, commits: Mapping[str, str]) -> list[Finding]:
    view, sessions = rows.view, ProviderSessions(rows)
    findings: list[Finding] = []
    own: list[Finding] = []  # these do not block a parent, which restarts such a child
    for run in rows.unfinished:
        if not run.is_in_container and old_home(rows, run, mapped=True) is None:
            checkout = [*_check_checkout(rows, run)] or _check_commit(rows, run, commits)
            needs = [*checkout, *_check_files(sessions, run)]
            if view.live and run.status in _IN_PROGRESS:
                findings += [found.as_warning() for found in needs]
            else:
                findings += [*needs, *_check_status(rows, run)]
                own += _check_progress(rows, run)
    return [*_check_home(rows), *rows.with_parents(findings), *own]


def _check_home(rows: Rows) -> Iterator[Finding]:
    view = rows.view
    for place in (view.directory, *(view.location(DATABASE + end) for end in ("", "-wal", "-shm"))):
        if is_read_only(place):
            found = finding("not-writable", f"{place} is read-only for this user")
            yield found.as_warning() if view.live else found
    for root, place in view.roots.items():
        if setting := PROVIDERS[root].setting_for(place).strip():
            message = f"{PROVIDERS[root].title} does not look in {place} by default"
            remedy = f"Set {setting} for Archon and for runsync."
            yield finding("transcript-misplaced", message, remedy=remedy, severity="warns")


def _check_status(rows: Rows, run: WorkflowRun) -> Iterator[Finding]:
    if run.status == "running":
        message = "its process is gone, but Archon refuses a run that is still marked running"
        remedy = "Push this home and pull it, here or elsewhere, which marks the run failed."
        found = run.finding("session-not-resumable", message, remedy=remedy)
        # A home that was moved by hand must be pulled anyway, and that pull fixes the status.
        yield found.as_warning() if old_home(rows, run, mapped=False) else found
    elif run.status == "pending":
        yield run.finding("session-not-resumable", "it never started", remedy=_START_ANEW)
    elif run.status not in ("failed", "paused"):
        yield run.finding("session-unchecked", f"runsync does not know the status {run.status}")


def _check_progress(rows: Rows, run: WorkflowRun) -> Iterator[Finding]:
    if run.status != "pending" and not (rows.progress(run).completed or _reruns_its_gate(run)):
        message = "no node has completed, so Archon finds nothing to resume"
        if run.status == "paused" and "approval" not in run.metadata:
            # A newer Archon also pauses at a `wait:` node, which may be the workflow's first.
            yield run.finding("schema-newer", "it is paused in a way that runsync does not know")
        else:
            yield run.finding("session-not-resumable", message, remedy=_START_ANEW)


def _reruns_its_gate(run: WorkflowRun) -> bool:
    approval = as_dict(run.metadata.get("approval"))
    kind = approval.get("type", "approval")
    awaits_rework = (
        approval.get("resolved") == "rejected"
        and "onRejectPrompt" in approval
        and bool(as_text(run.metadata.get("rejection_reason")))
    )
    return kind in ("interactive_loop", "child_workflow") or (kind == "approval" and awaits_rework)


def _check_files(sessions: ProviderSessions, run: WorkflowRun) -> Iterator[Finding]:
    view = sessions.rows.view
    for handle in sessions.handles:
        if handle.run is run and (path := sessions.path_of(handle)):
            found = check_writable(view, path, run.id)
            yield from found if handle.kind == "required" else map(Finding.as_warning, found)
            if handle.provider == CLAUDE.name:
                yield from claude_expiry.check_age(view, path, run.id, view.roots["claude"].parent)


def _check_checkout(rows: Rows, run: WorkflowRun) -> Iterator[Finding]:
    if not run.working_path:
        if run.status != "pending":
            yield run.finding("session-not-resumable", "it has no working path", remedy=_START_ANEW)
        return
    place, name = rows.here(run.working_path), rows.inside(run.working_path)
    if not os.path.isdir(place):
        if not rows.lost_checkout(run):  # `inspect` already reports that case
            yield _missing(run, "working directory", place)
    elif is_read_only(place):
        yield run.finding("not-writable", f"{place} is read-only for this user")
    elif run.working_path in rows.branches or (name and worktrees.admin_of(place)):
        yield from _check_worktree(rows, run, place, name)


def _check_worktree(
    rows: Rows, run: WorkflowRun, place: str, name: str | None
) -> Iterator[Finding]:
    if os.path.isdir(os.path.join(place, ".git")):
        return
    admin = _admin(rows, run)
    repository = worktrees.repository_of(admin)
    if not admin:
        codebase = rows.here(rows.repositories.get(run.codebase) or "/")
        repair = command("git", "-C", codebase, "worktree", "repair")
        message = "its worktree's .git file is missing or garbled"
        yield run.finding("worktree-broken", message, name, remedy=f"Run {repair}")
    elif not os.path.isdir(repository):
        yield _missing(run, "repository", repository)
    elif not os.path.isfile(os.path.join(admin, "HEAD")):
        remedy = f"Copy the original repository, or its {os.path.relpath(admin, repository)}; "
        remedy += "a fresh clone lacks the worktree's branch and index. Then pull again."
        message = f"the repository {repository} does not know its worktree"
        yield run.finding("worktree-broken", message, name, remedy=remedy)
    elif not _links_back(rows, admin, place):
        other = os.path.dirname(worktrees.target_of(admin)) or "nowhere"
        repair = command("git", "-C", repository, "worktree", "repair", place)
        message = f"the repository {repository} has its worktree at {other}"
        remedy = f"Unless that one is still in use, run {repair}"
        yield run.finding("worktree-broken", message, name, remedy=remedy)
    elif problem := _branch_problem(admin, rows.branches.get(run.working_path, "")):
        remedy = "Check that branch out in the worktree; fetch it if the repository lacks it."
        yield run.finding("worktree-broken", problem, name, remedy=remedy)


def _check_commit(rows: Rows, run: WorkflowRun, commits: Mapping[str, str]) -> list[Finding]:
    admin, commit = _admin(rows, run), commits.get(run.id)
    if not (admin and commit) or worktrees.has_commit(admin, commit):
        return []
    message = f"the repository {worktrees.repository_of(admin)} lacks its commit {commit[:12]}"
    remedy = "Copy the repository again, with its .git, then pull again."
    return [run.finding("worktree-broken", message, remedy=remedy)]


def _links_back(rows: Rows, admin: str, place: str) -> bool:
    """Whether the repository points to this worktree, directly or through --map."""
    target, link = worktrees.target_of(admin), os.path.join(place, ".git")
    return any(worktrees.is_same(each, link) for each in (target, rows.view.path_map(target)))


def _branch_problem(admin: str, recorded: str) -> str | None:
    branch = worktrees.branch_of(admin)
    if branch is None or not recorded:
        return None
    if branch != recorded:
        return f"its worktree is on {branch or 'no branch'}, not {recorded}"
    return None if worktrees.tip_of(admin) else f"its branch {branch} is gone"


def _missing(run: WorkflowRun, what: str, path: str) -> Finding:
    option = command("--map", f"{path}=NEW")
    remedy = f"Copy it there, with its .git, and pull again; if it is elsewhere, add {option}."
    return run.finding("path-missing", f"the {what} {path} is not on this machine", remedy=remedy)
