"""Decide which snapshots a copy takes next, and what their records say. No I/O."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from syncer.format.head import Head
from syncer.format.lineage import descends_from
from syncer.format.records import (
    MAX_RECORD_NUMBER,
    Job,
    Lineage,
    Ranges,
    Snapshot,
    Span,
    intersection,
    to_ranges,
    union,
    without,
)

# Each batch is committed by itself, which bounds the memory and what a crash undoes.
BATCH = 1000


class Common(NamedTuple):
    """The source's record numbers of the destination's last snapshot, and of its newest."""

    last: int = 0
    newest: int = 0


class Batch(NamedTuple):
    """`records` are the source's. Each lies in `fresh`, or in a span that is already awaited."""

    records: list[int]
    fresh: Span | None


def next_batch(source: Head, dest: Head, common: Common, passed: Collection[int]) -> Batch:
    """`passed` are the records that this command has dealt with."""
    awaited = union((span.first, span.last) for span in dest.awaited)
    after = max([common.last, *(last for _, last in awaited)])
    later = intersection(_promised(source), [(after + 1, MAX_RECORD_NUMBER)])
    due = intersection(source.kept, union([*awaited, *later]))
    records = list(islice((n for n in _numbers(due) if n not in passed), BATCH))
    if not later:
        return Batch(records, None)
    # A record keeps its number, unless a prune or scrub of the destination has used that up.
    first = later[0][0]
    return Batch(records, Span(first, later[-1][1], max(dest.next_number - first, 0)))


def span_of(record: int, spans: Sequence[Span]) -> Span:
    return next(span for span in spans if span.first <= record <= span.last)


def still_awaited(source: Head, spans: Sequence[Span], copied: Collection[int]) -> list[Span]:
    """What remains of `spans`: the snapshots that may be copied once the source is repaired."""
    left = without(_promised(source), to_ranges(copied))
    return [
        Span(first, last, span.shift)
        for span in spans
        for first, last in intersection(left, [(span.first, span.last)])
    ]


def renumbered(snapshot: Snapshot, span: Span, base: Snapshot | None, common: Common) -> Snapshot:
    """The snapshot with the destination's record numbers. `base` is the newest one there."""
    record, lineage = snapshot.record + span.shift, snapshot.lineage
    if base and lineage and (lineage.since > 1 or lineage.overridden):
        start = span.first + span.shift
        inside = intersection(lineage.overridden, [(span.first, MAX_RECORD_NUMBER)])
        overridden = [(first + span.shift, last + span.shift) for first, last in inside]
        between = intersection(lineage.overridden, [(common.newest, span.first - 1)])
        if base.record >= start or descends_from(snapshot, common.newest) is None:
            earlier = Lineage(since=max(lineage.since + span.shift, start))
        elif between:  # calling an ancestor overridden only makes a pull more careful
            earlier = Lineage(since=1, overridden=[(1, start - 1)])
        else:
            earlier = base.lineage or Lineage(since=base.record)
        lineage = Lineage(since=earlier.since, overridden=union([*earlier.overridden, *overridden]))
    return snapshot.model_copy(update={"record": record, "lineage": lineage})


def job_after(source: Head, dest: Head, newest: Snapshot) -> Job | None:
    """The source's job, once the destination has the snapshot that it speaks of."""
    job, theirs, original = source.job, dest.job, source.newest
    if job is None or original is None or original.id != newest.id:
        return theirs
    if theirs and (theirs.rank, theirs.updated) >= (job.rank, job.updated):
        return theirs
    is_overtaken = job.record < original.record
    return (
        job if is_overtaken else job.model_copy(update={"record": max(job.record, newest.record)})
    )


def _promised(source: Head) -> Ranges:
    """The records that the source keeps, and those that it awaits as a copy itself."""
    slots = ((span.first + span.shift, span.last + span.shift) for span in source.awaited)
    return union([*source.kept, *intersection(union(slots), [(1, source.number)])])


def _numbers(ranges: Ranges) -> Iterator[int]:
    return (number for first, last in ranges for number in range(first, last + 1))
