"""The sessions that stored runs hold, in their newest snapshots and in older ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from manifests.base.errors import NotFoundError, NotResumableError, RunsyncError, explained
from manifests.base.findings import Session, with_verdicts
from manifests.base.progress import Meter
from manifests.base.text import command
from manifests.base.workers import in_order, usable_cores
from manifests.contract.transfer import Home
from manifests.model.manifest import Header
from manifests.model.paths import split_root
from manifests.sessions.homes import own_folder, sessions_in
from manifests.system.machine import PathMap
from manifests.system.scratch import Scratch
from syncer.format.records import Snapshot
from syncer.format.stored_manifest import DamagedSnapshotError, read_manifest, read_root
from syncer.many.fleet import require_runs
from syncer.pull.staging import Staging
from syncer.repository.assembly import Assembly
from syncer.repository.history import At, choose, history
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository, open_repository

_RUNS_AT_ONCE = _ROOTS_AT_ONCE = 4


class StoredSession(NamedTuple):
    """A session in the newest snapshot that has it."""

    session: Session
    agent: str
    repository: Repository
    snapshot: Snapshot
    last_resumable: Snapshot | None


class StoredSessions(NamedTuple):
    sessions: list[StoredSession]
    errors: list[tuple[str, RunsyncError]]  # by the URL of the run


def stored_sessions(prefix: Remote, at: At | None, meter: Meter) -> StoredSessions:
    """A run that cannot be read is reported in `errors`, unless it is the only one."""
    names = require_runs(prefix)

    def read(name: str) -> StoredSessions:
        remote = prefix.below(name)
        try:
            return _of_run(open_repository(remote), at)
        except (RunsyncError, OSError) as error:
            if len(names) == 1:
                raise
            is_absent = at is not None and isinstance(error, NotFoundError)
            return StoredSessions([], [] if is_absent else [(remote.url, explained(error))])

    meter.start("Reading", len(names), "runs")
    found = StoredSessions([], [])
    for run in in_order(read, names, _RUNS_AT_ONCE):
        found.sessions.extend(run.sessions)
        found.errors.extend(run.errors)
        meter.advance(1)
    return found


def _of_run(repository: Repository, at: At | None) -> StoredSessions:
    def read(snapshot: Snapshot) -> tuple[Snapshot, Header | DamagedSnapshotError]:
        try:
            return snapshot, read_root(snapshot, repository.pack_reader(1).read).header
        except DamagedSnapshotError as error:
            return snapshot, error

    repository.require_newest()
    unreadable = list(repository.head.unreadable) if at is None else []
    snapshots = history(repository, unreadable) if at is None else [choose(repository, at)]
    found: dict[str, StoredSession] = {}
    errors: list[RunsyncError] = []
    for snapshot, header in in_order(read, snapshots, _ROOTS_AT_ONCE):
        if isinstance(header, DamagedSnapshotError):
            errors += [] if repository.refreshed().has_pruned(snapshot) else [header]
            continue
        unsettled = (
            s for s in sessions_in(header) if s.id not in found or not found[s.id].last_resumable
        )
        findings = [*header.findings, *repository.scrub_damage(snapshot)]
        for session in with_verdicts(unsettled, findings):
            newest = found.get(session.id) or StoredSession(
                session, header.agent, repository, snapshot, None
            )
            is_resumable = session.verdict == "resumable"
            found[session.id] = newest._replace(last_resumable=snapshot if is_resumable else None)
    if unreadable:
        message = f"Record {unreadable[0]} of {repository.url} is damaged"
        errors.append(NotResumableError(message, "Its snapshot's sessions are not listed."))
    return StoredSessions(list(found.values()), [(repository.url, error) for error in errors[:1]])


@contextmanager
def unpacked(
    repository: Repository, snapshot: Snapshot, meter: Meter
) -> Iterator[tuple[Home, Header]]:
    """The snapshot's own files in a scratch folder, unadapted.

    Links are left out, because one from an untrusted store could lead a reader to any file here.
    """
    reader = repository.pack_reader(usable_cores())
    manifest, index = read_manifest(snapshot, reader.read)
    header, assembly = manifest.header, Assembly(index.contents, reader, meter)
    entries = [e for e in manifest.entries.values() if e.has_bytes and not split_root(e.path)[0]]
    origin = Path(PathMap.of((new, old) for old, new in header.moved)(header.directory))
    with Scratch() as scratch:
        name = origin.name if origin.name not in ("", "..") and "\0" not in origin.name else "home"
        (tree := scratch.new_file().resolve() / name).mkdir(0o700, parents=True)
        staging = Staging(tree, tree)
        meter.start("Downloading", sum(entry.size for entry in entries))
        for entry, data in assembly.files(entries):
            staging.write(entry, data)
        if assembly.damaged:
            salvage = command("runsync", "pull", repository.url, "DIR", "--at", snapshot.number)
            raise DamagedSnapshotError(
                f"Snapshot {snapshot.number} of {repository.url} is damaged",
                f"Choose another with --at, or take what is intact with {salvage} --salvage",
                list(assembly.damaged.values()),
            )
        own = own_folder(header.agent, tree)
        yield Home(tree / own, origin / own), header
