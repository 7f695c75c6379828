"""Put a damaged or missing pack right, from its twin in a copy of the run."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby

from manifests.base.findings import Finding, finding
from manifests.base.workers import in_order
from syncer.format.frames import MAX_PACK_SIZE, Chunk, pack_key
from syncer.format.twins import Home, reseal, twin_names
from syncer.repository.keys import PasswordRequiredError, WrongPasswordError
from syncer.repository.log import list_packs
from syncer.repository.pack_reader import READS_BEFORE_DAMAGE
from syncer.repository.pack_writer import holds
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository, open_repository
from syncer.stores.base import MissingKeyError
from syncer.stores.store import Store

_PACKS_AT_ONCE = 4
# A pack is written again if the store garbles it, or if a healed manifest reveals more of it.
_MOST_WRITES = 8


class Repairer:
    """Trusts nothing in the copy: what it writes matches the hashes in the run's own manifests."""

    def __init__(self, repository: Repository, copy: Remote, *, dry_run: bool) -> None:
        self._repository, self.dry_run = repository, dry_run
        try:
            self._copy = open_repository(copy, repository.cipher)
        except (PasswordRequiredError, WrongPasswordError) as error:
            if not copy.store.options.named:  # else the remedy names the store's own setting
                error.remedy = "Give that copy's password with --repair-password-file."
            raise
        self._writes: Counter[str] = Counter()
        self.healed: set[str] = set()
        self.failed: dict[str, str] = {}  # why each pack could not be healed

    def heal(self, chunks: Mapping[str, list[Chunk]], *, knows_all: bool) -> set[str]:
        """Returns the packs that now hold their `chunks`.

        Unless it `knows_all` the chunks in use, it replaces only the frames known to be wrong.
        """
        listed = list_packs(self._copy.store).keys() if chunks else set[str]()

        def heal_pack(pack: str) -> str | None:
            names = twin_names(Home(pack, self._repository.cipher), self._copy.cipher)
            if not (twins := [name for name in names if name in listed]):
                return f"{self._copy.url} does not have it"
            ordered = sorted(chunks[pack], key=lambda chunk: chunk.offset)
            mended = (self._mended(pack, twin, ordered, knows_all) for twin in twins)
            if (data := next(filter(None, mended), None)) is None:
                return f"it is damaged in {self._copy.url} too"
            if self.dry_run or self._write(pack, data):
                return None
            return "the store does not return the bytes that were sent"

        problems = dict(zip(chunks, in_order(heal_pack, chunks, _PACKS_AT_ONCE), strict=True))
        self.failed.update((pack, why) for pack, why in problems.items() if why)
        self.healed = (self.healed | problems.keys()) - self.failed.keys()
        return problems.keys() - self.failed.keys()

    def findings(self, still_damaged: list[str]) -> list[Finding]:
        remedy = "Repair from another copy, or push from a good one."
        if not self._copy.head.number:
            remedy = (
                f"There is no run at {self._copy.url}. "
                "URL and --repair-from must both name a run, or both a prefix."
            )
        return [
            finding("stored-bytes-damaged", f"pack {pack} was not repaired: {why}", remedy=remedy)
            for pack in still_damaged
            if (why := self.failed.get(pack))
        ]

    def _mended(self, pack: str, twin: str, chunks: list[Chunk], knows_all: bool) -> bytes | None:
        """Takes each frame from a store that has it intact, so the two may both be damaged."""
        here, there = Home(pack, self._repository.cipher), Home(twin, self._copy.cipher)
        is_aligned = here.cipher.overhead == there.cipher.overhead
        known = {chunk.offset: chunk.length for chunk in chunks} if is_aligned else {}
        for _ in range(READS_BEFORE_DAMAGE):
            own = _read(self._repository.store, pack)
            theirs, _ = reseal(_read(self._copy.store, twin), there, here, known)
            first, second = (theirs, own) if knows_all else (own, theirs)
            data = bytearray(first + second[len(first) :])
            for (start, length), frame in groupby(chunks, lambda c: (c.offset, c.length)):
                if not holds(data, list(frame), here.cipher) and len(second) >= start + length:
                    data[start : start + length] = second[start : start + length]
            if holds(data, chunks, here.cipher):
                return bytes(data)
        return None

    def _write(self, pack: str, data: bytes) -> bool:
        store = self._repository.store
        while self._writes[pack] < _MOST_WRITES:
            self._writes[pack] += 1
            store.replace(pack_key(pack), data)
            with suppress(MissingKeyError):
                if store.read_back(pack_key(pack), len(data) + 1)[0] == data:
                    return True
        return False


def _read(store: Store, pack: str) -> bytes:
    with suppress(MissingKeyError):
        return store.read(pack_key(pack), 0, MAX_PACK_SIZE)
    return b""
