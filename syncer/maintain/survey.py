"""Read which snapshots a run keeps, and which packs they use, in little memory."""

from bisect import bisect_left
from collections.abc import Collection
from typing import NamedTuple

from manifests.base.errors import NotResumableError
from manifests.base.text import command
from manifests.base.workers import in_order
from manifests.model.manifest import Header
from syncer.format.records import Rank, Snapshot, within
from syncer.format.stored_manifest import DamagedSnapshotError, packs_of, read_root
from syncer.maintain.retention import Summary
from syncer.repository.dates import Dates
from syncer.repository.history import history
from syncer.repository.repository import Repository

_READS_AT_ONCE = 8


class Survey(NamedTuple):
    """`spans`: a pack, and the first and last record of an unbroken row of snapshots using it."""

    snapshots: list[Summary]  # the latest first
    spans: list[tuple[str, int, int]]
    packs: set[str]

    def packs_of(self, records: Collection[int]) -> set[str]:
        wanted = sorted(records)
        return {
            pack
            for pack, first, last in self.spans
            if bisect_left(wanted, first) < bisect_left(wanted, last + 1)
        }


def survey(repository: Repository, since: int = 1) -> Survey:
    """Of the records from `since` on. Raises for damage that could hide the use of a pack."""
    head, reader, dates = repository.head, repository.pack_reader(1), Dates(repository.store)
    newest = repository.require_newest().record
    if head.unreadable:
        raise stopped(repository, f"record {head.unreadable[0]} is damaged")

    def with_packs(snapshot: Snapshot) -> tuple[Snapshot, set[str], Header | None]:
        try:
            root = read_root(snapshot, reader.read)
            return snapshot, set(packs_of(snapshot, root)), root.header
        except DamagedSnapshotError:
            if head.is_damaged(snapshot) and snapshot.record != newest:
                return snapshot, set(snapshot.packs), None
            raise stopped(repository, f"snapshot {snapshot.number} cannot be read") from None

    snapshots, spans, unreadable = list[Summary](), list[tuple[str, int, int]](), list[int]()
    last_use: dict[str, int] = {}  # of the packs that the snapshot before this one uses
    ranks: dict[Rank | None, Rank | None] = {}  # so that a job's snapshots share one tuple
    unsound, shared = set[str](), dict[frozenset[str], frozenset[str]]()
    in_log = history(repository, unreadable, since)
    for snapshot, packs, header in in_order(with_packs, in_log, _READS_AT_ONCE):
        unsound |= _unsound_parts(header) if header else set()
        lacking = frozenset(unsound - _sound_parts(header) if header and unsound else unsound)
        spans += [(p, snapshots[-1].record, last_use.pop(p)) for p in last_use.keys() - packs]
        last_use.update(dict.fromkeys(packs - last_use.keys(), snapshot.record))
        snapshots.append(
            Summary(
                snapshot.record,
                snapshot.number,
                snapshot.created,
                dates.saved(snapshot),
                is_resumable=head.verdict_of(snapshot) == "resumable",
                aside=snapshot.aside,
                job=ranks.setdefault(snapshot.job, snapshot.job),
                lineage=snapshot.lineage if snapshot.record == newest else None,
                is_checked=header is not None and not header.checks_skipped,
                lacking=shared.setdefault(lacking, lacking),
            )
        )
    spans += [(pack, snapshots[-1].record, last) for pack, last in last_use.items()]
    # A damaged record may need any pack, unless a scrub has already recorded its snapshot as lost.
    if unknown := [number for number in unreadable if not within(head.damaged, number)]:
        raise stopped(repository, f"record {unknown[0]} is damaged")
    return Survey(snapshots, spans, {pack for pack, _, _ in spans})


def _unsound_parts(header: Header) -> set[str]:
    """What a snapshot can lack and still be resumable: an older session, or a busy database."""
    busy = {each.path or "" for each in header.findings if each.code == "database-busy"}
    return busy | {each.id for each in header.sessions if each.verdict == "not-resumable"}


def _sound_parts(header: Header) -> set[str]:
    return {*header.databases, *(s.id for s in header.sessions if s.verdict == "resumable")}


def stopped(repository: Repository, cause: str) -> NotResumableError:
    url = repository.store.as_typed
    return NotResumableError(
        f"Nothing was pruned from {url}: {cause}",
        f"Run {command('runsync', 'scrub', url)}, push from a good copy, and prune again.",
    )
