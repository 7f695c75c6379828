"""Decide which bytes of a changed block are stored already, as part of its older version. No I/O.

A block is `CHUNK_SIZE` bytes of a file, at a multiple of that. It is stored as one chunk or as
several, and a chunk can be any range of an older frame.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from blake3 import blake3

from manifests.model.manifest import CHUNK_SIZE
from syncer.format.frames import Chunk

# Smaller slices would send less, but BLAKE3 needs this much to run at full speed.
SLICE_SIZE = 16 * 2**10

_SMALLEST_KEPT = 4 * 2**10
_MOST_KEPT = 8
# To keep less would save little, and make every pull fetch a frame that is mostly unused.
_LEAST_SHARE_KEPT = 0.25

Placed = tuple[int, Chunk]  # a chunk, after its offset in the block


def blocks_of(chunks: Iterable[Chunk]) -> list[list[Placed]]:
    """A file's chunks by block. Empty if another writer has cut the file elsewhere."""
    blocks: list[list[Placed]] = []
    start = 0
    for chunk in chunks:
        if start == 0:
            blocks.append([])
        blocks[-1].append((start, chunk))
        if (start := start + chunk.size) > CHUNK_SIZE:
            return []
        start %= CHUNK_SIZE
    return blocks


def slice_hashes(block: memoryview) -> list[bytes]:
    return [blake3(block[at : at + SLICE_SIZE]).digest() for at in range(0, len(block), SLICE_SIZE)]


def unchanged_chunks(block: memoryview, old: Iterable[Placed]) -> list[Placed]:
    """The old chunks that the block still holds whole, as a log that has only grown does."""
    return [
        (start, chunk)
        for start, chunk in old
        if blake3(block[start : start + chunk.size]).hexdigest() == chunk.blake3
    ]


def unchanged_ranges(
    block: memoryview, old: Sequence[Placed], slices: Sequence[bytes], old_slices: Sequence[bytes]
) -> list[Placed]:
    """The ranges of the old chunks that lie in equal slices, each as a chunk of its own."""
    kept = []
    for first, last in _equal_spans(slices, old_slices):
        for start, chunk in old:
            begin, end = max(first, start), min(last, start + chunk.size)
            if end - begin == chunk.size:
                kept.append((start, chunk))
            elif begin < end:
                digest, skip = blake3(block[begin:end]).hexdigest(), chunk.skip + begin - start
                kept.append((begin, chunk._replace(blake3=digest, skip=skip, size=end - begin)))
    return kept


def worth_keeping(kept: Sequence[Placed], block_size: int) -> list[Placed]:
    """Give up the smallest chunks, so that a block is never in more than a few."""
    smallest = _SMALLEST_KEPT
    while len(large := [placed for placed in kept if placed[1].size >= smallest]) > _MOST_KEPT:
        smallest *= 2
    return large if sum(chunk.size for _, chunk in large) >= block_size * _LEAST_SHARE_KEPT else []


def spliced(block: memoryview, kept: Iterable[Placed]) -> Iterator[Chunk | memoryview]:
    """The block in order: the kept chunks, and the bytes between them."""
    done = 0
    for start, chunk in kept:
        if start > done:
            yield block[done:start]
        yield chunk
        done = start + chunk.size
    if done < len(block):
        yield block[done:]


def _equal_spans(slices: Sequence[bytes], old: Sequence[bytes]) -> Iterator[tuple[int, int]]:
    start = 0
    for is_equal, run in groupby(a == b for a, b in zip(slices, old, strict=False)):
        end = start + SLICE_SIZE * len(list(run))
        if is_equal:
            yield start, end
        start = end
