"""Copy: bring a destination up to date with a stored run, batch by batch."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from manifests.base.documents import Text
from manifests.base.errors import ExitCode
from manifests.base.findings import Finding, finding
from manifests.base.progress import Meter
from manifests.base.text import command
from manifests.base.workers import Pool, in_order
from manifests.model.report import Result
from syncer.copy import destination
from syncer.copy.commit import Entry, commit
from syncer.copy.manifests import Rewriter, with_own_tags
from syncer.copy.packs import Twin, Twins
from syncer.copy.pieces import room_for_source
from syncer.copy.plan import Batch, Common, job_after, next_batch
from syncer.copy.relation import common_history, different_history, is_ahead
from syncer.copy.survey import REQUESTS_AT_ONCE, Survey
from syncer.format.records import Record, Snapshot, count_in, intersection, within
from syncer.repository.confirm import is_intact
from syncer.repository.history import records_that_count
from syncer.repository.remote import COMMIT_ROUNDS, Remote
from syncer.repository.repository import Repository, open_repository

Outcome = Literal["copied", "unchanged", "ahead"]


class CopyResult(Result):
    """`outcome` is `ahead` if the destination has all of the source's history, and more.

    `copied` and `damaged_snapshots`, which were left out, are snapshot numbers. `snapshot` is the
    destination's newest. `new_key`: the copy is encrypted, and not with the source's key.
    """

    source: Text
    url: Text
    outcome: Outcome
    snapshot: int | None
    copied: list[int]
    damaged_snapshots: list[int]
    bytes_sent: int
    encrypted: bool
    new_key: bool
    findings: list[Finding]
    dry_run: bool

    def _exit_code(self) -> int:
        is_damaged = any(found.severity == "blocks" for found in self.findings)
        return ExitCode.NOT_RESUMABLE if is_damaged else ExitCode.OK


class CopyRequest(NamedTuple):
    new_key: bool = False  # encrypt under a new key, with the destination's password
    dry_run: bool = False
    runs_at_once: int = 1  # in this process, which share its memory


def copy(source: Remote, dest: Remote, request: CopyRequest, meter: Meter | None) -> CopyResult:
    return _Copy(open_repository(source), dest, request, meter or Meter()).run()


class _Copy:
    def __init__(
        self, source: Repository, remote: Remote, request: CopyRequest, meter: Meter
    ) -> None:
        source.require_newest()
        source.refuse_fork()
        self._source, self._request, self._meter = source, request, meter
        self._dest = destination.open_destination(remote, source)
        self._passed: set[int] = set()  # by the source's record numbers
        self._twins: dict[str, Twin] = {}
        self._counted: set[str] = set()
        self._copied: set[int] = set()
        self._damaged: set[int] = set()
        self._findings = source.record_damage()
        self._sent = 0
        self._has_changed = False

    def run(self) -> CopyResult:
        if is_new := not self._dest.head.number:
            self._start_destination()
        setbacks = 0
        while (common := self._common()) is not None:
            batch = next_batch(self._source.head, self._dest.head, common, self._passed)
            if not (batch.records or self._has_new_state()):
                break
            if self._take(batch, common):
                setbacks = 0
            elif (setbacks := setbacks + 1) == COMMIT_ROUNDS:
                raise self._dest.remote.too_busy()
            if self._request.dry_run and not batch.records:
                break
        if is_new and self._dest.head.number and self._has_own_key:
            destination.forget_new_key(self._dest.remote)
        return self._result(is_ahead=common is None)

    @property
    def _has_own_key(self) -> bool:
        return self._dest.cipher.key != self._source.cipher.key

    def _start_destination(self) -> None:
        remote, source = self._dest.remote, self._source
        destination.refuse_occupied(remote, source)
        if self._request.new_key or destination.has_own_password(remote, source):
            cipher = destination.new_cipher(remote, source, dry_run=self._request.dry_run)
            self._dest = self._dest._replace(cipher=cipher)

    def _common(self) -> Common | None:
        """None if the destination is ahead."""
        if (common := common_history(self._source, self._dest)) is None:
            self._refresh_source()  # a second copy may have read it later than this one did
            common = common_history(self._source, self._dest)
        if common is None and not is_ahead(self._dest, self._source):
            raise different_history(self._source, self._dest)
        destination.refuse_weaker_key(self._source, self._dest, new_key=self._request.new_key)
        return common

    def _refresh_source(self) -> None:
        self._source = self._source.refreshed()
        self._source.require_newest()
        self._source.refuse_fork()

    def _has_new_state(self) -> bool:
        head = self._dest.head
        if head.newest is None:
            return False
        return head.is_reserved or job_after(self._source.head, head, head.newest) != head.job

    def _take(self, batch: Batch, common: Common) -> bool:
        """False if another writer of either store got in the way, so that nothing was committed."""
        source, dest = self._source, self._dest
        self._meter.start("Reading the history")
        read = in_order(lambda n: records_that_count(source, n), batch.records, REQUESTS_AT_ONCE)
        found = dict(zip(batch.records, read, strict=True))
        records = [r for each in found.values() for r in each or () if r.snapshot]
        with Pool(1) as pool:
            if not self._request.dry_run:  # so that the commit need not wait for the answer
                pool.submit(dest.remote.has_create_only_writes)
            entries = self._transfer(records)
        done = {entry.snapshot.id for entry in entries}
        failed = {n for n, each in found.items() if each is None}
        failed |= {r.number for r in records if r.snapshot and r.snapshot.id not in done}
        is_pruned = bool(failed) and self._report_damage({n: found[n] for n in sorted(failed)})
        if dest.head.newest is None and all(entry.snapshot.aside for entry in entries):
            entries = []  # a log cannot begin with these
        if not entries and not self._has_new_state():
            self._passed.update(batch.records if not is_pruned else ())
            return not is_pruned
        if not self._request.dry_run:
            self._meter.start("Committing")
            is_agreed = dest.head.number or not self._has_own_key or destination.holds_key(dest)
            if not is_agreed or (after := commit(source, dest, batch, common, entries)) is None:
                self._reopen_destination()
                return False
            self._dest, self._twins = after, {}
        self._passed.update(batch.records)
        self._copied.update(entry.snapshot.number for entry in entries)
        self._has_changed = True
        return True

    def _reopen_destination(self) -> None:
        before = self._dest
        self._dest = destination.open_destination(before.remote, self._source)
        if not self._dest.head.number:
            self._start_destination()
        if self._dest.cipher.key != before.cipher.key:
            self._twins = {}

    def _transfer(self, records: Sequence[Record]) -> list[Entry]:
        """The entries of those whose every byte is in the destination, and was read back."""
        source, dest = self._source, self._dest
        snapshots = [s for r in records if (s := r.snapshot) and not source.head.is_damaged(s)]
        if not snapshots:
            return []
        survey = Survey(source, snapshots, room_for_source(self._request.runs_at_once))
        snapshots = [snapshot for snapshot in snapshots if snapshot.id in survey.needs]
        twins = Twins(source, dest, survey, self._twins)
        packs = list(dict.fromkeys(p for s in snapshots for p in survey.needs[s.id].packs))
        if self._request.dry_run:
            absent = set(filter(twins.is_absent, packs)) - self._counted
            self._sent += sum(survey.packs[pack].size for pack in absent)
            self._counted |= absent
        else:
            self._twins = self._send_packs(packs, survey, twins)
            whole = [
                s for s in snapshots if all(p in self._twins for p in survey.needs[s.id].packs)
            ]
            snapshots = self._relocate(whole, survey, twins)
        by_id = {snapshot.id: snapshot for snapshot in snapshots}
        return [Entry(r, by_id[s.id]) for r in records if (s := r.snapshot) and s.id in by_id]

    def _send_packs(self, packs: list[str], survey: Survey, twins: Twins) -> dict[str, Twin]:
        sizes = {pack: survey.packs[pack].size for pack in packs if twins.is_absent(pack)}
        self._meter.start("Copying", sum(sizes.values()))
        sound = {}
        outcomes = in_order(twins.ensure, packs, REQUESTS_AT_ONCE)
        for pack, (twin, sent) in zip(packs, outcomes, strict=True):
            self._meter.advance(sizes.get(pack, 0))
            self._sent += sent
            if twin:
                sound[pack] = twin
        return sound

    def _relocate(self, snapshots: list[Snapshot], survey: Survey, twins: Twins) -> list[Snapshot]:
        renamed = {pack for pack, twin in self._twins.items() if twin.name != pack}
        stale = [s for s in snapshots if not renamed.isdisjoint(survey.needs[s.id].packs)]
        stale_ids = {snapshot.id for snapshot in stale}
        newest = next((s for s in reversed(snapshots) if not s.aside), None)
        same = [
            with_own_tags(s, survey, self._twins) if s is newest else s
            for s in snapshots
            if s.id not in stale_ids
        ]
        if not stale:
            return same
        growth = self._dest.cipher.overhead - self._source.cipher.overhead
        rewriter = Rewriter(self._dest, survey, self._twins, twins.held_index(), growth)
        rewritten = rewriter.rewrite(stale)
        self._sent += rewriter.sent
        return [*same, *rewritten]

    def _report_damage(self, failed: dict[int, list[Record] | None]) -> bool:
        """Returns whether some were only pruned meanwhile: a prune commits before it deletes."""
        self._refresh_source()
        head, is_pruned = self._source.head, False
        awaited = [(span.first, span.last) for span in self._dest.head.awaited]
        scrub = command("runsync", "scrub", self._source.store.as_typed)
        remedy = f"See what is lost with {scrub}. Once that is repaired, copy again."
        for number, records in failed.items():
            if not head.unreadable and not within(head.kept, number):
                is_pruned = True
                continue
            numbers = {r.snapshot.number for r in records or () if r.snapshot}
            self._damaged |= numbers
            code = "stored-bytes-damaged" if numbers else "record-damaged"
            subject = f"snapshot {min(numbers)}" if numbers else f"record {number}"
            lost = finding(code, f"{subject} of the source is damaged, and was not copied")
            lost = lost.model_copy(update={"remedy": remedy})
            # As in a scrub, damage that is on record and has been reported before only warns.
            is_old = within(head.damaged, number) and within(sorted(awaited), number)
            self._findings.append(lost.as_warning() if is_old else lost)
        return is_pruned

    def _destination_damage(self) -> list[Finding]:
        """A copy that has nothing to send must not vouch for bytes that are gone."""
        dest, newest = self._dest, self._dest.head.newest
        here, there = dest.store.as_typed, self._source.store.as_typed
        repair = command("runsync", "scrub", here, "--repair-from", there)
        marked = count_in(intersection(dest.head.damaged, dest.head.kept))
        if newest and not self._copied and not is_intact(dest, newest):
            if not dest.refreshed().has_pruned(newest):
                message = f"snapshot {newest.number} is damaged in the destination"
                return [finding("stored-bytes-damaged", message, remedy=f"Run {repair}")]
        elif marked:
            message = "a scrub found snapshots damaged in the destination"
            return [finding("stored-bytes-damaged", message, remedy=f"Run {repair}").as_warning()]
        return []

    def _result(self, *, is_ahead: bool) -> CopyResult:
        source, dest = self._source, self._dest
        remedy = "To encrypt it, copy to a new URL with --new-password-file FILE."
        plain = (each.model_copy(update={"remedy": remedy}) for each in dest.unencrypted_warning())
        found = (*self._findings, *self._destination_damage(), *plain)
        findings = {each.message: each for each in found}
        return CopyResult(
            source=source.url,
            url=dest.url,
            outcome="copied" if self._has_changed else "ahead" if is_ahead else "unchanged",
            snapshot=dest.head.newest.number if dest.head.newest else None,
            copied=sorted(self._copied),
            damaged_snapshots=sorted(self._damaged - self._copied),
            bytes_sent=self._sent,
            encrypted=dest.is_encrypted,
            new_key=self._has_own_key,
            findings=list(findings.values()),
            dry_run=self._request.dry_run,
        )
