"""A run as its rules see it: exactly the bytes that a manifest describes."""

import json
import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from blake3 import blake3

from manifests.base.findings import Finding
from manifests.contract.check_budget import CheckBudget
from manifests.contract.folds import Folds, Recall, RememberedFolds
from manifests.contract.readings import Readings
from manifests.model.manifest import DatabaseState, Entry, LeftOut
from manifests.model.paths import split_root, without_litter
from manifests.sqlite.health import check_indexes, connect_immutable
from manifests.sqlite.image import DatabaseImage
from manifests.system.files import OPEN_FLAGS
from manifests.system.machine import PathMap, relative_to
from manifests.system.processes import Writer, writers_under

MAX_DOCUMENT_SIZE = 256 * 2**20
_MAX_CONNECTIONS = 16  # a run may have more databases than a process may have open files
_QUERY_SECONDS = 300  # a pulled database can define a view whose query never ends


class FileMovedError(Exception):
    """A file changed after it was captured, so the capture must start again."""


class OtherStartError(Exception):
    """A file does not begin with the bytes that an earlier version of it had."""


class TooLargeError(Exception):
    """A JSON document or line is too large to load into memory."""


@dataclass
class RunView:
    """`directory` is where the run is, or will be; `source` finds an entry's bytes now.

    `path_map` turns the paths that the agent recorded into those of `directory`'s machine.
    """

    directory: Path
    entries: dict[str, Entry]
    source: Callable[[Entry], Path]
    path_map: PathMap = field(default_factory=PathMap)
    roots: dict[str, Path] = field(default_factory=dict)
    databases: dict[str, DatabaseState] = field(default_factory=dict)
    left_out: list[LeftOut] = field(default_factory=list)
    lock_holders: list[Writer] = field(default_factory=list)
    change_seen: bool = False
    on_disk: bool = True  # False for a snapshot that is not in `directory`
    images: Mapping[str, DatabaseImage] = field(default_factory=dict)  # these override `source`
    readings: Readings = field(default_factory=Readings)
    recall: Recall | None = None  # only for a checkpoint in mid-run
    budget: CheckBudget = field(default_factory=CheckBudget)
    _writers: list[Writer] | None = None
    _connections: dict[str, sqlite3.Connection] = field(default_factory=dict)

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    @property
    def writers(self) -> list[Writer]:
        if self.on_disk and self._writers is None:
            ignored = [left.path for left in self.left_out]
            self._writers = self.lock_holders + [
                writer
                for writer in writers_under(self.directory)
                if all(relative_to(writer.path, path) is None for path in ignored)
            ]
        return self._writers or []

    def look_again(self) -> None:
        self._writers = None

    @property
    def live(self) -> bool:
        """Whether a process holds a lock or has a file open to write, or a file just changed."""
        return self.change_seen or bool(self.lock_holders) or bool(self.writers)

    def without_litter(self) -> "RunView":
        """The view that rules get. It shares this one's connections."""
        entries = without_litter(self.entries)
        return self if len(entries) == len(self.entries) else replace(self, entries=entries)

    def has_file(self, path: str) -> bool:
        return path in self.entries and self.entries[path].has_bytes

    def has_folder(self, path: str) -> bool:
        return path in self.entries and self.entries[path].kind == "directory"

    def files(self, pattern: str) -> list[str]:
        """The files whose whole path matches a regular expression."""
        matching = filter(re.compile(pattern, re.DOTALL).fullmatch, self.entries)
        return [path for path in matching if self.entries[path].has_bytes]

    def location(self, path: str) -> Path:
        """Where `path` is, or will be, on this machine."""
        root, below = split_root(path)
        return (self.roots[root] if root else self.directory) / below

    def folder_name(self, path: str) -> str:
        """The name of the folder that a file is in, or will be in."""
        folder = path.rpartition("/")[0].rpartition("/")[2]
        return folder or self.location(path).parent.name

    def inside(self, recorded: str) -> str | None:
        """An absolute path that the agent recorded, relative to the run; None if it is outside."""
        path = os.path.normpath(self.path_map(recorded))
        found = relative_to(path, str(self.directory))
        if found is None and os.path.isabs(path) and "\0" not in path:
            return relative_to(os.path.realpath(path), str(self.directory))
        return found

    def lines(self, path: str, *, after: tuple[int, str] = (0, "")) -> Iterator[bytes]:
        """Read these to the end, because only then is the hash checked for a change.

        `after` is the size and hash of a start to skip. Raises OtherStartError if it is not there.
        """
        for line in self._read(path, whole_lines=True, after=after):
            if len(line) > MAX_DOCUMENT_SIZE:
                raise TooLargeError(f"a line of {path} is over {MAX_DOCUMENT_SIZE:,} bytes")
            yield line

    def blocks(self, path: str) -> Iterator[bytes]:
        return self._read(path, whole_lines=False)

    def open(self, path: str) -> BinaryIO:
        """A seekable stream. Unlike `blocks`, it is not checked against the entry's hash."""
        try:
            if image := self.images.get(path):
                return image.open()
            return open(os.open(self.source(self.entries[path]), OPEN_FLAGS), "rb")
        except FileNotFoundError:
            raise FileMovedError(path) from None

    def head(self, path: str, size: int) -> bytes:
        """The file's first bytes, not checked against its hash."""
        with self.open(path) as file:
            return file.read(size)

    def read(self, path: str) -> bytes:
        if self.entries[path].size > MAX_DOCUMENT_SIZE:
            raise TooLargeError(f"{path} is over {MAX_DOCUMENT_SIZE:,} bytes")
        return b"".join(self.blocks(path))

    def json(self, path: str) -> Any:
        """Strict UTF-8 without a BOM, as the agents read it. Raises ValueError."""
        return parse_json(self.read(path))

    def database(self, path: str) -> sqlite3.Connection | None:
        """None if the database is absent or corrupt, which `judge_bytes` reports for any agent."""
        if not self.has_file(path) or self.entries[path].kind != "database":
            return None
        problem = self.databases[path].problem if path in self.databases else None
        if problem is not None and problem.code == "database-corrupt":
            return None
        if (connection := self._connections.pop(path, None)) is None:
            if len(self._connections) >= _MAX_CONNECTIONS:  # close the least recently used
                self._connections.pop(next(iter(self._connections))).close()
            image, entry = self.images.get(path), self.entries[path]
            connection = image.connect() if image else connect_immutable(self.source(entry))
        self._connections[path] = connection
        deadline = time.monotonic() + _QUERY_SECONDS
        connection.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
        return connection

    def folds(self, path: str) -> Folds:
        """For reading the histories in `database(path)`."""
        image = self.images.get(path)
        return RememberedFolds(self.recall, image) if self.recall and image else Folds()

    def check_indexes(self, database: sqlite3.Connection, path: str) -> Finding | None:
        """Compare the indexes of `database(path)` with their tables, as the budget allows."""
        check, image = partial(check_indexes, database, path), self.images.get(path)
        return self.budget.run(image, "indexes", check) if image else check()

    def databases_with(
        self, has_tables: Callable[[sqlite3.Connection], bool]
    ) -> Iterator[tuple[str, sqlite3.Connection]]:
        """Use each before taking the next: only a few connections stay open."""
        for path in sorted(self.databases):
            if (database := self.database(path)) is not None and has_tables(database):
                yield path, database

    def _read(
        self, path: str, *, whole_lines: bool, after: tuple[int, str] = (0, "")
    ) -> Iterator[bytes]:
        entry, hasher, (skipped, digest) = self.entries[path], blake3(), after
        with self.open(path) as file:
            left = min(skipped, entry.size)
            while left and (data := file.read(min(left, 2**20))):
                left -= len(data)
                hasher.update(data)
            if skipped and hasher.hexdigest() != digest:
                raise OtherStartError(path)
            take, most = (
                (file.readline, MAX_DOCUMENT_SIZE + 1) if whole_lines else (file.read, 2**20)
            )
            left = entry.size - skipped
            while left and (data := take(min(left, most))):
                left -= len(data)
                hasher.update(data)
                yield data
        if left or (entry.blake3 and entry.blake3 != hasher.hexdigest()):
            raise FileMovedError(path)


def parse_json(data: bytes | str) -> Any:
    """Raises ValueError, with a reason that quotes none of the content."""
    try:
        return json.loads(data.decode() if isinstance(data, bytes) else data)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
