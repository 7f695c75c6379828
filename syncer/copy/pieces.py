"""Fetch the pieces of many manifests with few requests."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress

from syncer.format.frames import Chunk, PackInfo, extract, pack_key
from syncer.repository.repository import Repository
from syncer.stores.base import MissingKeyError

_SMALL_PACK = 2**18
LEAST_ROOM = 12 * 2**20
_SHARED_ROOM = 48 * 2**20


def room_for_source(runs_at_once: int) -> int:
    """The bytes that one run may remember of its source, whose small packs it goes on to send."""
    return max(_SHARED_ROOM // runs_at_once, LEAST_ROOM)


class Pieces:
    """A checkpoint's pack is small and holds its manifest, so it is fetched once, and whole.

    None stands for a piece that is missing or damaged.
    """

    def __init__(self, repository: Repository, room: int) -> None:
        self._repository, self._reader = repository, repository.pack_reader(1)
        self._pieces: dict[Chunk, bytes] = {}
        self._room = room
        self.small_packs: dict[str, bytes] = {}  # as they arrived, unchecked

    def fetch(self, packs: Mapping[str, PackInfo], chunks: Sequence[Chunk]) -> list[bytes | None]:
        for pack in {chunk.pack for chunk in chunks} - self.small_packs.keys():
            if pack in packs and 0 < (size := packs[pack].size) <= min(_SMALL_PACK, self._room):
                self._room -= size
                with suppress(MissingKeyError):
                    self.small_packs[pack] = self._repository.store.read(pack_key(pack), 0, size)
        return list(self.stream(chunks))

    def stream(self, chunks: Sequence[Chunk]) -> Iterator[bytes | None]:
        is_here = [chunk in self._pieces or chunk.pack in self.small_packs for chunk in chunks]
        far = [chunk for chunk, here in zip(chunks, is_here, strict=True) if not here]
        with closing(self._reader.read(far)) as fetched:
            for chunk, here in zip(chunks, is_here, strict=True):
                if here:
                    yield self._remembered(chunk)
                    continue
                if (piece := next(fetched)) is not None and len(piece) <= self._room:
                    self._pieces[chunk] = piece
                    self._room -= len(piece)
                yield piece

    def _remembered(self, chunk: Chunk) -> bytes | None:
        if chunk in self._pieces:
            return self._pieces[chunk]
        ((_, piece),) = extract(self.small_packs[chunk.pack], 0, [chunk], self._repository.cipher)
        if piece is None:  # the reader tells damage in the store from damage in transit
            (piece,) = self._reader.read([chunk])
        return piece
