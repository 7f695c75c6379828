"""The URL of one stored run, before anything has been read from it."""

from manifests.base.errors import UnavailableError
from syncer.repository.keys import Keyring
from syncer.stores.base import CreateUnsupportedError, KeyExistsError
from syncer.stores.store import Store

PROBE = "probe"
COMMIT_ROUNDS = 12


class Remote:
    def __init__(self, store: Store, keyring: Keyring) -> None:
        self.store, self.keyring, self.url = store, keyring, store.url
        # Not a cached_property: before Python 3.12 its lock is shared by all instances, so the
        # runs of a backup would probe one at a time.
        self.create_only: bool | None = None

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
