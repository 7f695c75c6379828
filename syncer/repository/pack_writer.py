"""Compress new chunks into packs; upload each and read it back while the next one fills."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

from manifests.base.errors import NotResumableError
from manifests.base.workers import Pool
from manifests.capture.reading import Piece
from manifests.model.manifest import CHUNK_SIZE
from syncer.format.chunk_map import ChunkMap
from syncer.format.cipher import NONCE_SIZE, TAG_SIZE, Cipher, WrappedKey
from syncer.format.frames import Chunk, PackInfo, compress, extract, frame_place, pack_key
from syncer.format.pack_names import is_brief, pack_names
from syncer.stores.base import MissingKeyError
from syncer.stores.store import Store

SMALLEST_FULL_PACK = 2**20
PACK_SIZE = 4 * 2**20
PACKS_IN_FLIGHT = 7

# More uploads would share the bandwidth and all finish late, which delays their read-back.
_UPLOADS_AT_ONCE = 4
_READ_BACKS = 2
_BAD_PACKS_TOLERATED = 3
_LEVEL = 2  # as fast as zstd level 1 on transcripts, and smaller


class Budget:
    """The cores and the memory that the pushes of one command may use between them."""

    def __init__(self, jobs: int, pushes: int = 1) -> None:
        self.cores = threading.Semaphore(jobs)
        # Besides those in flight, each push holds a pack that is full and one that it is filling.
        self.pack_size = PACK_SIZE if pushes == 1 else PACK_SIZE // 2
        self.packs_in_flight = threading.Semaphore(PACKS_IN_FLIGHT)


@dataclass
class _Pack:
    name: str
    frames: list[tuple[int, bytes]] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    size: int = 0


class PackWriter:
    """Stores chunks, and adds them to `contents`.

    `admit` is called before each upload and may block, so that compression can begin before the
    store has answered. It returns the cipher, or None to discard the pack.
    """

    def __init__(
        self,
        store: Store,
        contents: ChunkMap,
        uploads: Pool,
        *,
        budget: Budget,
        encrypted: bool,
        admit: Callable[[], Cipher | None],
        on_stored: Callable[[WrappedKey | None, str, PackInfo, list[Chunk]], None],
        names: Iterator[str] | None = None,
    ) -> None:
        self.contents, self._store, self._uploads = contents, store, uploads
        self._admit, self._on_stored = admit, on_stored
        self._overhead = NONCE_SIZE + TAG_SIZE if encrypted else 0
        self._lock = threading.Lock()
        self._cores, self._in_flight = budget.cores, budget.packs_in_flight
        self._uploading = threading.Semaphore(_UPLOADS_AT_ONCE)
        self._claimed: set[str] = set()
        self._names = names or pack_names(0)
        self._open, self._full_at = _Pack(next(self._names)), SMALLEST_FULL_PACK
        rate = store.options.limit_rate or PACK_SIZE
        self._largest = max(min(budget.pack_size, rate), self._full_at)
        if is_brief(self._open.name):  # all that it holds will be sent again
            self._full_at = SMALLEST_FULL_PACK // 2
        self._tasks: list[Future[None]] = []
        self._error: BaseException | None = None
        self.stored: set[str] = set()
        self.failed: set[str] = set()
        self.discarded = 0
        self.sent = 0

    def add_chunks(self, chunks: Sequence[Piece]) -> None:
        with self._lock:
            known, claimed = self.contents.chunks, self._claimed
            new = {d: data for d, data in chunks if d not in known and d not in claimed}
            claimed.update(new)
        with self._cores:
            frames = [(group, _compressed(group)) for group in _frame_groups(new)]
        for pack in self._append(frames):
            self._send(pack)

    def expect(self, size: float) -> None:
        """About `size` bytes will follow that are sent again, in order to lie in fewer packs."""
        if size >= SMALLEST_FULL_PACK:
            self.flush()
            self._full_at = self._largest
        else:
            self._full_at = max(self._full_at, SMALLEST_FULL_PACK)

    def flush(self) -> None:
        with self._lock:
            pack, self._open = self._open, _Pack(next(self._names))
        if pack.frames:
            self._send(pack)

    def wait(self) -> None:
        while self._tasks:
            self._tasks.pop().result()

    @property
    def unsent(self) -> int:
        return self._open.size

    def _append(self, frames: list[tuple[list[Piece], bytes]]) -> list[_Pack]:
        """Returns the packs that this filled."""
        full = []
        with self._lock:
            for group, frame in frames:
                pack, skip, length = self._open, 0, len(frame) + self._overhead
                for digest, data in group:
                    chunk = Chunk(digest, pack.name, pack.size, length, skip, len(data))
                    self.contents.chunks[digest] = chunk
                    self._claimed.discard(digest)
                    pack.chunks.append(chunk)
                    skip += len(data)
                pack.frames.append((pack.size, frame))
                pack.size += length
                if pack.size >= self._full_at:
                    full.append(pack)
                    # The first packs are small, so that uploading starts early.
                    self._open = _Pack(next(self._names))
                    self._full_at = min(self._full_at + SMALLEST_FULL_PACK // 2, self._largest)
        return full

    def _send(self, pack: _Pack) -> None:
        while not self._in_flight.acquire(timeout=0.2):
            self._raise_first_error()
        try:
            self._raise_first_error()
            task = self._uploads.submit(self._run_upload, pack)
        except BaseException:
            self._in_flight.release()
            raise
        task.add_done_callback(lambda _: self._in_flight.release())  # also if it is cancelled
        self._tasks.append(task)

    def _raise_first_error(self) -> None:
        if self._error is not None:
            raise self._error

    def _run_upload(self, pack: _Pack) -> None:
        try:
            if (cipher := self._admit()) is None:
                with self._lock:
                    self.discarded += pack.size
            else:
                self._upload(pack, cipher)
        except BaseException as error:
            self._error = self._error or error
            raise

    def _upload(self, pack: _Pack, cipher: Cipher) -> None:
        with self._uploading:
            self._raise_first_error()
            self._store.write(pack_key(pack.name), _sealed(pack, cipher), bulk=True)
        tag = self._read_back(pack, cipher)
        with self._lock:
            self.sent += pack.size
            if tag is not None:
                info = PackInfo(pack.size, tag, sum(chunk.size for chunk in pack.chunks))
                self.contents.packs[pack.name] = info
                self.stored.add(pack.name)
                self._on_stored(cipher.key, pack.name, info, pack.chunks)
                return
            self.failed.add(pack.name)
        if len(self.failed) > _BAD_PACKS_TOLERATED + len(self.stored):
            raise NotResumableError(
                f"{self._store.url} does not return the bytes that were sent, so nothing was "
                "marked resumable",
                "Check the store and any proxy in front of it, or push somewhere else.",
            )

    def _read_back(self, pack: _Pack, cipher: Cipher) -> str | None:
        """The pack's tag, if the store returns every chunk intact."""
        for _ in range(_READ_BACKS):
            with suppress(MissingKeyError):
                data, tag = self._store.read_back(pack_key(pack.name), pack.size + 1)
                with self._cores:
                    if len(data) == pack.size and holds(data, pack.chunks, cipher):
                        return tag
        return None


def holds(data: bytes | bytearray, chunks: list[Chunk], cipher: Cipher) -> bool:
    return all(content is not None for _, content in extract(data, 0, chunks, cipher))


def _sealed(pack: _Pack, cipher: Cipher) -> bytes:
    frames, pack.frames = pack.frames, []  # not kept in memory during read-back
    return b"".join([cipher.seal(frame, frame_place(pack.name, at)) for at, frame in frames])


def _frame_groups(chunks: dict[str, bytes | memoryview]) -> Iterator[list[Piece]]:
    """Small chunks share a frame, so that they compress together."""
    group: list[Piece] = []
    size = 0
    for piece in chunks.items():
        if group and size + len(piece[1]) > CHUNK_SIZE:
            yield group
            group, size = [], 0
        group.append(piece)
        size += len(piece[1])
    if group:
        yield group


def _compressed(group: list[Piece]) -> bytes:
    return compress(group[0][1] if len(group) == 1 else b"".join(d for _, d in group), _LEVEL)
