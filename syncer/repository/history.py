"""The snapshots that a log keeps, and the choice of one by number, id or time."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import accumulate, groupby, islice, takewhile
from typing import TypeVar

from manifests.base.errors import ConflictError, NotFoundError, NotResumableError, UsageError
from manifests.base.text import command
from manifests.base.workers import in_order
from syncer.format.records import Record, Snapshot
from syncer.repository.dates import Dates
from syncer.repository.remote import COMMIT_ROUNDS, Remote
from syncer.repository.repository import Repository, open_repository

At = int | str | datetime
Answer = TypeVar("Answer")

_READS_AT_ONCE = 16
_MOST_UNREADABLE = 200


def snapshots_at(repository: Repository, number: int) -> list[Snapshot] | None:
    """The snapshots that records with this number committed. None if no such record is readable."""
    records = records_that_count(repository, number)
    return None if records is None else [record.snapshot for record in records if record.snapshot]


def records_that_count(repository: Repository, number: int) -> list[Record] | None:
    records = repository.records(number)
    if not records:
        return None
    if len(records) > 1 and records is not repository.head.records:
        # A record without a child lost a race, and its push never reported success.
        parents = {
            digest for child in repository.records(number + 1).values() for digest in child.parents
        }
        # A copy writes a batch of records at once, so those are nobody's parents.
        records = {d: r for d, r in records.items() if d in parents or r.next_number}
    # Two copies at once can both commit the same snapshot.
    same = {(s.id, *s.root) if (s := r.snapshot) else r.id: r for r in records.values()}
    return list(same.values())


def history(
    repository: Repository, unreadable: list[int] | None = None, since: int = 1
) -> Iterator[Snapshot]:
    """Latest first, with those stored aside. Damaged records' numbers go to `unreadable`."""
    unreadable = [] if unreadable is None else unreadable
    numbers = (
        n for first, last in reversed(repository.head.kept) for n in range(last, first - 1, -1)
    )
    for number, found in in_order(
        lambda n: (n, snapshots_at(repository, n)),
        takewhile(lambda n: n >= since, numbers),
        _READS_AT_ONCE,
    ):
        if found is None:
            unreadable.append(number)
        if len(unreadable) > _MOST_UNREADABLE:
            raise NotResumableError(
                f"Over {_MOST_UNREADABLE} records of {repository.url} are missing or damaged",
                "Pull the newest snapshot and push it to a new URL.",
            )
        yield from sorted(found or (), key=lambda snapshot: snapshot.created, reverse=True)


def newest_first(repository: Repository, unreadable: list[int]) -> Iterator[Snapshot]:
    """As `history`, but led by the newest snapshot, even if later ones are stored aside."""
    head = repository.head
    leading = head.rivals[::-1] if head.newest and head.kept[-1][1] > head.newest.record else []
    yield from leading
    yield from (s for s in _each_once(history(repository, unreadable)) if s not in leading)


def _each_once(snapshots: Iterable[Snapshot]) -> Iterator[Snapshot]:
    """Two copies under a new key can each store a manifest for one snapshot. Prune keeps both."""
    return (next(same) for _, same in groupby(snapshots, lambda snapshot: snapshot.id))


def choose(repository: Repository, at: At | None) -> Snapshot:
    """A time means the newest snapshot made by then."""
    newest = repository.require_newest()
    if not isinstance(at, int | datetime | None) and not re.fullmatch(r"[0-9a-f]{8,32}", str(at)):
        raise UsageError(
            f"{at!r} is not a snapshot's id",
            "Give 8 or more of its digits, a number as an int, or a time as a datetime.",
        )
    if at is None:
        repository.refuse_fork()
        return newest
    if isinstance(at, datetime):
        dates, latest = Dates(repository.store), at.astimezone()
        in_line = (s for s in history(repository) if not s.aside)
        found = [next((s for s in in_line if dates.saved(s) <= latest), None)]
    elif isinstance(at, int):
        found = list(_each_once(numbered(repository, at)))
    else:
        matching = (s for s in _each_once(history(repository)) if s.id.startswith(at))
        found = list(islice(matching, 1 if len(at) == len(newest.id) else None))
    if len(found) > 1:
        ids = ", ".join(s.id[:8] for s in found if s)
        raise ConflictError(
            f"{repository.url} has several snapshots {at}", f"Name one by its id: {ids}"
        )
    if not found or found[0] is None:
        wanted = f"from {at:%Y-%m-%d %H:%M:%S} or before" if isinstance(at, datetime) else at
        raise NotFoundError(
            f"{repository.url} has no snapshot {wanted}",
            f"List them with {command('runsync', 'log', repository.store.as_typed)}",
        )
    return found[0]


def with_snapshot(
    remote: Remote,
    at: At | None,
    use: Callable[[Repository, Snapshot], Answer],
    *,
    retry: bool = True,
    opened: Repository | None = None,
) -> Answer:
    """Choose a snapshot and use it. If a prune deletes it meanwhile, choose again."""
    for _ in range(COMMIT_ROUNDS):
        repository, opened = opened or open_repository(remote), None
        snapshot = choose(repository, at)
        try:
            return use(repository, snapshot)
        except NotResumableError:
            if not repository.refreshed().has_pruned(snapshot):
                raise
        if not retry:
            raise NotFoundError(f"Snapshot {snapshot.number} was pruned meanwhile", "Try again.")
    raise remote.too_busy()


def numbered(repository: Repository, wanted: int) -> list[Snapshot]:
    """Binary search, because prunes and scrubs make record numbers differ from snapshot numbers."""
    kept = repository.head.kept
    # An older runsync can give the newest snapshot a number that one stored aside has too.
    if newest := [each for each in repository.head.rivals if each.number == wanted]:
        return newest
    starts = [0, *accumulate(last - first + 1 for first, last in kept)]

    def snapshots(index: int) -> list[Snapshot]:
        which = bisect_right(starts, index) - 1
        if not (found := snapshots_at(repository, kept[which][0] + index - starts[which])):
            raise LookupError
        return found

    try:
        index = bisect_left(range(starts[-1]), wanted, key=lambda at: snapshots(at)[0].number)
        found: Iterable[Snapshot] = snapshots(index) if index < starts[-1] else ()
    except LookupError:  # the search met a damaged record
        found = history(repository)
    return [snapshot for snapshot in found if snapshot.number == wanted]
