"""The packs of one capture: those that it reuses, and those that it sends."""

from concurrent.futures import Future

from manifests.base.workers import Pool
from manifests.directory.run import Run
from manifests.model.manifest import Manifest
from syncer.format.chunk_map import ChunkMap
from syncer.format.cipher import Cipher, WrappedKey
from syncer.format.frames import Chunk, PackInfo
from syncer.format.pack_names import pack_names
from syncer.push.assumed import Assumed
from syncer.push.changes import ChangeSink
from syncer.push.plan import PushRequest
from syncer.push.preflight import Preflight, open_for_push, preflight
from syncer.repository.pack_writer import Budget, PackWriter
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository
from syncer.tracking.cache import StoreCache


class Upload:
    """Takes a capture's chunks while the preflight runs, and sends no pack until that has ended."""

    def __init__(
        self,
        run: Run,
        remote: Remote,
        request: PushRequest,
        cache: StoreCache,
        assumed: Assumed,
        pool: Pool,
        opening: Future[Repository],
    ) -> None:
        self.run, self.request, self.remote, self.pool = run, request, remote, pool
        self.cache, self._parts = cache, cache.part_hashes()
        self.assumed, self._chunks = assumed, assumed.chunk_map()
        self.reused = set(self._chunks.packs)
        self.first_preflight = pool.submit(lambda: self._preflight(opening.result()))
        self.writer = PackWriter(
            remote.store,
            self._chunks,
            pool,
            budget=request.budget or Budget(run.options.threads),
            encrypted=assumed.encrypted,
            admit=self.cipher_if_admitted,
            on_stored=self._note,
            names=pack_names(assumed.parent.snapshot.record if assumed.parent else 0),
        )
        position = run.state.ledger.positions.get(remote.url)
        before = run.state.kept_manifest(position.manifest) if position else None
        parent = assumed.parent.contents if assumed.parent else ChunkMap()
        self.sink = ChangeSink(self.writer, parent, before.entries if before else {}, self._parts)
        if not assumed.from_cache:
            usable = self.first_preflight.result().usable
            self._chunks.forget_with_files(self.reused - usable.keys())

    @property
    def bytes_sent(self) -> int:
        """For a dry run, the bytes that would be sent."""
        writer = self.writer
        return writer.discarded + writer.unsent if self.request.dry_run else writer.sent

    def cipher_if_admitted(self) -> Cipher | None:
        """Waits for the preflight. None if this capture's packs can never be committed."""
        repository, ancestry, *_ = self.first_preflight.result()
        is_next = repository.head.number == 0 or ancestry.status == "current"
        is_never_refused = self.request.force or self.request.claim is not None
        may_commit = (is_next or is_never_refused) and not self.request.dry_run
        return repository.cipher if may_commit and self.assumed.fits(repository.cipher) else None

    def preflight_again(self, earlier: Repository) -> Preflight:
        """After a commit failed, a prune may have deleted even the packs that we just sent."""
        encrypt, key, cipher = self.assumed.encrypted, self.assumed.key, earlier.cipher
        repository = open_for_push(self.run, self.remote, encrypt=encrypt, key=key, cipher=cipher)
        self.reused |= self.writer.stored
        return self._preflight(repository)

    def save_part_hashes(self, manifest: Manifest) -> None:
        self._parts.save(e.blake3 for e in manifest.entries.values() if e.kind == "database")

    def _preflight(self, repository: Repository) -> Preflight:
        found = preflight(self.run, repository, self._chunks, self.reused)
        for name, info in found.usable.items():
            if info != self._chunks.packs[name]:  # note its new tag, or it is read again next time
                self._chunks.packs[name] = info
                self._note(repository.cipher.key, name, info, [])
        return found

    def _note(self, key: WrappedKey | None, pack: str, info: PackInfo, chunks: list[Chunk]) -> None:
        if not self.request.dry_run:
            self.cache.add_uploaded(key, pack, info, chunks)
