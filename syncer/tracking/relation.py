"""Where a directory stands in a store's history."""

from dataclasses import dataclass
from typing import Literal

from manifests.directory.state import Position, State
from syncer.repository.history import snapshots_at
from syncer.repository.log import Log

Relation = Literal["current", "behind", "unrelated", "lost"]


@dataclass(frozen=True)
class Ancestry:
    """`current`: a push may follow on. `lost`: the store no longer holds the position."""

    relation: Relation
    position: Position | None = None


def find_ancestry(state: State, log: Log) -> Ancestry:
    head, ledger = log.head, state.ledger
    own = ledger.positions.get(log.url)
    # A commit that a crash hid from us counts if it landed, and so does the position at
    # another URL if this store is a copy of that one.
    candidates = [ledger.pending.get(log.url), own, *([] if own else ledger.positions.values())]
    for position in filter(None, candidates):
        if head.tip in (position.id, position.skipped or None):
            return Ancestry("current", position)
        if position.record == head.number and position.record in head.unreadable:
            return Ancestry("current", position)
        if position.record <= head.number and _holds(log, position):
            return Ancestry("behind", position)
    return Ancestry("lost" if own else "unrelated")


def _holds(log: Log, position: Position) -> bool:
    return any(snapshot.id == position.id for snapshot in snapshots_at(log, position.record) or ())
