"""Export: take one session out of its home, judge it, and push it as a small run of its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from manifests.base.documents import Text
from manifests.base.errors import ConflictError, NotResumableError, UsageError
from manifests.base.findings import Finding, Session, finding, select_session
from manifests.base.progress import Meter
from manifests.base.text import command, count
from manifests.contract.transfer import Home
from manifests.directory.run import Run
from manifests.local import write_manifest
from manifests.model.report import Report, report_fields
from manifests.sessions import faults, git_changes
from manifests.sessions.extracts import as_run, extract, judge
from manifests.sessions.git import Checkout, Git, GitError
from manifests.sessions.projects import place_under_home
from manifests.system.scratch import Scratch
from syncer.push.plan import PushRequest
from syncer.push.push import push
from syncer.repository.nesting import foreign_name
from syncer.repository.remote import Remote
from syncer.repository.repository import open_repository
from syncer.sessions.locate import Located
from syncer.sessions.parcel import LABEL, PACK, Label, NotAnExportError, excess, open_parcel


class ExportRequest(NamedTuple):
    with_changes: bool = False
    encrypt: bool = False
    accept: Sequence[str] = ()
    dry_run: bool = False


class ExportResult(Report):
    """`unpushed_commits` and `uncommitted_files` are in the export only if `with_changes`."""

    session: Text
    title: Text
    source: Text
    destination: Text
    project: Text | None
    git: Checkout | None
    unpushed_commits: int
    uncommitted_files: int
    with_changes: bool
    notes: list[Text]
    encrypted: bool
    dry_run: bool


class Earlier(NamedTuple):
    """The export that a destination already holds."""

    url: str
    label: Label
    items: int | None
    is_encrypted: bool


class _Work(NamedTuple):
    """What git says of the project."""

    checkout: Checkout | None = None
    commits: int = 0
    files: int = 0
    changes: git_changes.Changes | None = None
    notes: Sequence[str] = ()


def earlier_export(remote: Remote) -> Earlier | None:
    repository = open_repository(remote)
    if repository.head.number == 0:
        if foreign := foreign_name(store := remote.store, store.children(20)):
            raise UsageError(
                f"Not exported: {remote.url} already holds other things, such as {foreign}",
                "Name a new folder or URL, or a file NAME.runsync.",
            )
        return None
    try:
        parcel = open_parcel(repository, repository.require_newest(), Meter())
    except NotAnExportError:
        raise ConflictError(
            f"Not exported: {remote.url} holds a whole run", "Give each session a URL of its own."
        ) from None
    own = (s.items for s in parcel.manifest.header.sessions if s.id == parcel.label.session)
    return Earlier(remote.url, parcel.label, next(own, None), repository.is_encrypted)


def export(
    found: Located, remote: Remote, request: ExportRequest, meter: Meter, replaced: Earlier | None
) -> ExportResult:
    """`replaced` is in the file that this export will take the place of."""
    _require_same_session(earlier := replaced or earlier_export(remote), found)
    with Scratch() as scratch:
        meter.start("Reading")
        home = extract(found.agent, found.home, found.session, scratch.new_file().resolve())
        in_home = partial(faults.before_export, found.agent, found.home, home)
        report = judged(found.agent, home, found.session, request.accept, found.losses, in_home)
        if report["verdict"] == "not-resumable":
            raise NotResumableError(
                f"Not exported: session {found.session} is not resumable",
                "Take a backup's copy with --from URL, or waive a finding with --accept CODE.",
                report["findings"],
            )
        session: Session = report["sessions"][0]
        if replaced and (replaced.items or 0) > (session.items or 0):
            raise ConflictError(
                f"Not exported: {replaced.url} holds a longer copy of this session",
                f"Take it with {command('runsync', 'import', replaced.url)}, or use another name.",
            )
        work = _work(found, session.project or "", request, home.path / PACK, scratch)
        (home.path / LABEL).write_bytes(_label(found, session, work).model_dump_json().encode())
        run = as_run(found.agent, home)
        run = Run(run.directory, replace(run.options, accept=request.accept), meter)
        _refuse_unreadable(run, found.session)
        encrypt = request.encrypt or bool(earlier and earlier.is_encrypted)
        pushed = push(run, remote, PushRequest(True, request.dry_run, encrypt))
    report["findings"] += unencrypted_warning(pushed.findings)
    return ExportResult(
        **report,
        session=found.session,
        title=session.title,
        source=found.url or str(found.home.path),
        destination=remote.url,
        project=session.project or None,
        git=work.checkout,
        unpushed_commits=work.commits,
        uncommitted_files=work.files,
        with_changes=work.changes is not None,
        notes=list(work.notes),
        encrypted=pushed.encrypted,
        dry_run=request.dry_run,
    )


def judged(
    agent: str,
    home: Home,
    session: str,
    accept: Sequence[str],
    more: Sequence[Finding] = (),
    in_home: Callable[[Session], list[Finding]] | None = None,
) -> dict[str, Any]:
    """A Report's fields for one session of an extracted home. `in_home` asks the whole home."""
    manifest = judge(agent, home)
    if in_home and (described := select_session(manifest.header.sessions, session)):
        more = list({each.identity: each for each in (*more, *in_home(described))}.values())
    fields = report_fields(manifest, more, accept=accept, session=session)
    own = [each for each in fields["sessions"] if each.id == session]
    if not own and fields["verdict"] != "not-resumable":
        raise NotResumableError(f"The files of session {session} do not hold that session")
    return {**fields, "sessions": own, "live": False}


def unencrypted_warning(findings: Sequence[Finding]) -> list[Finding]:
    """The store's own warning speaks of runs and pushes."""
    message = "a password is set, but the export is not encrypted"
    remedy = "If it should be, delete it and export again with --encrypt."
    return [finding(f.code, message, remedy=remedy) for f in findings if f.code == "not-encrypted"]


def _require_same_session(earlier: Earlier | None, found: Located) -> None:
    if earlier and (earlier.label.agent, earlier.label.session) != (found.agent, found.session):
        raise ConflictError(
            f"Not exported: {earlier.url} holds another session, {earlier.label.session}",
            "Give each session a name of its own.",
        )


def _refuse_unreadable(run: Run, session: str) -> None:
    """Refuse what an import would.

    The manifest also becomes the run's baseline. Without one, a forced push would borrow the
    store's, and take the counters of a freshly extracted database for lost history.
    """
    paths = list(run.directory.rglob("*"))
    links = (f"has a link, {path.name}" for path in paths if path.is_symlink())
    size = sum(path.lstat().st_size for path in paths)
    if problem := next(links, None) or excess(len(paths), size):
        raise UsageError(
            f"Not exported: session {session} {problem}", "A whole home moves with push and pull."
        )
    write_manifest(run, dry_run=False)


def _label(found: Located, session: Session, work: _Work) -> Label:
    project = session.project or ""
    return Label(
        agent=found.agent,
        session=found.session,
        home=str(found.home.origin),
        project=project,
        project_under_home=place_under_home(project, found.user_home),
        git=work.checkout,
        changes=work.changes,
        has_unsent_work=work.changes is None and bool(work.commits or work.files),
    )


def _work(
    found: Located, project: str, request: ExportRequest, pack: Path, scratch: Scratch
) -> _Work:
    if (git := Git.at(Path(project)) if project.startswith("/") else None) is None:
        if request.with_changes:
            raise UsageError(
                f"Not exported: the project {project or 'of this session'} is not a git "
                "checkout on this machine, or git is not installed",
                "Leave out --with-changes.",
            )
        return _Work()
    checkout = git.checkout(Path(project))
    if found.url and not request.with_changes:  # the checkout has moved on since the backup
        return _Work(checkout.model_copy(update={"branch": None, "commit": None}))
    try:
        paths = git.changed_paths([found.home.origin])
    except GitError as error:
        if request.with_changes:
            raise
        return _Work(checkout, notes=[f"its uncommitted work is unknown: {error.message}"])
    if not request.with_changes:
        return _Work(checkout, git.unpushed_commits(), len(paths))
    changes = git_changes.collect(git, paths, pack, scratch.new_file())
    nested = [path for path in paths if git_changes.is_repository(git, path)]
    notes = [
        f"left out: the work in {count(len(nested), 'repository', 'repositories')} within the "
        f"project, such as {path}"
        for path in nested[:1]
    ]
    if git.is_mid_merge():
        notes.append("left out: the unfinished merge or rebase. Its files arrive as plain edits")
    return _Work(checkout, changes.commits, changes.files, changes, notes)
