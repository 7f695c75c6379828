"""Fetch chunks in the order asked for, with few requests and bounded memory."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import NamedTuple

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
_SMALL_RANGE, _GAP_WORTH_SHARING = 512 * 2**10, 128 * 2**10
_SHARED_BYTES = 24 * 2**20


class _Range(NamedTuple):
    pack: str
    start: int
    end: int


class _SharedRead:
    """One request for the small ranges that several batches need, made by the first of them."""

    def __init__(self, whole: _Range, parts: int) -> None:
        self._whole, self._parts_left, self._lock = whole, parts, threading.Lock()
        self._stored: bytes | None = None

    def part(self, wanted: _Range, fetch: Callable[[_Range], bytes]) -> bytes:
        with self._lock:
            stored = fetch(self._whole) if self._stored is None else self._stored
            self._parts_left -= 1
            self._stored = stored if self._parts_left > 0 else None
        return stored[wanted.start - self._whole.start : wanted.end - self._whole.start]


class PackReader:
    def __init__(self, store: Store, cipher: Cipher, jobs: int, readers: int = 1) -> None:
        """`readers` is the number of those that work at once, and share the memory for one."""
        self._batches_ahead = max(_BATCHES_AHEAD // readers, 3)
        self._store, self._cipher = store, cipher
        self._cores = threading.Semaphore(jobs)
        self._counting = threading.Lock()
        self.received = 0
        self.damaged: dict[str, str] = {}  # pack -> "missing" or "damaged"

    def read(self, chunks: Iterable[Chunk]) -> Generator[bytes | None, None, None]:
        """None stands for a chunk that is missing or does not match its hash."""
        most_stored = min(self._store.options.limit_rate or _BATCH_STORED, _BATCH_STORED)
        batches = list(_batches(chunks, most_stored))
        shared = _shared_reads(batches, most_stored)
        with Pool(_REQUESTS) as requests:
            read_batch = partial(self._batch, requests, shared)
            for batch in in_order(read_batch, batches, self._batches_ahead):
                yield from batch

    def _batch(
        self, requests: Pool, shared: Mapping[_Range, _SharedRead], chunks: list[Chunk]
    ) -> list[bytes | None]:
        first, *others = _spans(sorted(set(chunks), key=_BY_PLACE))
        pending = [requests.submit(self._span, span, shared) for span in others]
        found = self._span(first, shared)
        for future in pending:
            found.update(future.result())
        return [found.get(chunk) for chunk in chunks]

    def _fetch(self, wanted: _Range) -> bytes:
        pack, start, end = wanted
        stored = self._store.read(pack_key(pack), start, end - start, bulk=True)
        with self._counting:
            self.received += len(stored)
        return stored

    def _span(
        self, chunks: list[Chunk], shared: Mapping[_Range, _SharedRead]
    ) -> dict[Chunk, bytes]:
        pack, found, problem, last_read = chunks[0].pack, {}, "missing", None
        for attempt in range(READS_BEFORE_DAMAGE):
            wanted = _range_of(chunks)
            with suppress(MissingKeyError):
                if attempt == 0 and wanted in shared:
                    stored = shared[wanted].part(wanted, self._fetch)
                else:
                    stored = self._fetch(wanted)
                problem, last_read = "damaged", (wanted.start, stored)
                with self._cores:
                    extracted = extract(stored, wanted.start, chunks, self._cipher)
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


def _shared_reads(batches: list[list[Chunk]], most_stored: int) -> dict[_Range, _SharedRead]:
    """A database's changed slices lie side by side in a few packs, but far apart in the file.
    Fetched batch by batch, each would take a request.
    """
    ranges = (
        _range_of(span)
        for batch in (batches if len(batches) > 1 else ())
        for span in _spans(sorted({chunk[1:4]: chunk for chunk in batch}.values(), key=_BY_PLACE))
    )
    groups: list[tuple[_Range, list[_Range]]] = []
    for each in sorted(each for each in ranges if each.end - each.start < _SMALL_RANGE):
        last = groups[-1][0] if groups else None
        is_near = last and last.pack == each.pack and each.start <= last.end + _GAP_WORTH_SHARING
        if last and is_near and each.end - last.start <= most_stored:
            groups[-1][1].append(each)
            groups[-1] = last._replace(end=max(last.end, each.end)), groups[-1][1]
        else:
            groups.append((each, [each]))
    shared: dict[_Range, _SharedRead] = {}
    room = _SHARED_BYTES
    for whole, parts in sorted(groups, key=lambda group: -len(group[1])):
        if len(parts) > 1 and (room := room - (whole.end - whole.start)) >= 0:
            shared |= dict.fromkeys(parts, _SharedRead(whole, len(parts)))
    return shared


def _range_of(span: list[Chunk]) -> _Range:
    return _Range(span[0].pack, span[0].offset, max(chunk.offset + chunk.length for chunk in span))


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
