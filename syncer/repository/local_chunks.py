"""Find the chunks of a stored file in local files, whatever their sizes and offsets."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from manifests.base.workers import in_order
from manifests.contract.view import RunView
from manifests.model.manifest import Entry
from manifests.system.disk import opened
from manifests.system.files import OPEN_FLAGS, read_fully
from syncer.format.chunk_map import ChunkMap
from syncer.format.frames import Chunk

_BATCH_SIZE = 2 * 2**20
_BATCHES_AHEAD = 2
_HINT_WORTH_LOADING = 32 * 2**20  # a smaller file is hashed sooner than an index is parsed

_Place = tuple[Chunk, int]  # a chunk, and the offset at which a local file may have it


class LocalChunks(NamedTuple):
    file: Path
    offsets: Mapping[int, int]  # by the number of the chunk in the wanted file, in that order

    def read(self, chunks: Sequence[Chunk]) -> Generator[bytes | None, None, None]:
        """Those of `chunks` that are in `offsets`. None for one that does not match its hash."""
        yield from _checked(self.file, [(chunks[n], at) for n, at in self.offsets.items()])


def find_local_chunks(
    entries: Iterable[Entry], contents: ChunkMap, local: RunView, earlier: Callable[[], ChunkMap]
) -> dict[str, LocalChunks]:
    """By path. A file is taken from its twin under any name, or else from its older version."""
    by_hash = {entry.blake3: entry for entry in local.entries.values() if entry.size}
    found, earlier = {}, cache(earlier)
    for entry in entries:
        chunks = contents.chunks_of(entry)
        if twin := by_hash.get(entry.blake3):
            found[entry.path] = LocalChunks(local.source(twin), dict(enumerate(starts_of(chunks))))
        elif len(chunks) > 1 and local.has_file(entry.path):
            found[entry.path] = chunks_in(local.entries[entry.path], local, chunks, earlier)
    return found


def chunks_in(
    old: Entry, local: RunView, chunks: Sequence[Chunk], earlier: Callable[[], ChunkMap]
) -> LocalChunks:
    """Those of `chunks` that `earlier` places in the local file `old`, or that are found there."""
    hints = _digests_by_offset(old, earlier()) if old.size >= _HINT_WORTH_LOADING else {}
    file = local.source(old)
    return LocalChunks(file, _matching(file, old.size, chunks, hints))


def starts_of(chunks: Sequence[Chunk]) -> list[int]:
    return list(accumulate((chunk.size for chunk in chunks), initial=0))[:-1]


def _digests_by_offset(entry: Entry, contents: ChunkMap) -> dict[int, str]:
    chunks = contents.chunks_of(entry) if contents.has_file(entry.blake3) else []
    return dict(zip(starts_of(chunks), (chunk.blake3 for chunk in chunks), strict=True))


def _matching(
    file: Path, size: int, chunks: Sequence[Chunk], hints: Mapping[int, str]
) -> dict[int, int]:
    """A chunk that `hints` does not place is looked for at its own offset."""
    elsewhere = {digest: start for start, digest in hints.items()}
    offsets, unsure = {}, {}
    for number, (chunk, start) in enumerate(zip(chunks, starts_of(chunks), strict=True)):
        if chunk.blake3 in elsewhere:
            is_in_place = hints.get(start) == chunk.blake3
            offsets[number] = start if is_in_place else elsewhere[chunk.blake3]
        elif start + chunk.size <= size:
            unsure[number] = chunk, start
    for number, data in zip(unsure, _checked(file, unsure.values()), strict=True):
        if data is not None:
            offsets[number] = unsure[number][1]
    return dict(sorted(offsets.items()))


def _checked(file: Path, places: Iterable[_Place]) -> Iterator[bytes | None]:
    """A large file is read and hashed on other threads, ahead of the caller."""
    batches, read = list(_batches(places)), partial(_read_batch, file)
    results = in_order(read, batches, _BATCHES_AHEAD) if batches[1:] else map(read, batches)
    return chain.from_iterable(results)


def _batches(places: Iterable[_Place]) -> Iterator[list[_Place]]:
    batch, size = [], 0
    for place in places:
        batch.append(place)
        if (size := size + place[0].size) >= _BATCH_SIZE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _read_batch(file: Path, places: Sequence[_Place]) -> list[bytes | None]:
    with suppress(OSError), opened(file, OPEN_FLAGS) as descriptor:
        read = ((chunk, read_fully(descriptor, chunk.size, start)) for chunk, start in places)
        return [data if blake3(data).hexdigest() == chunk.blake3 else None for chunk, data in read]
    return [None] * len(places)
