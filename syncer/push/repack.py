"""Upload chunks again from the run's files, to replace lost packs and to keep pulls fast."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import BinaryIO, NamedTuple

from blake3 import blake3

from manifests.base.workers import Pool, Window
from manifests.capture.reading import MOST_THREADS_FED, Piece
from manifests.contract.view import FileMovedError, RunView
from manifests.model.manifest import CHUNK_SIZE
from manifests.system.files import BLOCK_SIZE
from syncer.format.chunk_map import ChunkMap, live_bytes
from syncer.format.frames import Chunk, PackInfo
from syncer.format.pack_names import is_brief
from syncer.repository.pack_writer import SMALLEST_FULL_PACK, PackWriter

_MOST_TINY_PACKS = 24
# Below this share of bytes in use, replacing a pack lets prune free more than the upload costs.
_MOSTLY_DEAD = 0.5


def packs_to_retire(live: Mapping[str, int], packs: Mapping[str, PackInfo]) -> set[str]:
    """The reused `packs` to replace: those mostly unused, and the tiny ones if there are many."""
    used = {name: info for name, info in packs.items() if live.get(name)}
    tiny = {name for name, info in used.items() if _is_tiny(name, info)}
    dead = {name for name, info in used.items() if live[name] < info.content * _MOSTLY_DEAD}
    # A tiny pack is mostly an old manifest, so it always looks unused and is judged by count.
    return (dead - tiny) | (tiny if len(tiny) > _MOST_TINY_PACKS else set())


def _is_tiny(name: str, info: PackInfo) -> bool:
    """A brief pack may not stay even if it filled up, since it is hard to find once it is old."""
    return info.size < SMALLEST_FULL_PACK * (1.5 if is_brief(name) else 1)


def resend(
    view: RunView, writer: PackWriter, lost: Collection[str], retired: Collection[str], jobs: int
) -> bool:
    """Returns False if a chunk of a lost pack is no longer in the local file either."""
    contents = writer.contents
    moved = contents.forget({*lost, *retired})
    if not moved:
        return True
    writer.expect(_stored_size(moved.values(), contents.packs))
    with Pool(jobs) as pool:
        tasks = Window(pool, min(jobs, MOST_THREADS_FED) + 1)
        for batch in _batches(view, contents, moved):
            tasks.submit(partial(writer.add_chunks, batch))
        tasks.drain()
    for entry in view.entries.values():
        for digest in contents.digests_of(entry):
            if digest not in contents.chunks:
                if moved[digest].pack in lost:
                    return False
                contents.chunks[digest] = moved[digest]
    return True


def _stored_size(chunks: Iterable[Chunk], packs: Mapping[str, PackInfo]) -> float:
    """An estimate, from how well each of their packs compressed."""
    live = ((size, packs.get(name)) for name, size in live_bytes(chunks).items())
    return sum(size * info.size / info.content for size, info in live if info and info.content)


class _Stretch(NamedTuple):
    """Neighbouring chunks of one block, which all move or all stay."""

    offset: int
    chunks: list[Chunk]
    moves: bool

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)


def _batches(
    view: RunView, contents: ChunkMap, moved: Mapping[str, Chunk]
) -> Iterator[list[Piece]]:
    """Read the moved chunks, joining neighbours into one, and list each file's chunks anew.

    The chunks of a batch share frames. So a batch covers only a short range of the files, or else
    a pull, which works in their order, would fetch each frame many times.
    """
    batch: list[Piece] = []
    covered = 0
    for digest, entry in {e.blake3: e for e in view.entries.values() if e.size}.items():
        if moved.keys().isdisjoint(old := contents.digests_of(entry)):
            continue
        chunks, digests = [moved.get(d) or contents.chunks[d] for d in old], list[str]()
        with suppress(OSError, FileMovedError), view.open(entry.path) as file:
            for stretch in _stretches(chunks, moved):
                if stretch.moves and (data := _read(file, stretch)):
                    digests.append(blake3(data).hexdigest())
                    batch.append((digests[-1], data))
                else:
                    digests += (chunk.blake3 for chunk in stretch.chunks)
                if (covered := covered + stretch.size) >= BLOCK_SIZE and batch:
                    yield batch
                    batch, covered = [], 0
            contents.set_file(digest, digests)
    yield batch


def _stretches(chunks: Iterable[Chunk], moved: Collection[str]) -> Iterator[_Stretch]:
    offset, stretch = 0, _Stretch(0, [], moves=False)
    for chunk in chunks:
        moves, last_block = chunk.blake3 in moved, (offset + chunk.size - 1) // CHUNK_SIZE
        if moves != stretch.moves or last_block != stretch.offset // CHUNK_SIZE:
            yield stretch
            stretch = _Stretch(offset, [], moves)
        stretch.chunks.append(chunk)
        offset += chunk.size
    yield stretch


def _read(file: BinaryIO, stretch: _Stretch) -> bytes | None:
    """None if the file no longer holds those bytes."""
    file.seek(stretch.offset)
    parts = [(chunk.blake3, file.read(chunk.size)) for chunk in stretch.chunks]
    is_same = all(blake3(data).hexdigest() == digest for digest, data in parts)
    return b"".join(data for _, data in parts) if is_same else None
