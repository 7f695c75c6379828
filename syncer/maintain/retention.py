"""Which snapshots a prune keeps."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from itertools import islice
from operator import attrgetter, itemgetter
from typing import NamedTuple

from manifests.base.errors import UsageError
from syncer.format.records import AsideReason, Lineage, Rank, union, within
from syncer.repository.dates import CLOCK_SKEW

_PERIODS = {"hourly": "%Y-%m-%d %H", "daily": "%Y-%m-%d", "weekly": "%G-%V", "monthly": "%Y-%m"}


class Summary(NamedTuple):
    """As much of a snapshot as the rules need, so that a long history fits in memory."""

    record: int
    number: int
    created: datetime
    saved: datetime
    is_resumable: bool
    aside: AsideReason | None
    job: Rank | None
    lineage: Lineage | None
    is_checked: bool = True  # a checkpoint in mid-run may have skipped SQLite's check
    # Sessions and databases of which it has no sound copy. Only those damaged in it, or later.
    lacking: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Policy:
    last: int | None = None
    within: timedelta | None = None
    hourly: int | None = None
    daily: int | None = None
    weekly: int | None = None
    monthly: int | None = None
    # Also keep all that is stored aside, and the end of each line of work that was pushed over.
    overridden: bool | None = None
    drop_aside: bool | None = None
    # The job's last checkpoint passed every check, even if it had nothing new to store.
    ended_checked: bool | None = None

    def __post_init__(self) -> None:
        given = {f.name: v for f in fields(self) if (v := getattr(self, f.name)) is not None}
        if not given:
            raise UsageError(
                "Nothing was pruned: no policy says what to keep",
                "Give one, such as --keep-last 10 --keep-daily 30.",
            )
        for name, value in given.items():
            if value <= type(value)(0):
                raise UsageError(f"--keep-{name} is {value}", "Give a value above 0.")


def records_to_keep(snapshots: Sequence[Summary], policy: Policy, now: datetime) -> set[int]:
    """An overtaken job's work is a line of its own, to which the rules apply separately.

    That is what it stored aside, and any checkpoints of a job that were pushed over.
    """
    lineage = next((each.lineage for each in snapshots if not each.aside), None)
    overridden = union(lineage.overridden) if lineage else []
    lines: dict[Rank | int | None, list[Summary]] = {}
    for each in snapshots:
        name: Rank | int | None = each.job if each.aside else None
        if each.job and each.is_resumable and not name and within(overridden, each.record):
            name = bisect_left(overridden, each.record, key=itemgetter(1))
        lines.setdefault(name, []).append(each)
    kept = set[int]()
    for name, line in lines.items():
        if line[0].aside and policy.overridden:
            kept.update(snapshot.record for snapshot in line)
        elif name is None or not policy.drop_aside:
            kept |= to_keep(line, attrgetter("is_resumable"), policy, now, attrgetter("saved"))
    return kept


def to_keep(
    snapshots: Sequence[Summary],
    is_resumable: Callable[[Summary], bool],
    policy: Policy,
    now: datetime,
    saved: Callable[[Summary], datetime] = attrgetter("created"),
) -> set[int]:
    """The record numbers to keep, of one line's `snapshots` given newest first.

    One that is not resumable never displaces one that is, among the last N or within a period.
    Nor does one that is dated in the future take a period from one with a credible date.
    """
    resumable = list(filter(is_resumable, snapshots))
    last = policy.last or 1
    kept = [*snapshots[:last], *resumable[:last]]
    if not policy.ended_checked:  # all those after it may have the same unnoticed damage
        kept += [snapshot for snapshot in resumable if snapshot.is_checked][:1]
    for part in resumable[0].lacking if resumable else ():
        kept += islice((snapshot for snapshot in resumable if part not in snapshot.lacking), 1)
    if policy.within is not None:
        kept += [s for s in snapshots if now - saved(s) <= policy.within]
    for is_ahead in (False, True):
        alike = [s for s in (*resumable, *snapshots) if (s.created > now + CLOCK_SKEW) == is_ahead]
        for name, period_format in _PERIODS.items():
            best: dict[str, Summary] = {}
            for snapshot in alike if (periods := getattr(policy, name)) else ():
                best.setdefault(saved(snapshot).astimezone(UTC).strftime(period_format), snapshot)
            kept += [best[period] for period in sorted(best, reverse=True)[:periods]]
    lineage = snapshots[0].lineage if policy.overridden and snapshots else None
    for first, end in lineage.overridden if lineage else ():
        for among in (snapshots, resumable):
            at = bisect_left(among, -end, key=lambda snapshot: -snapshot.record)
            kept += [snapshot for snapshot in among[at : at + 1] if snapshot.record >= first]
    return {snapshot.record for snapshot in kept}
