"""Make snapshots point at the twins of their packs."""

from collections.abc import Iterable, Mapping, Sequence

from manifests.base.workers import Pool
from syncer.copy.packs import Twin, not_read_back
from syncer.copy.survey import Lines, Survey
from syncer.format.chunk_map import ChunkMap
from syncer.format.frames import Chunk, PackInfo
from syncer.format.records import Snapshot
from syncer.format.stored_manifest import chunk_line, pieces_of
from syncer.repository.pack_writer import PACKS_IN_FLIGHT, Budget, PackWriter
from syncer.repository.repository import Repository

_ROWS_PER_LINE = 1024


def with_own_tags(snapshot: Snapshot, survey: Survey, twins: Mapping[str, Twin]) -> Snapshot:
    """List the packs whose tags differ here, or the next push would read them all again."""
    for _, root in survey.roots([snapshot]):
        infos = {pack: twins[pack].info for pack in survey.needs[snapshot.id].packs}
        differing = {pack: info for pack, info in infos.items() if info != root.packs.get(pack)}
        return snapshot.model_copy(update={"packs": differing})
    return snapshot


class Rewriter:
    """Stores new roots and chunk streams, for twins with other names or offsets.

    The source's own stay in the twins, and stay listed, so that they can repair the source.
    """

    def __init__(
        self,
        dest: Repository,
        survey: Survey,
        twins: Mapping[str, Twin],
        held: tuple[list[Chunk], dict[str, PackInfo]],
        growth: int,
    ) -> None:
        self._dest, self._survey, self._twins, self._growth = dest, survey, twins, growth
        self._stored = ChunkMap({chunk.blake3: chunk for chunk in held[0]}, packs=held[1])
        self.sent = 0

    def rewrite(self, snapshots: Sequence[Snapshot]) -> list[Snapshot]:
        """Omits a snapshot whose manifest can no longer be read."""
        with Pool(PACKS_IN_FLIGHT) as pool:
            writer = PackWriter(
                self._dest.store,
                self._stored,
                pool,
                budget=Budget(1),
                encrypted=self._dest.is_encrypted,
                admit=lambda: self._dest.cipher,
                on_stored=lambda *_: None,
            )
            located = self._store_manifests(snapshots, writer)
            writer.flush()
            writer.wait()
        if writer.failed:
            raise not_read_back(self._dest.url)
        self.sent += writer.sent
        return [
            snapshot.model_copy(update={"root": root, "packs": self._infos(late)})
            for snapshot, root, late in located
        ]

    def _store_manifests(
        self, snapshots: Sequence[Snapshot], writer: PackWriter
    ) -> list[tuple[Snapshot, list[Chunk], set[str]]]:
        """Each snapshot with its new root, and the packs which that root does not list."""

        def store(lines: Iterable[bytes]) -> list[Chunk]:
            writer.add_chunks(pieces := pieces_of(lines))
            return [self._stored.chunks[digest] for digest, _ in pieces]

        moved: dict[Lines, list[Chunk]] = {}
        for lines, rows in self._survey.rows(snapshots):
            batches = (rows[at : at + _ROWS_PER_LINE] for at in range(0, len(rows), _ROWS_PER_LINE))
            moved[lines] = store(chunk_line(list(map(self._moved, each))) for each in batches)
        located = []
        for snapshot, root in self._survey.roots(snapshots):
            needs = self._survey.needs[snapshot.id]
            if any(lines not in moved for lines in needs.stream):
                continue
            stream = [chunk for lines in needs.stream for chunk in moved[lines]]
            used = {chunk.pack for chunk in stream}
            packs = {twin.name: twin.info for twin in map(self._twins.__getitem__, needs.packs)}
            packs |= self._infos(pack for pack in used if pack in self._stored.packs)
            entries = [self._moved(chunk) for chunk in root.entries]
            root = root.model_copy(update={"entries": entries, "chunks": stream, "packs": packs})
            chunks = store([root.model_dump_json().encode()])
            located.append((snapshot, chunks, (used | {c.pack for c in chunks}) - packs.keys()))
        return located

    def _moved(self, chunk: Chunk) -> Chunk:
        twin = self._twins[chunk.pack]
        offset, length = twin.offsets[chunk.offset], chunk.length + self._growth
        return chunk._replace(pack=twin.name, offset=offset, length=length)

    def _infos(self, packs: Iterable[str]) -> dict[str, PackInfo]:
        return {pack: self._stored.packs[pack] for pack in sorted(packs)}
