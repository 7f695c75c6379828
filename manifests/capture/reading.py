"""Read files once, hashing them and passing their chunks to a sink."""

import os
import stat
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from blake3 import blake3

from manifests.base.progress import Meter
from manifests.base.workers import Pool, Window
from manifests.model.manifest import CHUNK_SIZE, Entry
from manifests.sqlite.header import (
    HEADER_SIZE,
    MAGIC,
    DatabaseHeader,
    content_piece,
    join_content,
)
from manifests.system.files import BLOCK_SIZE, OPEN_FLAGS, hash_prefix, read_fully
from manifests.system.processes import writers_under
from manifests.system.scan import FileStat

_READ_ATTEMPTS = 4
_SMALL_FILE_BATCH = 4 * CHUNK_SIZE
MOST_THREADS_FED = 12  # one reader cannot keep more threads busy, and each holds a block in memory
_LINE_IN_PROGRESS_NS = 5 * 10**9

Piece = tuple[str, bytes | memoryview]
_Hashes = list[tuple[str, str]]
ReadAt = Callable[[int, int], bytes]  # (length, offset)


class Origin(NamedTuple):
    """The file that a run of chunks was read from, so that a sink can find their older version."""

    path: str
    size: int
    is_database: bool
    offset: int = 0


class Sink(Protocol):
    """Where a capture's bytes go. A small file that has no `origin` needs no `add_file`."""

    def has_file(self, digest: str) -> bool: ...

    def add_chunks(self, chunks: Sequence[Piece], origin: Origin | None = None) -> None:
        """Takes (hash, bytes) pairs, from several threads at once."""

    def add_file(self, digest: str, chunks: Sequence[str], /) -> None: ...


class Read(NamedTuple):
    entry: Entry
    changed: bool = False  # while it was read, or since the scan
    unstable: bool = False  # it was rewritten during every attempt, so the bytes may be torn


class Digests(NamedTuple):
    blake3: str
    content: str
    size: int
    chunks: Sequence[str] = ()


class Reader:
    """Reads on the calling thread; chunk hashing and the sink's work go to the pool."""

    def __init__(self, pool: Pool, jobs: int, sink: Sink | None, meter: Meter) -> None:
        self._tasks = Window(pool, min(jobs, MOST_THREADS_FED) + 1)
        self._jobs, self._sink, self._meter = jobs, sink, meter
        self._small: list[Piece] = []
        self._small_size = 0

    def finish(self) -> None:
        self._flush_small_files()
        self._tasks.drain()

    def read_file(self, path: str, full: str, scanned: FileStat, *, sniff: bool) -> Read | None:
        """Returns None, with `sniff`, for a database, which must be pinned instead."""
        descriptor = os.open(full, OPEN_FLAGS)
        try:
            if scanned.size <= CHUNK_SIZE and not path.endswith(".jsonl"):
                data = os.read(descriptor, scanned.size + 1)
                if sniff and data.startswith(MAGIC):
                    return None
                if len(data) == scanned.size and FileStat.of(os.fstat(descriptor)) == scanned:
                    return Read(file_entry(path, scanned, len(data), self._add_small(data)))
            elif sniff and os.read(descriptor, len(MAGIC)) == MAGIC:
                return None
            return self._read_changing_file(path, full, descriptor, scanned)
        finally:
            os.close(descriptor)

    def can_skip(self, entry: Entry) -> bool:
        """Whether a file with a cached hash need not be read: the sink must already have it."""
        return self._sink is None or not entry.size or self._sink.has_file(entry.blake3)

    def read_stable(
        self, path: str, stream: BinaryIO, known: Mapping[int, str], *, database: bool
    ) -> Digests:
        """For a private copy or a database image. `known` has some chunks' hashes, by number."""
        header = DatabaseHeader.parse(stream.read(HEADER_SIZE)) if database else None
        size = stream.seek(0, os.SEEK_END)
        stream.seek(0)
        return self._stream(path, lambda length, _offset: stream.read(length), size, header, known)

    def _read_changing_file(self, path: str, full: str, descriptor: int, scanned: FileStat) -> Read:
        changed = False
        for _ in range(_READ_ATTEMPTS):
            before = FileStat.of(os.fstat(descriptor))
            if not stat.S_ISREG(before.mode):
                raise FileNotFoundError(full)
            changed = changed or before != scanned
            size = before.size
            if _ends_mid_line(path, descriptor, size) and (changed or _is_in_use(full, before)):
                size, changed = _end_of_last_line(descriptor, size), True
            read = self._stream(path, partial(read_fully, descriptor), size, None, {})
            entry = file_entry(path, before, read.size, read.blake3)
            if FileStat.of(os.fstat(descriptor)) == before:
                return Read(entry, changed)
            changed = True
            only_grew = read.size == size and hash_prefix(descriptor, size) == read.blake3
            if only_grew and (size < before.size or not _ends_mid_line(path, descriptor, size)):
                return Read(entry, changed)
        return Read(entry, changed, unstable=True)

    def _add_small(self, data: bytes) -> str:
        digest = blake3(data).hexdigest()
        if self._sink is not None and data:
            self._small.append((digest, data))
        self._small_size += len(data)
        if self._small_size >= _SMALL_FILE_BATCH:
            self._flush_small_files()
        return digest

    def _flush_small_files(self) -> None:
        sink, batch = self._sink, self._small
        if sink is not None and batch:
            self._tasks.submit(partial(sink.add_chunks, batch))
        self._meter.advance(self._small_size)
        self._small, self._small_size = [], 0

    def _stream(
        self,
        path: str,
        read: ReadAt,
        size: int,
        header: DatabaseHeader | None,
        known: Mapping[int, str],
    ) -> Digests:
        in_chunks = self._sink is not None or header is not None
        hasher = blake3() if in_chunks or size < 4 * BLOCK_SIZE else blake3(max_threads=self._jobs)
        # With little but the one hash to do, smaller blocks stay in the processor's cache.
        step = BLOCK_SIZE // 4 if known else BLOCK_SIZE
        blocks: list[Future[_Hashes] | _Hashes] = []
        offset = 0
        while offset < size and (block := read(min(step, size - offset), offset)):
            if in_chunks:
                origin = Origin(path, size, header is not None, offset)
                task = partial(self._hash_chunks, block, origin, header, known)
                numbers = range(offset // CHUNK_SIZE, (offset + step) // CHUNK_SIZE)
                is_known = all(number in known for number in numbers)
                blocks.append(task() if is_known else self._tasks.submit(task))
            hasher.update(block)
            offset += len(block)
            self._meter.advance(len(block))
            if len(block) < step:
                break
        hashes = [pair for b in blocks for pair in (b.result() if isinstance(b, Future) else b)]
        digest, chunks = hasher.hexdigest(), [chunk for chunk, _ in hashes]
        if self._sink is not None:
            self._sink.add_file(digest, chunks)
        return Digests(digest, join_content(p for _, p in hashes) if header else "", offset, chunks)

    def _hash_chunks(
        self, block: bytes, origin: Origin, header: DatabaseHeader | None, known: Mapping[int, str]
    ) -> _Hashes:
        """Returns each chunk's hash, and its part of a database's content hash."""
        view, starts = memoryview(block), range(0, len(block), CHUNK_SIZE)
        chunks = [view[start : start + CHUNK_SIZE] for start in starts]
        numbered = enumerate(chunks, origin.offset // CHUNK_SIZE)
        digests = [known.get(number) or blake3(chunk).hexdigest() for number, chunk in numbered]
        if self._sink is not None:
            self._sink.add_chunks(list(zip(digests, chunks, strict=True)), origin)
        offset = origin.offset
        return [
            (digest, content_piece(chunk, offset + start, header.length, digest) if header else "")
            for start, chunk, digest in zip(starts, chunks, digests, strict=True)
        ]


def file_entry(path: str, file_stat: FileStat, size: int, digest: str) -> Entry:
    return Entry(path, "file", stat.S_IMODE(file_stat.mode), file_stat.mtime_ns, size, digest)


def _ends_mid_line(path: str, descriptor: int, size: int) -> bool:
    return path.endswith(".jsonl") and size > 0 and os.pread(descriptor, 1, size - 1) != b"\n"


def _is_in_use(full: str, file_stat: FileStat) -> bool:
    """Whether a partial last line is still being written. If not, it is stored as it is."""
    recent = time.time_ns() - file_stat.ctime_ns < _LINE_IN_PROGRESS_NS
    return recent and bool(writers_under(Path(full)))


def _end_of_last_line(descriptor: int, size: int) -> int:
    while size > 0:
        start = max(size - CHUNK_SIZE, 0)
        if (newline := read_fully(descriptor, size - start, start).rfind(b"\n")) >= 0:
            return start + newline + 1
        size = start
    return 0
