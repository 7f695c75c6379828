"""A manifest as it is stored: in pieces, so that a small change makes a small push.

The root holds the header and locates two streams of JSON lines: the entries, and the
locations of their chunks. The hash of a row decides whether a line ends after it, so inserting a
row changes only one line, and the others are not uploaded again.
"""

import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Annotated, NamedTuple, TypeVar

from blake3 import blake3
from pydantic import FailFast, Field, TypeAdapter

from manifests.base.documents import Model, StoredDict, StoredList
from manifests.base.errors import NotResumableError, UsageError
from manifests.base.findings import finding
from manifests.model.encoding import (
    check_header,
    entries_from_json,
    entries_to_json,
    parse,
    unreadable_manifest,
    within_bounds,
)
from manifests.model.manifest import CHUNK_SIZE, Entry, Header, Manifest
from manifests.model.paths import first_bad_name, first_unsafe, split_root
from manifests.system.scan import exclusion
from syncer.format.chunk_map import ChunkMap
from syncer.format.frames import Chunk, Digest, PackInfo, PackName
from syncer.format.records import Snapshot

MAX_ENTRIES = 2_000_000
MAX_CHUNKS = 8_000_000
MAX_ROOT_SIZE = 32 * 2**20
MAX_STREAM_SIZE = 2**30
MAX_LINE_SIZE = 16 * 2**20

_USUAL_LINE, _SHORTEST_USUAL_LINE, _LONGEST_LINE = 256, 16, 1024
_EMPTY = blake3().hexdigest()

Row = TypeVar("Row")
Count = Annotated[int, Field(ge=0, le=MAX_CHUNKS)]


class Root(Model):
    """`files` gives each multi-chunk file's first row and row count in the `chunks` stream."""

    header: Header
    entries: StoredList[Chunk]
    chunks: StoredList[Chunk]
    files: StoredDict[Digest, tuple[Count, Count]]
    packs: StoredDict[PackName, PackInfo]


class DamagedSnapshotError(NotResumableError):
    """The snapshot's stored bytes are missing or wrong, or its manifest is not a valid one."""


class Index(NamedTuple):
    """A snapshot without its entries, which is all that push, prune and scrub need to read."""

    snapshot: Snapshot
    root: Root
    contents: ChunkMap

    @property
    def own_chunks(self) -> list[Chunk]:
        """The chunks that hold the manifest itself."""
        return [*self.snapshot.root, *self.root.entries, *self.root.chunks]


@cache
def chunk_list() -> TypeAdapter[list[Chunk]]:
    return TypeAdapter(Annotated[list[Chunk], FailFast()])


def write_manifest(
    manifest: Manifest,
    contents: ChunkMap,
    add_chunks: Callable[[list[tuple[str, bytes]]], None],
    keep: Callable[[bytes], None],
) -> tuple[list[Chunk], Root, set[str]]:
    """Returns the root's chunks, the root, and all packs that the snapshot uses.

    `keep` is given the root and the chunk stream, which is what `read_index` needs.
    """
    entries = manifest.entries.values()
    rows, files = _rows(contents, entries)
    if len(entries) > MAX_ENTRIES or _chunks_to_write(contents, entries) > MAX_CHUNKS:
        raise _too_large(f"over {MAX_ENTRIES:,} paths or {MAX_CHUNKS:,} chunks")
    if bad := first_bad_name(manifest.entries):
        raise UsageError(
            f"{bad[0][:200]} {bad[1]}, so it could not be pulled", "Leave it out with --exclude."
        )

    def store(lines: Iterable[bytes], *, kept: bool) -> list[Chunk]:
        pieces = pieces_of(lines)
        add_chunks(pieces)
        if kept:
            for _, piece in pieces:
                keep(piece)
        return [contents.chunks[digest] for digest, _ in pieces]

    entry_lines = _lines(entries, lambda entry: zlib.crc32(os.fsencode(entry.path)), _USUAL_LINE)
    chunk_lines = _lines(rows, lambda chunk: int(chunk.blake3[:4], 16), _chunks_per_line(manifest))
    entry_stream = store(
        (text for line in entry_lines for text in _encode_entries(line)), kept=False
    )
    chunk_stream = store(map(chunk_line, chunk_lines), kept=True)
    used = {chunk.pack for chunks in (rows, entry_stream, chunk_stream) for chunk in chunks}
    root = Root.model_construct(
        header=manifest.header,
        entries=entry_stream,
        chunks=chunk_stream,
        files=files,
        packs={pack: contents.packs[pack] for pack in sorted(used) if pack in contents.packs},
    )
    document = root.model_dump_json().encode()
    if len(document) > MAX_ROOT_SIZE:
        raise _too_large(f"a manifest root of over {MAX_ROOT_SIZE:,} bytes")
    try:
        within_bounds(document)
        check_header(manifest.header)
    except ValueError as error:
        raise unreadable_manifest(error) from None
    root_chunks = store([document], kept=True)
    return root_chunks, root, used | {chunk.pack for chunk in root_chunks}


def chunk_line(rows: list[Chunk]) -> bytes:
    return chunk_list().dump_json(rows) + b"\n"


def pieces_of(lines: Iterable[bytes]) -> list[tuple[str, bytes]]:
    """The chunks that hold a stream, with their hashes. Each line starts a new one."""
    pieces = [
        (blake3(piece).hexdigest(), piece)
        for line in lines
        for piece in (line[at : at + CHUNK_SIZE] for at in range(0, len(line), CHUNK_SIZE))
    ]
    if sum(len(piece) for _, piece in pieces) > MAX_STREAM_SIZE:
        raise _too_large(f"a manifest of over {MAX_STREAM_SIZE:,} bytes")
    return pieces


Fetch = Callable[[Sequence[Chunk]], Iterable[bytes | None]]
ParseLine = Callable[[bytes], list[Chunk]]


def read_root(snapshot: Snapshot, fetch: Fetch) -> Root:
    with _reported_as_damage(snapshot):
        document = b"".join(_pieces(snapshot.root, fetch, MAX_ROOT_SIZE))
        root = parse(Root, document)
        check_header(root.header)
    return root


def packs_of(snapshot: Snapshot, root: Root) -> dict[str, PackInfo]:
    return {**root.packs, **snapshot.packs}


def parse_chunk_line(line: bytes) -> list[Chunk]:
    return _non_empty(chunk_list().validate_json(within_bounds(line)))


def read_rows(
    snapshot: Snapshot,
    stream: Sequence[Chunk],
    fetch: Fetch,
    parse_line: ParseLine = parse_chunk_line,
) -> list[Chunk]:
    """`stream` is the snapshot's chunk stream, or some whole lines of it."""
    rows: list[Chunk] = []
    with _reported_as_damage(snapshot):
        for line in _stream_lines(stream, fetch):
            rows += parse_line(line)
            if len(rows) > MAX_CHUNKS:
                raise ValueError(f"it has over {MAX_CHUNKS:,} chunks")
    return rows


def read_index(
    snapshot: Snapshot,
    fetch: Fetch,
    root: Root | None = None,
    parse_line: ParseLine = parse_chunk_line,
) -> Index:
    root = root or read_root(snapshot, fetch)
    rows = read_rows(snapshot, root.chunks, fetch, parse_line)
    with _reported_as_damage(snapshot):
        if sum(count for _, count in root.files.values()) > len(rows):
            raise ValueError("its files have more chunks than it lists")
        own = (*snapshot.root, *root.entries, *root.chunks)
        contents = ChunkMap(
            chunks={chunk.blake3: chunk for chunks in (own, rows) for chunk in chunks},
            files={d: [c.blake3 for c in rows[at : at + n]] for d, (at, n) in root.files.items()},
            packs=packs_of(snapshot, root),
        )
        if not {chunk.pack for chunk in contents.chunks.values()} <= contents.packs.keys():
            raise ValueError("it uses a pack that it does not list")
    return Index(snapshot, root, contents)


def read_entries(snapshot: Snapshot, root: Root, fetch: Fetch) -> Manifest:
    """Read the manifest's entries, and check that every path is safe to write."""
    entries: dict[str, Entry] = {}
    with _reported_as_damage(snapshot):
        for line in _stream_lines(root.entries, fetch):
            for entry in _non_empty(entries_from_json(line)):
                if entries.setdefault(entry.path, entry) is not entry:
                    raise ValueError(f"it lists {entry.path[:200]} twice")
            if len(entries) > MAX_ENTRIES:
                raise ValueError(f"it has over {MAX_ENTRIES:,} paths")
        if unsafe := first_unsafe(entries):
            raise ValueError(f"{unsafe[0][:200]} {unsafe[1]}")
        if strange := {split_root(path)[0] for path in entries} - {"", *root.header.roots}:
            raise ValueError(f"it does not declare the attached root {min(strange)}")
        _check_excludes(root.header)
    return Manifest(root.header, entries)


def read_manifest(snapshot: Snapshot, fetch: Fetch) -> tuple[Manifest, Index]:
    root = read_root(snapshot, fetch)
    manifest, index = read_entries(snapshot, root, fetch), read_index(snapshot, fetch, root)
    with _reported_as_damage(snapshot):
        _check_sizes(snapshot, manifest, index.contents)
    return manifest, index


def _check_sizes(snapshot: Snapshot, manifest: Manifest, contents: ChunkMap) -> None:
    entries, chunks = manifest.entries.values(), contents.chunks
    if _chunks_to_write(contents, entries) > MAX_CHUNKS:
        raise ValueError(f"its files have over {MAX_CHUNKS:,} chunks")
    sizes = {file: sum(chunks[d].size for d in parts) for file, parts in contents.files.items()}
    for entry in entries:
        if not entry.has_bytes:
            continue
        size = 0 if entry.blake3 == _EMPTY else sizes.get(entry.blake3)
        if size is None and entry.blake3 in chunks:
            size = chunks[entry.blake3].size
        if size != entry.size or (not size and entry.blake3 != _EMPTY):
            raise ValueError(f"the chunks of {entry.path} do not add up")
    # This check guarantees that the size that `ls` shows is what a pull writes.
    if (snapshot.files, snapshot.size) != (manifest.files, manifest.size):
        raise ValueError("its size or count of files is not the one in its record")


def _chunks_to_write(contents: ChunkMap, entries: Iterable[Entry]) -> int:
    """Count every use of a chunk: many paths can share a file, and a file can repeat a chunk."""
    files = contents.files
    return sum(len(files[e.blake3]) if e.blake3 in files else 1 for e in entries if e.size)


def _check_excludes(header: Header) -> None:
    try:
        exclusion(header.excludes)
    except UsageError:
        raise ValueError("it has an exclude pattern that is not valid") from None


def _non_empty(rows: list[Row]) -> list[Row]:
    """Reject an empty line, so that the limit on rows also limits the number of lines."""
    if not rows:
        raise ValueError("it has an empty line")
    return rows


def _encode_entries(entries: list[Entry]) -> Iterator[bytes]:
    """Encode the entries as one line, or as several if one would exceed the readers' limit."""
    if len(line := entries_to_json(entries)) <= MAX_LINE_SIZE or len(entries) == 1:
        yield line + b"\n"
    else:
        yield from _encode_entries(entries[: len(entries) // 2])
        yield from _encode_entries(entries[len(entries) // 2 :])


def _rows(
    contents: ChunkMap, entries: Iterable[Entry]
) -> tuple[list[Chunk], dict[str, tuple[int, int]]]:
    rows: list[Chunk] = []
    files: dict[str, tuple[int, int]] = {}
    for digest in dict.fromkeys(entry.blake3 for entry in entries if entry.size):
        if digest in contents.files:
            files[digest] = (len(rows), len(contents.files[digest]))
            rows += [contents.chunks[chunk] for chunk in contents.files[digest]]
        else:
            rows.append(contents.chunks[digest])
    return rows, files


def _chunks_per_line(manifest: Manifest) -> int:
    """A push sends each changed line, and a row of the root for every line. The square root
    balances the two. It is rounded to a power of two, because a new length changes every line.
    """
    rows = manifest.files + manifest.size // CHUNK_SIZE
    return min(max(1 << math.isqrt(rows // 16).bit_length(), _SHORTEST_USUAL_LINE), _USUAL_LINE)


def _lines(
    rows: Iterable[Row], fingerprint: Callable[[Row], int], usual: int
) -> Iterator[list[Row]]:
    line: list[Row] = []
    for row in rows:
        line.append(row)
        if fingerprint(row) % usual == 0 or len(line) == _LONGEST_LINE:
            yield line
            line = []
    if line:
        yield line


def _pieces(chunks: Sequence[Chunk], fetch: Fetch, limit: int) -> Iterator[bytes]:
    if sum(chunk.size for chunk in chunks) > limit:
        raise ValueError(f"it is over {limit:,} bytes")
    for chunk, piece in zip(chunks, fetch(chunks), strict=True):
        if piece is None:
            raise ValueError(f"pack {chunk.pack} is missing or damaged")
        yield piece


def _stream_lines(chunks: Sequence[Chunk], fetch: Fetch) -> Iterator[bytes]:
    line = bytearray()
    for piece in _pieces(chunks, fetch, MAX_STREAM_SIZE):
        for number, part in enumerate(piece.split(b"\n")):
            if number:
                yield bytes(line)
                line.clear()
            line += part
            if len(line) > MAX_LINE_SIZE:
                raise ValueError(f"it has a line of over {MAX_LINE_SIZE:,} bytes")
    if line:
        raise ValueError("it ends in the middle of a line")


@contextmanager
def _reported_as_damage(snapshot: Snapshot) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        reason = "it is malformed" if hasattr(error, "errors") else str(error)
        message = f"the manifest, and so every file, is unusable: {reason}"
        raise DamagedSnapshotError(
            f"The manifest of snapshot {snapshot.number} is unusable: {reason}",
            "Pull an earlier snapshot with --fallback. To repair it, scrub, then push a good copy.",
            [finding("stored-bytes-damaged", message)],
        ) from None


def _too_large(what: str) -> UsageError:
    return UsageError(f"The run is too large: {what}", "Leave some of it out with --exclude.")
