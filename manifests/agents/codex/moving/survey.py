"""Find the threads of a home, and the files that make up each, without reading their history."""

import os
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3

from manifests.agents.codex.detect import FILE_NAME, HOME, INDEX
from manifests.agents.codex.machine import settings_of
from manifests.agents.codex.rollout import (
    ARCHIVE,
    SHELF,
    Base,
    CompressionError,
    Name,
    base_of,
    decompressed_lines,
    parent_of,
)
from manifests.agents.kit.detection import UUID, matches, provider_home
from manifests.agents.kit.json_values import as_dict, as_text
from manifests.agents.kit.session_files import (
    blocks_of,
    files_below,
    listed,
    whole_lines,
)
from manifests.agents.kit.session_rows import explained
from manifests.agents.kit.transcripts import parse_entry
from manifests.base.errors import NotResumableError
from manifests.contract.transfer import Home
from manifests.contract.view import TooLargeError
from manifests.sqlite.health import column_names, table_names
from manifests.sqlite.live import read_consistently
from manifests.system.files import OPEN_FLAGS
from manifests.system.machine import relative_to

LOCKS = "thread-writer-locks"
_FILE_NAME = re.compile(FILE_NAME)
_PARENT_IN_SOURCE = re.compile(rf'"parent_thread_id":\s*"({UUID})"')
_FIRST_ORDINAL = re.compile(rb'"ordinal":\s*0[,}]')
_MAX_EXPANSION = 1000  # of a compressed rollout, beyond its first megabytes


class File(NamedTuple):
    path: str
    name: Name
    is_archived: bool

    def lines(self) -> Iterator[bytes]:
        """Whole lines, decompressed."""
        file = Path(self.path)
        if file.suffix != ".zst":
            yield from whole_lines(file)
            return
        left = 2**24 + _MAX_EXPANSION * file.lstat().st_size
        try:
            for line in decompressed_lines(blocks_of(file), self.path):
                if (left := left - len(line)) < 0:
                    raise TooLargeError(f"{file} expands to over {_MAX_EXPANSION} times its size")
                if line.endswith(b"\n"):
                    yield line
        except CompressionError:
            remedy = "Restore it from a backup."
            raise NotResumableError(f"{file} cannot be decompressed", remedy) from None

    def lines_before(self, end: int | None) -> Iterator[bytes]:
        offset = 0
        for line in self.lines():
            if end is not None and (offset := offset + len(line)) > end:
                return
            yield line

    def header(self) -> dict[str, Any]:
        """Empty if it is damaged, which the rules report."""
        with suppress(OSError, NotResumableError, TooLargeError):
            entry = parse_entry(next(self.lines(), b""), "strict") or {}
            return as_dict(entry.get("payload")) if entry.get("type") == "session_meta" else {}
        return {}

    def base(self) -> Base | None:
        """The header is 22 KB long, but its first bytes show that most rollouts have no base."""
        try:
            descriptor = os.open(self.path, OPEN_FLAGS)
        except OSError:
            return None
        try:
            start = os.read(descriptor, 160)
            if start.startswith(b"{") and _FIRST_ORDINAL.search(start):
                return None
            start += os.read(descriptor, 2**15)  # older rollouts have no ordinals
        finally:
            os.close(descriptor)
        end = start.find(b"\n")
        if start.startswith(b"{") and end > 0 and start.find(b"history_base", 0, end) < 0:
            return None
        return base_of(self.header())


class Listed(NamedTuple):
    """The columns of a thread's row that show in a list of sessions."""

    rollout_path: object
    source: object
    cwd: object
    name: object
    archived: object
    updated_at: object


class Survey:
    """A home at one moment. Its threads may grow afterwards."""

    def __init__(self, home: Home) -> None:
        self.home = home
        self.databases = _database_folder(home)
        self.index = _index_in(self.databases)
        # Codex makes a file before the row that names it, so no row is ahead of the files.
        self.rows, edges = _read_index(self.index) if self.index else ({}, {})
        self.threads: dict[str, list[File]] = {}  # the newest segment first
        self.by_key: dict[str, File] = {}
        for file in _rollouts_in(home.path):
            copies = self.threads.setdefault(file.name.thread, [])
            if not copies or copies[-1].name != file.name:
                copies.append(file)
            self.by_key.setdefault(file.name.key, file)
        self.parents: dict[str, str] = {}  # of each sub-agent; "" if it names none
        self.children: dict[str, list[str]] = {}
        for thread in {**self.threads, **self.rows}:
            if (parent := self._parent(thread, edges)) is not None:
                self.parents[thread] = parent
                self.children.setdefault(parent, []).append(thread)

    def _parent(self, thread: str, edges: dict[str, str]) -> str | None:
        if row := self.rows.get(thread):
            if "subagent" not in (source := as_text(row.source)):
                return edges.get(thread)
            if found := _PARENT_IN_SOURCE.search(source):
                return found[1]
        files = self.threads.get(thread)
        parent = parent_of(files[-1].header()) if files else None
        return parent or edges.get(thread, "" if row else parent)

    def head(self, thread: str) -> File | None:
        """The file that Codex opens: the one in the index, or else the newest segment."""
        files = self.threads.get(thread, [])
        if row := self.rows.get(thread):
            segment = Name.of(as_text(row.rollout_path)).segment
            files = [file for file in files if file.name.segment == segment]
        return next(iter(files), None)

    def family(self, session: str) -> list[str]:
        """The thread, and then its sub-agents at any depth."""
        family = [session]
        for thread in family:
            family += (child for child in self.children.get(thread, ()) if child != session)
        return family

    def files_of(self, threads: Iterable[str]) -> list[File]:
        return [file for thread in threads for file in self.threads.get(thread, ())]

    def parts(self, session: str) -> dict[File, int | None]:
        """The session's own files, with None, and other threads' with how many bytes it uses."""
        parts: dict[File, int | None] = dict.fromkeys(self.files_of(self.family(session)))
        for file in (pending := list(parts)):
            if (wanted := file.base()) and (base := self.by_key.get(wanted.key)):
                if base not in parts:
                    pending.append(base)
                if (end := parts.get(base, 0)) is not None:
                    parts[base] = max(end, wanted.offset)
        return parts

    def lines_of_bases(self, file: File) -> Iterator[bytes]:
        """The history that `file` continues, from its start."""
        chain: dict[File, int] = {}
        while (wanted := file.base()) and (base := self.by_key.get(wanted.key)):
            if base in chain:
                break
            chain[base], file = wanted.offset, base
        for base, end in reversed(chain.items()):
            yield from base.lines_before(end)

    def may_be_open(self, thread: str) -> bool:
        return (self.home.path / LOCKS / f"{thread}.lock").exists()

    def sessions(self) -> list[str]:
        threads = {*self.threads, *self.rows} - self.parents.keys()
        return [thread for thread in threads if not self.is_mere_base(thread)]

    def is_mere_base(self, thread: str) -> bool:
        files = self.threads.get(thread, ())
        return bool(files) and all(f.is_archived and f"/{SHELF}/" in f.path for f in files)

    def version(self, session: str) -> tuple[int, str]:
        """The time of its last change, and a token that also covers its bases."""
        facts, latest = [*self.rows.get(session, ())], 0
        for file, end in self.parts(session).items():
            try:
                stat = os.lstat(file.path)
            except FileNotFoundError:
                continue
            facts += (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            if end is None and file.name.thread == session:
                latest = max(latest, stat.st_mtime_ns)
        return latest, blake3(ascii(facts).encode()).hexdigest(12)


def _rollouts_in(home: Path) -> list[File]:
    """Of several copies of one rollout, that which Codex prefers comes first."""
    files = [
        File(entry.path, Name(found["id"], found["segment"] or ""), folder == ARCHIVE)
        for folder in ("sessions", ARCHIVE)
        for entry in files_below(home / folder)
        if (found := _FILE_NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False)
    ]
    files.sort(key=lambda file: (file.is_archived, file.path.endswith(".zst"), file.path))
    return sorted(files, key=lambda file: file.name.segment, reverse=True)


def _database_folder(home: Home) -> Path:
    setting = as_text((settings_of(home.path) or {}).get("sqlite_home"))
    if not setting and home.path.resolve() == provider_home(*HOME):
        setting = os.environ.get("CODEX_SQLITE_HOME", "")
    folder = home.origin / os.path.expanduser(setting)
    if home.path == home.origin:
        return folder
    # A copy may come from a stranger, so its settings cannot lead out of it.
    inside = relative_to(os.path.normpath(folder), str(home.origin))
    places = (home.path / (inside or ""), home.path, home.path / "sqlite")
    return next(filter(_index_in, places), home.path)


def _index_in(folder: Path) -> Path | None:
    names = [e.name for e in listed(folder) if matches(INDEX, e.name) and e.stat().st_size]
    return folder / max(names, key=lambda name: (len(name), name)) if names else None


def _read_index(index: Path) -> tuple[dict[str, Listed], dict[str, str]]:
    """Each thread's row, and each sub-agent's parent."""

    def select(database: sqlite3.Connection, table: str, *wanted: str) -> Iterable[Any]:
        columns = column_names(database, table) if table in table_names(database) else set()
        if not columns >= set(wanted[:2]):
            return ()
        chosen = ", ".join(name if name in columns else "NULL" for name in wanted)
        return database.execute(f"SELECT {chosen} FROM {table}")

    def read(database: sqlite3.Connection) -> tuple[dict[str, Listed], dict[str, str]]:
        rows = select(database, "threads", "id", *Listed._fields)
        edges = select(database, "thread_spawn_edges", "child_thread_id", "parent_thread_id")
        return (
            {row[0]: Listed(*row[1:]) for row in rows if as_text(row[0])},
            {child: as_text(parent) for child, parent in edges},
        )

    with explained(index):
        return read_consistently(index.resolve(), read)
