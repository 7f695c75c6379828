"""Prune: commit a record that condemns the unused packs, and only then delete them."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import NamedTuple

from manifests.base.documents import Text
from manifests.base.errors import NotResumableError, UnavailableError, is_disk_full
from manifests.model.report import Result
from syncer.format.frames import pack_key
from syncer.format.head import Head
from syncer.format.records import Ranges, intersection, to_ranges, without
from syncer.maintain.retention import Policy, Summary, records_to_keep
from syncer.maintain.survey import stopped, survey
from syncer.repository.log import list_packs
from syncer.repository.remote import COMMIT_ROUNDS, PROBE, Remote
from syncer.repository.repository import Repository, open_repository
from syncer.stores.base import Stored

DEFAULT_GRACE = timedelta(hours=24)

# Each record repeats the list of condemned packs, so a longer list is cleared by an extra record.
CONDEMNED_WORTH_CARRYING = 32
_MOST_CONDEMNED = 200_000  # so that the record stays within its limit
_CONDEMNED_FIRST_WHEN_FULL = 4


class PruneResult(Result):
    """`packs_waiting` are condemned, and the next prune deletes them.

    `bytes_in_old_versions` were deleted but not freed, because the bucket has versioning.
    """

    url: Text
    kept: list[int]
    dropped: list[int]
    packs_deleted: int
    packs_waiting: int
    bytes_freed: int
    dry_run: bool
    bytes_in_old_versions: int = 0


class _Plan(NamedTuple):
    """`head` is the one that the plan holds for."""

    head: Head
    kept: list[Summary]
    dropped: list[Summary]
    condemned: dict[str, Stored]

    @property
    def ranges(self) -> Ranges:
        return to_ranges(snapshot.record for snapshot in self.kept)


def packs_to_condemn(
    listed: Mapping[str, Stored], needed: Collection[str], released: Collection[str], cutoff: float
) -> dict[str, Stored]:
    """A pack that no snapshot has used is spared until `cutoff`: a push may be about to use it."""
    return {
        name: stored
        for name, stored in listed.items()
        if name not in needed and (name in released or stored.modified <= cutoff)
    }


def prune(remote: Remote, policy: Policy, grace: timedelta, *, dry_run: bool) -> PruneResult:
    plan = None
    for _ in range(COMMIT_ROUNDS):
        repository = open_repository(remote)
        repository.require_newest()
        repository.refuse_fork()
        before = repository.head
        try:
            plan = (plan and _caught_up(plan, repository)) or _plan(repository, policy, grace)
        except NotResumableError:
            if repository.refreshed().head.number == before.number:
                raise
            plan = None
            continue  # another prune may have deleted what we were reading
        kept, packs = plan.ranges, dict(islice(plan.condemned.items(), _MOST_CONDEMNED))
        is_change = kept != before.kept or not packs.keys() <= before.condemned
        after = _condemn(repository, kept, packs) if is_change and not dry_run else repository
        if after is None:
            continue
        # Without create-only writes a push may have missed this record, so the next prune deletes.
        at_once = dry_run or not packs or remote.has_create_only_writes()
        doomed = list(packs if at_once else packs.keys() & before.condemned)
        sizes, hidden = {pack_key(name): packs[name].size for name in doomed}, set[str]()
        if not dry_run:
            hidden = repository.store.delete(list(sizes))
            if len(doomed) > CONDEMNED_WORTH_CARRYING:
                _forget(after, doomed)
        return PruneResult(
            url=repository.url,
            kept=[snapshot.number for snapshot in plan.kept],
            dropped=[snapshot.number for snapshot in plan.dropped],
            packs_deleted=len(doomed),
            packs_waiting=len(plan.condemned) - len(doomed),
            bytes_freed=sum(sizes[key] for key in sizes.keys() - hidden),
            bytes_in_old_versions=sum(sizes[key] for key in hidden),
            dry_run=dry_run,
        )
    raise remote.too_busy()


def _forget(repository: Repository, deleted: list[str]) -> None:
    """Take deleted packs off the list, even if checkpoints keep committing first."""
    for _ in range(COMMIT_ROUNDS):
        head = repository.head
        if head.unreadable or len(head.rivals) != 1:
            return
        if _commit(repository, head.kept, head.condemned.difference(deleted)):
            return
        repository = repository.refreshed()


def _condemn(
    repository: Repository, kept: Ranges, packs: Mapping[str, Stored]
) -> Repository | None:
    """Commit the record, even on a full disk. No pack may go before a record condemns it.

    The probe object gives up its block for a short record, whose packs make room for the whole one.
    """
    remote, store = repository.remote, repository.store
    try:
        return _commit(repository, kept, packs)
    except UnavailableError as error:
        if not (packs and is_disk_full(error) and remote.has_create_only_writes()):
            raise
    earlier = packs.keys() & repository.head.condemned
    largest = sorted(packs.keys() - earlier, key=lambda name: -packs[name].size)
    first = largest[:_CONDEMNED_FIRST_WHEN_FULL]
    store.delete([PROBE, *map(pack_key, earlier)])
    try:
        if (after := _commit(repository, kept, first)) is None:
            return None
        store.delete([pack_key(name) for name in first])
        return after if len(first) == len(largest) else _commit(after, kept, largest)
    finally:
        with suppress(UnavailableError):
            Remote(store).has_create_only_writes()  # writes the probe again, for the next time


def _commit(repository: Repository, kept: Ranges, condemned: Iterable[str]) -> Repository | None:
    head, condemned = repository.head, sorted(condemned)
    return repository.append(
        head.next_record(
            "prune",
            kept=kept,
            condemned=condemned,
            damaged=intersection(kept, head.damaged),
            damaged_packs=sorted(head.damaged_packs.difference(condemned)),
        )
    )


def _plan(repository: Repository, policy: Policy, grace: timedelta) -> _Plan:
    head, now = repository.head, datetime.now(UTC)
    found = survey(repository)
    keep = records_to_keep(found.snapshots, policy, now)
    if head.resumable is not None:
        keep.add(head.resumable.record)
    needed, listed = found.packs_of(keep), list_packs(repository.store)
    if absent := needed - listed.keys() - head.damaged_packs:
        raise stopped(repository, f"pack {min(absent)} is missing")
    released = head.condemned | found.packs
    condemned = packs_to_condemn(listed, needed, released, (now - grace).timestamp())
    # Those that are condemned already come first, in case there are too many for one record.
    earlier = {name: condemned[name] for name in head.condemned & condemned.keys()}
    return _Plan(
        head,
        kept=[snapshot for snapshot in found.snapshots if snapshot.record in keep],
        dropped=[snapshot for snapshot in found.snapshots if snapshot.record not in keep],
        condemned=earlier | condemned,
    )


def _caught_up(plan: _Plan, repository: Repository) -> _Plan | None:
    """The plan, with every snapshot that came since also kept. None if more than that changed.

    To read the whole history again would take longer than the next checkpoint does, every time.
    """
    old, head = plan.head, repository.head
    is_same_run = old.records.keys() <= repository.records(old.number).keys()
    damage = [(each.damaged, each.damaged_packs, each.condemned) for each in (old, head)]
    if not is_same_run or damage[0] != damage[1] or without(old.kept, head.kept):
        return None
    # Without create-only writes, a snapshot may have joined even the record that was the head.
    new = survey(repository, since=old.number)
    return _Plan(
        head,
        kept=[*new.snapshots, *(each for each in plan.kept if each.record < old.number)],
        dropped=[each for each in plan.dropped if each.record < old.number],
        condemned={name: each for name, each in plan.condemned.items() if name not in new.packs},
    )
