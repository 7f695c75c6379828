"""Which earlier snapshots a snapshot carries on, and which it was pushed over."""

from syncer.format.head import Head
from syncer.format.records import Lineage, Snapshot, union, within

_MAX_RANGES = 200


def lineage_after(base: Snapshot | None, head: Head) -> Lineage:
    """For the snapshot that follows `head`, from a directory that descends from `base`."""
    top = max([*head.unreadable, *(rival.record for rival in head.rivals)], default=0)
    if base is None:
        return Lineage(since=1, overridden=[(1, top)] if top else [])
    known = base.lineage or Lineage(since=base.record)
    # The sides of a fork share one record number, so it counts as overridden for all of them.
    first = base.record if len(head.rivals) > 1 and base in head.rivals else base.record + 1
    ranges = union([*known.overridden, *([(first, top)] if first <= top else [])])
    if len(ranges) > _MAX_RANGES:  # calling an ancestor overridden only makes a pull more careful
        ranges = [(ranges[0][0], ranges[-_MAX_RANGES][1]), *ranges[1 - _MAX_RANGES :]]
    return Lineage(since=known.since, overridden=ranges)


def descends_from(snapshot: Snapshot, record: int) -> bool | None:
    """Whether it carries on the snapshot of that earlier record. None if its writer did not say."""
    if snapshot.lineage is None or record < snapshot.lineage.since:
        return None
    return not within(snapshot.lineage.overridden, record)
