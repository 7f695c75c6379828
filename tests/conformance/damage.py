"""Damaged copies of a run, made from its own files with no knowledge of runsync's rules."""

import random
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path

SAMPLE_OF_ALIKE_FILES = 2
_GARBLED_BYTES = 24
_CUT_TAIL_BYTES = 100
_SQLITE_HEADER = b"SQLite format 3\0"
_SIDECARS = ("-wal", "-shm", "-journal")


@dataclass(frozen=True)
class Damage:
    # removed, emptied, cut, garbled, line-dropped, wal-dropped, older, table-emptied, row-dropped
    kind: str
    path: str  # From the machine's root.
    changes: Callable  # Returns {path: its new Entry, or None to remove it}.
    detail: str = ""  # Which line, table, `table/rowid`, part of the file, or older moment.
    lost: bytes = b""  # The dropped line, or the dropped row's values with tabs between.
    later: tuple[bytes, ...] = ()  # The lines or rows that followed it.

    @property
    def is_last(self):
        return not self.later

    @property
    def id(self):
        return ":".join(filter(None, (self.kind, self.path, self.detail)))

    def applied_to(self, tree):
        return {path: entry for path, entry in (tree | self.changes()).items() if entry}


SOUND = Damage("sound", "", dict)


def generate(tree, older_trees, folders, *, alike=(), transcript_tables=()):
    """Every damage to the files below `folders`, ordered so that any first part has each kind."""

    def inside(files):
        prefixes = tuple(f"{folder}/" for folder in folders)
        return [path for path in files if files[path].is_file and path.startswith(prefixes)]

    passed_over = _not_sampled(inside(tree), alike)
    found = []
    for path in inside(tree):
        if path not in passed_over:
            found += _to_bytes(tree, path)
            found += _to_lines(tree, path)
            found += _to_database(tree, path, transcript_tables)
    seen = {(path, entry.content) for path, entry in tree.items()}
    for moment, older in enumerate(older_trees, 1):
        for path in inside(older):
            entry = older[path]
            if (path, entry.content) not in seen and path not in passed_over:
                seen.add((path, entry.content))
                found.append(Damage("older", path, {path: entry}.copy, str(moment)))
    by_kind = {}
    for damage in sorted(found, key=lambda damage: random.Random(damage.id).random()):
        by_kind.setdefault(damage.kind, []).append(damage)
    return interleaved(by_kind.values())


def _not_sampled(paths, alike):
    passed_over = set()
    for glob in alike:
        group = [path for path in paths if fnmatchcase(path, glob)]
        random.Random(glob).shuffle(group)
        passed_over.update(group[SAMPLE_OF_ALIKE_FILES:])
    return passed_over


def interleaved(groups):
    return list(filter(None, chain.from_iterable(zip_longest(*groups))))


def _with_content(tree, path, make):
    # The time is kept, as by a bad disk, so that it neither hints at damage nor reorders sessions.
    return lambda: {path: replace(tree[path], content=make())}


def _to_bytes(tree, path):
    content = tree[path].content
    yield Damage("removed", path, {path: None}.copy)
    if content:
        yield Damage("emptied", path, _with_content(tree, path, bytes))
    if len(content) < 2:
        return
    yield Damage("cut", path, _with_content(tree, path, lambda: content[: len(content) // 2]))
    is_database = content.startswith(_SQLITE_HEADER)
    if is_database:
        without_tail = _with_content(tree, path, lambda: content[:-_CUT_TAIL_BYTES])
        yield Damage("cut", path, without_tail, "tail")
    for percent in (25, 50, 90) if is_database or path.endswith("-wal") else (50,):
        garbled = _with_content(tree, path, partial(_garbled, content, percent))
        yield Damage("garbled", path, garbled, f"{percent}%")


def _garbled(content, percent):
    # Most of a small database is zeros that nothing reads, so only the other bytes are counted.
    used = [at for at, byte in enumerate(content) if byte] or [0]
    start = used[len(used) * percent // 100]
    noise = random.Random(percent).randbytes(min(_GARBLED_BYTES, len(content) - start))
    return content[:start] + noise + content[start + len(noise) :]


def _to_lines(tree, path):
    lines = tree[path].content.splitlines(keepends=True)
    if not path.endswith((".jsonl", ".ndjson")) or len(lines) < 2:
        return
    for at, line in enumerate(lines):
        if lines[at + 1 : at + 2] != [line]:
            rest = _with_content(tree, path, partial(b"".join, lines[:at] + lines[at + 1 :]))
            yield Damage("line-dropped", path, rest, str(at + 1), line, tuple(lines[at + 1 :]))


def _to_database(tree, path, transcript_tables):
    if not tree[path].content.startswith(_SQLITE_HEADER):
        return
    if f"{path}-wal" in tree and f"{path}-shm" in tree:
        yield Damage("wal-dropped", path, dict.fromkeys([f"{path}-wal", f"{path}-shm"]).copy)
    # A virtual table has no pages of its own; its rows are in ordinary tables.
    listing = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
    with tempfile.TemporaryDirectory() as folder, _opened(tree, path, folder) as database:
        for (table,) in database.execute(listing).fetchall():
            if not database.execute(f'SELECT 1 FROM "{table}"').fetchone():
                continue
            delete = f'DELETE FROM "{table}"'
            yield Damage("table-emptied", path, partial(_after, tree, path, delete), table)
            if table not in transcript_tables:
                continue
            rows = database.execute(f'SELECT rowid, * FROM "{table}" ORDER BY rowid').fetchall()
            texts = tuple(b"\t".join(map(_as_bytes, values)) for _, *values in rows)
            for at, (rowid, *_) in enumerate(rows):
                without = partial(_after, tree, path, f"{delete} WHERE rowid = {rowid}")
                detail = f"{table}/{rowid}"
                yield Damage("row-dropped", path, without, detail, texts[at], texts[at + 1 :])


def _as_bytes(value):
    return value if isinstance(value, bytes) else str(value).encode()


def _opened(tree, path, folder):
    for suffix in ("", *_SIDECARS):
        if entry := tree.get(path + suffix):
            Path(folder, f"copy{suffix}").write_bytes(entry.content)
    database = sqlite3.connect(Path(folder, "copy"), isolation_level=None)
    database.execute("PRAGMA synchronous = OFF")
    return closing(database)


def _after(tree, path, statement):
    with tempfile.TemporaryDirectory() as folder:
        with _opened(tree, path, folder) as database:
            database.execute(statement)
        changed = replace(tree[path], content=Path(folder, "copy").read_bytes())
    return {path: changed} | dict.fromkeys(path + suffix for suffix in _SIDECARS)
