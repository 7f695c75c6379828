"""The sink of a push: it passes on only what the parent snapshot lacks of each block."""

import threading
from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from blake3 import blake3

from manifests.capture.reading import Origin, Piece
from manifests.model.manifest import CHUNK_SIZE, Entry
from syncer.format.chunk_map import ChunkMap
from syncer.format.frames import Chunk
from syncer.push.splice import (
    Placed,
    block_starts,
    slice_hashes,
    spliced,
    unchanged_chunks,
    unchanged_ranges,
    worth_keeping,
)
from syncer.repository.pack_writer import PackWriter
from syncer.tracking.part_hashes import PartHashes

# Every push sends the manifest's root, which lists each file of several chunks.
_MOST_FILES_IN_ROOT = 1000


class _OldBlock(NamedTuple):
    digest: str  # empty if it is not known
    chunks: Sequence[str]


class _OldFile(NamedTuple):
    chunks: Sequence[str] = ()
    starts: Sequence[int] = ()  # of each block in `chunks`, and of what would follow the last
    digests: Sequence[bytes] = ()  # of the blocks, if they are known

    def block(self, number: int) -> _OldBlock:
        if number + 1 >= len(self.starts):
            return _OldBlock("", ())
        chunks = self.chunks[self.starts[number] : self.starts[number + 1]]
        if len(chunks) == 1:
            return _OldBlock(chunks[0], chunks)
        return _OldBlock(self.digests[number].hex() if self.digests else "", chunks)


class ChangeSink:
    """`before` has the files as they were last pushed or pulled. It only suggests what to compare:
    whatever is reused was found equal by its hash.
    """

    def __init__(
        self, writer: PackWriter, parent: ChunkMap, before: Mapping[str, Entry], parts: PartHashes
    ) -> None:
        self._writer, self._contents = writer, writer.contents
        self._parent, self._before, self._parts = parent, before, parts
        self._lock = threading.Lock()
        self._old_files: dict[str, _OldFile] = {}
        self._split_files: list[tuple[int, str]] | None = None
        self._split_blocks: dict[str, Sequence[str]] = {}  # the chunks of each, by its hash

    def has_file(self, digest: str) -> bool:
        return self._contents.has_file(digest)

    def add_file(self, digest: str, blocks: Sequence[str]) -> None:
        chunks = [chunk for block in blocks for chunk in self._split_blocks.get(block, (block,))]
        self._contents.set_file(digest, chunks)
        if len(blocks) > 1 and blocks[0] in self._parts:
            self._parts.add(digest, [bytes.fromhex(block) for block in blocks])

    def add_chunks(self, chunks: Sequence[Piece], origin: Origin | None = None) -> None:
        if origin and (origin.size > CHUNK_SIZE or len(self._contents.files) < _MOST_FILES_IN_ROOT):
            chunks = [
                piece
                for number, (digest, data) in enumerate(chunks, origin.offset // CHUNK_SIZE)
                for piece in self._new_pieces(digest, memoryview(data), origin, number)
            ]
        if chunks:
            self._writer.add_chunks(chunks)

    def _new_pieces(
        self, digest: str, block: memoryview, origin: Origin, number: int
    ) -> list[Piece]:
        if origin.is_database and origin.size > CHUNK_SIZE and digest not in self._parts:
            self._parts.add(digest, slice_hashes(block))
        if digest in self._contents.chunks:
            return []
        old = self._old_file(origin).block(number)
        if old.digest == digest and all(chunk in self._contents.chunks for chunk in old.chunks):
            self._split_blocks[digest] = old.chunks
            return []
        if not (kept := self._kept(digest, block, old)):
            return [(digest, block)]
        digests: list[str] = []
        new: list[Piece] = []
        for part in spliced(block, kept):
            if isinstance(part, Chunk):
                self._contents.chunks.setdefault(part.blake3, part)
                digests.append(part.blake3)
            else:
                digests.append(blake3(part).hexdigest())
                new.append((digests[-1], part))
        self._split_blocks[digest] = digests
        return new

    def _kept(self, digest: str, block: memoryview, old: _OldBlock) -> list[Placed]:
        known = self._contents.chunks  # it lacks the chunks of packs that are known to be lost
        offsets = [0, *accumulate(self._parent.chunks[chunk].size for chunk in old.chunks)]
        stored = [(at, known[d]) for at, d in zip(offsets, old.chunks, strict=False) if d in known]
        if old.digest == digest:
            return stored
        if (old_slices := self._parts.get(old.digest)) and (slices := self._parts.get(digest)):
            kept = unchanged_ranges(block, stored, slices, old_slices)
        elif len(old.chunks) == 1 and offsets[-1] == len(block):
            return []
        else:
            kept = unchanged_chunks(block, stored)
        is_same = sum(chunk.size for _, chunk in kept) == len(block)
        return kept if is_same else worth_keeping(kept, len(block))

    def _old_file(self, origin: Origin) -> _OldFile:
        with self._lock:
            if origin.path not in self._old_files:
                self._old_files[origin.path] = self._layout(self._older_version(origin))
            return self._old_files[origin.path]

    def _older_version(self, origin: Origin) -> str | None:
        """A file that was renamed, or that a pull adapted, is recognised by its size."""
        parent = self._parent
        if (entry := self._before.get(origin.path)) and parent.has_file(entry.blake3):
            return entry.blake3
        if self._split_files is None:
            self._split_files = _split_files(parent)
        place = bisect(self._split_files, (origin.size, ""))
        near = self._split_files[max(place - 1, 0) : place + 1]
        return min(near, key=lambda file: abs(file[0] - origin.size))[1] if near else None

    def _layout(self, file: str | None) -> _OldFile:
        if file is None:
            return _OldFile()
        chunks, digests = self._parent.files.get(file, (file,)), self._parts.get(file)
        starts = block_starts([self._parent.chunks[chunk].size for chunk in chunks])
        return _OldFile(chunks, starts, digests if len(digests) + 1 == len(starts) else ())


def _split_files(contents: ChunkMap) -> list[tuple[int, str]]:
    """The size and hash of each file with a block of several chunks, in order."""
    files = []
    for digest, chunks in contents.files.items():
        size = sum(contents.chunks[chunk].size for chunk in chunks)
        if (len(chunks) - 1) * CHUNK_SIZE >= size:
            files.append((size, digest))
    return sorted(files)
