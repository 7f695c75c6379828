"""Remove a whole stored run."""

from manifests.base.documents import Text
from manifests.base.errors import NotFoundError, UnavailableError
from manifests.model.report import Result
from syncer.format.frames import PACKS, pack_key
from syncer.repository.log import LOG, NEW_KEY, is_record_name, list_packs
from syncer.repository.remote import PROBE, Remote
from syncer.repository.tickets import list_tickets

_ROUNDS = 5


class RemoveResult(Result):
    """`bytes_in_old_versions` were deleted but not freed, because the bucket has versioning."""

    url: Text
    records: int
    packs: int
    bytes_freed: int
    dry_run: bool
    bytes_in_old_versions: int = 0


def remove(remote: Remote, *, dry_run: bool) -> RemoveResult:
    """Needs no password, and deletes only objects that are named like records and packs."""
    store = remote.store
    records = packs = deleted = hidden = 0
    # Repeat until nothing is left, or a concurrent push could leave a record without its packs.
    for _ in range(_ROUNDS):
        old_records = [found for found in store.objects(LOG) if is_record_name(found.name)]
        old_packs = list_packs(store).values()
        records, packs = records + len(old_records), packs + len(old_packs)
        record_sizes = {f"{LOG}/{found.name}": found.size for found in old_records}
        pack_sizes = {pack_key(found.name): found.size for found in old_packs}
        sizes = record_sizes | pack_sizes
        deleted += sum(sizes.values())
        if dry_run or not (old_records or old_packs):
            break
        # The newest record goes after the others and before the packs, so that a crash
        # leaves neither a rolled-back run nor a snapshot without its packs.
        keys = list(record_sizes)
        for batch in (keys[1:], keys[:1], list(pack_sizes)):
            hidden += sum(sizes[key] for key in store.delete(batch))
    else:
        raise UnavailableError(
            f"{remote.url} keeps filling up", "Stop what pushes to it, and try again."
        )
    tickets = list(list_tickets(store).values())
    if not (records or packs or tickets or store.stat(PROBE) or store.stat(NEW_KEY)):
        raise NotFoundError(
            f"There is no run at {remote.url}", "rm takes one run's URL, not a prefix."
        )
    if not dry_run:
        store.delete([PROBE, NEW_KEY, *tickets])
        for folder in (LOG, PACKS, ""):
            store.remove_empty_folder(folder)
    return RemoveResult(
        url=remote.url,
        records=records,
        packs=packs,
        bytes_freed=deleted - hidden,
        bytes_in_old_versions=hidden,
        dry_run=dry_run,
    )
