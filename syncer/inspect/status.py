"""status and log: how a directory relates to its store, and which snapshots the store keeps."""

from collections.abc import Iterable
from itertools import islice
from typing import Literal

from manifests.base.documents import Model, Text
from manifests.base.errors import ExitCode
from manifests.base.findings import Fact, Finding, Verdict
from manifests.capture.capture import CaptureRequest, capture
from manifests.directory.run import Run
from manifests.model.compare import Change, Difference, local_changes
from manifests.model.manifest import GENERIC, Time
from manifests.model.report import Result
from syncer.format.head import Head
from syncer.format.records import Snapshot
from syncer.repository.history import history
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository, open_repository
from syncer.tracking.relation import Ancestry, find_ancestry, relate

SyncState = Literal["up-to-date", "ahead", "behind", "diverged", "not-pushed", "unfinished-pull"]


class SnapshotInfo(Model):
    number: int
    id: str
    created: Time
    host: Text
    name: Text
    agent: Text
    known_agent: bool
    verdict: Verdict
    findings: list[Finding]
    finished: bool
    facts: dict[str, Fact]
    files: int
    size: int


class TableChange(Model):
    """A count is None on the side where the table does not exist."""

    table: Text
    old_rows: int | None
    new_rows: int | None


class PathChange(Model):
    path: Text
    change: Change
    old_size: int | None
    new_size: int | None
    tables: list[TableChange] = []


class StatusResult(Result):
    """`snapshot` is the one that the directory descends from."""

    directory: Text
    url: Text | None
    state: SyncState
    snapshot: int | None
    newest: SnapshotInfo | None
    changes: list[PathChange]
    live: bool

    def _exit_code(self) -> int:
        codes = {"diverged": ExitCode.CONFLICT, "unfinished-pull": ExitCode.NOT_RESUMABLE}
        return codes.get(self.state, ExitCode.OK)


class LogResult(Result):
    url: Text
    encrypted: bool
    snapshots: list[SnapshotInfo]
    damaged_records: list[int]

    def _exit_code(self) -> int:
        newest = {found.code for snapshot in self.snapshots[:1] for found in snapshot.findings}
        is_damaged = self.damaged_records or "stored-bytes-damaged" in newest
        return ExitCode.NOT_RESUMABLE if is_damaged else ExitCode.OK


def describe(repository: Repository, snapshot: Snapshot) -> SnapshotInfo:
    same = SnapshotInfo.model_fields.keys() - {"verdict", "findings", "known_agent"}
    return SnapshotInfo(
        **{name: getattr(snapshot, name) for name in same},
        known_agent=snapshot.agent != GENERIC,
        verdict=repository.head.verdict_of(snapshot),
        findings=[*repository.scrub_damage(snapshot), *snapshot.reasons],
    )


def path_changes(found: Iterable[Difference]) -> list[PathChange]:
    return [
        PathChange(
            path=path,
            change=change,
            old_size=old.size if old else None,
            new_size=new.size if new else None,
        )
        for path, change, old, new in sorted(found, key=lambda difference: difference.path)
    ]


def status(run: Run, remote: Remote | None) -> StatusResult:
    state = run.state
    with state.locked(run.meter, writing=False):
        repository = open_repository(remote) if remote else None
        head = repository.head if repository else Head()
        ancestry = find_ancestry(state.ledger, repository) if repository else Ancestry("unrelated")
        position = ancestry.position
        before = state.kept_manifest(position.manifest) if position else state.intact_manifest()
        with capture(run, CaptureRequest(verdict=False, cache=state.stat_cache())) as now:
            changes = path_changes(local_changes(before, now.manifest)) if before else []
            live = now.agent.is_live(now.view)
        # A missing file is not local work, so it does not turn "behind" into "diverged".
        has_work = before is None or any(change.change != "removed" for change in changes)
        changed = has_work or (bool(changes) and ancestry.status == "current")
        found = "unfinished-pull" if state.journal() else relate(head, ancestry, changed=changed)
    return StatusResult(
        directory=str(run.directory),
        url=repository.url if repository else None,
        state=found,
        snapshot=position.snapshot if position else None,
        newest=describe(repository, head.newest) if repository and head.newest else None,
        changes=changes,
        live=live,
    )


def read_log(remote: Remote, limit: int | None) -> LogResult:
    repository = open_repository(remote)
    repository.require_newest()
    damaged = list(repository.head.unreadable)
    snapshots = [
        describe(repository, snapshot) for snapshot in islice(history(repository, damaged), limit)
    ]
    return LogResult(
        url=repository.url,
        encrypted=repository.is_encrypted,
        snapshots=snapshots,
        damaged_records=damaged,
    )
