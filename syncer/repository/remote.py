"""The URL of a stored run, or of a prefix of runs, before anything has been read from it."""

from typing import NamedTuple

from manifests.base.errors import UnavailableError
from syncer.repository.keys import Keyring
from syncer.stores.address import Address
from syncer.stores.base import CreateUnsupportedError, KeyExistsError
from syncer.stores.options import StoreOptions
from syncer.stores.store import Store

PROBE = "probe"
COMMIT_ROUNDS = 12

_MOST_CONTINUED = 64
_continued: dict[str, "Remote"] = {}


class WrittenRecord(NamedTuple):
    """A record as it was read back. On disk, `folder_tag` is the log folder's at that time."""

    name: str
    data: bytes
    tag: str
    folder_tag: str | None


class Remote:
    def __init__(self, store: Store, keyring: Keyring | None = None, name: str = "") -> None:
        self.store, self.keyring, self.url = store, keyring or Keyring(store.options), store.url
        self.name = name  # its path below the prefix, if it is one run of many
        # Not a cached_property: before Python 3.12 its lock is shared by all instances, so the
        # runs of a backup would probe one at a time.
        self.create_only: bool | None = None
        self.written: WrittenRecord | None = None

    def below(self, name: str) -> "Remote":
        """The run with that name under this prefix. The runs share a keyring."""
        address = self.store.address.child(name) if name else self.store.address
        return Remote(Store(address, self.store.options), self.keyring, name)

    def continued(self) -> "Remote":
        """For a series of checkpoints: take over what the last one learned, if it committed."""
        earlier = _continued.pop(self.url, None)
        if earlier and earlier.written and earlier.store.options == self.store.options:
            self.keyring, self.create_only = earlier.keyring, earlier.create_only
            self.written = earlier.written
        _continued[self.url] = self
        if len(_continued) > _MOST_CONTINUED:
            del _continued[next(iter(_continued))]
        return self

    def has_create_only_writes(self) -> bool:
        """Found by trying, because some stores accept the condition and then ignore it."""
        if self.create_only is None:
            self.create_only = self._probe()
        return self.create_only

    def too_busy(self) -> UnavailableError:
        return UnavailableError(
            f"Others committed to {self.url} first, {COMMIT_ROUNDS} times", "Run the command again."
        )

    def _probe(self) -> bool:
        try:
            for _ in range(2):
                self.store.create(PROBE, b"runsync writes this twice to test create-only writes\n")
        except KeyExistsError:
            return True
        except CreateUnsupportedError:
            pass
        return False


class Counterpart(NamedTuple):
    """A command's second store, whose runs are named like the first's. It can be pickled."""

    address: Address
    options: StoreOptions
    keyring: Keyring | None

    @classmethod
    def of(cls, prefix: Remote, *, for_workers: bool) -> "Counterpart":
        address, options = prefix.store.address, prefix.store.options
        if for_workers:
            return cls(address, options.for_workers(address.service), None)
        return cls(address, options, prefix.keyring)

    def matching(self, run: Remote) -> Remote:
        return Remote(Store(self.address, self.options), self.keyring).below(run.name)
