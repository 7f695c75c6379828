"""What a push must learn from the store before it may commit."""

import time
from contextlib import suppress
from typing import NamedTuple

from manifests.base.errors import UsageError
from manifests.base.text import command
from manifests.base.workers import Pool
from manifests.directory.run import Run
from syncer.format.chunk_map import ChunkMap
from syncer.format.cipher import PLAIN, Cipher, WrappedKey
from syncer.format.frames import PackInfo
from syncer.repository.confirm import confirm_packs
from syncer.repository.keys import WrongPasswordError
from syncer.repository.nesting import foreign_name, refuse_run_above
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository, open_repository
from syncer.stores.store import Store
from syncer.tracking.relation import Ancestry, find_ancestry


class Preflight(NamedTuple):
    repository: Repository
    ancestry: Ancestry
    usable: dict[str, PackInfo]  # the packs to be reused that are still intact in the store
    confirmed_at: float  # by `time.monotonic`


def preflight(run: Run, repository: Repository, known: ChunkMap, packs: set[str]) -> Preflight:
    """Find the directory's position, and confirm those of `known`'s packs that a push reuses."""
    expected = {name: known.packs[name] for name in packs}
    usable = confirm_packs(repository, expected, lambda: list(known.chunks.values()))
    ancestry = find_ancestry(run.state.ledger, repository)
    return Preflight(repository, ancestry, usable, time.monotonic())


def open_for_push(
    run: Run,
    remote: Remote,
    *,
    encrypt: bool,
    key: WrappedKey | None = None,
    cipher: Cipher = PLAIN,
) -> Repository:
    """Read the head, and refuse a URL that cannot take this run.

    A new encrypted run keeps the `cipher` of this push's earlier round, or else the `key` of an
    interrupted push, so that the packs which are already uploaded stay usable.
    """
    store = remote.store
    encrypt = encrypt or store.options.must_encrypt
    with Pool(2) as pool:
        is_known = remote.url in run.state.ledger.positions
        children = None if is_known else pool.submit(store.children, 20)
        nesting = None if is_known else pool.submit(refuse_run_above, store)
        repository = open_repository(remote, cipher)
        if repository.head.number == 0:
            if nesting:
                nesting.result()
            _refuse_occupied(run, store, children.result() if children else store.children(20))
    if repository.head.records:
        if encrypt and not repository.is_encrypted:
            raise UsageError(
                f"{remote.url} is stored unencrypted, and this run must be encrypted",
                "Encryption is fixed by the first push: push to a new URL.",
            )
        return repository
    if not encrypt and remote.keyring.is_for_this_store:
        raise UsageError(
            f"A password was given, but the new run at {remote.url} would be stored unencrypted",
            "Add --encrypt, or drop the password."
            + " For a named store, set encrypt = true or false." * bool(store.options.named),
        )
    if encrypt and repository.is_encrypted:
        return repository
    return repository._replace(cipher=_first_cipher(remote, key) if encrypt else PLAIN)


def _first_cipher(remote: Remote, key: WrappedKey | None) -> Cipher:
    if key:
        with suppress(WrongPasswordError):
            return remote.keyring.unlock(key, remote.url)
    return remote.keyring.new_cipher(remote.url)


def _refuse_occupied(run: Run, store: Store, children: list[str]) -> None:
    if foreign := foreign_name(store, children):
        better = store.child_as_typed(run.directory.name)
        raise UsageError(
            f"{store.url} already holds other things, such as {foreign}",
            f"A URL names one run: {command('runsync', 'push', run.directory, better)}",
        )
