"""Which snapshots a prune keeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from itertools import islice
from operator import attrgetter

from manifests.base.errors import UsageError
from syncer.format.records import Snapshot, within
from syncer.repository.dates import CLOCK_SKEW

_PERIODS = {"hourly": "%Y-%m-%d %H", "daily": "%Y-%m-%d", "weekly": "%G-%V", "monthly": "%Y-%m"}


@dataclass(frozen=True)
class Policy:
    last: int | None = None
    within: timedelta | None = None
    hourly: int | None = None
    daily: int | None = None
    weekly: int | None = None
    monthly: int | None = None
    # Also keep the last snapshot of each line of work that another was pushed over.
    overridden: bool | None = None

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


def to_keep(
    snapshots: Sequence[Snapshot],
    is_resumable: Callable[[Snapshot], bool],
    policy: Policy,
    now: datetime,
    saved: Callable[[Snapshot], datetime] = attrgetter("created"),
) -> set[int]:
    """The record numbers to keep, of `snapshots` given newest first.

    One that is not resumable never displaces one that is, among the last N or within a period.
    Nor does one that is dated in the future take a period from one with a credible date.
    """
    resumable = list(filter(is_resumable, snapshots))
    last = policy.last or 1
    kept = [*snapshots[:last], *resumable[:last]]
    if policy.within is not None:
        kept += [s for s in snapshots if now - saved(s) <= policy.within]
    for is_ahead in (False, True):
        alike = [s for s in (*resumable, *snapshots) if (s.created > now + CLOCK_SKEW) == is_ahead]
        for name, period_format in _PERIODS.items():
            best: dict[str, Snapshot] = {}
            for snapshot in alike if (periods := getattr(policy, name)) else ():
                best.setdefault(saved(snapshot).astimezone(UTC).strftime(period_format), snapshot)
            kept += [best[period] for period in sorted(best, reverse=True)[:periods]]
    lineage = snapshots[0].lineage if policy.overridden and snapshots else None
    for line in lineage.overridden if lineage else ():
        for among in (snapshots, resumable):
            kept += islice((s for s in among if within([line], s.record)), 1)
    return {snapshot.record for snapshot in kept}
