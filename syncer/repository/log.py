"""A stored run's log: find its head, read a record, append one."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from blake3 import blake3

from manifests.base.errors import ConflictError, NotFoundError, NotResumableError, UnavailableError
from manifests.base.findings import Finding, finding
from manifests.base.text import command
from syncer.format.cipher import PLAIN, Cipher
from syncer.format.frames import PACKS, is_pack_name
from syncer.format.head import Head
from syncer.format.records import (
    MAX_RECORD_NUMBER,
    MAX_RECORD_SIZE,
    Record,
    Snapshot,
    decode_record,
    encode_record,
    read_envelope,
)
from syncer.repository.keys import Keyring
from syncer.repository.pack_reader import READS_BEFORE_DAMAGE
from syncer.stores.base import CreateUnsupportedError, KeyExistsError, MissingKeyError, Stored
from syncer.stores.store import Store

LOG, PROBE = "log", "probe"
OWN_NAMES = {f"{LOG}/", f"{PACKS}/", PROBE}
COMMIT_ROUNDS = 12
MAX_FORK_WIDTH = 1000

_NAME = re.compile(r"[0-9]{12}(?:-[0-9a-f]{32})?\.json")
_FIRST_LOOK = 8
_SECONDS_FOR_A_FIRST_PUSH = 24 * 3600
_MOST_DAMAGED_RECORDS = 50
_USUAL_RECORD_SIZE = 2**16


class RecordGarbledError(NotResumableError):
    """The store took our record and returns other bytes."""


class Log:
    def __init__(self, store: Store, keyring: Keyring) -> None:
        self.store, self.keyring, self.url = store, keyring, store.url
        self.head = Head()
        self.cipher: Cipher = PLAIN
        self._cipher_is_fixed = False
        self._is_exclusive: bool | None = None

    def refresh(self) -> Head:
        self._cipher_is_fixed = False
        unreadable: list[int] = []
        self.head = Head()
        for number, names in groupby(self._names(), _number_of):
            records = self._read_all(list(names), listed=True)
            if records:
                self.head = Head(records, tuple(unreadable))
                break
            unreadable.append(number)
            self.head = Head({}, tuple(unreadable))
            if len(unreadable) >= _MOST_DAMAGED_RECORDS:
                break
        return self.head

    def unencrypted_warning(self) -> list[Finding]:
        """Whoever has set a password may believe that the run is encrypted."""
        if self.cipher.key is None and self.keyring.is_given:
            return [finding("not-encrypted", "the stored run is not encrypted")]
        return []

    def open(self) -> Snapshot:
        """Read the head of a run that must exist. Returns its newest readable snapshot."""
        head = self.refresh()
        if head.number == 0:
            raise NotFoundError(f"There is no run at {self.url}", self._where_else())
        if head.newest is None:
            raise NotResumableError(
                f"No record of {self.url} can be read",
                "Push a good copy with --force.",
                self.damage(),
            )
        return head.newest

    def damage(self) -> list[Finding]:
        return [
            finding("record-damaged", f"record {number} is damaged", f"{LOG}/{_stem(number)}.json")
            for number in self.head.unreadable
        ]

    def too_busy(self) -> UnavailableError:
        return UnavailableError(
            f"Others committed to {self.url} first, {COMMIT_ROUNDS} times", "Run the command again."
        )

    def refuse_fork(self) -> None:
        if len(rivals := self.head.rivals) > 1:
            names = " and ".join(f"{s.id[:8]} from {s.host}" for s in rivals)
            raise ConflictError(
                f"{self.url} has forked: {names} were pushed at once",
                f"Look at each with {command('runsync', 'pull', self.url, 'DIR', '--at', 'ID')}, "
                "then push the one to keep with --force.",
            )

    def records(self, number: int) -> dict[str, Record]:
        """The readable records with that number, by the hash of their bytes."""
        if not 0 < number <= MAX_RECORD_NUMBER:  # a copied position may say anything
            return {}
        if any(record.number == number for record in self.head.records.values()):
            return self.head.records
        return self._read_all([f"{_stem(number)}.json"]) or self._read_all(
            [found.name for found in self.store.objects(LOG, f"{_stem(number)}-")]
        )

    @property
    def is_exclusive(self) -> bool:
        """Whether the store honours create-only writes. Some accept the condition and ignore it."""
        # Before Python 3.12, cached_property would make every run of a backup wait for this one.
        if self._is_exclusive is None:
            self._is_exclusive = self._probe()
        return self._is_exclusive

    def _probe(self) -> bool:
        try:
            for _ in range(2):
                self.store.create(PROBE, b"runsync writes this twice to test create-only writes\n")
        except KeyExistsError:
            return True
        except CreateUnsupportedError:
            pass
        return False

    def append(self, record: Record) -> bool:
        """Whether `record` is now the run's; if not, refresh and plan again.

        After an error it may have landed all the same; the next command finds out.
        """
        data = encode_record(record, self.cipher)
        if len(data) > MAX_RECORD_SIZE:
            raise UnavailableError(
                f"A record for {self.url} would be over {MAX_RECORD_SIZE:,} bytes"
            )
        name = f"{_stem(record.number)}{'' if self.is_exclusive else '-' + record.id}.json"
        key, taken = f"{LOG}/{name}", False
        try:
            (self.store.create if self.is_exclusive else self.store.write)(key, data)
        except KeyExistsError:  # after a lost reply, it may be our own first attempt
            taken = True
        except CreateUnsupportedError:  # the probe came with a copy from another kind of store
            self._is_exclusive = False
            return False
        if not self._holds(key, data):
            if taken:
                return False
            raise RecordGarbledError(
                f"{self.url} does not return the bytes of record {record.number} as they were sent",
                "Check the store and any proxy before it, or push somewhere else.",
            )
        # Alone at the top now means that every later record will descend from this one.
        if not self.is_exclusive:
            top = next(groupby(self._names(), _number_of), (0, iter(())))[1]
            if list(top) != [name]:
                return False
        self.head = Head({blake3(data).hexdigest(): record})
        return True

    def _holds(self, key: str, data: bytes) -> bool:
        for _ in range(2):
            with suppress(MissingKeyError):
                if self.store.read_back(key, len(data) + 1)[0] == data:
                    return True
        return False

    def _names(self) -> Iterator[str]:
        """Newest first. A short listing nearly always does."""
        listed = self.store.objects(LOG, limit=_FIRST_LOOK)
        names = _record_names(listed)
        if len(names) == len(listed):
            if len(listed) < _FIRST_LOOK:
                yield from names
                return
            # Records with the last number may go on beyond the page.
            whole = [name for name in names if _number_of(name) != _number_of(names[-1])]
            yield from whole
            names = whole
        else:
            names = []
        last = names[-1] if names else ""
        yield from (name for name in _record_names(self.store.objects(LOG)) if name > last)

    def _read_all(self, names: list[str], *, listed: bool = False) -> dict[str, Record]:
        if len(names) > MAX_FORK_WIDTH:
            raise NotResumableError(
                f"{self.url} has over {MAX_FORK_WIDTH:,} records numbered {_number_of(names[0])}",
                "Do not trust this store. Push a good copy to a new URL.",
            )
        found = (self._read(name, listed) for name in names)
        return dict(pair for pair in found if pair)

    def _read(self, name: str, listed: bool) -> tuple[str, Record] | None:
        key = f"{LOG}/{name}"
        for _ in range(READS_BEFORE_DAMAGE):
            try:
                data = self.store.read(key, 0, _USUAL_RECORD_SIZE)
                if len(data) == _USUAL_RECORD_SIZE:
                    data = self.store.read(key, 0, MAX_RECORD_SIZE)
            except MissingKeyError:
                if listed:
                    raise UnavailableError(
                        f"{self.url} lists {key} but does not have it", "Run the command again."
                    ) from None
                return None
            with suppress(ValueError):
                return blake3(data).hexdigest(), self._decode(data, _number_of(name))
        self.store.require_steady(key, 0, data)
        return None

    def _decode(self, data: bytes, number: int) -> Record:
        key = read_envelope(data, self.url).key
        if key != self.cipher.key:
            # One run has one key, so nobody without it can slip in a record of their own.
            if self._cipher_is_fixed:
                raise ValueError("it is not encrypted like the rest of the run")
            self.cipher = self.keyring.unlock(key, self.url) if key else PLAIN
        record = decode_record(data, number, self.cipher)
        self._cipher_is_fixed = True
        return record

    def _where_else(self) -> str:
        if any(name.endswith("/") and name not in OWN_NAMES for name in self.store.children(20)):
            return f"It may be a prefix of runs: {command('runsync', 'ls', self.url)}"
        return "Check the URL, and --profile or --endpoint-url."


def _stem(number: int) -> str:
    """Numbered downwards, so that a listing starts with the newest."""
    return f"{MAX_RECORD_NUMBER - number:012d}"


def _number_of(name: str) -> int:
    return MAX_RECORD_NUMBER - int(name[:12])


def is_run(store: Store) -> bool:
    return any(is_record_name(found.name) for found in store.objects(LOG, limit=20))


def is_record_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None and _number_of(name) > 0


def _record_names(listed: list[Stored]) -> list[str]:
    return [found.name for found in listed if is_record_name(found.name)]


def damage_mark(log: Log, snapshot: Snapshot) -> list[Finding]:
    if not log.head.is_damaged(snapshot):
        return []
    remedy = "Push from a good copy to heal the run."
    return [finding("stored-bytes-damaged", "a scrub found packs of it damaged", remedy=remedy)]


def has_old_packs(store: Store) -> bool:
    """With no record, they are a run that lost its log, or whose first push never ended."""
    times = [found.modified for found in store.objects(PACKS) if is_pack_name(found.name)]
    return bool(times) and max(times) < time.time() - _SECONDS_FOR_A_FIRST_PUSH
