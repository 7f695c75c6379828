"""Fetch chunks in the order asked for, with few requests and bounded memory."""

import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from operator import itemgetter

from manifests.base.workers import Pool, in_order
from syncer.format.cipher import Cipher
from syncer.format.frames import Chunk, extract, pack_key
from syncer.stores.base import MissingKeyError
from syncer.stores.store import Store

# The network can corrupt a read, so data counts as damaged only if every read is wrong.
READS_BEFORE_DAMAGE = 3

_BATCH_CONTENT = 6 * 2**20
_BATCH_STORED = 4 * 2**20
_BATCHES_AHEAD = 8
_REQUESTS = 16
_GAP_WORTH_READING = 32 * 2**10
_BY_PLACE = itemgetter(1, 2, 3, 4)


class PackReader:
    def __init__(self, store: Store, cipher: Cipher, jobs: int) -> None:
        self._store, self._cipher = store, cipher
        self._cores = threading.Semaphore(jobs)
        self._counting = threading.Lock()
        self.received = 0
        self.damaged: dict[str, str] = {}  # pack -> "missing" or "damaged"

    def read(self, chunks: Iterable[Chunk]) -> Generator[bytes | None, None, None]:
        """None stands for a chunk that is missing or does not match its hash."""
        batches = _batches(
            chunks, min(self._store.options.limit_rate or _BATCH_STORED, _BATCH_STORED)
        )
        with Pool(_REQUESTS) as requests:
            for batch in in_order(partial(self._batch, requests), batches, _BATCHES_AHEAD):
                yield from batch

    def _batch(self, requests: Pool, chunks: list[Chunk]) -> list[bytes | None]:
        first, *others = _spans(sorted(set(chunks), key=_BY_PLACE))
        pending = [requests.submit(self._span, span) for span in others]
        found = self._span(first)
        for future in pending:
            found.update(future.result())
        return [found.get(chunk) for chunk in chunks]

    def _span(self, chunks: list[Chunk]) -> dict[Chunk, bytes]:
        pack, found, problem, last_read = chunks[0].pack, {}, "missing", None
        for _ in range(READS_BEFORE_DAMAGE):
            start, end = chunks[0].offset, max(chunk.offset + chunk.length for chunk in chunks)
            with suppress(MissingKeyError):
                stored = self._store.read(pack_key(pack), start, end - start, bulk=True)
                problem, last_read = "damaged", (start, stored)
                with self._counting:
                    self.received += len(stored)
                with self._cores:
                    extracted = extract(stored, start, chunks, self._cipher)
                    found.update({chunk: data for chunk, data in extracted if data is not None})
            if not (chunks := [chunk for chunk in chunks if chunk not in found]):
                return found
        if last_read:
            self._store.require_steady(pack_key(pack), *last_read)
        self.damaged[pack] = problem
        return found


def _batches(chunks: Iterable[Chunk], most_stored: int) -> Iterator[list[Chunk]]:
    batch: list[Chunk] = []
    frames: set[tuple[str, int, int]] = set()
    content = stored = 0
    for chunk in chunks:
        frame = chunk[1:4]
        is_new = frame not in frames
        # Cut between frames where possible, so that none is fetched twice.
        if content >= (_BATCH_CONTENT if is_new else 2 * _BATCH_CONTENT) or (
            is_new and stored >= most_stored
        ):
            yield batch
            batch, frames, content, stored, is_new = [], set(), 0, 0, True
        if is_new:
            frames.add(frame)
            stored += chunk.length
        batch.append(chunk)
        content += chunk.size + 100  # a tiny chunk still takes memory
    if batch:
        yield batch


def _spans(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    """Group sorted chunks that lie close enough together for one range request."""
    span: list[Chunk] = []
    for chunk in chunks:
        last = span[-1] if span else chunk
        if chunk.pack != last.pack or chunk.offset > last.offset + last.length + _GAP_WORTH_READING:
            yield span
            span = []
        span.append(chunk)
    yield span
