"""Which chunks a set of snapshots uses, pack by pack, in little memory."""

import struct
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from manifests.base.workers import in_order
from manifests.model.manifest import CHUNK_SIZE
from syncer.copy.pieces import LEAST_ROOM, Pieces
from syncer.format.frames import Chunk, PackInfo
from syncer.format.records import Snapshot
from syncer.format.stored_manifest import (
    DamagedSnapshotError,
    Root,
    packs_of,
    read_root,
    read_rows,
)
from syncer.repository.repository import Repository

REQUESTS_AT_ONCE = 32

_ROOT_BYTES_AT_ONCE = 2 * 2**20
_ROW = struct.Struct("32s4I")

# Some whole lines of a chunk stream, by the chunks that hold them.
Lines = tuple[Chunk, ...]


class Needs(NamedTuple):
    packs: tuple[str, ...]
    stream: tuple[Lines, ...]


class Survey:
    """Neighbouring snapshots share most lines of their manifests, and each line is read once.

    A snapshot whose manifest cannot be read is missing from `needs`.
    """

    def __init__(
        self, repository: Repository, snapshots: Sequence[Snapshot], room: int = LEAST_ROOM
    ) -> None:
        self.pieces = Pieces(repository, room)
        self._contents: defaultdict[str, set[bytes]] = defaultdict(set)
        self._index: defaultdict[str, set[bytes]] = defaultdict(set)
        self._packs_in: dict[Lines, frozenset[str]] = {}
        self.packs: dict[str, PackInfo] = {}
        self.needs: dict[str, Needs] = {}  # by the snapshot's id
        self._read_roots(snapshots)
        self._read_streams(snapshots)

    def contents_in(self, pack: str) -> list[Chunk]:
        """The chunks that a root or a chunk stream locates, other than the chunk stream's own."""
        return _unpacked(pack, self._contents.get(pack, ()))

    def index_in(self, pack: str) -> list[Chunk]:
        """The chunks of roots and chunk streams."""
        return _unpacked(pack, self._index.get(pack, ()))

    def roots(self, snapshots: Sequence[Snapshot]) -> Iterator[tuple[Snapshot, Root]]:
        """Those that are readable."""

        def read(snapshot: Snapshot) -> tuple[Snapshot, Root] | None:
            with suppress(DamagedSnapshotError):
                return snapshot, read_root(snapshot, partial(self.pieces.fetch, snapshot.packs))
            return None

        largest = max((sum(chunk.size for chunk in s.root) for s in snapshots), default=0)
        width = max(min(_ROOT_BYTES_AT_ONCE // (largest + 1), REQUESTS_AT_ONCE), 1)
        return filter(None, in_order(read, snapshots, width))

    def rows(self, snapshots: Iterable[Snapshot]) -> Iterator[tuple[Lines, list[Chunk]]]:
        """The readable parts of their chunk streams, each once."""
        parts = {lines: s for s in snapshots for lines in self.needs[s.id].stream}
        stream = self.pieces.stream([chunk for lines in parts for chunk in lines])
        for lines, snapshot in parts.items():
            pieces = dict(zip(lines, islice(stream, len(lines)), strict=True))
            with suppress(DamagedSnapshotError):
                yield lines, read_rows(snapshot, lines, partial(map, pieces.get))

    def _read_roots(self, snapshots: Sequence[Snapshot]) -> None:
        shared: dict[Lines, Lines] = {}
        for snapshot, root in self.roots(snapshots):
            packs, own = packs_of(snapshot, root), [*snapshot.root, *root.chunks]
            if all(chunk.pack in packs for chunk in (*own, *root.entries)):
                self.packs.update(packs)
                _add(self._index, own)
                _add(self._contents, root.entries)
                stream = tuple(shared.setdefault(part, part) for part in _parts(root.chunks))
                self.needs[snapshot.id] = Needs(tuple(map(sys.intern, packs)), stream)

    def _read_streams(self, snapshots: Sequence[Snapshot]) -> None:
        snapshots = [snapshot for snapshot in snapshots if snapshot.id in self.needs]
        self._read_rows(snapshots)
        for snapshot in snapshots:
            if not self._is_complete(needs := self.needs[snapshot.id]):
                # Another writer may cut its lines elsewhere, so try the stream as a whole.
                whole = tuple(chunk for lines in needs.stream for chunk in lines)
                self.needs[snapshot.id] = needs = needs._replace(stream=(whole,))
                self._read_rows([snapshot])
                if not self._is_complete(needs):
                    del self.needs[snapshot.id]

    def _read_rows(self, snapshots: Sequence[Snapshot]) -> None:
        for lines, rows in self.rows(snapshots):
            _add(self._contents, rows)
            self._packs_in[lines] = frozenset(sys.intern(chunk.pack) for chunk in rows)

    def _is_complete(self, needs: Needs) -> bool:
        listed, used = set(needs.packs), map(self._packs_in.get, needs.stream)
        return all(packs is not None and packs <= listed for packs in used)


def _parts(stream: Sequence[Chunk]) -> Iterator[Lines]:
    """runsync starts a chunk with each line, so a chunk that is not full ends one."""
    start = 0
    for end, chunk in enumerate(stream, 1):
        if chunk.size != CHUNK_SIZE or end == len(stream):
            yield tuple(stream[start:end])
            start = end


def _add(by_pack: defaultdict[str, set[bytes]], chunks: Iterable[Chunk]) -> None:
    for chunk in chunks:
        by_pack[chunk.pack].add(_ROW.pack(bytes.fromhex(chunk.blake3), *chunk[2:]))


def _unpacked(pack: str, rows: Iterable[bytes]) -> list[Chunk]:
    return [Chunk(digest.hex(), pack, *place) for digest, *place in map(_ROW.unpack, rows)]
