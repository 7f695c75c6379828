"""Upload chunks again from the run's files, to replace lost packs and to keep pulls fast."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial

from blake3 import blake3

from manifests.base.workers import Pool, Window
from manifests.capture.reading import MOST_THREADS_FED, Piece
from manifests.contract.view import FileMovedError, RunView
from manifests.model.manifest import CHUNK_SIZE, Entry
from manifests.system.files import BLOCK_SIZE
from syncer.format.frames import PackInfo
from syncer.repository.pack_writer import SMALLEST_FULL_PACK, PackWriter

_MOST_TINY_PACKS = 8
# Below this share of bytes in use, replacing a pack lets prune free more than the upload costs.
_MOSTLY_DEAD = 0.5


def packs_to_retire(live: Mapping[str, int], packs: Mapping[str, PackInfo]) -> set[str]:
    """The reused `packs` to replace: those mostly unused, and the tiny ones if there are many."""
    used = {name: info for name, info in packs.items() if live.get(name)}
    tiny = {name for name, info in used.items() if info.size < SMALLEST_FULL_PACK}
    dead = {name for name, info in used.items() if live[name] < info.content * _MOSTLY_DEAD}
    # A tiny pack is mostly an old manifest, so it always looks unused and is judged by count.
    return (dead - tiny) | (tiny if len(tiny) > _MOST_TINY_PACKS else set())


def resend(
    view: RunView, writer: PackWriter, lost: Collection[str], retired: Collection[str], jobs: int
) -> bool:
    """Returns False if a chunk of a lost pack is no longer in the local file either."""
    contents = writer.contents
    moved = contents.forget({*lost, *retired})
    if not moved:
        return True
    with Pool(jobs) as pool:
        tasks = Window(pool, min(jobs, MOST_THREADS_FED) + 1)
        batch: list[Piece] = []
        size = 0
        for entry in view.entries.values():
            for piece in _local_chunks(view, entry, contents.digests_of(entry), moved):
                batch.append(piece)
                if (size := size + len(piece[1])) >= BLOCK_SIZE:
                    tasks.submit(partial(writer.add_chunks, batch))
                    batch, size = [], 0
        writer.add_chunks(batch)
        tasks.drain()
    for entry in view.entries.values():
        for digest in contents.digests_of(entry):
            if digest not in contents.chunks:
                if moved[digest].pack in lost:
                    return False
                contents.chunks[digest] = moved[digest]
    return True


def _local_chunks(
    view: RunView, entry: Entry, digests: Collection[str], wanted: Collection[str]
) -> Iterator[Piece]:
    needed = [(number, digest) for number, digest in enumerate(digests) if digest in wanted]
    if not needed:
        return
    with suppress(OSError, FileMovedError), view.open(entry.path) as file:
        for number, digest in needed:
            offset = file.seek(number * CHUNK_SIZE)
            data = file.read(min(CHUNK_SIZE, entry.size - offset))
            if blake3(data).hexdigest() == digest:
                yield digest, data
