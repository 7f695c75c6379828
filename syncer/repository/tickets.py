"""Order the jobs that start while the log is empty, since a record needs a snapshot."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from manifests.base.errors import UnavailableError
from syncer.format.records import Rank
from syncer.repository.log import LOG, is_record_name
from syncer.stores.base import Stored
from syncer.stores.store import Store

_PREFIX = "start-"
_NAME = re.compile(_PREFIX + r"([0-9]{1,11})-([0-9a-f]{32})\.json")


def list_tickets(store: Store) -> dict[Rank, str]:
    """The key of each ticket, by its job's rank."""
    names = filter(None, (_NAME.fullmatch(found.name) for found in store.objects(LOG, _PREFIX)))
    return {(0, int(name[1]), name[2]): f"{LOG}/{name[0]}" for name in names}


def unsaved_since(log: Sequence[Stored]) -> float | None:
    """When the first job started, if this listing of a log has tickets and no record."""
    if any(is_record_name(found.name) for found in log):
        return None
    return min((found.modified for found in log if _NAME.fullmatch(found.name)), default=None)


def take_ticket(store: Store, job_id: str) -> Rank:
    number = max((rank[1] for rank in list_tickets(store)), default=0) + 1
    store.write(f"{LOG}/{_PREFIX}{number}-{job_id}.json", b"{}\n")
    return 0, number, job_id


def delete_tickets(store: Store, is_spent: Callable[[Rank], bool]) -> None:
    with suppress(UnavailableError):  # a job's credentials need not allow it to delete
        store.delete([key for rank, key in list_tickets(store).items() if is_spent(rank)])
