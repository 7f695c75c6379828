"""How a directory relates to a store's history."""

from itertools import chain
from typing import Literal, NamedTuple

from manifests.directory.state import Ledger, Position
from manifests.model.compare import differences, local_changes
from manifests.model.manifest import Manifest
from manifests.model.report import stored_verdict
from syncer.format.head import Head
from syncer.format.lineage import descends_from
from syncer.format.records import Snapshot
from syncer.repository.history import numbered, snapshots_at
from syncer.repository.repository import Repository

Relation = Literal["not-pushed", "up-to-date", "ahead", "behind", "diverged"]


class Ancestry(NamedTuple):
    """Where the snapshot that a directory descends from (its `position`) is in the log.

    `current`: at the top. `behind`: below newer ones. `lost`: no longer there.
    `unrelated`: the directory has never been pushed to this store or pulled from it.
    """

    status: Literal["current", "behind", "unrelated", "lost"]
    position: Position | None = None
    is_pending: bool = False  # it is our own commit, whose success we have not yet recorded


def position_at(snapshot: Snapshot, manifest: str, skipped: str = "") -> Position:
    return Position(
        snapshot=snapshot.number,
        record=snapshot.record,
        id=snapshot.id,
        manifest=manifest,
        skipped=skipped,
        aside=snapshot.aside is not None,
    )


def find_ancestry(ledger: Ledger, repository: Repository) -> Ancestry:
    head = repository.head
    own, pending = ledger.positions.get(repository.url), ledger.pending.get(repository.url)
    # A pending commit counts if it reached the store before we crashed. A position at another
    # URL counts if this store is a copy of that one.
    elsewhere = (_as_numbered_here(each, repository) for each in ledger.positions.values())
    for position in filter(None, chain([pending, own], [] if own else elsewhere)):
        is_unreadable_top = position.record == head.number and head.number in head.unreadable
        if head.tip in (position.id, position.skipped or None) or is_unreadable_top:
            return Ancestry("current", position, position == pending)
        if position.record <= head.number and (snapshot := snapshot_of(position, repository)):
            is_on_top = snapshot.aside is not None and _carries_on_newest(snapshot, head)
            return Ancestry("current" if is_on_top else "behind", position, position == pending)
    return Ancestry("lost" if own else "unrelated")


def _as_numbered_here(position: Position, repository: Repository) -> Position:
    """A snapshot has the same number and id in every copy, but perhaps another record."""
    newest = repository.head.newest
    if newest is None or position.snapshot > repository.head.last_snapshot:
        return position
    found = [newest] if newest.id == position.id else numbered(repository, position.snapshot)
    same = [snapshot for snapshot in found if snapshot.id == position.id]
    return position.model_copy(update={"record": same[0].record}) if same else position


def _carries_on_newest(aside: Snapshot, head: Head) -> bool:
    """True of an overtaken job's work for as long as its successor has stored nothing."""
    newest = head.newest
    if newest is None or head.tip != newest.id or newest.record >= aside.record:
        return False
    return descends_from(aside, newest.record) is True


def snapshot_of(position: Position, repository: Repository) -> Snapshot | None:
    found = [rival for rival in repository.head.rivals if rival.id == position.id]
    found = found or snapshots_at(repository, position.record) or []
    return next((snapshot for snapshot in found if snapshot.id == position.id), None)


def has_changed(head: Head, ancestry: Ancestry, before: Manifest | None, now: Manifest) -> bool:
    """Whether the directory has anything to commit. `before` is the manifest at its position."""
    if before is None or any(local_changes(before, now)):
        return True
    # If our pending commit is one side of a fork, commit again to end the fork.
    if ancestry.is_pending and len(head.records) > 1:
        return True
    old, new = (
        (stored_verdict(header), header.agent, header.excludes, header.commits)
        for header in (before.header, now.header)
    )
    newest = head.newest if ancestry.status == "current" else None
    return old != new or (newest is not None and newest.verdict != stored_verdict(now.header))


def relate(head: Head, ancestry: Ancestry, *, changed: bool) -> Relation:
    """What `status` reports and a push acts on, so that the two cannot disagree."""
    if head.number == 0:
        return "not-pushed"
    if ancestry.status == "current" and ancestry.position:
        # After `pull --fallback`, or below a damaged record, the position is not the tip.
        return "ahead" if changed or ancestry.position.id != head.tip else "up-to-date"
    is_healthy = len(head.rivals) == 1 and not head.unreadable
    return "behind" if ancestry.status == "behind" and not changed and is_healthy else "diverged"


def equal_newest(repository: Repository, manifest: Manifest, jobs: int) -> Snapshot | None:
    """The newest snapshot, if the directory equals it, as a copy by rsync does."""
    newest = repository.head.newest
    if newest is None or repository.head.tip != newest.id:
        return None
    if (newest.files, newest.verdict) != (manifest.files, stored_verdict(manifest.header)):
        return None
    stored = repository.manifest_of(newest, jobs)
    return newest if stored and not any(differences(stored.entries, manifest.entries)) else None
