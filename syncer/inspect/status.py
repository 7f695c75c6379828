"""status and log: how a directory relates to its store, and which snapshots the store keeps."""

from collections.abc import Iterable
from itertools import islice
from typing import Literal

from manifests.base.documents import Model, Text
from manifests.base.errors import ExitCode
from manifests.base.findings import Fact, Finding, Verdict, finding
from manifests.capture.capture import CaptureRequest, capture
from manifests.directory.reading_cache import ReadingCache
from manifests.directory.run import Run
from manifests.model.compare import Change, Difference, local_changes
from manifests.model.manifest import Time
from manifests.model.report import Result, is_known_agent, stored_verdict
from syncer.format.head import Head
from syncer.format.records import AsideReason, Snapshot
from syncer.repository.confirm import is_intact
from syncer.repository.history import newest_first
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository, open_repository
from syncer.tracking.relation import (
    Ancestry,
    Relation,
    equal_newest,
    find_ancestry,
    has_changed,
    relate,
)

SyncState = Literal["up-to-date", "ahead", "behind", "diverged", "not-pushed", "unfinished-pull"]


class SnapshotInfo(Model):
    """`aside` is why a job stored it aside, where only --at takes it."""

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
    aside: AsideReason | None = None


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
    """`snapshot` is the one that the directory descends from.

    `verdict` is that of the directory's files, and `findings` are about damage in the store.
    `kept` are this machine's own settings, which a pull kept and that snapshot does not hold.
    `shorthand` is `url` as NAME:PATH, if it is in a named store.
    """

    directory: Text
    url: Text | None
    shorthand: Text | None = None
    state: SyncState
    snapshot: int | None
    newest: SnapshotInfo | None
    changes: list[PathChange]
    kept: list[Text]
    live: bool
    verdict: Verdict
    findings: list[Finding]

    def _exit_code(self) -> int:
        codes = {"diverged": ExitCode.CONFLICT, "unfinished-pull": ExitCode.NOT_RESUMABLE}
        return codes.get(self.state, ExitCode.NOT_RESUMABLE if self.findings else ExitCode.OK)


class LogResult(Result):
    url: Text
    shorthand: Text | None = None  # `url` as NAME:PATH, if it is in a named store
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
        known_agent=is_known_agent(snapshot.agent, snapshot.facts),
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
    state, jobs = run.state, run.options.threads
    with state.locked(run.meter, writing=False):
        repository = open_repository(remote) if remote else None
        head = repository.head if repository else Head()
        ancestry = find_ancestry(state.ledger, repository) if repository else Ancestry("unrelated")
        position = ancestry.position
        before = state.kept_manifest(position.manifest) if position else state.intact_manifest()
        readings = ReadingCache(state, writing=False)
        request = CaptureRequest(cache=state.stat_cache(), readings=readings, only_compared=True)
        with capture(run, request) as captured:
            now = captured.manifest
            live = captured.agent.is_live(captured.view)
        relation = relate(head, ancestry, changed=has_changed(head, ancestry, before, now))
        number = position.snapshot if position else None
        if repository and relation == "diverged" and (same := equal_newest(repository, now, jobs)):
            relation, number, before = "up-to-date", same.number, now
        is_unfinished = state.journal() is not None
    damage = _damage(repository, check_packs=relation == "up-to-date") if repository else []
    return StatusResult(
        directory=str(run.directory),
        url=repository.url if repository else None,
        shorthand=repository.store.shorthand if repository else None,
        state="unfinished-pull" if is_unfinished else _to_heal(relation, damage),
        snapshot=number,
        newest=describe(repository, head.newest) if repository and head.newest else None,
        changes=path_changes(local_changes(before, now)) if before else [],
        kept=position.kept if position and relation == "up-to-date" else [],
        live=live,
        verdict=stored_verdict(now.header),
        findings=damage,
    )


def _to_heal(relation: Relation, damage: list[Finding]) -> Relation:
    return "ahead" if damage and relation == "up-to-date" else relation


def _damage(repository: Repository, *, check_packs: bool) -> list[Finding]:
    """What would stop a pull of the newest snapshot, as far as a push would notice it."""
    newest, damage = repository.head.newest, repository.record_damage()
    damage += repository.scrub_damage(newest) if newest else []
    if newest and check_packs and not damage and not is_intact(repository, newest):
        damage.append(finding("stored-bytes-damaged", "the newest snapshot has lost packs"))
    return damage


def read_log(remote: Remote, limit: int | None) -> LogResult:
    repository = open_repository(remote)
    repository.require_newest()
    damaged = list(repository.head.unreadable)
    listed = islice(newest_first(repository, damaged), limit)
    snapshots = [describe(repository, snapshot) for snapshot in listed]
    return LogResult(
        url=repository.url,
        shorthand=repository.store.shorthand,
        encrypted=repository.is_encrypted,
        snapshots=snapshots,
        damaged_records=damaged,
    )
