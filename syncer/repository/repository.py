"""A stored run as it was when its head was read."""

from contextlib import suppress
from typing import NamedTuple

from blake3 import blake3

from manifests.base.errors import ConflictError, NotFoundError, NotResumableError, UnavailableError
from manifests.base.findings import Finding, finding
from manifests.base.text import command
from manifests.model.manifest import Manifest
from syncer.format.cipher import PLAIN, Cipher
from syncer.format.head import Head
from syncer.format.records import (
    MAX_RECORD_NUMBER,
    MAX_RECORD_SIZE,
    Record,
    Snapshot,
    encode_record,
    within,
)
from syncer.format.stored_manifest import DamagedSnapshotError, read_entries, read_root
from syncer.repository.log import OWN_NAMES, RecordReader, read_head, record_key, write_record
from syncer.repository.pack_reader import PackReader
from syncer.repository.remote import Remote
from syncer.stores.store import Store


class Repository(NamedTuple):
    """Immutable: `refreshed` and `append` return a new one."""

    remote: Remote
    head: Head
    cipher: Cipher

    @property
    def store(self) -> Store:
        return self.remote.store

    @property
    def url(self) -> str:
        return self.remote.url

    @property
    def is_encrypted(self) -> bool:
        return self.cipher.key is not None

    def refreshed(self) -> "Repository":
        return open_repository(self.remote, self.cipher)

    def append(self, record: Record) -> "Repository | None":
        """None if another writer got there first: refresh, and plan again.

        After an error the record may have been stored all the same; the next command finds out.
        """
        if len(data := encode_record(record, self.cipher)) > MAX_RECORD_SIZE:
            raise UnavailableError(
                f"A record for {self.url} would be over {MAX_RECORD_SIZE:,} bytes"
            )
        if not write_record(self.remote, record, data):
            return None
        return self._replace(head=Head({blake3(data).hexdigest(): record}))

    def records(self, number: int) -> dict[str, Record]:
        """The readable records with that number, by the hash of their bytes."""
        if not 0 < number <= MAX_RECORD_NUMBER:  # it may come from an untrusted `.runsync/`
            return {}
        if any(record.number == number for record in self.head.records.values()):
            return self.head.records
        reader = RecordReader(self.remote, self.cipher, key_is_known=bool(self.head.records))
        return reader.numbered(number)

    def pack_reader(self, jobs: int, readers: int = 1) -> PackReader:
        return PackReader(self.store, self.cipher, jobs, readers)

    def manifest_of(self, snapshot: Snapshot, jobs: int) -> Manifest | None:
        """None if it is damaged."""
        fetch = self.pack_reader(jobs).read
        with suppress(DamagedSnapshotError):
            return read_entries(snapshot, read_root(snapshot, fetch), fetch)
        return None

    def has_pruned(self, snapshot: Snapshot) -> bool:
        return not self.head.unreadable and not within(self.head.kept, snapshot.record)

    def require_newest(self) -> Snapshot:
        """The newest readable snapshot, of a run that must exist."""
        if self.head.number == 0:
            remedy = "Check the URL, and --profile or --endpoint-url."
            if any(name[-1:] == "/" and name not in OWN_NAMES for name in self.store.children(20)):
                remedy = (
                    f"It may be a prefix of runs: {command('runsync', 'ls', self.store.as_typed)}"
                )
            raise NotFoundError(f"There is no run at {self.url}", remedy)
        if self.head.newest is None:
            message = f"No record of {self.url} can be read"
            raise NotResumableError(message, "Push a good copy with --force.", self.record_damage())
        return self.head.newest

    def refuse_damaged_head(self, remedy: str = "") -> None:
        if self.head.unreadable:
            message = f"The newest record of {self.url} is damaged"
            raise NotResumableError(message, remedy, self.record_damage())

    def refuse_fork(self) -> None:
        if len(rivals := self.head.rivals) > 1:
            names = " and ".join(f"{s.id[:8]} from {s.host}" for s in rivals)
            raise ConflictError(
                f"{self.url} has forked: {names} were pushed at once",
                "Look at each with "
                f"{command('runsync', 'pull', self.store.as_typed, 'DIR', '--at', 'ID')}, "
                "then push the one to keep with --force.",
            )

    def record_damage(self) -> list[Finding]:
        """A finding for each damaged record above the newest readable one."""
        return [
            finding("record-damaged", f"record {number} is damaged", record_key(number))
            for number in self.head.unreadable
        ]

    def scrub_damage(self, snapshot: Snapshot) -> list[Finding]:
        """A finding if a scrub has recorded the snapshot as damaged."""
        if not self.head.is_damaged(snapshot):
            return []
        remedy = "Push from a good copy to heal the run."
        return [finding("stored-bytes-damaged", "a scrub found packs of it damaged", remedy=remedy)]

    def unencrypted_warning(self) -> list[Finding]:
        """A user who has set a password may believe that the run is encrypted."""
        if self.remote.keyring.is_given and not self.is_encrypted:
            return [finding("not-encrypted", "the stored run is not encrypted")]
        return []


def open_repository(remote: Remote, cipher: Cipher = PLAIN) -> Repository:
    """Read the head. `cipher` is kept while no record names a key, as during a first push."""
    return Repository(remote, *read_head(remote, cipher))
