"""Scrub: read a stored run back, and record what is damaged. It deletes nothing."""

import math
import random
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain

from manifests.base.documents import Text
from manifests.base.errors import (
    ExitCode,
    NotFoundError,
    NotResumableError,
    RunsyncError,
    UnavailableError,
)
from manifests.base.findings import Finding, finding
from manifests.base.progress import Meter
from manifests.base.text import command
from manifests.base.workers import usable_cores
from manifests.model.report import Result
from syncer.format.chunk_map import files_in_packs
from syncer.format.frames import PACKS, Chunk
from syncer.format.records import Snapshot, to_ranges, within
from syncer.format.stored_manifest import DamagedSnapshotError, read_index, read_manifest
from syncer.maintain.repair import Repairer
from syncer.repository.history import history
from syncer.repository.log import has_old_packs
from syncer.repository.remote import COMMIT_ROUNDS, Counterpart, Remote
from syncer.repository.repository import Repository, open_repository

_HEAL = "Push from a good copy to heal the run; or pull with --fallback or --salvage."
_UNTIL_PRUNED = "It stays unusable until a prune drops it."
_UNTIL_REPAIRED = "Repair it from a copy with --repair-from URL, or let a prune drop it."


class ScrubResult(Result):
    """Damage that an earlier scrub recorded, and a push has healed since, only warns.

    `recorded` is whether the store's log agrees with what was found. `repaired_packs` were put
    right from a copy, or in a dry run could be.
    """

    url: Text
    snapshots: int
    packs: int
    packs_read: int
    bytes_received: int
    damaged_packs: list[str]
    damaged_snapshots: list[int]
    findings: list[Finding]
    recorded: bool
    dry_run: bool
    repaired_packs: list[str] = []

    def _exit_code(self) -> int:
        is_damaged = any(found.severity == "blocks" for found in self.findings)
        return ExitCode.NOT_RESUMABLE if is_damaged else ExitCode.OK


def scrub(
    remote: Remote,
    percent: float,
    jobs: int | None,
    meter: Meter | None,
    *,
    dry_run: bool,
    repair_from: Counterpart | None = None,
) -> ScrubResult:
    repository = open_repository(remote)
    try:
        repository.require_newest()
    except NotFoundError:
        if not has_old_packs(repository.store):
            raise
        raise NotResumableError(
            f"{remote.url} has packs but no record: its log is lost, or its first push never ended",
            "Push it again from a good copy, or remove it: "
            f"{command('runsync', 'rm', remote.store.as_typed)}",
        ) from None
    checked = _PackCheck(repository, percent, jobs or usable_cores(), meter or Meter())
    try:
        copy = repair_from and repair_from.matching(remote)
        repairer = Repairer(repository, copy, dry_run=dry_run) if copy else None
    except RunsyncError as error:  # a copy that cannot be opened must not hide the damage here
        if not (result := _scrub(repository, checked, None, dry_run)).exit_code:
            raise
        message = f"nothing was repaired: {error.message}"
        unhealed = finding("stored-bytes-damaged", message, remedy=error.remedy)
        return result.model_copy(update={"findings": [*result.findings, unhealed]})
    return _scrub(repository, checked, repairer, dry_run)


def _scrub(
    repository: Repository, checked: "_PackCheck", repairer: Repairer | None, dry_run: bool
) -> ScrubResult:
    for _ in range(COMMIT_ROUNDS):
        head, unreadable = repository.head, list[int]()
        snapshots = list(history(repository, unreadable))
        checked.add(snapshots, head.damaged_packs)
        if repairer and (checked.bad or checked.lost_spares):
            repository = repository.refreshed()
            if repository.head.number != head.number:
                continue  # a prune may have deleted those packs on purpose
            checked.repair(snapshots, repairer)
        damaged = [snapshot for snapshot in snapshots if checked.is_damaged(snapshot)]
        used = set[str]().union(*(checked.packs_of[s.id] for s in snapshots))
        packs = sorted(used & {*checked.bad, *checked.lost_spares})
        # A prune commits before it deletes, so if the head has not moved, the damage is real.
        if damaged or packs or unreadable:
            repository = repository.refreshed()
            if repository.head.number != head.number:
                continue
        ranges = to_ranges([*(snapshot.record for snapshot in damaged), *unreadable])
        is_change = (ranges, packs) != (head.damaged, sorted(head.damaged_packs))
        findings = _findings(repository, checked, damaged, unreadable)
        findings += repairer.findings(packs) if repairer else []
        recorded = not is_change
        # A new record would hide that the head is damaged or forked.
        if is_change and not (dry_run or head.unreadable or len(head.rivals) > 1):
            in_line = (s for s in snapshots if not s.aside)
            sound = (s for s in in_line if s.verdict == "resumable" and s not in damaged)
            record = head.next_record(
                "scrub", damaged=ranges, damaged_packs=packs, resumable=next(sound, None)
            )
            with suppress(UnavailableError):  # read-only credentials still get the report
                if not (recorded := repository.append(record) is not None):
                    repository = repository.refreshed()
                    repository.require_newest()
                    continue
        return ScrubResult(
            url=repository.url,
            snapshots=len(snapshots),
            packs=len(used),
            packs_read=len(checked.sampled),
            bytes_received=checked.reader.received,
            damaged_packs=packs,
            damaged_snapshots=[snapshot.number for snapshot in damaged],
            findings=findings,
            recorded=recorded,
            dry_run=dry_run,
            repaired_packs=sorted(repairer.healed) if repairer else [],
        )
    raise repository.remote.too_busy()


class _PackCheck:
    """Reads each chunk once, however many snapshots use it and however often the head moves."""

    def __init__(self, repository: Repository, percent: float, jobs: int, meter: Meter) -> None:
        self._store, self._percent, self._meter = repository.store, percent, meter
        self.reader = repository.pack_reader(jobs)
        self.bad = self.reader.damaged
        self.packs_of: dict[str, set[str]] = {}
        self.sampled: set[str] = set()
        # A re-keyed copy lists packs that hold only the source's manifests, for repairing that.
        self.lost_spares: set[str] = set()
        self._unusable: set[str] = set()
        self._unreadable: set[Chunk] = set()
        self._seen: set[Chunk] = set()
        self._pieces: dict[Chunk, bytes | None] = {}
        self._earlier: dict[Chunk, bytes | None] = {}

    def is_damaged(self, snapshot: Snapshot) -> bool:
        return snapshot.id in self._unusable or not self.packs_of[snapshot.id].isdisjoint(self.bad)

    def add(self, snapshots: Iterable[Snapshot], known_bad: set[str]) -> None:
        new: set[Chunk] = set()
        for snapshot in (s for s in snapshots if s.id not in self.packs_of):
            self._pieces, self._earlier = {}, self._pieces
            try:
                contents = read_index(snapshot, self._fetch).contents
            except DamagedSnapshotError:
                self._unusable.add(snapshot.id)
                self.packs_of[snapshot.id] = {chunk.pack for chunk in self._pieces}
                self._unreadable.update(self._pieces)
            else:
                self.packs_of[snapshot.id] = set(contents.packs)
                new.update(contents.chunks.values())
        new -= self._seen
        self._seen |= new
        if new:
            self._read(new, known_bad)

    def repair(self, snapshots: Sequence[Snapshot], repairer: Repairer) -> None:
        """A manifest that is healed can reveal more damage, so this repeats until none is new."""
        self._meter.start("Repairing")
        while True:
            used = set[str]().union(*(self.packs_of[snapshot.id] for snapshot in snapshots))
            lost = used & {*self.bad, *self.lost_spares}
            chunks: dict[str, list[Chunk]] = {pack: [] for pack in lost - repairer.failed.keys()}
            for chunk in chain(self._seen, self._unreadable - self._seen):
                if chunk.pack in chunks:
                    chunks[chunk.pack].append(chunk)
            healed = repairer.heal(chunks, knows_all=not self._unusable)
            if not healed or repairer.dry_run:
                return
            for pack in healed:
                self.bad.pop(pack, None)
            self.lost_spares -= healed
            for snapshot_id in self._unusable:
                del self.packs_of[snapshot_id]
            self._unusable, self._pieces = set(), {}
            self._percent = 100  # nothing has checked the packs of those snapshots yet
            self.add(snapshots, set())

    def _fetch(self, chunks: Sequence[Chunk]) -> list[bytes | None]:
        """Reuses the previous snapshot's pieces, as neighbours share most of their manifests."""
        missing = [chunk for chunk in chunks if chunk not in self._earlier]
        found = {**self._earlier, **dict(zip(missing, self.reader.read(missing), strict=True))}
        self._pieces.update((chunk, found[chunk]) for chunk in chunks)
        return [found[chunk] for chunk in chunks]

    def _read(self, chunks: set[Chunk], known_bad: set[str]) -> None:
        ends: dict[str, int] = {}
        for chunk in chunks:
            ends[chunk.pack] = max(ends.get(chunk.pack, 0), chunk.offset + chunk.length)
        sizes = {found.name: found.size for found in self._store.objects(PACKS)}
        listed = set[str]().union(*self.packs_of.values())
        self.lost_spares = listed - sizes.keys() - {chunk.pack for chunk in self._seen}
        suspect = {pack for pack, end in ends.items() if sizes.get(pack, 0) < end}
        suspect |= known_bad & ends.keys()
        share = math.ceil(len(ends) * self._percent / 100)
        self.sampled |= {*random.sample(sorted(ends), share), *suspect}
        wanted = sorted((c for c in chunks if c.pack in self.sampled), key=lambda chunk: chunk[1:])
        self._meter.start("Scrubbing", sum(chunk.size for chunk in wanted))
        for chunk, _ in zip(wanted, self.reader.read(wanted), strict=True):
            self._meter.advance(chunk.size)


def _findings(
    repository: Repository, checked: _PackCheck, damaged: list[Snapshot], unreadable: list[int]
) -> list[Finding]:
    head, findings = repository.head, repository.record_damage()
    for number in unreadable:
        lost = finding("record-damaged", f"record {number} is damaged", remedy=_UNTIL_PRUNED)
        findings.append(lost.as_warning() if within(head.damaged, number) else lost)
    for snapshot in damaged:
        if snapshot not in head.rivals:
            message = f"snapshot {snapshot.number} is damaged"
            lost = finding("stored-bytes-damaged", message, remedy=_UNTIL_REPAIRED)
            findings.append(lost.as_warning() if head.is_damaged(snapshot) else lost)
            continue
        try:
            manifest, index = read_manifest(snapshot, checked.reader.read)
            affected = files_in_packs(manifest, index.contents, checked.bad)
        except DamagedSnapshotError as error:
            affected = error.findings
        only_manifest = [finding("stored-bytes-damaged", "a pack of the manifest is damaged")]
        findings += [f.model_copy(update={"remedy": _HEAL}) for f in affected or only_manifest]
    return findings
