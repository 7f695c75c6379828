"""Give each pack of the source a twin in the destination, and read it back."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from manifests.base.errors import NotResumableError, UsageError
from syncer.copy.survey import Survey
from syncer.format.frames import MAX_PACK_SIZE, Chunk, PackInfo, pack_key
from syncer.format.twins import Home, matching_frames, reseal, twin_names
from syncer.repository.log import list_packs
from syncer.repository.pack_reader import READS_BEFORE_DAMAGE
from syncer.repository.pack_writer import holds
from syncer.repository.repository import Repository
from syncer.stores.base import MissingKeyError

_BYTES_IN_FLIGHT = 24 * 2**20
# More downloads would share the bandwidth and all finish late, which delays their uploads.
_BYTES_DOWNLOADING = 6 * 2**20
_UPLOADS = 3


class Twin(NamedTuple):
    """`offsets` maps those of the source's frames that were verified to their offsets here."""

    name: str
    info: PackInfo
    offsets: Mapping[int, int]


class Outcome(NamedTuple):
    twin: Twin | None  # None if the source's pack is missing or damaged
    sent: int = 0


class _Room:
    """Bounds the bytes of the packs in flight, over all the runs that this process copies."""

    def __init__(self, size: int) -> None:
        self._size = self._free = size
        self._changed = threading.Condition()

    @contextmanager
    def taken(self, size: int) -> Iterator[None]:
        size = min(size, self._size)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify_all()


_room, _downloading = _Room(_BYTES_IN_FLIGHT), _Room(_BYTES_DOWNLOADING)


class Twins:
    """Create this after reading the destination's head: a prune commits first and deletes second.

    `earlier` are the twins of a round whose commit lost a race.
    """

    def __init__(
        self, source: Repository, dest: Repository, wanted: Survey, earlier: Mapping[str, Twin]
    ) -> None:
        self._source, self._dest, self._wanted, self._earlier = source, dest, wanted, earlier
        newest = dest.head.newest
        self._held = Survey(dest, [newest] if newest else [])
        self._listed = list_packs(dest.store)
        # A prune may delete a condemned pack at any later time, so its name is never used again.
        self._unusable = dest.head.condemned | dest.head.damaged_packs

    def held_index(self) -> tuple[list[Chunk], dict[str, PackInfo]]:
        """The intact chunks of the newest snapshot's root and chunk stream, and their packs."""
        packs = {n: info for n, info in self._held.packs.items() if self._is_unchanged(n, info)}
        return [chunk for name in packs for chunk in self._held.index_in(name)], packs

    def is_absent(self, pack: str) -> bool:
        return self._listed.keys().isdisjoint(self._names(pack))

    def ensure(self, pack: str) -> Outcome:
        names, contents = self._names(pack), self._wanted.contents_in(pack)
        present = [name for name in names if name in self._listed]
        for name in present:
            if twin := self._known(pack, name, contents):
                return Outcome(twin)
        chunks = sorted([*contents, *self._wanted.index_in(pack)], key=lambda chunk: chunk.offset)
        with _room.taken(self._wanted.packs[pack].size):
            for name in present:
                if twin := self._read_back(pack, name, chunks):
                    return Outcome(twin)
            # A twin that failed may still serve older snapshots, so it is not overwritten.
            if not (free := [name for name in names if name not in self._listed]):
                raise NotResumableError(
                    f"{self._dest.url} has lost or damaged every copy of pack {pack}",
                    "Prune it, or copy to another URL.",
                )
            return self._send(pack, free[0], chunks)

    def _names(self, pack: str) -> list[str]:
        names = twin_names(Home(pack, self._source.cipher), self._dest.cipher)
        return [name for name in names if name not in self._unusable]

    def _is_unchanged(self, name: str, info: PackInfo) -> bool:
        now = self._listed.get(name)
        return now is not None and name not in self._unusable and (now.size, now.tag) == info[:2]

    def _known(self, pack: str, name: str, contents: list[Chunk]) -> Twin | None:
        """The twin, if the frames that are needed were read back before, and have not changed."""
        twin = self._earlier.get(pack)
        if not (twin and twin.name == name):
            if name not in self._held.packs:
                return None
            growth = self._dest.cipher.overhead - self._source.cipher.overhead
            offsets = matching_frames(contents, self._held.contents_in(name), growth)
            twin = Twin(name, self._held.packs[name], offsets)
        is_covered = all(chunk.offset in twin.offsets for chunk in contents)
        return twin if is_covered and self._is_unchanged(name, twin.info) else None

    def _send(self, pack: str, name: str, chunks: list[Chunk]) -> Outcome:
        if (data := self._download(pack, chunks)) is None:
            return Outcome(None)
        old, new = Home(pack, self._source.cipher), Home(name, self._dest.cipher)
        data, offsets = reseal(data, old, new, {chunk.offset: chunk.length for chunk in chunks})
        if len(data) > MAX_PACK_SIZE:
            raise UsageError(
                f"Pack {pack} of {self._source.url} would be too large once encrypted",
                "Pull the run, and push it with --encrypt.",
            )
        store, content = self._dest.store, self._wanted.packs[pack].content
        for attempt in range(1, _UPLOADS + 1):
            store.replace(pack_key(name), data)
            with suppress(MissingKeyError):
                stored, tag = store.read_back(pack_key(name), len(data) + 1)
                if stored == data:
                    twin = Twin(name, PackInfo(len(data), tag, content), offsets)
                    return Outcome(twin, attempt * len(data))
            # A second copy may have written the same frames with other nonces.
            if theirs := self._read_back(pack, name, chunks):
                return Outcome(theirs, attempt * len(data))
        raise not_read_back(store.url)

    def _download(self, pack: str, chunks: list[Chunk]) -> bytes | None:
        store, size, data = self._source.store, self._wanted.packs[pack].size, b""
        small = self._wanted.pieces.small_packs.get(pack)
        if small and holds(small, chunks, self._source.cipher):
            return small
        for _ in range(READS_BEFORE_DAMAGE):
            with suppress(MissingKeyError):
                with _downloading.taken(size):
                    data = store.read(pack_key(pack), 0, size or 1, bulk=True)
                if holds(data, chunks, self._source.cipher):
                    return data
        store.require_steady(pack_key(pack), 0, data)
        return None

    def _read_back(self, pack: str, name: str, chunks: list[Chunk]) -> Twin | None:
        """Turn the twin back into the source's pack, and check every chunk of that."""
        here, there = Home(name, self._dest.cipher), Home(pack, self._source.cipher)
        try:
            stored, tag = self._dest.store.read_back(pack_key(name), MAX_PACK_SIZE)
        except MissingKeyError:
            return None
        is_aligned = here.cipher.overhead == there.cipher.overhead
        known = {chunk.offset: chunk.length for chunk in chunks} if is_aligned else {}
        original, offsets = reseal(stored, here, there, known)
        wanted = self._wanted.packs[pack]
        if len(original) != wanted.size or not holds(original, chunks, there.cipher):
            return None
        info = PackInfo(len(stored), tag, wanted.content)
        return Twin(name, info, {offset: moved for moved, offset in offsets.items()})


def not_read_back(url: str) -> NotResumableError:
    return NotResumableError(
        f"{url} does not return the bytes that were sent, so the copy was not committed",
        "Check the store and any proxy in front of it, or copy somewhere else.",
    )
