"""Decide which bytes of a changed block are stored already, as part of its older version. No I/O.

A block is `CHUNK_SIZE` bytes of a file, at a multiple of that. It is stored as one chunk or as
several, and a chunk can be any range of an older frame.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

from blake3 import blake3

from manifests.model.manifest import CHUNK_SIZE
from syncer.format.frames import Chunk

# Smaller slices would send less, but BLAKE3 needs this much to run at full speed.
_SLICE_SIZE = 16 * 2**10
# The pages that change all over a database are those of indexes, and the inner pages of tables.
# Their first byte tells them, and each is a slice of its own. A wrong guess only moves a cut.
_PAGE_SIZE = 4096
_BUSY_PAGE = re.compile(rb"[\x02\x05\x0a]")

_SMALLEST_KEPT = 4 * 2**10
_MOST_KEPT = 8
# To keep less would save little, and make every pull fetch a frame that is mostly unused.
_LEAST_SHARE_KEPT = 0.25

Placed = tuple[int, Chunk]  # a chunk, after its offset in the block


def block_starts(sizes: Sequence[int]) -> list[int]:
    """The number of each block's first chunk, then the count of chunks.

    Empty if another writer has cut the file elsewhere.
    """
    ends = accumulate(sizes[:-1])
    starts = [0, *(n for n, end in enumerate(ends, 1) if end % CHUNK_SIZE == 0), len(sizes)]
    return starts if len(starts) - 1 == -(-sum(sizes) // CHUNK_SIZE) else []


def slice_hashes(block: memoryview) -> list[bytes]:
    """Each is keyed by its offset, so equal hashes mean equal bytes in the same place."""
    return [blake3(block[a:b], key=a.to_bytes(32)).digest() for a, b in _slices(block)]


def unchanged_chunks(block: memoryview, old: Iterable[Placed]) -> list[Placed]:
    """The old chunks that the block still holds whole, as a log that has only grown does."""
    return [
        (start, chunk)
        for start, chunk in old
        if blake3(block[start : start + chunk.size]).hexdigest() == chunk.blake3
    ]


def unchanged_ranges(
    block: memoryview, old: Sequence[Placed], slices: Sequence[bytes], old_slices: Collection[bytes]
) -> list[Placed]:
    """The ranges of the old chunks that lie in equal slices, each as a chunk of its own."""
    kept = []
    for first, last in _equal_spans(block, slices, set(old_slices)):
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


def _slices(block: memoryview) -> Iterable[tuple[int, int]]:
    cuts = {*range(0, len(block), _SLICE_SIZE), len(block)}
    for page in _BUSY_PAGE.finditer(block[::_PAGE_SIZE].tobytes()):
        cuts |= {page.start() * _PAGE_SIZE, min(page.end() * _PAGE_SIZE, len(block))}
    return pairwise(sorted(cuts))


def _equal_spans(
    block: memoryview, hashes: Sequence[bytes], old: Collection[bytes]
) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for (start, end), digest in zip(_slices(block), hashes, strict=False):
        if digest in old:
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))
    return spans
