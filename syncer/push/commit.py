"""Make a capture the store's newest snapshot, and record that in the directory."""

import os
import time
from contextlib import suppress
from typing import Literal

from manifests.base.errors import UnavailableError
from manifests.base.findings import weigh
from manifests.capture.capture import Captured
from manifests.directory.run import Run
from manifests.directory.state import Position
from manifests.model.manifest import Manifest
from manifests.model.report import stored_verdict
from syncer.format.chunk_map import live_bytes
from syncer.format.frames import Chunk
from syncer.format.lineage import lineage_after
from syncer.format.records import Snapshot
from syncer.format.stored_manifest import write_manifest
from syncer.push.plan import aside_reason
from syncer.push.preflight import Preflight
from syncer.push.repack import packs_to_retire, resend
from syncer.push.upload import Upload
from syncer.repository.pack_writer import SMALLEST_FULL_PACK
from syncer.repository.repository import Repository
from syncer.tracking.relation import position_at, snapshot_of

# A reused pack that was confirmed longer ago than this is confirmed again before the commit.
_CONFIRMATION_SECONDS = 30
_MOST_REASONS = 5
# Each covering record splits a range of `kept`, which every later record repeats.
_MOST_RANGES_TO_COVER = 500

# "ask-again": the store may have changed since the preflight.
# "capture-again": an assumption was wrong, and this capture's packs are of no use.
Retry = Literal["ask-again", "capture-again"]


def commit(found: Preflight, upload: Upload, captured: Captured) -> Position | Retry:
    run, repository, writer, state = upload.run, found.repository, upload.writer, upload.run.state
    if (cipher := upload.cipher_if_admitted()) is None or cipher.key != repository.cipher.key:
        return "capture-again"  # the packs were discarded, or the store has another key now
    run.meter.start("Verifying")
    probe = upload.pool.submit(repository.remote.has_create_only_writes)
    if not _resend_unfit_packs(found, upload, captured):
        return "capture-again"

    if writer.unsent >= SMALLEST_FULL_PACK:  # upload it while the manifest is being encoded
        writer.flush()
    pieces: list[bytes] = []
    root_chunks, root, used = write_manifest(
        captured.manifest, writer.contents, writer.add_chunks, pieces.append
    )
    writer.flush()

    # Note the commit as pending first, so that after a crash the next push knows it as its own.
    snapshot = _next_snapshot(found, captured.manifest, run.directory.name, root_chunks)
    job = claim.job if (claim := upload.request.claim) else None
    aside = aside_reason(claim, found, captured.manifest)
    snapshot = snapshot.model_copy(update={"job": job.rank if job else None, "aside": aside})
    position = position_at(snapshot, state.keep(captured.manifest))
    # A restart in this directory must still see how it differs from its last good checkpoint.
    moves_position = aside != "not-resumable"
    if found.ancestry.is_pending:  # that earlier commit did land, and is about to be replaced
        state.update(positions={**state.ledger.positions, repository.url: found.ancestry.position})
    if moves_position:
        state.expect_commit(repository.url, position)

    writer.wait()
    probe.result()
    is_stale = time.monotonic() - found.confirmed_at > _CONFIRMATION_SECONDS
    if used & writer.failed or (used & upload.reused and is_stale):
        return "ask-again"
    # Packs that were still uploading when the root was built are listed in the record instead.
    late = {pack: writer.contents.packs[pack] for pack in sorted(used - root.packs.keys())}
    snapshot = snapshot.model_copy(update={"packs": late})
    if (after := repository.append(repository.head.with_snapshot(snapshot, job))) is None:
        return "ask-again"
    if aside:
        _cover_aside(after)
    if not moves_position:
        return position

    record_position(run, repository, captured, position, position.manifest)
    upload.cache.save_index(snapshot, cipher.key, pieces)
    upload.save_part_hashes(captured.manifest)
    upload.cache.save_derivation(cipher.key)
    upload.cache.clear_uploaded()
    return position


def _cover_aside(repository: Repository) -> None:
    """Follow the record with one that an older runsync can read, so that it can push and pull."""
    if len(repository.head.kept) < _MOST_RANGES_TO_COVER:
        with suppress(UnavailableError):
            repository.append(repository.head.next_record("prune"))


def record_position(
    run: Run, repository: Repository, captured: Captured, position: Position, manifest_id: str
) -> None:
    run.state.update(encrypted=repository.is_encrypted)
    run.state.adopt(manifest_id, captured.manifest, captured.cache, (repository.url, position))
    run.remember_choices()


def _resend_unfit_packs(found: Preflight, upload: Upload, captured: Captured) -> bool:
    """Replace the packs that are lost, or not worth keeping. False if the files lack the bytes."""
    writer, parent = upload.writer, upload.assumed.parent
    # The parent's manifest counts as live, because most of its pieces will be in this one.
    reusable = parent.own_chunks if parent else ()
    live = live_bytes([*writer.contents.used_by(captured.manifest.entries.values()), *reusable])
    lost = (upload.reused - found.usable.keys()) | writer.failed
    older = {name: found.usable[name] for name in found.usable.keys() - writer.stored}
    return resend(
        captured.view, writer, lost, packs_to_retire(live, older), upload.run.options.threads
    )


def _next_snapshot(found: Preflight, manifest: Manifest, name: str, root: list[Chunk]) -> Snapshot:
    head, position, header = found.repository.head, found.ancestry.position, manifest.header
    base = snapshot_of(position, found.repository) if position else None
    reasons = [f for f in weigh(header.findings, header.sessions, None) if f.severity != "warns"]
    return Snapshot(
        number=head.next_snapshot_number,
        record=head.next_number,
        id=os.urandom(16).hex(),
        created=header.created,
        host=header.host,
        name=name,
        agent=header.agent,
        verdict=stored_verdict(header),
        reasons=reasons[:_MOST_REASONS],
        finished=header.finished,
        facts=header.facts,
        files=manifest.files,
        size=manifest.size,
        root=root,
        packs={},
        lineage=lineage_after(base, head),
    )
