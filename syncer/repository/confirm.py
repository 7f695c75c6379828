"""Confirm that the packs which a push would reuse have not changed since their read-back."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain, groupby

from manifests.base.workers import in_order
from syncer.format.frames import MAX_PACK_SIZE, PACKS, Chunk, PackInfo, pack_key
from syncer.format.pack_names import ERA_DIGITS, is_brief
from syncer.format.records import Snapshot
from syncer.format.stored_manifest import DamagedSnapshotError, read_index
from syncer.repository.pack_writer import holds
from syncer.repository.repository import Repository
from syncer.stores.base import MissingKeyError, Stored
from syncer.stores.store import Store

_REQUESTS = 16
_READS = 4
# One request for a single pack costs about as much as this many lines of a listing.
_LINES_PER_REQUEST = 10


def find_packs(store: Store, names: Collection[str], expected_total: int) -> dict[str, Stored]:
    """A listing of all packs grows with the history, so a few among many are looked up apart."""
    groups = _by_prefix(names, ERA_DIGITS if store.address.lists_by_prefix else None)
    if not groups:
        return {}
    if len(groups) * _LINES_PER_REQUEST >= expected_total:
        found = store.objects(PACKS)
    else:
        found = [*chain(*in_order(partial(_look_up, store), groups, _REQUESTS))]
    return {stored.name: stored for stored in found if stored.name in names}


def _look_up(store: Store, names: list[str]) -> list[Stored]:
    """List the start of the names' common prefix, and look for any that lie beyond it likewise."""
    if len(names) == 1:
        return [stored] if (stored := store.stat(pack_key(names[0]))) else []
    prefix = names[0]
    while not names[-1].startswith(prefix):  # they are sorted, so all between share it too
        prefix = prefix[:-1]
    if is_brief(names[-1]):  # the history's follow them, so the listing will reach any limit
        limit = len(names) * 5 // 4 + _LINES_PER_REQUEST
    else:
        limit = (len(names) + _LINES_PER_REQUEST) * _LINES_PER_REQUEST
    if len(found := store.objects(PACKS, prefix, limit)) == limit:
        beyond = [name for name in names if name > found[-1].name]
        for group in _by_prefix(beyond, len(prefix) + 1):
            found += _look_up(store, group)
    return found


def _by_prefix(names: Iterable[str], length: int | None) -> list[list[str]]:
    return [list(group) for _, group in groupby(sorted(names), lambda name: name[:length])]


def is_intact(repository: Repository, snapshot: Snapshot) -> bool:
    """Whether every pack of the snapshot is as it was when it was read back."""
    with suppress(DamagedSnapshotError):
        needed = read_index(snapshot, repository.pack_reader(1).read).contents
        confirmed = confirm_packs(repository, needed.packs, needed.chunks.values)
        return len(confirmed) == len(needed.packs)
    return False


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
