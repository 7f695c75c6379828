"""Confirm that the packs which a push would reuse have not changed since their read-back."""

from collections.abc import Callable, Collection
from contextlib import suppress

from manifests.base.workers import in_order
from syncer.format.frames import MAX_PACK_SIZE, PACKS, Chunk, PackInfo, pack_key
from syncer.repository.pack_writer import holds
from syncer.repository.repository import Repository
from syncer.stores.base import MissingKeyError, Stored
from syncer.stores.store import Store

_REQUESTS = 16
_READS = 4
# One request for a single pack costs about as much as this many lines of a listing.
_LINES_PER_REQUEST = 10


def find_packs(store: Store, names: Collection[str], expected_total: int) -> dict[str, Stored]:
    """A listing grows with the history, so a few packs among many are looked up one by one."""
    if not names:
        return {}
    if len(names) * _LINES_PER_REQUEST < expected_total:
        found = in_order(lambda name: store.stat(pack_key(name)), names, _REQUESTS)
        return {stored.name: stored for stored in found if stored}
    return {stored.name: stored for stored in store.objects(PACKS) if stored.name in names}


def confirm_packs(
    repository: Repository, packs: dict[str, PackInfo], chunks_in: Callable[[], Collection[Chunk]]
) -> dict[str, PackInfo]:
    """The packs that are intact, with their current tags. One whose tag changed is read again.

    This must follow the reading of the head, because a prune commits first and deletes second.
    """
    head = repository.head
    if head.unreadable:  # the damaged record may have condemned any of them
        return {}
    candidates = packs.keys() - head.condemned - head.damaged_packs
    found = find_packs(repository.store, candidates, head.number)
    same = (n for n, now in found.items() if now.size == packs[n].size and now.tag == packs[n].tag)
    usable = {name: packs[name] for name in same}
    retagged: dict[str, list[Chunk]] = {name: [] for name in found.keys() - usable.keys()}
    for chunk in chunks_in() if retagged else ():
        if chunk.pack in retagged:
            retagged[chunk.pack].append(chunk)

    def read_again(name: str) -> tuple[str, PackInfo | None]:
        with suppress(MissingKeyError):
            data, tag = repository.store.read_back(
                pack_key(name), min(found[name].size, MAX_PACK_SIZE) or 1
            )
            if holds(
                data, sorted(retagged[name], key=lambda chunk: chunk.offset), repository.cipher
            ):
                return name, PackInfo(len(data), tag, packs[name].content)
        return name, None

    usable.update((name, info) for name, info in in_order(read_again, retagged, _READS) if info)
    return usable
