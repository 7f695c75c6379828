"""Look inside stored runs without restoring them: ls, cat and diff."""

import base64
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO, NamedTuple

from manifests.base.documents import Model, Text
from manifests.base.errors import ExitCode, NotFoundError, UsageError
from manifests.base.findings import Finding
from manifests.base.progress import Meter
from manifests.base.text import command
from manifests.base.workers import usable_cores
from manifests.capture.capture import CaptureRequest, capture
from manifests.directory.run import Run
from manifests.directory.state import State
from manifests.model.compare import differences, local_changes
from manifests.model.manifest import Entry, Kind, Manifest, Time
from manifests.model.report import Result
from manifests.sqlite.health import connect_immutable, quoted, table_names
from manifests.system.scratch import Scratch
from syncer.format.cipher import PLAIN
from syncer.format.frames import PACKS
from syncer.format.records import Snapshot
from syncer.format.stored_manifest import DamagedSnapshotError, read_manifest
from syncer.inspect.run_state import RunState, is_too_old, run_state
from syncer.inspect.status import PathChange, SnapshotInfo, TableChange, describe, path_changes
from syncer.repository.assembly import Assembly
from syncer.repository.dates import Dates
from syncer.repository.history import At, with_snapshot
from syncer.repository.log import read_head
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository
from syncer.stores.base import Stored


class FileInfo(Model):
    path: Text
    kind: Kind
    mode: int
    mtime_ns: int
    size: int
    blake3: str | None
    target: Text | None


class RunInfo(Result):
    """`stale`: with a maximum age, the run is unfinished and has no resumable snapshot that new.

    `stored_bytes` is the size of all the run's packs and records.
    """

    url: Text
    encrypted: bool
    snapshot: int
    details: SnapshotInfo
    state: RunState
    stored_bytes: int
    last_resumable_at: Time | None
    stale: bool
    damaged: bool
    findings: list[Finding]
    entries: list[FileInfo] | None

    def _exit_code(self) -> int:
        return ExitCode.NOT_RESUMABLE if self.stale or self.damaged else ExitCode.OK


class CatResult(Result):
    """`content_base64` is None when the bytes went to a stream."""

    url: Text
    snapshot: int
    file: FileInfo
    content_base64: str | None

    @property
    def content(self) -> bytes:
        return base64.b64decode(self.content_base64 or "")


class Side(Model):
    place: Text
    snapshot: int | None


class DiffResult(Result):
    old: Side
    new: Side
    changes: list[PathChange]


def run_info(
    remote: Remote, records: list[Stored], at: At | None, max_age: timedelta | None, *, files: bool
) -> RunInfo:
    """`records` is a listing of the whole log. It serves to find the head and to count bytes."""
    opened = Repository(remote, *read_head(remote, PLAIN, records))

    def info(repository: Repository, snapshot: Snapshot) -> RunInfo:
        resumable, dates = repository.head.resumable, Dates(repository.store)
        entries = _open(repository, snapshot, Meter())[0].entries if files else {}
        return RunInfo(
            url=repository.url,
            encrypted=repository.is_encrypted,
            snapshot=snapshot.number,
            details=describe(repository, snapshot),
            state=run_state(repository.head, max_age, dates),
            stored_bytes=sum(each.size for each in (*records, *remote.store.objects(PACKS))),
            last_resumable_at=dates.saved(resumable) if resumable else None,
            stale=max_age is not None and is_too_old(repository.head, max_age, dates),
            damaged=repository.head.is_damaged(snapshot) or bool(repository.head.unreadable),
            findings=repository.record_damage(),
            entries=[_file_info(entries[path]) for path in sorted(entries)] if files else None,
        )

    return with_snapshot(remote, at, info, opened=opened)


def cat(
    remote: Remote, path: str, at: At | None, output: BinaryIO | None, meter: Meter
) -> CatResult:
    def read(repository: Repository, snapshot: Snapshot) -> CatResult:
        _refuse_stale(repository, at)
        manifest, assembly = _open(repository, snapshot, meter)
        entry = manifest.entries.get(path.removeprefix("./").rstrip("/"))
        if entry is None:
            raise NotFoundError(
                f"Snapshot {snapshot.number} of {repository.url} has no {path}",
                f"List its files with {command('runsync', 'ls', remote.store.as_typed, '--files')}",
            )
        if not entry.has_bytes:
            what = f"a link to {entry.target}" if entry.kind == "link" else "a folder"
            raise UsageError(f"{path} is {what}", "Name a file.")
        content = None
        if output is None:
            content = base64.b64encode(b"".join(_bytes_of(entry, assembly))).decode()
        else:
            output.writelines(_bytes_of(entry, assembly))
        return CatResult(
            url=remote.url, snapshot=snapshot.number, file=_file_info(entry), content_base64=content
        )

    # Bytes that were written cannot be taken back, so no second snapshot is tried.
    return with_snapshot(remote, at, read, retry=output is None)


class _Opened(NamedTuple):
    side: Side
    manifest: Manifest
    source: Callable[[Entry], Path]
    snapshot_id: str = ""
    state: State | None = None

    def synced(self, snapshot_id: str) -> Manifest | None:
        """For a directory at that snapshot, its files as they were pushed or pulled."""
        if self.state is None or not snapshot_id:
            return None
        at = [each for each in self.state.ledger.positions.values() if each.id == snapshot_id]
        return self.state.kept_manifest(at[0].manifest) if at else None


Comparand = Run | tuple[Remote, At | None]


def diff(old: Comparand, new: Comparand, meter: Meter) -> DiffResult:
    for here, stored_run in ((old, new), (new, old)):
        if isinstance(here, Run) and not isinstance(stored_run, Run):
            here.remembered.update(stored_run[0].store.settings())  # it selects the excludes
    with ExitStack() as stack:
        before, after = (stack.enter_context(_opened(side, meter)) for side in (old, new))
        found = differences(before.manifest.entries, after.manifest.entries)
        for local, stored in ((before, after), (after, before)):
            if synced := local.synced(stored.snapshot_id):
                # What a pull adapted to this machine is no change, as it is none for `status`.
                changed = {each.path for each in local_changes(synced, local.manifest)}
                found = iter([each for each in found if each.path in changed])
        changes = path_changes(found)
        changes = [_with_tables(change, before, after) for change in changes]
    return DiffResult(old=before.side, new=after.side, changes=changes)


@contextmanager
def _opened(side: Comparand, meter: Meter) -> Iterator[_Opened]:
    if isinstance(side, Run):
        with (
            side.state.locked(meter, writing=False),
            capture(side, CaptureRequest(verdict=False, cache=side.state.stat_cache())) as got,
        ):
            here = Side(place=str(side.directory), snapshot=None)
            yield _Opened(here, got.manifest, got.view.source, state=side.state)
        return
    remote, at = side

    def read(repository: Repository, snapshot: Snapshot) -> tuple[Snapshot, Manifest, Assembly]:
        _refuse_stale(repository, at)
        return snapshot, *_open(repository, snapshot, meter)

    snapshot, manifest, assembly = with_snapshot(remote, at, read)
    with Scratch() as scratch:

        def download(entry: Entry) -> Path:
            meter.start("Downloading", entry.size)
            with (file := scratch.new_file(entry.size)).open("wb") as opened:
                opened.writelines(_bytes_of(entry, assembly))
            return file

        yield _Opened(
            Side(place=remote.url, snapshot=snapshot.number), manifest, download, snapshot.id
        )


def _with_tables(change: PathChange, before: _Opened, after: _Opened) -> PathChange:
    if change.change == "mode":
        return change
    old, new = (_row_counts(side, change.path) for side in (before, after))
    tables = [
        TableChange(table=table, old_rows=old.get(table), new_rows=new.get(table))
        for table in sorted(old.keys() | new.keys())
        if not table.startswith("sqlite_")
    ]
    return change.model_copy(update={"tables": tables}) if tables else change


def _row_counts(side: _Opened, path: str) -> dict[str, int]:
    entry = side.manifest.entries.get(path)
    if entry is None or entry.kind != "database":
        return {}
    try:
        with closing(connect_immutable(side.source(entry))) as database:
            return {
                table: database.execute(f"SELECT count(*) FROM {quoted(table)}").fetchone()[0]
                for table in table_names(database)
            }
    except (sqlite3.Error, UnicodeError):
        return {}


def _refuse_stale(repository: Repository, at: At | None) -> None:
    """Below a damaged record, an older snapshot must not pass for the newest."""
    if at is None:
        listing = command("runsync", "log", repository.store.as_typed)
        repository.refuse_damaged_head(f"Choose a snapshot with --at, from {listing}")


def _open(repository: Repository, snapshot: Snapshot, meter: Meter) -> tuple[Manifest, Assembly]:
    reader = repository.pack_reader(usable_cores())
    manifest, index = read_manifest(snapshot, reader.read)
    return manifest, Assembly(index.contents, reader, meter)


def _bytes_of(entry: Entry, assembly: Assembly) -> Iterator[bytes]:
    for _, data in assembly.files([entry]):
        yield from data
    if found := assembly.damaged.get(entry.path):
        raise DamagedSnapshotError(f"{entry.path} is damaged in the store", found.remedy, [found])


def _file_info(entry: Entry) -> FileInfo:
    return FileInfo(
        path=entry.path,
        kind=entry.kind,
        mode=entry.mode,
        mtime_ns=entry.mtime_ns,
        size=entry.size,
        blake3=entry.blake3 or None,
        target=entry.target or None,
    )
