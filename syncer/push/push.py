"""Push: capture, upload what is new, read it back, and only then commit the record."""

import os
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from manifests.base.documents import Text
from manifests.base.errors import NotResumableError, UnavailableError
from manifests.base.findings import finding, weigh
from manifests.base.workers import Pool
from manifests.capture.capture import Captured, CaptureRequest, capture
from manifests.directory.run import Run
from manifests.directory.stat_cache import StatCache
from manifests.directory.state import Position
from manifests.judge.rules import filesystem_warnings
from manifests.model.compare import differences
from manifests.model.manifest import LeftOut, Manifest
from manifests.model.report import Report, report_fields, stored_verdict
from syncer.format.chunk_map import ChunkMap, live_bytes
from syncer.format.cipher import Cipher
from syncer.format.frames import Chunk, PackInfo
from syncer.format.records import Snapshot
from syncer.format.stored_manifest import (
    DamagedSnapshotError,
    Index,
    read_entries,
    read_index,
    read_root,
    write_manifest,
)
from syncer.push.plan import Action, decide, diverged_error, has_changed
from syncer.push.preflight import Preflight, read_head, survey
from syncer.push.repack import packs_to_retire, resend
from syncer.repository.log import COMMIT_ROUNDS, Log, RecordGarbledError
from syncer.repository.nesting import refuse_store_inside
from syncer.repository.pack_reader import PackReader
from syncer.repository.pack_writer import PACKS_IN_FLIGHT, SMALLEST_FULL_PACK, Budget, PackWriter
from syncer.tracking.cache import StoreCache, with_sent

Outcome = Literal["pushed", "healed", "unchanged", "behind", "skipped"]

_CAPTURES = 4
_GARBLED_RECORDS_FORGIVEN = 1
_CONFIRMATION_SECONDS = 30
_MOST_REASONS = 5


class PushResult(Report):
    """`snapshot` is the one that holds this directory's files; None if none does."""

    directory: Text
    url: Text
    outcome: Outcome
    snapshot: int | None
    snapshot_id: str | None
    bytes_sent: int
    encrypted: bool
    left_out: list[LeftOut]
    dry_run: bool


@dataclass(frozen=True)
class PushRequest:
    force: bool = False
    dry_run: bool = False
    encrypt: bool = False
    only_resumable: bool = False  # skip a snapshot that would not be
    budget: Budget | None = None  # shared with other pushes under way


class _CaptureAgainError(Exception):
    """What was assumed of the store was wrong, and this capture cannot make up for it."""


def push(run: Run, log: Log, request: PushRequest) -> PushResult:
    refuse_store_inside(run.directory, log.store.address)
    if run.is_empty():
        raise _empty_error(run)
    with run.state.locked(run.meter, writing=not request.dry_run):
        run.refuse_unfinished_pull()
        cache, sent = run.state.stat_cache(), 0
        for attempt in range(_CAPTURES):
            pusher = _Pusher(run, log, request, sent)
            with suppress(_CaptureAgainError):
                return pusher.push(cache, head_start=attempt == 0)
            sent = pusher.bytes_sent
    raise UnavailableError(
        f"{log.url} and {run.directory} kept changing under the push", "Run the command again."
    )


def _empty_error(run: Run) -> NotResumableError:
    found = finding("run-empty", "the directory holds no file")
    return NotResumableError(f"{run.directory} is empty; nothing was stored", found.remedy, [found])


class _Pusher:
    """One capture, and the attempts to commit it."""

    def __init__(self, run: Run, log: Log, request: PushRequest, sent_before: int) -> None:
        self._run, self._log, self._request, self._sent_before = run, log, request, sent_before
        self._memo = StoreCache(run.state, log.url)
        self._sent = self._memo.sent()
        self._encrypt = request.encrypt or run.state.ledger.encrypted
        self._parent: Index | None = None
        self._manifest_id = ""
        self._garbled = 0

    @property
    def bytes_sent(self) -> int:
        writer = self._writer
        return self._sent_before + (
            writer.discarded + writer.unsent if self._request.dry_run else writer.sent
        )

    def push(self, cache: StatCache, *, head_start: bool) -> PushResult:
        run, request = self._run, self._request
        if self._encrypt:
            is_new = self._log.url not in run.state.ledger.positions
            self._log.keyring.require_password(self._log.url, for_new_key=is_new)
        if not request.dry_run:
            run.state.remember()
        with Pool(PACKS_IN_FLIGHT + 2) as self._pool:
            self._begin(head_start=head_start and not request.force)
            parent = None if request.dry_run else run.state.folder
            purpose = CaptureRequest(
                sink=self._writer,
                cache=cache,
                scratch_parent=parent,
                baseline=self._borrow_baseline() if request.force else None,
            )
            with capture(run, purpose) as got:
                if not got.manifest.files and not got.manifest.header.left_out:
                    raise _empty_error(run)
                return self._conclude(got)

    def _begin(self, *, head_start: bool) -> None:
        """With a head start, work from what we remember while the store is still being asked."""
        log, state = self._log, self._run.state
        self._parent = self._memo.index()
        head_start &= self._parent is not None or not state.ledger.positions
        self._head_start = head_start
        self._key = self._sent[-1].key if self._sent else None
        if not head_start:
            self._read_head()
            self._load_parent()
            self._key, self._encrypt = log.cipher.key, log.cipher.key is not None
        contents = self._parent.contents if self._parent else ChunkMap()
        self._parent_packs = set(contents.packs)
        known = dict(with_sent(contents, self._sent, self._key).packs)
        self._reused = set(known)

        def look() -> Preflight:
            if head_start:
                self._read_head()
            return self._confirm(contents, known)

        self._survey: Future[Preflight] = self._pool.submit(look)
        self._writer = PackWriter(
            log.store,
            contents,
            self._pool,
            budget=self._request.budget or Budget(self._run.options.threads),
            encrypted=self._encrypt,
            admit=self._admit,
            on_stored=self._note_sent,
        )
        if not head_start:
            contents.forget(known.keys() - self._survey.result().usable.keys())

    def _read_head(self) -> None:
        read_head(self._run, self._log, self._sent, encrypt=self._encrypt)

    def _load_parent(self) -> None:
        newest = self._log.head.newest
        if self._parent is None or newest is None or self._parent.snapshot.id != newest.id:
            self._parent = None
            with suppress(DamagedSnapshotError):
                self._parent = read_index(newest, self._reader().read) if newest else None

    def _borrow_baseline(self) -> Manifest | None:
        """A copy that lost its state may have lost history too; the store knows how much."""
        state, marked = self._run.state, self._log.head.resumable
        if marked is None or state.baseline() is not None:
            return None
        baseline = self._stored_manifest(marked)
        if baseline is not None and not self._request.dry_run:
            state.update(baseline=state.keep(baseline))
        return baseline

    def _stored_manifest(self, snapshot: Snapshot) -> Manifest | None:
        fetch = self._reader().read
        with suppress(DamagedSnapshotError):
            return read_entries(snapshot, read_root(snapshot, fetch), fetch)
        return None

    def _reader(self) -> PackReader:
        return PackReader(self._log.store, self._log.cipher, self._run.options.threads)

    def _confirm(self, contents: ChunkMap, packs: dict[str, PackInfo]) -> Preflight:
        found = survey(self._run, self._log, contents, packs)
        for name, info in found.usable.items():
            if info != packs[name]:
                contents.packs[name] = info
                self._note_sent(name, info, [])
        return found

    def _note_sent(self, pack: str, info: PackInfo, chunks: list[Chunk]) -> None:
        if not self._request.dry_run:
            self._memo.add_sent(self._log.cipher.key, pack, info, chunks)

    def _assumptions_hold(self) -> bool:
        key = self._log.cipher.key
        return (key is not None) == self._encrypt and (not self._sent or key == self._key)

    def _admit(self) -> Cipher | None:
        ancestry, head = self._survey.result().ancestry, self._log.head
        may_commit = head.number == 0 or ancestry.relation == "current" or self._request.force
        if self._request.dry_run or not (may_commit and self._assumptions_hold()):
            return None
        return self._log.cipher

    def _conclude(self, got: Captured) -> PushResult:
        run, log, request, manifest = self._run, self._log, self._request, got.manifest
        if request.only_resumable and stored_verdict(manifest.header) != "resumable":
            return self._result(got, "skipped", None)
        found, key = self._survey.result(), log.cipher.key
        for _ in range(COMMIT_ROUNDS):
            action = self._decide(found, manifest)
            if action == "diverged" and self._equals_newest(manifest):
                return self._adopt_newest(got)
            if action == "diverged":
                log.refuse_fork()
                raise diverged_error(log.head, found.ancestry, log.url, run.directory)
            if action in ("unchanged", "behind"):
                return self._stay(got, action, found.ancestry.position)
            outcome: Outcome = "healed" if action == "heal" else "pushed"
            if request.dry_run:
                return self._result(got, outcome, None)
            if self._writer.discarded or not self._assumptions_hold() or log.cipher.key != key:
                raise _CaptureAgainError
            if position := self._commit(got, found):
                return self._result(got, outcome, position)
            self._read_head()
            self._reused |= self._writer.stored
            packs = self._writer.contents.packs
            found = self._confirm(self._writer.contents, {n: packs[n] for n in self._reused})
        raise log.too_busy()

    def _decide(self, found: Preflight, manifest: Manifest) -> Action:
        head, ancestry = self._log.head, found.ancestry
        at = ancestry.position
        position = self._run.state.kept_manifest(at.manifest) if at else None
        # Our own record may be among racers; then one more on top settles it.
        own_try = at is not None and at == self._pending()
        changed = has_changed(position, manifest) or (own_try and len(head.records) > 1)
        parent, newest = self._parent, head.newest
        if newest is not None and ancestry.relation == "current":
            changed |= newest.verdict != stored_verdict(manifest.header)
        knows_newest = parent is not None and newest is not None and parent.snapshot.id == newest.id
        if self._head_start and ancestry.relation == "current" and not (changed or knows_newest):
            raise _CaptureAgainError  # only its own manifest tells whether the newest is intact
        intact = knows_newest and self._parent_packs <= found.usable.keys()
        intact = intact and newest is not None and not head.is_damaged(newest)
        return decide(head, ancestry, changed=changed, intact=intact, force=self._request.force)

    def _pending(self) -> Position | None:
        return self._run.state.ledger.pending.get(self._log.url)

    def _equals_newest(self, manifest: Manifest) -> bool:
        """A copy of what the store already has, made by another tool, is in no conflict with it."""
        head = self._log.head
        if (newest := head.newest) is None or head.tip != newest.id:
            return False
        if (newest.files, newest.verdict) != (manifest.files, stored_verdict(manifest.header)):
            return False
        stored = self._stored_manifest(newest)
        return stored is not None and not any(differences(stored.entries, manifest.entries))

    def _adopt_newest(self, got: Captured) -> PushResult:
        position = self._position_at(self._log.head.rivals[-1], got.manifest)
        if self._request.dry_run:
            return self._result(got, "unchanged", position)
        self._settle(got, position)
        raise _CaptureAgainError  # now as its descendant, to see whether it needs healing

    def _stay(self, got: Captured, outcome: Outcome, position: Position | None) -> PushResult:
        if not self._request.dry_run and position is not None:
            state = self._run.state
            is_settled = state.ledger.positions.get(self._log.url) == position
            if not is_settled or got.cache.keys != state.stat_cache().keys:
                self._settle(got, position)
            self._run.remember_choices()
        return self._result(got, outcome, position)

    def _commit(self, got: Captured, found: Preflight) -> Position | None:
        """None if the store has moved on, or must be asked again."""
        run, log, writer, manifest = self._run, self._log, self._writer, got.manifest
        run.meter.start("Verifying")
        probed = self._pool.submit(lambda: log.is_exclusive)
        # Most pieces of the parent's manifest will be pieces of this one.
        reusable = self._parent.own_chunks if self._parent else ()
        live = live_bytes([*writer.contents.used_by(manifest.entries.values()), *reusable])
        lost = (self._reused - found.usable.keys()) | writer.failed
        retired = packs_to_retire(
            live, {n: found.usable[n] for n in found.usable.keys() - writer.stored}
        )
        if not resend(got.view, writer, lost, retired, run.options.threads):
            raise _CaptureAgainError
        if writer.unsent >= SMALLEST_FULL_PACK:
            writer.flush()
        pieces: list[bytes] = []
        root_chunks, root, used = write_manifest(
            manifest, writer.contents, writer.add_chunks, pieces.append
        )
        writer.flush()
        snapshot = self._snapshot(manifest, root_chunks)
        position = self._position_at(snapshot, manifest)
        earlier = found.ancestry.position
        if earlier is not None and earlier == self._pending():
            run.state.update(positions={**run.state.ledger.positions, log.url: earlier})
        run.state.expect_commit(log.url, position)
        writer.wait()
        probed.result()
        is_stale = used & self._reused and time.monotonic() - found.taken_at > _CONFIRMATION_SECONDS
        if used & writer.failed or is_stale:
            return None
        late = {pack: writer.contents.packs[pack] for pack in sorted(used - root.packs.keys())}
        snapshot = snapshot.model_copy(update={"packs": late})
        if not self._append(snapshot):
            return None
        self._settle(got, position)
        self._memo.save_index(snapshot, pieces)
        self._memo.clear_sent()
        return position

    def _append(self, snapshot: Snapshot) -> bool:
        try:
            return self._log.append(self._log.head.with_snapshot(snapshot))
        except RecordGarbledError:
            self._garbled += 1
            if self._garbled > _GARBLED_RECORDS_FORGIVEN:
                raise
            return False

    def _snapshot(self, manifest: Manifest, root: list[Chunk]) -> Snapshot:
        head, header = self._log.head, manifest.header
        reasons = [
            f for f in weigh(header.findings, header.sessions, None) if f.severity != "warns"
        ]
        return Snapshot(
            number=head.next_snapshot_number,
            record=head.number + 1,
            id=os.urandom(16).hex(),
            created=header.created,
            host=header.host,
            name=self._run.directory.name,
            agent=header.agent,
            verdict=stored_verdict(header),
            reasons=reasons[:_MOST_REASONS],
            finished=header.finished,
            facts=header.facts,
            files=manifest.files,
            size=manifest.size,
            root=root,
            packs={},
        )

    def _position_at(self, snapshot: Snapshot, manifest: Manifest) -> Position:
        kept = "" if self._request.dry_run else self._keep(manifest)
        return Position(
            snapshot=snapshot.number, record=snapshot.record, id=snapshot.id, manifest=kept
        )

    def _keep(self, manifest: Manifest) -> str:
        self._manifest_id = self._manifest_id or self._run.state.keep(manifest)
        return self._manifest_id

    def _settle(self, got: Captured, position: Position) -> None:
        state = self._run.state
        state.update(encrypted=self._log.cipher.key is not None)
        state.adopt(self._keep(got.manifest), got.manifest, got.cache, (self._log.url, position))
        self._run.remember_choices()

    def _result(self, got: Captured, outcome: Outcome, position: Position | None) -> PushResult:
        self._writer.wait()
        return PushResult(
            **report_fields(
                got.manifest, [*filesystem_warnings(got.view), *self._log.unencrypted_warning()]
            ),
            directory=str(self._run.directory),
            url=self._log.url,
            outcome=outcome,
            snapshot=position.snapshot if position else None,
            snapshot_id=position.id if position else None,
            bytes_sent=self.bytes_sent,
            encrypted=self._log.cipher.key is not None,
            left_out=got.manifest.header.left_out,
            dry_run=self._request.dry_run,
        )
