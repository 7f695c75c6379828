"""What a pull must not write over: a working agent, or the only copy of a file."""

from collections.abc import Iterable
from contextlib import suppress

from manifests.base.errors import ConflictError
from manifests.capture.capture import Captured
from manifests.contract.view import RunView
from manifests.directory.state import Position
from manifests.model.paths import parents_of, split_root, under_root
from manifests.system.processes import Writer, writers_under
from manifests.system.scan import stat_of
from syncer.format.records import Snapshot, within
from syncer.format.stored_manifest import DamagedSnapshotError, read_index
from syncer.pull.placement import Placement
from syncer.repository.confirm import confirm_packs
from syncer.repository.history import snapshots_at
from syncer.repository.pack_reader import PackReader
from syncer.repository.repository import Repository

_STOP_IT = "Stop the agent and pull again, or pull to another directory."


def is_still_stored(
    repository: Repository, position: Position, wanted: Snapshot, reader: PackReader
) -> bool:
    """Whether the store still has the files that a pull of `wanted` would replace."""
    head = repository.head
    if position.record in head.unreadable or within(head.damaged, position.record):
        return False
    if position.record <= wanted.record:  # going forwards, they are history like any other
        return True
    own = [s for s in snapshots_at(repository, position.record) or () if s.id == position.id]
    if not (own and within(head.kept, position.record)):
        return False
    with suppress(DamagedSnapshotError):
        contents = read_index(own[0], reader.read).contents
        return len(confirm_packs(repository, contents.packs, contents.chunks.values)) == len(
            contents.packs
        )
    return False


def refuse_live_agent(local: RunView, placement: Placement) -> None:
    attached = [
        Writer(writer.pid, under_root(root, writer.path))
        for root, location in placement.roots.items()
        for writer in writers_under(location)
    ]
    for writer in (*local.writers, *(w for w in attached if w.path in placement.entries)):
        message = f"{placement.to.directory} is in use: {writer} has {writer.path} open"
        raise ConflictError(message, _STOP_IT)
    if local.change_seen:
        raise ConflictError(f"{placement.to.directory} is in use: its files are changing", _STOP_IT)


def refuse_changes_since(
    local: Captured, placement: Placement, paths: Iterable[str], *, is_new: bool
) -> None:
    """The download took time, and an agent may have started meanwhile."""
    local.view.look_again()
    refuse_live_agent(local.view, placement)
    seen = local.listing.stats
    for path in paths:
        if is_new and not split_root(path)[0]:
            continue
        for each in (path, f"{path}-wal") if path in local.view.databases else (path,):
            now = stat_of(placement.location(each))
            before = seen.get(each)
            is_ignored = before is None and any(left.path == each for left in local.view.left_out)
            if now != before and not is_ignored and not _under_link(each, local.view):
                raise ConflictError(f"{placement.location(each)} changed during the pull", _STOP_IT)


def _under_link(path: str, local: RunView) -> bool:
    """What lies behind a link that is about to be replaced is not the run's."""
    return any(local.entries[p].kind == "link" for p in parents_of(path) if p in local.entries)
