"""Hold locks on the agent's databases, without letting a slow upload hold up its checkpoints.

A first attempt uploads as it reads, under a watchdog. If that has to give up a read transaction,
the attempt still sends the files as they are, so that the store has most chunks. The next attempt
spools those that the store lacks, and so never waits for the network while it holds a lock.
"""

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from manifests.capture.attempts import Attempts
from manifests.capture.reading import Origin, Piece, Sink
from manifests.model.manifest import CHUNK_SIZE
from manifests.sqlite.image import DatabaseImage, InPlace
from manifests.sqlite.take import Leeway, Pinned
from manifests.sqlite.transaction import WAL_GROWTH_LIMIT, InTransaction
from manifests.system.scratch import Scratch

_DISTURBED_BEFORE_COPY = 3
_MOST_HELD = 16  # each takes up to eight descriptors, and a run may have any number of databases
_POLL_SECONDS = 0.05
# A FULL, RESTART or TRUNCATE checkpoint waits for readers, and stops all commits meanwhile.
_POLLS_OF_A_WAITING_CHECKPOINT = 5


class Holds:
    """The databases that one attempt reads under a lock. The attempt's chunks go to `sink`."""

    def __init__(
        self, allowed: Leeway, attempts: Attempts, sink: Sink | None, scratch: Scratch
    ) -> None:
        self._allowed, self._attempts = allowed, attempts
        self._spools = 0 < attempts.disturbed < _DISTURBED_BEFORE_COPY
        offered = attempts.chunks_offered
        self.sink = _Spool(sink, scratch, offered, is_on=self._spools) if sink else None
        self._images: list[DatabaseImage] = []
        self._watchdogs: list[threading.Thread] = []
        self._done = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release()
        if self.sink:
            self.sink.stop()

    def leeway(self, path: str) -> Leeway:
        """Each failure moves on to a surer way of reading, and the last is a copy."""
        allowed, attempts = self._allowed, self._attempts
        can_hold = attempts.disturbed < _DISTURBED_BEFORE_COPY and len(self._images) < _MOST_HELD
        return allowed._replace(
            unlocked=not attempts.disturbed,
            hold=allowed.hold and can_hold,
            rejoin=allowed.rejoin or path in attempts.uncrashed_databases,
        )

    def add(self, pinned: Pinned) -> None:
        if not isinstance(pinned, InPlace | InTransaction):
            return
        self._attempts.uncrashed_databases.add(pinned.original.path)
        if not pinned.holds_locks:
            return
        self._images.append(pinned)
        if self.sink and not self._spools and isinstance(pinned, InTransaction):
            self._watchdogs.append(threading.Thread(target=self._watch, args=[pinned], daemon=True))
            self._watchdogs[-1].start()

    def finish_upload(self, images: Iterable[DatabaseImage]) -> None:
        """Release the databases before the rest of a push, which only waits for the store."""
        if self.sink:
            self._release()
            for image in images:
                image.release()
            self.sink.send()

    def _release(self) -> None:
        self._done.set()
        while self._watchdogs:
            self._watchdogs.pop().join()
        for image in self._images:
            image.release()

    def _watch(self, image: InTransaction) -> None:
        waiting = 0
        while not self._done.wait(_POLL_SECONDS):
            waiting = waiting + 1 if image.is_checkpoint_running() else 0
            if waiting >= _POLLS_OF_A_WAITING_CHECKPOINT or image.wal_growth() > WAL_GROWTH_LIMIT:
                image.let_checkpoints_pass()
                return


class _Spool:
    """Passes chunks on to `sink`. While it is on, new ones wait on disk until `send`."""

    def __init__(self, sink: Sink, scratch: Scratch, offered: set[str], *, is_on: bool) -> None:
        self._sink, self._scratch, self._offered = sink, scratch, offered
        self._waiting: list[tuple[str, Path, Origin | None]] = []
        self._files: list[tuple[str, Sequence[str]]] = []
        self._lock = threading.Lock()
        self._is_on = is_on

    def stop(self) -> None:
        """After a failed attempt, tasks that are still running must not write to its scratch."""
        with self._lock:
            self._is_on = False

    def has_file(self, digest: str) -> bool:
        return self._sink.has_file(digest)

    def add_chunks(self, chunks: Sequence[Piece], origin: Origin | None = None) -> None:
        with self._lock:
            if self._is_on:
                for number, piece in enumerate(chunks):
                    at = origin and origin._replace(offset=origin.offset + number * CHUNK_SIZE)
                    self._add_without_waiting(piece, at)
                return
        self._sink.add_chunks(chunks, origin)
        if origin:
            self._offered.update(digest for digest, _ in chunks)

    def add_file(self, digest: str, chunks: Sequence[str], /) -> None:
        if self._is_on:
            self._files.append((digest, chunks))
        else:
            self._sink.add_file(digest, chunks)

    def send(self) -> None:
        self.stop()
        for digest, file, origin in self._waiting:
            self.add_chunks([(digest, file.read_bytes())], origin)
            file.unlink()
        for digest, chunks in self._files:
            self.add_file(digest, chunks)

    def _add_without_waiting(self, piece: Piece, origin: Origin | None) -> None:
        digest, data = piece
        if digest in self._offered or self.has_file(digest):
            self._sink.add_chunks([piece], origin)
        else:
            (file := self._scratch.new_file(len(data))).write_bytes(data)
            self._waiting.append((digest, file, origin))
