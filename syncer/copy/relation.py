"""How the history in a destination relates to that in the source."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from manifests.base.errors import ConflictError
from manifests.base.text import command
from syncer.copy.plan import Common
from syncer.format.records import Record, Snapshot
from syncer.repository.history import numbered
from syncer.repository.log import record_numbers
from syncer.repository.repository import Repository


def common_history(source: Repository, dest: Repository) -> Common | None:
    """None unless the source has had every snapshot that the destination has."""
    newest, last = dest.head.newest, _last_snapshot(dest)
    if newest is None:
        return Common()
    if last is None or (found := _same_in(source, last)) is None:
        return None
    in_line = found if last.id == newest.id else _same_in(source, newest)
    return Common(found.record, in_line.record) if in_line else None


def is_ahead(dest: Repository, source: Repository) -> bool:
    return common_history(dest, source) is not None


def different_history(source: Repository, dest: Repository) -> ConflictError:
    theirs = _last_snapshot(dest) or dest.require_newest()
    return ConflictError(
        f"Not copied to {dest.url}: it holds a different history. Its snapshot {theirs.number} "
        f"from {theirs.host} is not one of {source.url}",
        f"Nothing was changed. Look at it with {command('runsync', 'log', dest.store.as_typed)}, "
        "or copy to another URL.",
    )


def _last_snapshot(repository: Repository) -> Snapshot | None:
    """It is the newest, unless one was stored aside since."""
    head = repository.head
    if head.newest is None or head.newest.number == head.last_snapshot:
        return head.newest
    return next(_candidates(repository, head.last_snapshot, head.number - 1), None)


def _same_in(repository: Repository, snapshot: Snapshot) -> Snapshot | None:
    found = _candidates(repository, snapshot.number, snapshot.record)
    return next((other for other in found if other.id == snapshot.id), None)


def _candidates(repository: Repository, wanted: int, likely_record: int) -> Iterator[Snapshot]:
    """The snapshots that have had this number, even if pruned since. Cheap lookups come first."""

    def named_in(records: Iterable[Record]) -> Iterator[Snapshot]:
        named = (s for record in records for s in (record.newest, record.aside))
        return (snapshot for snapshot in named if snapshot and snapshot.number == wanted)

    if wanted > repository.head.last_snapshot:
        return
    yield from named_in(repository.head.records.values())
    for number in (likely_record, likely_record + 1):  # the next one repeats it, if it is damaged
        yield from named_in(repository.records(number).values())
    yield from numbered(repository, wanted)
    yield from named_in(repository.records(_first_record_with(repository, wanted)).values())


def _first_record_with(repository: Repository, snapshot: int) -> int:
    """Binary search of the whole log. 0 if no record has reached that snapshot's number."""

    def highest(number: int) -> int:
        if not (records := repository.records(number).values()):
            raise LookupError(number)
        return max(max(record.newest.number, record.last_snapshot) for record in records)

    def search(numbers: Sequence[int]) -> int:
        index = bisect_left(numbers, snapshot, key=highest)
        return numbers[index] if index < len(numbers) else 0

    with suppress(LookupError):
        return search(range(snapshot, repository.head.number + 1))
    numbers = record_numbers(repository.store)  # a copy's log has gaps
    while True:
        try:
            return search(numbers)
        except LookupError as damaged:
            numbers.remove(damaged.args[0])
