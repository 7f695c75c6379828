"""What a directory caches about a store, to speed up the next push. Losing it costs only time."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from blake3 import blake3

from manifests.base.documents import Model
from manifests.directory.state import State
from manifests.system import disk
from syncer.format.cipher import Derivation, WrappedKey
from syncer.format.frames import Chunk, PackInfo, PackName
from syncer.format.records import Snapshot
from syncer.format.stored_manifest import (
    DamagedSnapshotError,
    Fetch,
    Index,
    parse_chunk_line,
    read_index,
)
from syncer.tracking.append_file import AppendFile
from syncer.tracking.part_hashes import PartHashes

# One checkpoint's index shares nearly all of its lines with the next one's.
_parsed_line = lru_cache(maxsize=1024)(parse_chunk_line)
_MOST_BYTES_KEPT_PARSED = 8 * 2**20


class UploadedPack(Model):
    """A pack that was read back since the last commit: a new one, or one whose tag changed."""

    key: WrappedKey | None
    pack: PackName
    info: PackInfo
    chunks: list[Chunk]


class _Indexed(Model):
    snapshot: Snapshot
    key: WrappedKey | None  # that of its packs


class CachedIndex(NamedTuple):
    snapshot_index: Index
    key: WrappedKey | None  # that of its packs


class StoreCache:
    def __init__(self, state: State, url: str) -> None:
        self._state = state
        name = blake3(os.fsencode(url)).hexdigest(8)
        self._index_file, self._uploaded_file = AppendFile(state, f"index-{name}"), f"sent-{name}"
        self._parts_name, self._derivation_name = f"parts-{name}", f"derivation-{name}"

    def index(self) -> CachedIndex | None:
        """The index of the snapshot last pushed or pulled, checked against its hashes."""
        items = self._index_file.read()
        with suppress(ValueError, StopIteration, DamagedSnapshotError):
            indexed = _Indexed.model_validate_json(next(_checked_lines(b"".join(items[-1:]))))
            pieces = _by_hash(items)
            is_small = sum(map(len, items)) <= _MOST_BYTES_KEPT_PARSED
            parse = _parsed_line if is_small else parse_chunk_line
            index = read_index(
                indexed.snapshot, lambda chunks: [pieces.get(c.blake3) for c in chunks], None, parse
            )
            return CachedIndex(index, indexed.key)
        return None

    def pieces(self) -> dict[str, bytes]:
        """The cached pieces of that snapshot's manifest, and of some before it, by hash."""
        return _by_hash(self._index_file.read())

    def save_index(
        self, snapshot: Snapshot, key: WrappedKey | None, pieces: Iterable[bytes]
    ) -> None:
        indexed = _Indexed.model_construct(snapshot=snapshot, key=key)
        self._index_file.save([*pieces, _checked_line(indexed)])

    def part_hashes(self) -> PartHashes:
        return PartHashes(AppendFile(self._state, self._parts_name))

    def derivation(self) -> Derivation | None:
        """That of the store's key when it was last opened. It holds no secret."""
        with suppress(ValueError):
            return Derivation.model_validate_json(self._state.read_local(self._derivation_name))
        return None

    def save_derivation(self, key: WrappedKey | None) -> None:
        if key and key.derivation != self.derivation():
            document = key.derivation.model_dump_json().encode()
            file = self._state.local_file(self._derivation_name)
            disk.replace_file(file, [document], durable=False)

    def uploaded(self) -> list[UploadedPack]:
        with suppress(ValueError):
            lines = _checked_lines(self._state.read_local(self._uploaded_file))
            return [UploadedPack.model_validate_json(line) for line in lines]
        return []

    def add_uploaded(
        self, key: WrappedKey | None, pack: str, info: PackInfo, chunks: list[Chunk]
    ) -> None:
        line = _checked_line(
            UploadedPack.model_construct(key=key, pack=pack, info=info, chunks=chunks)
        )
        file = self._state.local_file(self._uploaded_file)
        with open(disk.open_private(file, os.O_WRONLY | os.O_APPEND), "wb") as journal:
            journal.write(b"\n" + line)  # a crash may have left the last line unterminated

    def clear_uploaded(self) -> None:
        self._state.local_file(self._uploaded_file).unlink(missing_ok=True)


def recording(fetch: Fetch, pieces: dict[str, bytes]) -> Fetch:
    """Wrap `fetch` so that it fetches only what `pieces` lacks, and adds that to `pieces`."""

    def fetch_and_keep(chunks: Sequence[Chunk]) -> Iterator[bytes | None]:
        is_here = [len(pieces.get(chunk.blake3, b"")) == chunk.size for chunk in chunks]
        fetched = iter(fetch([c for c, here in zip(chunks, is_here, strict=True) if not here]))
        for chunk, here in zip(chunks, is_here, strict=True):
            if (piece := pieces[chunk.blake3] if here else next(fetched)) is not None:
                pieces[chunk.blake3] = piece
            yield piece

    return fetch_and_keep


def _by_hash(pieces: Iterable[bytes]) -> dict[str, bytes]:
    return {blake3(piece).hexdigest(): piece for piece in pieces}


def _checked_line(document: Model) -> bytes:
    text = document.model_dump_json().encode()
    return b"%s %s\n" % (blake3(text).hexdigest().encode(), text)


def _checked_lines(data: bytes) -> Iterator[bytes]:
    start = 0
    while (end := data.find(b"\n", start)) >= 0:
        digest, text = data[start : start + 64], data[start + 65 : end]
        if blake3(text).hexdigest().encode() == digest:
            yield text
        start = end + 1
