"""The state of a stored run, from its newest records, and the record that comes next."""

import os
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import reduce
from typing import Any

from manifests.base.errors import NotResumableError
from manifests.base.findings import Verdict
from syncer.format.records import (
    MAX_RECORD_NUMBER,
    MAX_SNAPSHOTS,
    Job,
    Ranges,
    Record,
    RecordKind,
    Snapshot,
    Span,
    count_in,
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
    def is_reserved(self) -> bool:
        """Whether a copy has begun to write a batch of records, and nothing has followed it."""
        return any((r.next_number or 0) > self.number for r in self.records.values())

    @property
    def next_number(self) -> int:
        """The number that every writer competes for."""
        return max([self.number + 1, *(r.next_number or 0 for r in self.records.values())])

    @property
    def awaited(self) -> list[Span]:
        """The snapshots that a copy has left numbers free for, and has not committed."""
        return sorted({span for record in self.records.values() for span in record.awaited})

    @property
    def rivals(self) -> list[Snapshot]:
        """The newest snapshot, or every side of a fork."""
        newest = {r.newest.id: r.newest for r in self.records.values()}.values()
        top = max((snapshot.record for snapshot in newest), default=0)
        return sorted((s for s in newest if s.record == top), key=_precedence)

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
        return max(sound, key=lambda s: (s.record, _precedence(s)), default=None)

    @property
    def job(self) -> Job | None:
        """The latest starter that the log knows of."""
        jobs = [record.job for record in self.records.values() if record.job]
        return max(jobs, key=lambda job: (job.rank, job.record), default=None)

    @property
    def last_snapshot(self) -> int:
        """The highest number that a snapshot has had, whether it was stored aside or not."""
        given = (max(r.newest.number, r.last_snapshot) for r in self.records.values())
        return max(given, default=0)

    @property
    def kept(self) -> Ranges:
        first, *others = [r.kept for r in self.records.values()] or [[]]
        if not others:
            return first
        common = reduce(intersection, others, first)
        aside = [record.aside for record in self.records.values() if record.aside]
        return union([*common, *((s.record, s.record) for s in (*self.rivals, *aside))])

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
        return self.last_snapshot + len(self.unreadable) + 1

    def with_snapshot(self, snapshot: Snapshot, job: Job | None = None) -> Record:
        """`job` made the snapshot, and owns the run from here on unless that is stored aside."""
        kept = union([*self.kept, (snapshot.record, snapshot.record)])
        if snapshot.aside:
            return self.next_record(
                "aside", aside=snapshot, kept=kept, last_snapshot=snapshot.number
            )
        return self.next_record(
            "snapshot",
            newest=snapshot,
            resumable=snapshot if snapshot.verdict == "resumable" else self.resumable,
            kept=kept,
            last_snapshot=snapshot.number,
            job=self._signed(job) if job else self.job,
        )

    def with_job(self, job: Job) -> Record:
        """It is a prune that drops nothing, because every reader knows that kind of record."""
        return self.next_record("prune", job=self._signed(job))

    def _signed(self, job: Job) -> Job:
        return job.model_copy(update={"record": self.next_number, "updated": datetime.now(UTC)})

    def next_record(self, kind: RecordKind, **changes: Any) -> Record:
        carried: dict[str, Any] = {
            "newest": self.newest,
            "resumable": self.resumable,
            "kept": self.kept,
            "damaged": self.damaged,
            "damaged_packs": sorted(self.damaged_packs),
            "condemned": sorted(self.condemned),
            "job": self.job,
            "last_snapshot": self.last_snapshot,
            "awaited": self.awaited,
        }
        carried |= changes
        # If the newest snapshot's own record is lost, prune omits it. Keep it, marked as damaged.
        if not within(carried["kept"], newest := carried["newest"].record):
            carried["kept"] = union([*carried["kept"], (newest, newest)])
            carried["damaged"] = union([*carried["damaged"], (newest, newest)])
        self._refuse_full(max(count_in(carried["kept"]), count_in(carried["damaged"])))
        return Record(
            number=self.next_number,
            id=os.urandom(16).hex(),
            parents=sorted(self.records),
            kind=kind,
            created=datetime.now(UTC),
            **carried,
        )

    def _refuse_full(self, snapshots: int) -> None:
        if self.next_number > MAX_RECORD_NUMBER or snapshots > MAX_SNAPSHOTS:
            raise NotResumableError(
                "The run's log can take no more records",
                "Pull the newest snapshot and push it to a new URL.",
            )


def _precedence(snapshot: Snapshot) -> tuple[object, ...]:
    """Among the sides of a fork, a plain push overtakes a job, and a later job an earlier one."""
    return snapshot.job is None, snapshot.job or (), snapshot.created, snapshot.id
