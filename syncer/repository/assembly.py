"""Assemble files from stored chunks, reusing the chunks that local files already hold."""

from collections.abc import Iterator, Sequence
from contextlib import closing

from blake3 import blake3

from manifests.base.findings import Finding, finding
from manifests.base.progress import Meter
from manifests.contract.view import RunView
from manifests.model.manifest import Entry
from syncer.format.chunk_map import ChunkMap
from syncer.format.frames import Chunk
from syncer.repository.local_chunks import LocalChunks, chunks_in, find_local_chunks, starts_of
from syncer.repository.pack_reader import PackReader


class Assembly:
    """Yields each file with an iterator over its bytes, which must be read to its end."""

    def __init__(self, contents: ChunkMap, reader: PackReader, meter: Meter) -> None:
        self._contents, self._reader, self._meter = contents, reader, meter
        self.damaged: dict[str, Finding] = {}

    def earlier_contents(self) -> ChunkMap:
        """The chunks of a snapshot that the local files may be from. It is only a hint."""
        return ChunkMap()

    def files(
        self, entries: Sequence[Entry], local: RunView | None = None
    ) -> Iterator[tuple[Entry, Iterator[bytes]]]:
        reusable: dict[str, LocalChunks] = {}
        if local and local.entries:
            reusable = find_local_chunks(entries, self._contents, local, self.earlier_contents)
        needed = (
            chunk
            for entry in entries
            for number, chunk in enumerate(self._contents.chunks_of(entry))
            if entry.path not in reusable or number not in reusable[entry.path].offsets
        )
        with closing(self._reader.read(needed)) as fetched:
            for entry in entries:
                yield entry, self._bytes_of(entry, fetched, reusable.get(entry.path))

    def changes(self, entry: Entry, local: RunView, most: int) -> list[tuple[int, bytes]] | None:
        """The chunks that the file at the same path seems to lack, each after its offset.

        None if they have over `most` bytes, or are damaged. The caller must check the file's hash.
        """
        chunks, old = self._contents.chunks_of(entry), local.entries[entry.path]
        held = chunks_in(old, local, chunks, self.earlier_contents).offsets
        places = zip(starts_of(chunks), chunks, strict=True)
        lacking = {start: chunk for n, (start, chunk) in enumerate(places) if held.get(n) != start}
        if sum(chunk.size for chunk in lacking.values()) > most:
            return None
        fetched = zip(lacking, self._reader.read(lacking.values()), strict=True)
        changes = [(start, data) for start, data in fetched if data is not None]
        return changes if len(changes) == len(lacking) else None

    def _bytes_of(
        self, entry: Entry, fetched: Iterator[bytes | None], local: LocalChunks | None
    ) -> Iterator[bytes]:
        chunks = self._contents.chunks_of(entry)
        # A file of one chunk has the same hash as that chunk, which has been checked.
        hasher = None if len(chunks) == 1 and chunks[0].blake3 == entry.blake3 else blake3()
        lost: list[Chunk] = []
        pieces = self._merged(chunks, fetched, local) if local else fetched
        for chunk in chunks:
            self._meter.advance(chunk.size)
            if (data := next(pieces)) is None:
                lost.append(chunk)
            elif not lost:
                if hasher:
                    hasher.update(data)
                yield data
        if lost:
            state = self._reader.damaged.get(lost[0].pack, "damaged")
            message = f"has bytes in pack {lost[0].pack}, which is {state}"
            self.damaged[entry.path] = finding("stored-bytes-damaged", message, entry.path)
        elif hasher and hasher.hexdigest() != entry.blake3:
            message = "does not match its hash, although each of its chunks does"
            self.damaged[entry.path] = finding("stored-bytes-damaged", message, entry.path)

    def _merged(
        self, chunks: Sequence[Chunk], fetched: Iterator[bytes | None], local: LocalChunks
    ) -> Iterator[bytes | None]:
        """A local chunk that turns out to be wrong is fetched after all."""
        with closing(local.read(chunks)) as copied:
            for number, chunk in enumerate(chunks):
                if number not in local.offsets:
                    yield next(fetched)
                elif (data := next(copied)) is not None:
                    yield data
                else:
                    yield from self._reader.read([chunk])
