"""The state of a stored run, from its newest records, and the record that comes next."""

import os
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import reduce
from typing import Any, Literal

from manifests.base.errors import NotResumableError
from manifests.base.findings import Verdict
from syncer.format.records import (
    MAX_RECORD_NUMBER,
    MAX_SNAPSHOTS,
    Ranges,
    Record,
    Snapshot,
    count_in,
    extended,
    intersection,
    union,
    within,
)


@dataclass(frozen=True)
class Head:
    """The readable records with the highest number: one, unless the store lacks create-only writes.

    `unreadable` are the numbers of damaged records above them.
    """

    records: dict[str, Record] = field(default_factory=dict)  # by the hash of their bytes
    unreadable: tuple[int, ...] = ()

    @property
    def number(self) -> int:
        return max([*self.unreadable, *(r.number for r in self.records.values())], default=0)

    @property
    def rivals(self) -> list[Snapshot]:
        """The newest snapshot, or every side of a fork."""
        newest = {r.newest.id: r.newest for r in self.records.values()}.values()
        top = max((snapshot.record for snapshot in newest), default=0)
        return sorted((s for s in newest if s.record == top), key=lambda s: (s.created, s.id))

    @property
    def newest(self) -> Snapshot | None:
        return self.rivals[-1] if self.records else None

    @property
    def tip(self) -> str:
        """Names the state that a push must be based on: normally the newest snapshot's id."""
        return "+".join([*(s.id for s in self.rivals), *map(str, self.unreadable)])

    @property
    def resumable(self) -> Snapshot | None:
        marked = [r.resumable for r in self.records.values() if r.resumable]
        sound = [snapshot for snapshot in marked if not self.is_damaged(snapshot)]
        return max(sound, key=lambda snapshot: (snapshot.record, snapshot.created), default=None)

    @property
    def kept(self) -> Ranges:
        first, *others = [r.kept for r in self.records.values()] or [[]]
        if not others:
            return first
        common = reduce(intersection, others, first)
        return union([*common, *((s.record, s.record) for s in self.rivals)])

    @property
    def damaged(self) -> Ranges:
        return union(each for record in self.records.values() for each in record.damaged)

    @property
    def damaged_packs(self) -> set[str]:
        return {pack for record in self.records.values() for pack in record.damaged_packs}

    @property
    def condemned(self) -> set[str]:
        """Packs that every head record condemns. A push that raced a prune may use the others."""
        first, *others = [set(r.condemned) for r in self.records.values()] or [set()]
        return first.intersection(*others)

    def is_damaged(self, snapshot: Snapshot) -> bool:
        return any(within(record.damaged, snapshot.record) for record in self.records.values())

    def verdict_of(self, snapshot: Snapshot) -> Verdict:
        return "not-resumable" if self.is_damaged(snapshot) else snapshot.verdict

    @property
    def next_snapshot_number(self) -> int:
        self._refuse_full(count_in(self.kept) + 1)
        # A damaged record may have held a snapshot, so never reuse the number that it had.
        return (self.newest.number if self.newest else 0) + len(self.unreadable) + 1

    def with_snapshot(self, snapshot: Snapshot) -> Record:
        return self.next_record(
            "snapshot",
            newest=snapshot,
            resumable=snapshot if snapshot.verdict == "resumable" else self.resumable,
            kept=extended(self.kept, snapshot.record),
        )

    def next_record(self, kind: Literal["snapshot", "prune", "scrub"], **changes: Any) -> Record:
        carried: dict[str, Any] = {
            "newest": self.newest,
            "resumable": self.resumable,
            "kept": self.kept,
            "damaged": self.damaged,
            "damaged_packs": sorted(self.damaged_packs),
            "condemned": sorted(self.condemned),
        }
        carried |= changes
        # If the newest snapshot's own record is lost, prune omits it. Keep it, marked as damaged.
        if not within(carried["kept"], newest := carried["newest"].record):
            carried["kept"] = extended(carried["kept"], newest)
            carried["damaged"] = union([*carried["damaged"], (newest, newest)])
        self._refuse_full(max(count_in(carried["kept"]), count_in(carried["damaged"])))
        return Record(
            number=self.number + 1,
            id=os.urandom(16).hex(),
            parents=sorted(self.records),
            kind=kind,
            created=datetime.now(UTC),
            **carried,
        )

    def _refuse_full(self, snapshots: int) -> None:
        if self.number >= MAX_RECORD_NUMBER or snapshots > MAX_SNAPSHOTS:
            raise NotResumableError(
                "The run's log can take no more records",
                "Pull the newest snapshot and push it to a new URL.",
            )
