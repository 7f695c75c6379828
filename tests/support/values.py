"""Heads, ancestries and manifests for the planners, which need no files."""

from datetime import UTC, datetime

from manifests.base.findings import finding
from manifests.directory.state import Position
from manifests.model.manifest import Entry, Header, Manifest
from syncer.format.head import Head
from syncer.format.records import Record, Snapshot
from syncer.tracking.relation import Ancestry

_NOW = datetime(2026, 1, 2, tzinfo=UTC)


def head_of(*ids, unreadable=()):
    """Record 2 holds a snapshot with that id. Several ids make a fork."""
    snapshots = {
        id: Snapshot.model_construct(id=id, record=2, created=_NOW, verdict="resumable")
        for id in ids
    }
    records = {id: Record.model_construct(number=2, newest=s) for id, s in snapshots.items()}
    return Head(records, unreadable)


def ancestry_in(status):
    """The position, for a status that has one, is the snapshot "a"."""
    position = Position(snapshot=1, record=1, id="a", manifest="")
    return Ancestry(status, position if status in ("current", "behind") else None)


def manifest_of(hashes, blocked_by=None, **fields):
    findings = [finding(blocked_by, "is wrong")] if blocked_by else []
    header = Header.model_construct(**{"agent": "generic", "findings": findings, **fields})
    return Manifest(header, {p: Entry(p, "file", 0o644, 0, 1, h) for p, h in hashes.items()})
