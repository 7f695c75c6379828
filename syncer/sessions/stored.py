"""The sessions that stored runs hold, in their newest snapshots and in older ones."""

from typing import NamedTuple

from manifests.base.errors import NotFoundError, NotResumableError, RunsyncError, explained
from manifests.base.findings import Finding, Session, with_verdicts
from manifests.base.progress import Meter
from manifests.base.workers import in_order
from manifests.model.manifest import Header
from manifests.sessions.homes import sessions_in
from manifests.sessions.selection import Origin, Row
from syncer.format.records import Snapshot
from syncer.format.stored_manifest import DamagedSnapshotError, read_entries, read_root
from syncer.many.fleet import require_runs
from syncer.repository.history import At, choose, newest_first
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository, open_repository

_RUNS_AT_ONCE = _ROOTS_AT_ONCE = 4


class StoredSession(NamedTuple):
    """A session in the newest snapshot that has it."""

    session: Session
    origin: Origin
    repository: Repository
    snapshot: Snapshot
    last_resumable: Snapshot | None
    findings: list[Finding]  # of the whole snapshot

    @property
    def row(self) -> Row:
        return Row(self.session, self.origin)


class StoredSessions(NamedTuple):
    sessions: list[StoredSession]
    errors: list[tuple[str, RunsyncError]]  # by the URL of the run


def stored_sessions(prefix: Remote, at: At | None, meter: Meter) -> StoredSessions:
    """A run that cannot be read is reported in `errors`, unless no run can be read."""
    names, failures = require_runs(prefix), list[RunsyncError]()

    def read(name: str) -> StoredSessions:
        remote = prefix.below(name)
        try:
            return _of_run(open_repository(remote), at)
        except (RunsyncError, OSError) as error:
            failures.append(failure := explained(error))
            is_absent = at is not None and isinstance(error, NotFoundError)
            return StoredSessions([], [] if is_absent else [(remote.url, failure)])

    meter.start("Reading", len(names), "runs")
    found = StoredSessions([], [])
    for run in in_order(read, names, _RUNS_AT_ONCE):
        found.sessions.extend(run.sessions)
        found.errors.extend(run.errors)
        meter.advance(1)
    if len(failures) == len(names):
        raise failures[0]
    return found


def _of_run(repository: Repository, at: At | None) -> StoredSessions:
    def read(snapshot: Snapshot) -> tuple[Snapshot, Header | DamagedSnapshotError, list[Session]]:
        fetch = repository.pack_reader(1).read
        try:
            root = read_root(snapshot, fetch)
            held = sessions_in(root.header, lambda: read_entries(snapshot, root, fetch).entries)
        except DamagedSnapshotError as error:
            return snapshot, error, []
        return snapshot, root.header, held

    newest_number = repository.require_newest().number
    unreadable = list(repository.head.unreadable) if at is None else []
    snapshots = newest_first(repository, unreadable) if at is None else [choose(repository, at)]
    found: dict[str, StoredSession] = {}
    only_indexed: dict[str, StoredSession] = {}  # listed as such only if no snapshot has its files
    errors: list[RunsyncError] = []
    for snapshot, header, held in in_order(read, snapshots, _ROOTS_AT_ONCE):
        if isinstance(header, DamagedSnapshotError):
            errors += [] if repository.refreshed().has_pruned(snapshot) else [header]
            continue
        is_older = at is None and snapshot.number != newest_number
        where = header.agent, header.host, header.directory, header.home, repository.url
        origin = Origin(*where, snapshot.number, snapshot.created, is_older)
        unsettled = (s for s in held if s.id not in found or not found[s.id].last_resumable)
        findings = [*header.findings, *repository.scrub_damage(snapshot)]
        missing = {each.session for each in findings if each.code == "transcript-missing"}
        for session in with_verdicts(unsettled, findings):
            newest = found.get(session.id) or StoredSession(
                _with_project(session, header), origin, repository, snapshot, None, findings
            )
            if session.id in missing and not session.items:
                only_indexed.setdefault(session.id, newest)
                continue
            is_resumable = session.verdict == "resumable"
            found[session.id] = newest._replace(last_resumable=snapshot if is_resumable else None)
    if unreadable:
        message = f"Record {unreadable[0]} of {repository.url} is damaged"
        errors.append(NotResumableError(message, "Its snapshot's sessions are not listed."))
    sessions = [*found.values(), *(s for key, s in only_indexed.items() if key not in found)]
    return StoredSessions(sessions, [(repository.url, error) for error in errors[:1]])


def _with_project(session: Session, header: Header) -> Session:
    """An older runsync stored no project, but gave it as the title or as a working directory."""
    if session.project:
        return session
    project = session.title if session.title.startswith("/") else header.workdirs.get(session.id)
    return session.model_copy(update={"project": project or ""})
