"""When a snapshot was saved, if the clock of the machine that pushed it was ahead."""

from datetime import UTC, datetime, timedelta

from syncer.format.records import Snapshot
from syncer.repository.log import LOG, record_key
from syncer.stores.store import Store

# Clocks that differ by less than this are taken to agree.
CLOCK_SKEW = timedelta(minutes=5)


class Dates:
    def __init__(self, store: Store) -> None:
        self.now = datetime.now(UTC)
        self._store = store
        self._received: dict[str, float] | None = None

    def saved(self, snapshot: Snapshot) -> datetime:
        """The snapshot's date or, if that is in the future, when the store received its record."""
        if snapshot.created <= self.now + CLOCK_SKEW:
            return snapshot.created
        if self._received is None:
            self._received = {_stem(s.name): s.modified for s in self._store.objects(LOG)}
        received = self._received.get(_stem(record_key(snapshot.record)), float("inf"))
        # A disk on the machine with the wrong clock dates the record wrongly too.
        is_credible = received <= (self.now + CLOCK_SKEW).timestamp()
        return datetime.fromtimestamp(received, UTC) if is_credible else snapshot.created

    def is_unknown(self, snapshot: Snapshot) -> bool:
        return self.saved(snapshot) > self.now + CLOCK_SKEW


def _stem(key: str) -> str:
    return key.rpartition("/")[2].removesuffix(".json").partition("-")[0]
