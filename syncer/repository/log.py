"""The objects under `log/`: list, read and write the records of a stored run."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from blake3 import blake3

from manifests.base.errors import NotResumableError, UnavailableError
from syncer.format.cipher import PLAIN, Cipher
from syncer.format.frames import PACK_NAME, PACKS
from syncer.format.head import Head
from syncer.format.records import (
    MAX_RECORD_NUMBER,
    MAX_RECORD_SIZE,
    Record,
    decode_record,
    read_envelope,
)
from syncer.repository.pack_reader import READS_BEFORE_DAMAGE
from syncer.repository.remote import PROBE, Remote, WrittenRecord
from syncer.stores.base import CreateUnsupportedError, KeyExistsError, MissingKeyError, Stored
from syncer.stores.store import Store

LOG = "log"
OWN_NAMES = {f"{LOG}/", f"{PACKS}/", PROBE}
NEW_KEY = f"{PACKS}/key"
MAX_FORK_WIDTH = 1000

_NAME = re.compile(r"[0-9]{12}(?:-[0-9a-f]{32})?\.json")
_FIRST_PAGE = 8
_SECONDS_FOR_A_FIRST_PUSH = 24 * 3600
_MOST_DAMAGED_RECORDS = 50
_USUAL_RECORD_SIZE = 2**16


class RecordGarbledError(NotResumableError):
    """The store accepted a record, but returns other bytes for it."""


def read_head(
    remote: Remote, cipher: Cipher, listing: list[Stored] | None = None
) -> tuple[Head, Cipher]:
    """The newest readable records and their cipher, which is `cipher` if there are none.

    `listing` is the whole log, if the caller has just listed it.
    """
    reader, unreadable = RecordReader(remote, cipher, key_is_known=False), list[int]()
    if listing is not None:
        newest_first: Iterator[str] = (s.name for s in listing if is_record_name(s.name))
    else:
        page = _first_page(remote)
        if (written := remote.written) and _is_newest(written, page):
            record = reader.decode(written.data, _number_of(written.name))
            return Head({blake3(written.data).hexdigest(): record}), reader.cipher
        newest_first = _names_newest_first(remote.store, page)
    for number, names in groupby(newest_first, _number_of):
        if records := reader.read_all(list(names), listed=True):
            return Head(records, tuple(unreadable)), reader.cipher
        unreadable.append(number)
        if len(unreadable) >= _MOST_DAMAGED_RECORDS:
            break
    return Head({}, tuple(unreadable)), reader.cipher


class RecordReader:
    """Until the run's key is known, it takes the key that each record names."""

    def __init__(self, remote: Remote, cipher: Cipher, *, key_is_known: bool) -> None:
        self._remote, self.cipher, self._key_is_known = remote, cipher, key_is_known

    def numbered(self, number: int) -> dict[str, Record]:
        return self.read_all([f"{_stem(number)}.json"]) or self.read_all(
            [found.name for found in self._remote.store.objects(LOG, f"{_stem(number)}-")]
        )

    def read_all(self, names: list[str], *, listed: bool = False) -> dict[str, Record]:
        """The readable records, by the hash of their bytes."""
        if len(names) > MAX_FORK_WIDTH:
            url, number = self._remote.url, _number_of(names[0])
            raise NotResumableError(
                f"{url} has over {MAX_FORK_WIDTH:,} records numbered {number}",
                "Do not trust this store. Push a good copy to a new URL.",
            )
        return dict(filter(None, (self._read(name, listed) for name in names)))

    def _read(self, name: str, listed: bool) -> tuple[str, Record] | None:
        store, key = self._remote.store, f"{LOG}/{name}"
        for _ in range(READS_BEFORE_DAMAGE):
            try:
                data = store.read(key, 0, _USUAL_RECORD_SIZE)
                if len(data) == _USUAL_RECORD_SIZE:
                    data = store.read(key, 0, MAX_RECORD_SIZE)
            except MissingKeyError:
                if listed:
                    raise UnavailableError(
                        f"{store.url} lists {key} but does not have it", "Run the command again."
                    ) from None
                return None
            with suppress(ValueError):
                return blake3(data).hexdigest(), self.decode(data, _number_of(name))
        store.require_steady(key, 0, data)
        return None

    def decode(self, data: bytes, number: int) -> Record:
        key = read_envelope(data, url := self._remote.url).key
        if key != self.cipher.key:
            # A run has one key, so a record with another key, or with none, is a forgery.
            if self._key_is_known:
                raise ValueError("it is not encrypted like the rest of the run")
            self.cipher = self._remote.keyring.unlock(key, url) if key else PLAIN
        record = decode_record(data, number, self.cipher)
        self._key_is_known = True
        return record


def write_record(remote: Remote, record: Record, data: bytes) -> bool:
    """Returns False if another writer got there first."""
    store, create_only = remote.store, remote.has_create_only_writes()
    name = _name_of(record, create_only)
    key, existed = f"{LOG}/{name}", False
    try:
        (store.create if create_only else store.write)(key, data)
    except KeyExistsError:  # if a reply was lost, the record there may be our own first attempt
        existed = True
    except CreateUnsupportedError:  # the probe object was copied here from another kind of store
        remote.create_only = False
        return False
    if (tag := _read_back(store, key, data)) is None:
        if existed:
            return False
        raise _garbled(remote, record)
    if create_only:
        # Any of the numbers that a copy has reserved may come next, so then the log is listed.
        folder_tag = None if record.next_number else _folder_tag(store)
        remote.written = WrittenRecord(name, data, tag, folder_tag)
        # A writer that is denied create-only writes takes another name, so both may have
        # succeeded. That is only a fork, unless a prune goes on to delete the other's packs.
        return record.kind != "prune" or not store.objects(LOG, f"{_stem(record.number)}-")
    # Without create-only writes, the commit counts only if no other record has this number or
    # a higher one.
    by_number = groupby(
        _names_newest_first(store, store.objects(LOG, limit=_FIRST_PAGE)), _number_of
    )
    return next((list(names) for _, names in by_number), []) == [name]


def fill_slot(
    remote: Remote, record: Record, data: bytes, *, is_shared: bool = False, replace: bool = False
) -> bool:
    """Write a record whose number a copy has reserved. False if its key holds something else.

    The sides of a fork share their number, so each has its id in its name.
    """
    store, is_exclusive = remote.store, remote.has_create_only_writes() and not is_shared
    key = f"{LOG}/{_name_of(record, is_exclusive)}"
    try:
        (store.create if is_exclusive and not replace else store.write)(key, data)
    except KeyExistsError:
        return False
    except CreateUnsupportedError:  # as in `write_record`
        remote.create_only = False
        return False
    if _read_back(store, key, data) is not None:
        return True
    if is_exclusive and not replace:
        raise _garbled(remote, record)
    return False


def withdraw_record(remote: Remote, record: Record) -> None:
    """Delete a copy's record that lost a race, and would hide or spoil the winner's."""
    remote.store.delete([f"{LOG}/{_name_of(record, remote.has_create_only_writes())}"])


def record_numbers(store: Store) -> list[int]:
    return sorted({_number_of(s.name) for s in store.objects(LOG) if is_record_name(s.name)})


def record_key(number: int) -> str:
    return f"{LOG}/{_stem(number)}.json"


def is_record_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None and _number_of(name) > 0


def is_run(store: Store) -> bool:
    return any(is_record_name(found.name) for found in store.objects(LOG, limit=20))


def list_packs(store: Store) -> dict[str, Stored]:
    return {pack.name: pack for pack in store.objects(PACKS) if re.fullmatch(PACK_NAME, pack.name)}


def has_old_packs(store: Store) -> bool:
    """Old packs without a record mean that the log is lost, or that a first push never ended."""
    times = [found.modified for found in list_packs(store).values()]
    return bool(times) and max(times) < time.time() - _SECONDS_FOR_A_FIRST_PUSH


def _name_of(record: Record, is_exclusive: bool) -> str:
    return f"{_stem(record.number)}{'' if is_exclusive else '-' + record.id}.json"


def _garbled(remote: Remote, record: Record) -> RecordGarbledError:
    return RecordGarbledError(
        f"{remote.url} does not return the bytes of record {record.number} as they were sent",
        "Check the store and any proxy in front of it, or push somewhere else.",
    )


def _read_back(store: Store, key: str, data: bytes) -> str | None:
    """The object's tag, if it holds `data`."""
    for _ in range(2):
        with suppress(MissingKeyError):
            found, tag = store.read_back(key, len(data) + 1)
            if found == data:
                return tag
    return None


def _first_page(remote: Remote) -> list[Stored]:
    """A folder on disk can only be listed whole, but its tag tells whether that is needed."""
    store, written = remote.store, remote.written
    if written and written.folder_tag and written.folder_tag == _folder_tag(store):
        own = store.stat(f"{LOG}/{written.name}")
        # A record that was added right after ours may have left the tag as it was.
        is_last = store.stat(record_key(_number_of(written.name) + 1)) is None
        if own and is_last and _is_newest(written, [own]):
            return [own]
    return store.objects(LOG, limit=_FIRST_PAGE)


def _folder_tag(store: Store) -> str | None:
    folder = None if store.address.service else store.stat(LOG)
    return folder.tag if folder else None


def _is_newest(written: WrittenRecord, page: list[Stored]) -> bool:
    """Whether it is alone at the top of the log, with the size and tag of its read-back."""
    # A record of the same number with an id in its name would sort before it.
    return bool(page and written.tag) and page[0][:3] == (
        written.name,
        len(written.data),
        written.tag,
    )


def _names_newest_first(store: Store, page: list[Stored]) -> Iterator[str]:
    """Lists the whole log only if the caller reads past the first page."""
    names = [found.name for found in page if is_record_name(found.name)]
    if len(names) < len(page):  # other objects share the folder, so the page proves nothing
        names = []
    elif len(page) < _FIRST_PAGE:
        yield from names
        return
    # More records with the page's last number may follow it.
    names = [name for name in names if _number_of(name) != _number_of(names[-1])]
    yield from names
    last = names[-1] if names else ""
    yield from (s.name for s in store.objects(LOG) if is_record_name(s.name) and s.name > last)


def _stem(number: int) -> str:
    """Names count downwards, so that a listing starts with the newest record."""
    return f"{MAX_RECORD_NUMBER - number:012d}"


def _number_of(name: str) -> int:
    return MAX_RECORD_NUMBER - int(name[:12])
