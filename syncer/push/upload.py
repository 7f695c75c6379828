"""The packs of one capture: those that it reuses, and those that it sends."""

import time

from manifests.base.workers import Pool
from manifests.directory.run import Run
from syncer.format.cipher import Cipher, WrappedKey
from syncer.format.frames import Chunk, PackInfo
from syncer.push.assumed import Assumed
from syncer.push.plan import PushRequest
from syncer.push.preflight import Preflight, open_for_push
from syncer.repository.confirm import confirm_packs
from syncer.repository.pack_writer import Budget, PackWriter
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository
from syncer.tracking.cache import StoreCache
from syncer.tracking.relation import find_ancestry


class Upload:
    """With `head_start`, the preflight runs beside the capture, which trusts the cache meanwhile.

    No pack is sent before the preflight has ended.
    """

    def __init__(
        self, run: Run, remote: Remote, request: PushRequest, pool: Pool, *, head_start: bool
    ) -> None:
        self._run, self._request, self.remote, self.pool = run, request, remote, pool
        self.cache, ledger = StoreCache(run.state, remote.url), run.state.ledger
        encrypt, uploaded = request.encrypt or ledger.encrypted, self.cache.uploaded()
        key = uploaded[-1].key if uploaded else None
        assumed = Assumed(self.cache.index(), uploaded, key, encrypt, from_cache=True)
        opening = pool.submit(open_for_push, run, remote, encrypt=encrypt, key=key)
        # A directory that has lost its cache would compress every file again for nothing.
        if not head_start or (ledger.positions and assumed.parent is None):
            assumed = assumed.corrected(opening.result(), run.options.threads)
        self.assumed, self._chunks = assumed, assumed.chunk_map()
        self.reused = set(self._chunks.packs)
        self.preflight = pool.submit(lambda: self._confirm(opening.result()))
        self.writer = PackWriter(
            remote.store,
            self._chunks,
            pool,
            budget=request.budget or Budget(run.options.threads),
            encrypted=assumed.encrypted,
            admit=self.cipher,
            on_stored=self._remember,
        )
        if not assumed.from_cache:
            self._chunks.forget(self.reused - self.preflight.result().usable.keys())

    @property
    def bytes_sent(self) -> int:
        """For a dry run, the bytes that would be sent."""
        writer = self.writer
        return writer.discarded + writer.unsent if self._request.dry_run else writer.sent

    def cipher(self) -> Cipher | None:
        """Waits for the preflight. None if this capture's packs can never be committed."""
        repository, ancestry, *_ = self.preflight.result()
        is_next = repository.head.number == 0 or ancestry.status == "current"
        may_commit = (is_next or self._request.force) and not self._request.dry_run
        return repository.cipher if may_commit and self.assumed.fits(repository.cipher) else None

    def preflight_again(self, earlier: Repository) -> Preflight:
        """After a commit failed, a prune may have deleted even the packs that we just sent."""
        encrypt, key, cipher = self.assumed.encrypted, self.assumed.key, earlier.cipher
        repository = open_for_push(self._run, self.remote, encrypt=encrypt, key=key, cipher=cipher)
        self.reused |= self.writer.stored
        return self._confirm(repository)

    def _confirm(self, repository: Repository) -> Preflight:
        chunks = self._chunks
        packs = {name: chunks.packs[name] for name in self.reused}
        usable = confirm_packs(repository, packs, lambda: list(chunks.chunks.values()))
        for name, info in usable.items():
            if info != packs[name]:  # it has a new tag, and need not be read again next time
                chunks.packs[name] = info
                self._remember(repository.cipher.key, name, info, [])
        ancestry = find_ancestry(self._run.state.ledger, repository)
        return Preflight(repository, ancestry, usable, time.monotonic())

    def _remember(
        self, key: WrappedKey | None, pack: str, info: PackInfo, chunks: list[Chunk]
    ) -> None:
        if not self._request.dry_run:
            self.cache.add_uploaded(key, pack, info, chunks)
