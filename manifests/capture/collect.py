"""One pass over a run: turn listed paths into entries, in the order that keeps them consistent.

Each index is read before the data that it refers to, so the copy has no dangling reference.
The order is: plain files, then indexes, then the databases, then the files that those name.
"""

import errno
import os
import shutil
import sqlite3
import stat
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from manifests.agents import table
from manifests.base.findings import Finding, finding
from manifests.base.workers import Pool
from manifests.capture.attempts import Attempts, IndexMovedError
from manifests.capture.exclusions import is_database
from manifests.capture.holds import Holds
from manifests.capture.known_chunks import known_hashes, remember_hashes
from manifests.capture.login_rows import LoginPolicy, LoginsStuckError, WithoutLogins
from manifests.capture.reading import Digests, Reader, file_entry
from manifests.contract.agent import Agent, is_named_like_database
from manifests.contract.folds import Recall
from manifests.contract.view import FileMovedError, RunView
from manifests.directory.run import Run
from manifests.directory.stat_cache import MappedFiles, StatCache
from manifests.model.manifest import DatabaseState, Entry, LeftOut
from manifests.model.paths import SIDECARS, is_near_top, sidecar_owner, split_root
from manifests.sqlite.header import MAGIC, is_journal, read_head
from manifests.sqlite.health import connect_immutable, table_names
from manifests.sqlite.image import DatabaseImage, Unusable
from manifests.sqlite.take import PATIENCE_SECONDS, DatabaseBusyError, Pinned, pin, take
from manifests.system.files import OPEN_FLAGS
from manifests.system.processes import Writer
from manifests.system.scan import FileStat, Listing, stat_of
from manifests.system.scratch import Scratch

_INDEX_ATTEMPTS = 3  # from this attempt on, an index that keeps changing is only a finding
_BRIEF_PATIENCE_SECONDS = 1.0  # for a database that holds no session
_SCHEMA_READS = 5
_UNREADABLE = (errno.EACCES, errno.EPERM, errno.EIO, errno.ENAMETOOLONG)
_VANISHED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EISDIR)

_Database = tuple[Entry, DatabaseState]


class Collector:
    """Without a `reader` nothing is hashed, and only databases and indexes are opened."""

    def __init__(
        self,
        run: Run,
        agent: Agent,
        listing: Listing,
        scratch: Scratch,
        pool: Pool,
        reader: Reader | None,
        attempts: Attempts,
        logins: LoginPolicy,
        holds: Holds,
    ) -> None:
        self._run, self.agent, self.listing, self._attempts = run, agent, listing, attempts
        self._scratch, self._pool, self._reader, self._logins = scratch, pool, reader, logins
        self._holds, self._budget = holds, attempts.budget
        self._recall = Recall(run.directory) if self._budget.mid_run else None
        self.roots: dict[str, Path] = {}
        self.entries: dict[str, Entry] = {}
        self.next_cache, self.mapped = StatCache(), MappedFiles()
        self.change_seen = False
        self._databases: dict[str, DatabaseState] = {}
        self._images: dict[str, DatabaseImage] = {}
        self._lock_holders: list[Writer] = []
        self._index_copies: dict[str, Path] = {}
        self._watched_indexes: dict[str, FileStat] = {}

    def view(self) -> RunView:
        """The view shares the collector's state, so it also shows what is collected later."""
        return RunView(
            self._run.directory,
            self.entries,
            self._source,
            self._run.options.path_map,
            self.roots,
            self._databases,
            self.listing.left_out,
            self._lock_holders,
            images=self._images,
            recall=self._recall,
            budget=self._budget,
        )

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
            elif not self._add_file(path):
                databases.append(path)
        self._add_databases(databases, indexes)
        # An image includes its sidecars' commits. Any other file so named is stored as it is.
        loose = [path for path in sidecars if not self._belongs_to_database(path)]
        self._add_databases([path for path in loose if not self._add_file(path)], [])

    def _add_folder_or_link(self, path: str, file_stat: FileStat) -> None:
        if stat.S_ISDIR(file_stat.mode):
            mode = stat.S_IMODE(file_stat.mode)
            self.entries[path] = Entry(path, "directory", mode, file_stat.mtime_ns)
            return
        with self._left_out_on_error(path):
            target = os.readlink(self._full(path))
            self.entries[path] = Entry(path, "link", 0o777, file_stat.mtime_ns, target=target)

    def _add_file(self, path: str, *, sniff: bool = True) -> bool:
        """Returns False, and adds nothing, if `sniff` finds SQLite's header in the file."""
        file_stat = self.listing.stats[path]
        try:
            if self._reader is None:
                return self._add_unread_file(path, file_stat, sniff)
            if file_stat.size and self._logins.withholds(path):
                return self._withhold(path, sniff)
            cached = self._cached(path, file_stat)
            if cached and cached.kind == "file" and path not in self._attempts.cache.databases:
                self._record(cached, file_stat)
                self._run.meter.advance(cached.size)
                return True
            # SQLite writes through no mapping, so a run of databases is spared the search for one.
            is_sqlite = is_named_like_database(path) and is_database(self.location(path))
            is_mapped = not is_sqlite and self.mapped.includes(file_stat)
            read = self._reader.read_file(path, self._full(path), file_stat, sniff=sniff)
        except OSError as error:
            self._leave_out(path, error)
            return True
        if read is None:
            return False
        if read.changed or is_mapped:
            self.change_seen |= read.changed
            self.entries[path] = read.entry
        else:
            self._record(read.entry, file_stat)
        if read.unstable:
            self.listing.findings.append(finding("file-unstable", "may be stored torn", path))
        return True

    def _withhold(self, path: str, sniff: bool) -> bool:
        if sniff and read_head(self._full(path), len(MAGIC)) == MAGIC:
            return False
        self.listing.left_out.append(LeftOut(path=path, reason="login"))
        if not path.endswith("-shm"):
            message = "is left out: it is no sound database, so its logins cannot be removed"
            self.listing.findings.append(finding("database-withheld", message, path))
        return True

    def _add_unread_file(self, path: str, file_stat: FileStat, sniff: bool) -> bool:
        full = self._full(path)
        if not os.access(full, os.R_OK):
            os.close(os.open(full, OPEN_FLAGS))  # raises the error that says why
        could_be_database = (
            is_near_top(path) or file_stat.size % 512 == 0 or is_named_like_database(path)
        )
        if sniff and could_be_database and read_head(full, len(MAGIC)) == MAGIC:
            return False
        self.entries[path] = file_entry(path, file_stat, file_stat.size, "")
        return True

    def _add_databases(self, databases: list[str], indexes: list[str]) -> None:
        """Copy the indexes and pin every database before hashing any, so that they agree."""
        for path in indexes:
            with self._left_out_on_error(path):
                self._copy_index(path)
        pins = {}
        for path in databases:
            if clash := self._sidecar_name_clash(path):
                problem = finding("database-unchecked", clash, path, remedy="Rename the other.")
                self._keep_raw(path, DatabaseState(problem=problem))
                continue
            with self._left_out_on_error(path, database=True):
                if pinned := self._pin(path):
                    pins[path] = pinned
                    self._holds.add(pinned)
        for path in indexes:
            if copy := self._index_copies.get(path):
                digest, _, size, _ = self._digest(path, copy.open("rb"), {}, database=False)
                self.entries[path] = file_entry(path, self.listing.stats[path], size, digest)
        for path, pinned in pins.items():
            with self._left_out_on_error(path, database=True):
                self._add_database(path, take(pinned, deep=self._run.options.deep))

    def _pin(self, path: str) -> Pinned | None:
        """None if the database is left out, because it is busy and a resume does not need it."""
        source, attempts = Path(self._full(path)), self._attempts
        is_needed = self.agent.is_session_database(path) or self.agent.needs(path)
        if path not in attempts.busy_databases:
            try:
                return pin(
                    path,
                    source,
                    self._scratch,
                    self._check_indexes,
                    leeway=self._holds.leeway(path),
                    patience=PATIENCE_SECONDS if is_needed else _BRIEF_PATIENCE_SECONDS,
                )
            except DatabaseBusyError:
                if is_needed or _may_hold_sessions(source):
                    raise
        attempts.busy_databases.add(path)
        self.change_seen = True
        self.listing.left_out.append(LeftOut(path=path, reason="unreadable"))
        message = "is left out: its writer never paused for long enough to copy it"
        self.listing.findings.append(finding("database-busy", message, path))
        return None

    def _copy_index(self, path: str) -> None:
        copy = self._scratch.new_file(self.listing.stats[path].size)
        with open(os.open(self._full(path), OPEN_FLAGS), "rb") as source, copy.open("wb") as target:
            before = FileStat.of(os.fstat(source.fileno()))
            shutil.copyfileobj(source, target)
            after = FileStat.of(os.fstat(source.fileno()))
        self.change_seen |= before != self.listing.stats[path]
        if (before.size, before.mtime_ns) != (after.size, after.mtime_ns):
            self._index_moved(finding("file-unstable", "may be stored torn", path))
        self._index_copies[path] = copy
        self.listing.stats[path] = self._watched_indexes[path] = before

    def _check_indexes(self) -> None:
        """Called at the instant when a database is pinned: the indexes must still be as copied."""
        for path, file_stat in list(self._watched_indexes.items()):
            if stat_of(self._full(path)) != file_stat:
                self._index_moved(finding("index-moving", "kept changing", path))
                del self._watched_indexes[path]
                self.change_seen = True

    def _index_moved(self, problem: Finding) -> None:
        if self._attempts.number < _INDEX_ATTEMPTS:
            raise IndexMovedError
        self.listing.findings.append(problem)

    def _sidecar_name_clash(self, path: str) -> str | None:
        """Describes something that only has a sidecar's name. An image would leave it out."""
        for name in (path + end for end in SIDECARS):
            file_stat = self.listing.stats.get(name)
            if file_stat and not stat.S_ISREG(file_stat.mode):
                return f"has a link or folder, {name}, where SQLite keeps a file"
            if file_stat and name.endswith("-journal") and not is_journal(self._full(name)):
                return f"has another file, {name}, where SQLite keeps its journal"
        return None

    def _add_database(self, path: str, taken: DatabaseImage | Unusable) -> None:
        original = taken.original
        self.change_seen |= original.live or original.file_stat != self.listing.stats[path]
        if original.holder is not None:
            self._lock_holders.append(Writer(original.holder, path))
        if isinstance(taken, Unusable):
            self._keep_raw(path, taken.state)
            return
        if not (tables := self._logins.tables_to_empty(path)):
            self._add_image(path, taken)
            return
        image = WithoutLogins(taken, tables, self._scratch, self._recall)
        try:
            self._add_image(path, image)
        except LoginsStuckError as stuck:
            del self._images[path]
            self._keep_raw(path, stuck.state)
        else:
            self.listing.left_out += image.left_out()

    def _add_image(self, path: str, image: DatabaseImage) -> None:
        self._images[path], original = image, image.original
        cacheable = image.is_cacheable() and self._logins.trusts_cache(path)
        cached = self._cached_database(path, original.file_stat) if cacheable else None
        entry, state = cached or self._read_image(image)
        self.entries[path], self._databases[path] = entry, state
        # The cache stands for a check that passed, even at the last checkpoint.
        if cacheable and original.file not in self._budget.skipped:
            self._record(entry, original.file_stat)
            self.next_cache.databases[path] = state

    def _cached_database(self, path: str, file_stat: FileStat) -> _Database | None:
        """A database that passed the check before, and has not changed, is not read again."""
        entry, state = self._cached(path, file_stat), self._attempts.cache.databases.get(path)
        deep = self._run.options.deep
        if deep or not entry or entry.kind != "database" or not state or state.problem:
            return None
        self._run.meter.advance(entry.size)
        return entry, state

    def _read_image(self, image: DatabaseImage) -> _Database:
        examine = partial(self._budget.examine, image, deep=self._run.options.deep)
        examined: Future[DatabaseState] = Future()
        if isinstance(image, WithoutLogins):  # it has no bytes until it is found sound
            examined.set_result(examine())
        else:
            examined = self._pool.submit(examine)
        path, file_stat = image.original.path, image.original.file_stat
        known = known_hashes(image) if self._budget.mid_run else {}
        digest, content, size, chunks = self._digest(path, image.open(), known, database=True)
        mode = stat.S_IMODE(file_stat.mode)
        entry = Entry(path, "database", mode, file_stat.mtime_ns, size, digest, content)
        state = examined.result()  # before anything else uses the image's connections
        remember_hashes(image, chunks)
        if self._recall:
            self._recall.chunks[image] = chunks
        return entry, state

    def _keep_raw(self, path: str, state: DatabaseState) -> None:
        """Store an unusable database as a plain file, so that it can be salvaged later."""
        self._databases[path] = self.next_cache.databases[path] = state
        self._add_file(path, sniff=False)

    def _belongs_to_database(self, path: str) -> bool:
        name = sidecar_owner(path) or ""
        owner = self.entries.get(name)
        return owner.kind == "database" if owner else name in self._attempts.busy_databases

    def _digest(
        self, path: str, stream: BinaryIO, known: Mapping[int, str], *, database: bool
    ) -> Digests:
        with stream:
            if self._reader is None:
                return Digests("", "", stream.seek(0, os.SEEK_END))
            return self._reader.read_stable(path, stream, known, database=database)

    def _cached(self, path: str, file_stat: FileStat) -> Entry | None:
        entry = self._attempts.cache.lookup(path, file_stat)
        return entry if entry and (self._reader is None or self._reader.can_skip(entry)) else None

    def _record(self, entry: Entry, file_stat: FileStat) -> None:
        self.entries[entry.path] = entry
        self.next_cache.remember(entry, file_stat, self.listing.started_ns)

    def _source(self, entry: Entry) -> Path:
        if image := self._images.get(entry.path):
            return image.as_file()
        return self._index_copies.get(entry.path) or Path(self._full(entry.path))

    def location(self, path: str) -> Path:
        return Path(self._full(path))

    def _full(self, path: str) -> str:
        root, below = split_root(path)
        return f"{self.roots[root] if root else self._run.directory}/{below}"

    @contextmanager
    def _left_out_on_error(self, path: str, *, database: bool = False) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Restart rather than drop a database: perhaps only a sidecar vanished, or it is back.
            matters = database and (
                self.agent.is_session_database(path) or stat_of(self._full(path))
            )
            if matters and error.errno in _VANISHED:
                raise FileMovedError(path) from None
            self._leave_out(path, error)

    def _leave_out(self, path: str, error: OSError) -> None:
        if error.errno in _VANISHED:
            self.change_seen = True
            self.listing.left_out.append(LeftOut(path=path, reason="vanished"))
        elif error.errno in _UNREADABLE:
            self.listing.unreadable(path, error)
        else:
            raise error


def _may_hold_sessions(database: Path) -> bool:
    """Some agents are known only by their tables. Those can be read while the rows change."""
    tests = [spec.by_tables for _, spec in table.specs() if spec.by_tables]
    for _ in range(_SCHEMA_READS):
        with suppress(sqlite3.Error, UnicodeError), closing(connect_immutable(database)) as opened:
            opened.execute("PRAGMA writable_schema=ON")  # or a growing file counts as malformed
            return not table_names(opened) or any(fits(opened) for fits in tests)
    return True
