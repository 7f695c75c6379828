"""How a directory relates to a store's history."""

from typing import Literal, NamedTuple

from manifests.directory.state import Ledger, Position
from syncer.format.head import Head
from syncer.repository.history import snapshots_at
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


def find_ancestry(ledger: Ledger, repository: Repository) -> Ancestry:
    head = repository.head
    own, pending = ledger.positions.get(repository.url), ledger.pending.get(repository.url)
    # A pending commit counts if it reached the store before we crashed. A position at another
    # URL counts if this store is a copy of that one.
    for position in filter(None, [pending, own, *([] if own else ledger.positions.values())]):
        is_unreadable_top = position.record == head.number and head.number in head.unreadable
        if head.tip in (position.id, position.skipped or None) or is_unreadable_top:
            return Ancestry("current", position, position == pending)
        if position.record <= head.number and any(
            snapshot.id == position.id
            for snapshot in snapshots_at(repository, position.record) or ()
        ):
            return Ancestry("behind", position, position == pending)
    return Ancestry("lost" if own else "unrelated")


def relate(head: Head, ancestry: Ancestry, *, changed: bool) -> Relation:
    """`changed`: the directory differs from its position, by the caller's measure."""
    if head.number == 0:
        return "not-pushed"
    if ancestry.status == "current":
        return "ahead" if changed else "up-to-date"
    is_behind = ancestry.status == "behind" and not changed and len(head.rivals) == 1
    return "behind" if is_behind else "diverged"
