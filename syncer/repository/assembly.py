"""Assemble files from stored chunks, reusing the chunks that local files already hold."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from manifests.base.errors import ConflictError
from manifests.base.findings import Finding, finding
from manifests.base.progress import Meter
from manifests.contract.view import RunView
from manifests.model.manifest import Entry
from manifests.system.files import OPEN_FLAGS, read_fully
from syncer.format.chunk_map import ChunkMap
from syncer.format.frames import Chunk
from syncer.repository.pack_reader import PackReader


class _Local(NamedTuple):
    """A local file, and the offsets of the wanted chunks that it holds in the same places."""

    file: Path
    offsets: frozenset[int]


class Assembly:
    """Yields each file with an iterator over its bytes, which must be read to its end."""

    def __init__(self, contents: ChunkMap, reader: PackReader, meter: Meter) -> None:
        self._contents, self._reader, self._meter = contents, reader, meter
        self.damaged: dict[str, Finding] = {}

    def files(
        self, entries: Sequence[Entry], local: RunView | None = None
    ) -> Iterator[tuple[Entry, Iterator[bytes]]]:
        reusable = dict(self._reusable(entries, local)) if local and local.entries else {}
        needed = (
            chunk
            for entry in entries
            for offset, chunk in _placed(self._contents.chunks_of(entry))
            if entry.path not in reusable or offset not in reusable[entry.path].offsets
        )
        with closing(self._reader.read(needed)) as fetched:
            for entry in entries:
                yield entry, self._bytes_of(entry, fetched, reusable.get(entry.path))

    def _bytes_of(
        self, entry: Entry, fetched: Iterator[bytes | None], local: _Local | None
    ) -> Iterator[bytes]:
        chunks = self._contents.chunks_of(entry)
        # A file of one chunk has the same hash as that chunk, which the reader has checked.
        hasher = None if len(chunks) == 1 and chunks[0].blake3 == entry.blake3 else blake3()
        lost: list[Chunk] = []
        for offset, chunk in _placed(chunks):
            is_local = local is not None and offset in local.offsets
            data = _reread(local.file, offset, chunk) if local and is_local else next(fetched)
            self._meter.advance(chunk.size)
            if data is None:
                lost.append(chunk)
            elif not lost:
                if hasher:
                    hasher.update(data)
                yield data
        if lost:
            state = self._reader.damaged.get(lost[0].pack, "damaged")
            message = f"has bytes in pack {lost[0].pack}, which is {state}"
            self.damaged[entry.path] = finding("stored-bytes-damaged", message, entry.path)
        elif hasher and hasher.hexdigest() != entry.blake3:
            message = "does not match its hash, although each of its chunks does"
            self.damaged[entry.path] = finding("stored-bytes-damaged", message, entry.path)

    def _reusable(self, entries: Iterable[Entry], local: RunView) -> Iterator[tuple[str, _Local]]:
        by_hash: Mapping[str, Entry] = {e.blake3: e for e in local.entries.values() if e.size}
        for entry in entries:
            chunks = self._contents.chunks_of(entry)
            if twin := by_hash.get(entry.blake3):
                yield entry.path, _Local(local.source(twin), frozenset(dict(_placed(chunks))))
            elif len(chunks) > 1 and local.has_file(entry.path):
                file = local.source(local.entries[entry.path])
                yield entry.path, _Local(file, frozenset(_matching(file, chunks)))


def _placed(chunks: Iterable[Chunk]) -> Iterator[tuple[int, Chunk]]:
    """Each chunk after its offset in the file."""
    offset = 0
    for chunk in chunks:
        yield offset, chunk
        offset += chunk.size


def _matching(file: Path, chunks: Sequence[Chunk]) -> Iterator[int]:
    with suppress(OSError), open(os.open(file, OPEN_FLAGS), "rb", buffering=0) as opened:
        for offset, chunk in _placed(chunks):
            data = read_fully(opened.fileno(), chunk.size, offset)
            if blake3(data).hexdigest() == chunk.blake3:
                yield offset


def _reread(file: Path, offset: int, chunk: Chunk) -> bytes:
    with suppress(FileNotFoundError), open(os.open(file, OPEN_FLAGS), "rb", buffering=0) as opened:
        data = read_fully(opened.fileno(), chunk.size, offset)
        if blake3(data).hexdigest() == chunk.blake3:
            return data
    raise ConflictError(
        f"{file} changed during the pull", "Stop whatever writes it, and pull again."
    )
