"""One pass over a run: turn listed paths into entries, in the order that keeps them consistent.

Whatever points is taken before what it points to: plain files, then indexes, then at once
the databases, then the files that those name.
"""

import errno
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from manifests.base.findings import finding
from manifests.base.progress import Meter
from manifests.base.workers import Pool
from manifests.capture.reading import Digests, Reader, Sink, file_entry
from manifests.contract.agent import Agent, is_named_like_database
from manifests.contract.view import FileMovedError
from manifests.directory.stat_cache import StatCache
from manifests.model.manifest import DatabaseState, Entry, LeftOut
from manifests.model.paths import SIDECARS, is_near_top, sidecar_owner, split_root
from manifests.sqlite.header import MAGIC, is_journal, read_head
from manifests.sqlite.health import examine
from manifests.sqlite.locks import lock_holder
from manifests.sqlite.pin import Pinned, pin
from manifests.sqlite.recovery import missing_wal, recover
from manifests.system.files import OPEN_FLAGS
from manifests.system.processes import Writer
from manifests.system.scan import FileStat, Listing, stat_of
from manifests.system.scratch import Scratch

_UNREADABLE = (errno.EACCES, errno.EPERM, errno.EIO, errno.ENAMETOOLONG)
_VANISHED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EISDIR)


class IndexMovedError(Exception):
    """An index was rewritten between its capture and the databases'."""


@dataclass
class Collector:
    """Without a `reader` nothing is hashed, and only databases and indexes are opened."""

    directory: Path
    agent: Agent
    listing: Listing
    scratch: Scratch
    pool: Pool
    meter: Meter
    reader: Reader | None
    sink: Sink | None
    cache: StatCache
    deep: bool
    copy_databases: bool
    tolerate_moving_index: bool
    roots: dict[str, Path] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)
    databases: dict[str, DatabaseState] = field(default_factory=dict)
    copies: dict[str, Path] = field(default_factory=dict)
    next_cache: StatCache = field(default_factory=StatCache)
    lock_holders: list[Writer] = field(default_factory=list)
    change_seen: bool = False
    _indexes: dict[str, FileStat] = field(default_factory=dict)
    _read_in_place: dict[str, FileStat] = field(default_factory=dict)

    def collect(self, paths: Iterable[str]) -> None:
        databases, indexes, sidecars = [], [], []
        for path in paths:
            file_stat = self.listing.stats[path]
            if not stat.S_ISREG(file_stat.mode):
                self._add_folder_or_link(path, file_stat)
            elif path.endswith(SIDECARS):
                sidecars.append(path)
            elif self.agent.is_index(path):
                indexes.append(path)
            elif not self._add_file(path, sniff=True):
                databases.append(path)
        self._add_databases(databases, indexes)
        loose = [path for path in sidecars if not self._belongs_to_database(path)]
        self._add_databases([path for path in loose if not self._add_file(path, sniff=True)], [])

    def source(self, entry: Entry) -> Path:
        return self.copies.get(entry.path) or Path(self._full(entry.path))

    def database_changed_under_us(self) -> bool:
        return any(stat_of(self._full(p)) != was for p, was in self._read_in_place.items())

    def _full(self, path: str) -> str:
        root, below = split_root(path)
        return f"{self.roots[root] if root else self.directory}/{below}"

    def _belongs_to_database(self, path: str) -> bool:
        owner = self.entries.get(sidecar_owner(path) or "")
        return owner is not None and owner.kind == "database"

    def _leave_out(self, path: str, error: OSError) -> None:
        if error.errno in _VANISHED:
            self.change_seen = True
            self.listing.left_out.append(LeftOut(path=path, reason="vanished"))
        elif error.errno in _UNREADABLE:
            self.listing.unreadable(path, error)
        else:
            raise error

    @contextmanager
    def _left_out_on_error(self, path: str, *, database: bool = False) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # It may be only a sidecar that went, or the database may be back already.
            matters = database and (
                self.agent.is_session_database(path) or stat_of(self._full(path))
            )
            if matters and error.errno in _VANISHED:
                raise FileMovedError(path) from None
            self._leave_out(path, error)

    def _add_folder_or_link(self, path: str, file_stat: FileStat) -> None:
        if stat.S_ISDIR(file_stat.mode):
            self.entries[path] = Entry(
                path, "directory", stat.S_IMODE(file_stat.mode), file_stat.mtime_ns
            )
            return
        with self._left_out_on_error(path):
            target = os.readlink(self._full(path))
            self.entries[path] = Entry(path, "link", 0o777, file_stat.mtime_ns, target=target)

    def _cached(self, path: str, file_stat: FileStat) -> Entry | None:
        entry = self.cache.lookup(path, file_stat)
        if entry is None or (self.sink and entry.size and not self.sink.has_file(entry.blake3)):
            return None
        return entry

    def _record(self, entry: Entry, file_stat: FileStat) -> None:
        self.entries[entry.path] = entry
        self.next_cache.remember(entry, file_stat, self.listing.started_ns)

    def _add_file(self, path: str, *, sniff: bool) -> bool:
        """Returns False for a database."""
        file_stat = self.listing.stats[path]
        try:
            if self.reader is None:
                return self._add_unread_file(path, file_stat, sniff)
            cached = self._cached(path, file_stat)
            if cached and cached.kind == "file" and path not in self.cache.databases:
                self._record(cached, file_stat)
                self.meter.advance(cached.size)
                return True
            read = self.reader.read_file(path, self._full(path), file_stat, sniff=sniff)
        except OSError as error:
            self._leave_out(path, error)
            return True
        if read is None:
            return False
        if read.changed:
            self.change_seen = True
            self.entries[path] = read.entry
        else:
            self._record(read.entry, file_stat)
        if read.unstable:
            self.listing.findings.append(finding("file-unstable", "may be stored torn", path))
        return True

    def _add_unread_file(self, path: str, file_stat: FileStat, sniff: bool) -> bool:
        full = self._full(path)
        if not os.access(full, os.R_OK):
            os.close(os.open(full, OPEN_FLAGS))  # for its error
        could_be_database = (
            is_near_top(path) or file_stat.size % 512 == 0 or is_named_like_database(path)
        )
        if sniff and could_be_database and read_head(full, len(MAGIC)) == MAGIC:
            return False
        self.entries[path] = file_entry(path, file_stat, file_stat.size, "")
        return True

    def _add_databases(self, databases: list[str], indexes: list[str]) -> None:
        # Copy and pin first and hash later, so that the gap between them stays short.
        for path in indexes:
            with self._left_out_on_error(path):
                self._copy_index(path)
        pins = {}
        for path in databases:
            if oddity := self._odd_sidecar(path):
                problem = finding("database-unchecked", oddity, path, remedy="Rename that one.")
                self._keep_raw(path, DatabaseState(problem=problem))
                continue
            with self._left_out_on_error(path, database=True):
                source = Path(self._full(path))
                pins[path] = pin(
                    source, self.scratch, self._check_indexes, copy=self.copy_databases
                )
        for path in indexes:
            if copy := self.copies.get(path):
                digests = self._digest(copy, database=False)
                file_stat = self.listing.stats[path]
                self.entries[path] = file_entry(path, file_stat, digests.size, digests.blake3)
        for path, pinned in pins.items():
            with self._left_out_on_error(path, database=True):
                self._add_database(path, pinned)

    def _odd_sidecar(self, path: str) -> str | None:
        """Something with a sidecar's name that is none, and would be lost if taken for one."""
        for name in (path + end for end in SIDECARS):
            file_stat = self.listing.stats.get(name)
            if file_stat and not stat.S_ISREG(file_stat.mode):
                return f"has a link or folder, {name}, where SQLite keeps a file"
            if file_stat and name.endswith("-journal") and not is_journal(self._full(name)):
                return f"has another file, {name}, where SQLite keeps its journal"
        return None

    def _copy_index(self, path: str) -> None:
        copy = self.scratch.new_file()
        with open(os.open(self._full(path), OPEN_FLAGS), "rb") as source:
            before = FileStat.of(os.fstat(source.fileno()))
            with copy.open("wb") as target:
                shutil.copyfileobj(source, target)
            after = FileStat.of(os.fstat(source.fileno()))
        self.change_seen |= before != self.listing.stats[path]
        if (before.size, before.mtime_ns) != (after.size, after.mtime_ns):
            if not self.tolerate_moving_index:
                raise IndexMovedError
            self.listing.findings.append(finding("file-unstable", "may be stored torn", path))
        self.copies[path] = copy
        self.listing.stats[path] = self._indexes[path] = before

    def _check_indexes(self) -> None:
        for path, file_stat in list(self._indexes.items()):
            if stat_of(self._full(path)) != file_stat:
                if not self.tolerate_moving_index:
                    raise IndexMovedError
                del self._indexes[path]
                self.change_seen = True
                self.listing.findings.append(finding("index-moving", "kept changing", path))

    def _digest(self, file: Path, *, database: bool) -> Digests:
        if self.reader is None:
            return Digests("", "", file.stat().st_size)
        return self.reader.read_still(file, database=database)

    def _add_database(self, path: str, pinned: Pinned) -> None:
        self.change_seen |= pinned.live or pinned.file_stat != self.listing.stats[path]
        if pinned.live and (pid := lock_holder(Path(self._full(path)))) is not None:
            self.lock_holders.append(Writer(pid, path))
        if pinned.unreadable:
            problem = finding("database-corrupt", f"cannot be read: {pinned.unreadable}", path)
            self._keep_raw(path, DatabaseState(problem=problem))
        elif pinned.needs_recovery:
            state = recover(pinned.file, path, pinned.index, deep=self.deep)
            if state.problem and state.problem.severity == "blocks":
                self._keep_raw(path, state)
            else:
                self._add_image(path, pinned, self._digest(pinned.file, database=True), state)
        elif not (pinned.in_place and self._reuse_database(path, pinned)):
            examined: Future[DatabaseState] = self.pool.submit(
                examine, pinned.file, path, deep=self.deep
            )
            digests = self._digest(pinned.file, database=True)
            state = examined.result()
            if state.problem is None:
                lost = missing_wal(pinned.file, path, pinned.index)
                state = state.model_copy(update={"problem": lost})
            self._add_image(path, pinned, digests, state)

    def _reuse_database(self, path: str, pinned: Pinned) -> bool:
        """The same bytes passed the same check before."""
        self._read_in_place[path] = file_stat = pinned.file_stat
        if missing_wal(pinned.file, path, pinned.index):
            return False
        entry, state = self._cached(path, file_stat), self.cache.databases.get(path)
        if self.deep or not entry or entry.kind != "database" or not state or state.problem:
            return False
        self._record(entry, file_stat)
        self.databases[path] = self.next_cache.databases[path] = state
        self.meter.advance(entry.size)
        return True

    def _add_image(self, path: str, pinned: Pinned, digests: Digests, state: DatabaseState) -> None:
        mode, mtime_ns = stat.S_IMODE(pinned.file_stat.mode), pinned.file_stat.mtime_ns
        entry = Entry(
            path, "database", mode, mtime_ns, digests.size, digests.blake3, digests.content
        )
        self.entries[path], self.databases[path] = entry, state
        if pinned.in_place:
            self._record(entry, pinned.file_stat)
            self.next_cache.databases[path] = state
        else:
            self.copies[path] = pinned.file

    def _keep_raw(self, path: str, state: DatabaseState) -> None:
        """Beyond recovery, the files as they lie are the best that a salvage could get."""
        self.databases[path] = self.next_cache.databases[path] = state
        self._add_file(path, sniff=False)
