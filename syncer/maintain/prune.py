"""Prune: commit a record that condemns the unused packs, and only then delete them."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from manifests.base.documents import Text
from manifests.base.errors import NotResumableError, UnavailableError, is_disk_full
from manifests.base.text import command
from manifests.base.workers import in_order
from manifests.model.report import Result
from syncer.format.frames import pack_key
from syncer.format.records import Snapshot, intersection, to_ranges, within
from syncer.format.stored_manifest import DamagedSnapshotError, packs_of, read_root
from syncer.maintain.retention import Policy, to_keep
from syncer.repository.dates import Dates
from syncer.repository.history import history
from syncer.repository.log import list_packs
from syncer.repository.remote import COMMIT_ROUNDS, PROBE, Remote
from syncer.repository.repository import Repository, open_repository
from syncer.stores.base import Stored

DEFAULT_GRACE = timedelta(hours=24)

_READS_AT_ONCE = 8
# Each record repeats the list of condemned packs, so a longer list is cleared by an extra record.
_CONDEMNED_WORTH_CARRYING = 32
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
    kept: list[Snapshot]
    dropped: list[Snapshot]
    condemned: dict[str, Stored]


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
    for _ in range(COMMIT_ROUNDS):
        repository = open_repository(remote)
        repository.require_newest()
        repository.refuse_fork()
        before = repository.head
        try:
            plan = _plan(repository, policy, grace)
        except NotResumableError:
            if repository.refreshed().head.number == before.number:
                raise
            continue  # another prune may have deleted what we were reading
        kept = {snapshot.record for snapshot in plan.kept}
        is_change = to_ranges(kept) != before.kept or not plan.condemned.keys() <= before.condemned
        after = (
            _condemn(repository, kept, plan.condemned) if is_change and not dry_run else repository
        )
        if after is None:
            continue
        # Without create-only writes a push may have missed this record, so the next prune deletes.
        at_once = dry_run or not plan.condemned or remote.has_create_only_writes()
        doomed = [name for name in plan.condemned if at_once or name in before.condemned]
        sizes, hidden = {pack_key(name): plan.condemned[name].size for name in doomed}, set[str]()
        if not dry_run:
            hidden = repository.store.delete(list(sizes))
            if len(doomed) > _CONDEMNED_WORTH_CARRYING:
                _commit(after, kept, plan.condemned.keys() - doomed)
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


def _condemn(
    repository: Repository, kept: set[int], packs: Mapping[str, Stored]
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


def _commit(repository: Repository, kept: set[int], condemned: Iterable[str]) -> Repository | None:
    head, condemned = repository.head, sorted(condemned)
    return repository.append(
        head.next_record(
            "prune",
            kept=to_ranges(kept),
            condemned=condemned,
            damaged=intersection(to_ranges(kept), head.damaged),
            damaged_packs=sorted(head.damaged_packs.difference(condemned)),
        )
    )


def _plan(repository: Repository, policy: Policy, grace: timedelta) -> _Plan:
    head, now, unreadable = repository.head, datetime.now(UTC), list[int]()
    snapshots = list(history(repository, unreadable))
    # A damaged record may need any pack, unless a scrub has already recorded its snapshot as lost.
    if unknown := [*head.unreadable, *(n for n in unreadable if not within(head.damaged, n))]:
        raise _stopped(repository.store.as_typed, f"record {unknown[0]} is damaged")
    saved = Dates(repository.store).saved
    keep = to_keep(snapshots, lambda s: head.verdict_of(s) == "resumable", policy, now, saved)
    if head.resumable is not None:
        keep.add(head.resumable.record)
    reader = repository.pack_reader(1)

    def packs_used(snapshot: Snapshot) -> Collection[str]:
        try:
            return packs_of(snapshot, read_root(snapshot, reader.read))
        except DamagedSnapshotError:
            if head.is_damaged(snapshot) and snapshot.record != snapshots[0].record:
                return snapshot.packs
            raise _stopped(
                repository.store.as_typed, f"snapshot {snapshot.number} cannot be read"
            ) from None

    needed, released = set[str](), head.condemned
    used = in_order(packs_used, snapshots, _READS_AT_ONCE)
    for snapshot, packs in zip(snapshots, used, strict=True):
        (needed if snapshot.record in keep else released).update(packs)
    listed = list_packs(repository.store)
    if absent := needed - listed.keys() - head.damaged_packs:
        raise _stopped(repository.store.as_typed, f"pack {min(absent)} is missing")
    return _Plan(
        kept=[snapshot for snapshot in snapshots if snapshot.record in keep],
        dropped=[snapshot for snapshot in snapshots if snapshot.record not in keep],
        condemned=packs_to_condemn(listed, needed, released, (now - grace).timestamp()),
    )


def _stopped(url: str, cause: str) -> NotResumableError:
    return NotResumableError(
        f"Nothing was pruned from {url}: {cause}",
        f"Run {command('runsync', 'scrub', url)}, push from a good copy, and prune again.",
    )
