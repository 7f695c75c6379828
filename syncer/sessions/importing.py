"""Import: verify an export in a scratch folder, judge its session, and add that to a home."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from manifests.agents import table
from manifests.base.documents import Text
from manifests.base.errors import NotResumableError, RunsyncError, UsageError
from manifests.base.findings import Finding, finding
from manifests.base.progress import Meter
from manifests.base.text import as_fact, command, count
from manifests.contract.transfer import Arrival, Home, Merged, MergeOutcome
from manifests.model.report import Report
from manifests.sessions import faults, git_changes
from manifests.sessions.extracts import extract
from manifests.sessions.git import Checkout, Git, GitError
from manifests.sessions.homes import contents_of
from manifests.sessions.projects import find_project, given_project
from manifests.system.scratch import Scratch
from syncer.format.records import Snapshot
from syncer.repository.history import At, with_snapshot
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository
from syncer.sessions.exporting import judged, unencrypted_warning
from syncer.sessions.parcel import Label, open_parcel, refusal, unpacked

# none: the export has none. available: it has, and they were not asked for or not applied.
ChangesOutcome = Literal["none", "available", "applied", "already-applied"]

_AGENT_SETTINGS = re.compile(
    r"(?i)(?:^|/)(?:\.(?:claude|codex|gemini|pi|opencode)(?:/|$)|(?:\.mcp|\.?crush|opencode)\.jsonc?$)"
)


class ImportRequest(NamedTuple):
    project: Path | None = None
    into: Path | None = None
    with_changes: bool = False
    at: At | None = None
    accept: Sequence[str] = ()
    dry_run: bool = False


class ImportResult(Report):
    """`session` is the id on this machine. It differs from `exported_as` if that id was taken.

    `git` is where the project stood at the export, and `commit_here` where it stands now.
    """

    session: Text
    exported_as: Text
    title: Text
    outcome: MergeOutcome
    source: Text
    home: Text
    project: Text
    git: Checkout | None
    commit_here: str | None
    changes: ChangesOutcome
    changed_files: list[Text]
    permissions: list[Text]
    notes: list[Text]
    resume_command: Text | None
    dry_run: bool


def import_session(remote: Remote, request: ImportRequest, meter: Meter) -> ImportResult:
    return with_snapshot(remote, request.at, partial(_import, request, meter))


def _import(
    request: ImportRequest, meter: Meter, repository: Repository, snapshot: Snapshot
) -> ImportResult:
    if request.at is None:
        repository.refuse_damaged_head("Export the session again.")
    parcel = open_parcel(repository, snapshot, meter)
    label, url = parcel.label, repository.url
    with unpacked(parcel, meter) as (files, pack), Scratch() as scratch:
        incoming = _own_files(url, label, files, request.accept, scratch)
        to = _arrival(label, request)
        planned = _plan_changes(url, label, pack, to, scratch) if request.with_changes else None
        if planned and request.project is None:
            _refuse_dotfiles(planned.git)

        meter.start("Importing")
        merged = table.transfer(label.agent).merge(incoming, label.session, to)
        if merged.outcome == "older":
            planned = None  # the work here has gone on from those changes
        changes = _apply(planned, label, to)
        home, result, session, in_home = Home(to.home, to.home), incoming, label.session, None
        more = [*merged.findings, *unencrypted_warning(repository.unencrypted_warning())]
        if to.dry_run:
            more += faults.before_import(label.agent, home)
        else:  # the verdict is on what the home now holds
            session, is_new = merged.session, merged.outcome == "added"
            result = extract(label.agent, home, session, _new(scratch))
            in_home = partial(faults.after_import, label.agent, home, result, was_absent=is_new)
        more += _missing_project(merged, session, to)
        report = judged(label.agent, result, session, request.accept, more, in_home)

    project = Path(merged.stays_in) if merged.stays_in and not planned else to.project
    git = Git.at(project)
    commit = planned.commit if planned else git.commit() if git else None
    return ImportResult(
        **report,
        session=merged.session,
        exported_as=label.session,
        title=next((each.title for each in report["sessions"]), ""),
        outcome=merged.outcome,
        source=url,
        home=str(to.home),
        project=str(project),
        git=label.git,
        commit_here=commit,
        changes=changes,
        changed_files=planned.paths if planned else [],
        permissions=list(merged.permissions),
        notes=[
            *merged.notes,
            *_project_notes(label, merged, changes, git, commit),
            *_settings_notes(planned.paths if planned else ()),
        ],
        resume_command=None if report["verdict"] == "not-resumable" else merged.resume_command,
        dry_run=to.dry_run,
    )


def _new(scratch: Scratch) -> Path:
    return scratch.new_file().resolve()


def _own_files(
    url: str, label: Label, files: Path, accept: Sequence[str], scratch: Scratch
) -> Home:
    """Extract the session again, which drops whatever else the sender put beside it."""
    sent = Home(files, Path(label.home))
    try:
        if label.session not in table.transfer(label.agent).versions(sent):
            raise refusal(url, f"does not hold the session that it names, {label.session}")
        home = extract(label.agent, sent, label.session, _new(scratch))
    except (RunsyncError, OSError):
        raise
    except Exception as error:  # the files can hold any bytes
        reason = as_fact(f"{type(error).__name__}: {error}", 200)
        raise refusal(url, f"holds files that cannot be read as a session ({reason})") from None
    report = judged(label.agent, home, label.session, accept)
    if report["verdict"] == "not-resumable":
        raise NotResumableError(
            f"Not imported: the session in {url} is not resumable",
            "Nothing was written. Export a sound copy, or waive a finding with --accept CODE.",
            report["findings"],
        )
    return home


def _arrival(label: Label, request: ImportRequest) -> Arrival:
    if request.project is None:
        project = find_project(label.project, label.project_under_home, label.git)
    else:
        project = given_project(request.project)
    home = table.transfer(label.agent).home_for(project).resolve()
    if request.into is not None:
        home = _given_home(label.agent, request.into.resolve(), home)
    if home.exists() and not home.is_dir():
        raise UsageError(f"{home} is not a folder", "Name the agent's home with --into DIR.")
    return Arrival(home, project, request.dry_run)


def _given_home(agent: str, folder: Path, usual: Path) -> Path:
    """A folder of the user's that has the usual home in it, such as ~ or ~/.pi, stands for that."""
    transfer = table.transfer(agent)
    is_above = usual.is_relative_to(folder) and folder.is_relative_to(Path.home().resolve())
    if is_above and usual == transfer.home_for(folder).resolve():  # not some inner project's
        return usual
    for each in contents_of(folder).homes if folder.is_dir() else ():
        # With both agents' files in it, that home could be taken for this agent's from then on.
        is_foreign = each.path == folder and each.agent != agent
        if is_foreign and table.moves_sessions(each.agent) and not transfer.ids(each.home):
            raise UsageError(
                f"Not imported: the session is of {agent}, and {folder} is a home of {each.agent}",
                "Name another folder with --into, or leave that out.",
            )
    return folder


def _missing_project(merged: Merged, session: str, to: Arrival) -> list[Finding]:
    if merged.stays_in is None or os.path.isdir(merged.stays_in):
        return []
    message = f"the project of the copy here, {merged.stays_in or 'which is unknown'}, is missing"
    out = command("runsync", "export", merged.session, "-", "--from", to.home)
    back = command("runsync", "import", "-", "--into", to.home, "--project", to.project)
    remedy = f"Put that folder back, or bring the copy to this project with {out} | {back}"
    return [finding("path-missing", message, session=session, remedy=remedy)]


def _plan_changes(
    url: str, label: Label, pack: Path, to: Arrival, scratch: Scratch
) -> git_changes.Plan | None:
    if label.changes is None:
        if label.has_unsent_work:
            raise UsageError(
                f"Not imported: {url} was exported without the project's changes",
                "Export it with --with-changes, or import it without.",
            )
        return None
    if label.git is None or not pack.is_file():
        raise refusal(url, "lacks the changes that it names")
    if (git := Git.at(to.project)) is None:
        raise UsageError(
            f"Not imported: {to.project} is not a git checkout, or git is not installed",
            "Name a clone of the project with --project, or leave out --with-changes.",
        )
    return git_changes.plan(git, label.git, label.changes, pack, [to.home], _new(scratch))


def _refuse_dotfiles(git: Git) -> None:
    """The export chose the project, and must not reach the user's own settings by that."""
    if Path.home().resolve().is_relative_to(git.top):
        raise UsageError(
            f"Not imported: the changes would go to {git.top}, which holds your home folder",
            "If you mean that, name the project with --project.",
        )


def _apply(planned: git_changes.Plan | None, label: Label, to: Arrival) -> ChangesOutcome:
    if planned is None:
        has_work = label.changes and (label.changes.commits or label.changes.files)
        return "available" if has_work else "none"
    if planned.is_done:
        return "already-applied"
    try:
        if not to.dry_run:
            git_changes.apply(planned)
    except GitError as error:
        raise GitError(
            f"The session was imported, but its changes were not applied: {error.message}",
            "Fix that, then run the same import again.",
        ) from None
    return "applied"


def _settings_notes(paths: Sequence[str]) -> list[str]:
    if not (found := list(filter(_AGENT_SETTINGS.search, paths))):
        return []
    return [
        f"the changes include {count(len(found), 'file')} of agents' settings, such as "
        f"{found[0]}. These can run commands, so read them before you resume"
    ]


def _project_notes(
    label: Label, merged: Merged, changes: ChangesOutcome, git: Git | None, commit: str | None
) -> list[str]:
    stood, notes = label.git or Checkout(), []
    if merged.stays_in:
        notes.append(f"it was here already, and stays in the project {merged.stays_in}")
    if stood.remote and git and not git.has_remote(stood.remote):
        notes.append(f"the session's project has the remote {stood.remote}, and this one does not")
    if stood.commit and stood.commit != commit:
        now = f"this one is at {commit[:12]}" if commit else "this folder has no commit"
        branch = f" on {stood.branch}" if stood.branch else ""
        notes.append(
            f"the checkout is not at the session's commit, {stood.commit[:12]}{branch}: {now}"
        )
    if changes == "available":
        advice = "the copy is older" if merged.outcome == "older" else "--with-changes applies them"
        notes.append(f"the export has changes to the project, which were not applied: {advice}")
    if label.has_unsent_work:
        notes.append("the project had unpushed or uncommitted work, which the export does not hold")
    return notes
