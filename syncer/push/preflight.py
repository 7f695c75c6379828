"""What a push must learn from the store. It runs beside the capture."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

from manifests.base.errors import UsageError
from manifests.base.text import command
from manifests.base.workers import Pool
from manifests.directory.run import Run
from manifests.system.disk import TEMPORARY_SUFFIX
from syncer.format.chunk_map import ChunkMap
from syncer.format.cipher import PLAIN, Cipher
from syncer.format.frames import PackInfo
from syncer.repository.confirm import confirm_packs
from syncer.repository.keys import WrongPasswordError
from syncer.repository.log import OWN_NAMES, Log
from syncer.repository.nesting import refuse_run_above
from syncer.tracking.cache import UploadedPack
from syncer.tracking.relation import Ancestry, find_ancestry

_HARMLESS_NAMES = {"lost+found/", ".DS_Store"}


@dataclass(frozen=True)
class Preflight:
    ancestry: Ancestry
    usable: dict[str, PackInfo]
    taken_at: float = field(default_factory=time.monotonic)


def read_head(run: Run, log: Log, sent: list[UploadedPack], *, encrypt: bool) -> None:
    """Refresh the head, make sure that the place may be written, and settle the cipher."""
    with Pool(2) as pool:
        is_known = log.url in run.state.ledger.positions
        children = None if is_known else pool.submit(log.store.children, 20)
        nesting = None if is_known else pool.submit(refuse_run_above, log.store)
        head = log.refresh()
        if head.number == 0:
            if nesting:
                nesting.result()
            _refuse_occupied(run, log, children.result() if children else log.store.children(20))
    options = log.store.options
    if not (head.records or encrypt) and (options.password or options.password_file):
        raise UsageError(
            f"A password was given, but the new run at {log.url} would be stored in clear",
            "Add --encrypt, or drop the password.",
        )
    if not head.records:
        log.cipher = _first_cipher(log, sent) if encrypt else PLAIN
    elif encrypt and log.cipher.key is None:
        raise UsageError(
            f"{log.url} is stored in clear, and this run must be encrypted",
            "Encryption is fixed by the first push: push to a new URL.",
        )


def survey(run: Run, log: Log, known: ChunkMap, packs: dict[str, PackInfo]) -> Preflight:
    """After `read_head`. `packs` are those of `known` to confirm."""
    usable = confirm_packs(log, packs, lambda: list(known.chunks.values()))
    return Preflight(find_ancestry(run.state, log), usable)


def _first_cipher(log: Log, sent: list[UploadedPack]) -> Cipher:
    """An interrupted first push left packs under a key that is worth keeping."""
    if log.cipher.key is not None:
        return log.cipher
    if sent and (key := sent[-1].key):
        with suppress(WrongPasswordError):
            return log.keyring.unlock(key, log.url)
    return log.keyring.new_cipher(log.url)


def _refuse_occupied(run: Run, log: Log, children: list[str]) -> None:
    foreign = [
        name
        for name in children
        if name not in OWN_NAMES | _HARMLESS_NAMES and not name.endswith(TEMPORARY_SUFFIX)
    ]
    if not foreign and "log/" in children:
        foreign = [f"log/{found.name}" for found in log.store.objects("log", limit=20)]
        foreign = [name for name in foreign if not name.endswith((TEMPORARY_SUFFIX, ".json"))]
    if foreign:
        better = f"{log.url}/{run.directory.name}"
        raise UsageError(
            f"{log.url} already holds other things, such as {foreign[0]}",
            f"A URL names one run: {command('runsync', 'push', run.directory, better)}",
        )
