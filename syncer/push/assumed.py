"""What a push takes for granted about the store while it captures the run."""

from contextlib import suppress
from typing import NamedTuple

from manifests.directory.state import Ledger
from syncer.format.chunk_map import ChunkMap
from syncer.format.cipher import Cipher, WrappedKey
from syncer.format.stored_manifest import DamagedSnapshotError, Index, read_index
from syncer.repository.repository import Repository
from syncer.tracking.cache import StoreCache, UploadedPack


class Assumed(NamedTuple):
    parent: Index | None  # the snapshot whose chunks the push reuses
    uploaded: list[UploadedPack]  # the packs of interrupted pushes, which it reuses too
    key: WrappedKey | None  # only the uploaded packs that have this key are of use
    encrypted: bool
    from_cache: bool  # the store has not been asked yet, so all of this may be out of date
    parent_key: WrappedKey | None = None

    def fits(self, cipher: Cipher) -> bool:
        has_right_key = not self.uploaded or cipher.key == self.key
        # Packs can outlive their log, and a new log has a new key.
        can_read_parent = self.parent is None or cipher.key == self.parent_key
        return has_right_key and can_read_parent and (cipher.key is not None) == self.encrypted

    def chunk_map(self) -> ChunkMap:
        """A new map of the chunks that need not be sent, for the push to add to."""
        parent = self.parent.contents if self.parent else ChunkMap()
        known = ChunkMap(dict(parent.chunks), dict(parent.files), dict(parent.packs))
        for pack in self.uploaded:
            if pack.key == self.key:
                known.packs[pack.pack] = pack.info
                known.chunks.update((chunk.blake3, chunk) for chunk in pack.chunks)
        return known


def assume(cache: StoreCache, ledger: Ledger, *, encrypt: bool) -> Assumed:
    uploaded = cache.uploaded()
    key = uploaded[-1].key if uploaded else None
    encrypted = encrypt or ledger.encrypted
    parent, parent_key = cache.index() or (None, None)
    return Assumed(parent, uploaded, key, encrypted, from_cache=True, parent_key=parent_key)


def corrected(assumed: Assumed, repository: Repository, jobs: int) -> Assumed:
    """With the store's own key and newest snapshot in place of the cached ones."""
    parent, newest, key = assumed.parent, repository.head.newest, repository.cipher.key
    if (
        parent is None
        or newest is None
        or parent.snapshot.id != newest.id
        or assumed.parent_key != key
    ):
        parent = None
        with suppress(DamagedSnapshotError):
            parent = read_index(newest, repository.pack_reader(jobs).read) if newest else None
    return Assumed(
        parent, assumed.uploaded, key, encrypted=key is not None, from_cache=False, parent_key=key
    )
