"""Commit a batch of snapshots whose packs are in the destination, without a write for each in turn.

The first record reserves the numbers up to the last, so that every other writer competes for that
last number. The records between are written in any order, and each is a valid head by itself.
"""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from blake3 import blake3

from manifests.base.errors import ConflictError
from manifests.base.workers import in_order
from syncer.copy.plan import Batch, Common, job_after, renumbered, span_of, still_awaited
from syncer.copy.survey import REQUESTS_AT_ONCE
from syncer.format.head import Head
from syncer.format.records import (
    Record,
    Snapshot,
    Span,
    encode_record,
    intersection,
    to_ranges,
    union,
)
from syncer.format.stored_manifest import DamagedSnapshotError, packs_of, read_root
from syncer.repository.confirm import find_packs
from syncer.repository.log import fill_slot, withdraw_record
from syncer.repository.repository import Repository


class Entry(NamedTuple):
    """A record of the source, and its snapshot as the destination stores it."""

    original: Record
    snapshot: Snapshot


def commit(
    source: Repository, dest: Repository, batch: Batch, common: Common, entries: Sequence[Entry]
) -> Repository | None:
    """None if another writer got there first. `entries` are in the order of the source's log."""
    head, copied = dest.head, [entry.original.number for entry in entries]
    sides, spans = Counter(copied), list(head.awaited)
    if (fresh := batch.fresh) and copied and copied[-1] >= fresh.first:
        # The sides of a fork share a number, so neither can be the record that wins one.
        is_taken = sides[head.next_number - fresh.shift] > 1 and head.number > 0
        spans.append(Span(fresh.first, copied[-1], fresh.shift + is_taken))
    entries = [
        Entry(record, renumbered(snapshot, span_of(record.number, spans), head.newest, common))
        for record, snapshot in entries
    ]
    single = {e.snapshot.record: e for e in entries if sides[e.original.number] == 1}
    job = job_after(source.head, head, _newest(head, [entry.snapshot for entry in entries]))
    # Nor can one stored aside end the batch, since not every reader knows that kind of head.
    ends = (s.record + (s.record not in single or bool(s.aside)) for _, s in entries)
    last = max(head.next_number, job.record if job else 0, *ends)
    first = head.next_number
    if not head.number:
        first = min((n for n, entry in single.items() if not entry.snapshot.aside), default=0)
        if not first:
            raise ConflictError(
                f"{source.url} keeps only the sides of a fork", "Push one of them with --force."
            )
    below = (span._replace(last=min(span.last, last - 1 - span.shift)) for span in spans)
    reserved = {"next_number": last, "awaited": [s for s in below if s.first <= s.last]}

    if first < last:
        record = (
            _record_of(single[first], head, **reserved)
            if first in single
            else head.next_record("prune", **reserved)
        )
        if (opened := _append(source, dest, record)) is None:
            return None
        dest = opened

    def fill(entry: Entry) -> Snapshot | None:
        if entry.snapshot.record in (first, last) and entry.snapshot.record in single:
            return entry.snapshot
        record = _record_of(entry, dest.head, **reserved)
        return _fill(dest, record, entry.snapshot, is_shared=record.number not in single)

    snapshots = list(filter(None, in_order(fill, entries, REQUESTS_AT_ONCE)))
    if len(snapshots) < len(entries):
        return None
    awaited = still_awaited(source.head, spans, copied)
    closing = _closing(source.head, dest.head, last, snapshots, job=job, awaited=awaited)
    return _append(source, dest, closing)


def _newest(head: Head, snapshots: Sequence[Snapshot]) -> Snapshot:
    in_line = [s for s in (head.newest, *snapshots) if s and not s.aside]
    return max(reversed(in_line), key=lambda snapshot: snapshot.record)


def _closing(
    source: Head, dest: Head, number: int, snapshots: Sequence[Snapshot], **changes: Any
) -> Record:
    """The record with which the whole batch counts."""
    own = next((snapshot for snapshot in snapshots if snapshot.record == number), None)
    sound = [s for s in (dest.resumable, *snapshots) if s and s.verdict == "resumable"]
    in_line = [snapshot for snapshot in reversed(sound) if not snapshot.aside]
    return _rewritten(
        source.records[min(source.records)],
        dest,
        number,
        own,
        id=os.urandom(16).hex(),
        created=datetime.now(UTC),
        newest=_newest(dest, snapshots),
        resumable=max(in_line, key=lambda snapshot: snapshot.record, default=None),
        kept=union([*dest.kept, *to_ranges(snapshot.record for snapshot in snapshots)]),
        last_snapshot=max([dest.last_snapshot, *(snapshot.number for snapshot in snapshots)]),
        **changes,
    )


def _record_of(entry: Entry, base: Head, **changes: Any) -> Record:
    """The state of `base` with this one snapshot more, whatever became of the rest of the batch."""
    original, snapshot = entry
    number, newest, resumable, job = snapshot.record, base.newest, base.resumable, base.job
    if not snapshot.aside:
        newest = snapshot
        resumable = snapshot if snapshot.verdict == "resumable" else resumable
    elif newest is None or newest.record > number:  # it lies below the head, and is never one
        newest = original.newest
    own = to_ranges([number, newest.record])
    return _rewritten(
        original,
        base,
        number,
        snapshot,
        id=os.urandom(16).hex(),
        newest=newest,
        resumable=resumable if resumable and resumable.record <= newest.record else None,
        kept=union([*intersection(base.kept, [(1, number)]), *own]),
        last_snapshot=snapshot.number,
        job=job if job and job.record <= number else None,
        **changes,
    )


def _rewritten(
    original: Record, base: Head, number: int, own: Snapshot | None, **changes: Any
) -> Record:
    """Every field of the source's record, except those that describe one store."""
    local = {
        "number": number,
        "parents": sorted(base.records) if base.number < number else [],
        "kind": "prune" if own is None else "aside" if own.aside else "snapshot",
        "aside": own if own and own.aside else None,
        "damaged": intersection(base.damaged, [(1, number)]),
        "damaged_packs": sorted(base.damaged_packs),
        "condemned": sorted(base.condemned),
        "next_number": None,
        "awaited": [],
    }
    return Record(**{**dict(original), **local, **changes})


def _append(source: Repository, dest: Repository, record: Record) -> Repository | None:
    after = dest.append(record)
    if after and not dest.head.number and record.number > 1 and not _claim_start(source, after):
        withdraw_record(dest.remote, record)
        return None
    if after is None and not dest.remote.has_create_only_writes() and _does_harm(dest, record):
        withdraw_record(dest.remote, record)
    return after


def _does_harm(dest: Repository, record: Record) -> bool:
    """Without create-only writes a record that lost its race stays, and is read with the winner."""
    known = {dest.head.newest.id if dest.head.newest else "", record.newest.id}
    if record.snapshot and any(
        r.newest.id not in known for r in dest.records(record.number).values()
    ):
        return True  # it would fork the run of whoever pushed
    new = (s for s in (record.newest, record.resumable, record.aside) if s)
    return not all(_has_its_packs(dest, s) for s in new if s.record > dest.head.number)


def _claim_start(source: Repository, dest: Repository) -> bool:
    """Write record 1, which is the number that a first push competes for."""
    originals = list(source.records(1).values())
    is_needed = len(originals) == 1  # the sides of a fork are written with the batch
    if is_needed and (dest.remote.has_create_only_writes() or not dest.records(1)):
        record = _record_of(Entry(originals[0], originals[0].newest), Head())
        if fill_slot(dest.remote, record, encode_record(record, dest.cipher)):
            return True
    found = {record.newest.id for record in dest.records(1).values()}
    return found <= {record.newest.id for record in originals} and (bool(found) or not is_needed)


def _fill(
    dest: Repository, record: Record, snapshot: Snapshot, *, is_shared: bool
) -> Snapshot | None:
    """The snapshot that the reserved number holds afterwards. None if it is not this one."""
    remote = dest.remote
    is_exclusive = remote.has_create_only_writes() and not is_shared
    # Copies that write the same snapshot at once then write the same key.
    digest = blake3(f"{snapshot.id}{snapshot.root}".encode()).hexdigest(16)
    record = record.model_copy(update={"id": digest})
    if is_exclusive and fill_slot(remote, record, encode_record(record, dest.cipher)):
        return snapshot
    found = dest.records(record.number).values()
    for other in found:
        if (theirs := other.snapshot) and theirs.id == snapshot.id:
            if theirs.root == snapshot.root or _has_its_packs(dest, theirs):
                return theirs
            # It never counted, and a prune has taken its packs since.
            record = record.model_copy(update={"id": other.id})
            break
    else:
        if found and not is_shared:
            return None
    data = encode_record(record, dest.cipher)
    return snapshot if fill_slot(remote, record, data, is_shared=is_shared, replace=True) else None


def _has_its_packs(dest: Repository, snapshot: Snapshot) -> bool:
    with suppress(DamagedSnapshotError):
        packs = packs_of(snapshot, read_root(snapshot, dest.pack_reader(1).read)).keys()
        usable = packs - dest.head.condemned - dest.head.damaged_packs
        return len(find_packs(dest.store, usable, dest.head.number)) == len(packs)
    return False
