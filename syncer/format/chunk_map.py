"""Where the bytes of a snapshot's files are."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from manifests.base.findings import Finding, finding
from manifests.model.manifest import Entry, Manifest
from syncer.format.frames import Chunk, PackInfo


@dataclass
class ChunkMap:
    """`files` lists the chunks of each multi-chunk file. Any other file is a single chunk."""

    chunks: dict[str, Chunk] = field(default_factory=dict)
    files: dict[str, Sequence[str]] = field(default_factory=dict)
    packs: dict[str, PackInfo] = field(default_factory=dict)

    def digests_of(self, entry: Entry) -> Sequence[str]:
        return self.files.get(entry.blake3, (entry.blake3,)) if entry.size else ()

    def chunks_of(self, entry: Entry) -> list[Chunk]:
        if entry.size and entry.blake3 not in self.files:  # as most files are
            return [self.chunks[entry.blake3]]
        return [self.chunks[digest] for digest in self.digests_of(entry)]

    def has_file(self, digest: str) -> bool:
        if digest in self.files:
            return all(chunk in self.chunks for chunk in self.files[digest])
        return digest in self.chunks

    def set_file(self, digest: str, chunks: Sequence[str]) -> None:
        if len(chunks) > 1:
            self.files[digest] = chunks
        else:
            self.files.pop(digest, None)

    def used_by(self, entries: Iterable[Entry]) -> Iterator[Chunk]:
        """The chunks of those entries whose location is known, without duplicates."""
        digests = {digest for entry in entries for digest in self.digests_of(entry)}
        return (self.chunks[digest] for digest in digests if digest in self.chunks)

    def forget(self, packs: Collection[str]) -> dict[str, Chunk]:
        """Drop the chunks that lie in `packs`, and return them."""
        dropped = {d: c for d, c in self.chunks.items() if c.pack in packs} if packs else {}
        for digest in dropped:
            del self.chunks[digest]
        return dropped

    def forget_with_files(self, packs: Collection[str]) -> None:
        """Also drop the files that this leaves incomplete. They may be cut otherwise next time."""
        for digest in list(self.files) if self.forget(packs) else ():
            if not self.has_file(digest):
                del self.files[digest]


def live_bytes(chunks: Iterable[Chunk]) -> Counter[str]:
    live: Counter[str] = Counter()
    for chunk in chunks:
        live[chunk.pack] += chunk.size
    return live


def files_in_packs(manifest: Manifest, contents: ChunkMap, bad: Mapping[str, str]) -> list[Finding]:
    """A finding for each file with bytes in a bad pack. `bad` maps each pack to its problem."""
    findings = []
    for entry in manifest.entries.values() if bad else ():
        if pack := next((c.pack for c in contents.chunks_of(entry) if c.pack in bad), None):
            message = f"has bytes in pack {pack}, which is {bad[pack]}"
            findings.append(finding("stored-bytes-damaged", message, entry.path))
    return findings
