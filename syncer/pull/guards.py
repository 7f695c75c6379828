"""Refuse a pull while an agent is using the files that it would replace."""

from collections.abc import Iterable, Mapping

from manifests.base.errors import ConflictError
from manifests.capture.capture import Captured
from manifests.contract.view import RunView
from manifests.model.paths import parents_of, under_root
from manifests.system.processes import Writer, writers_under
from manifests.system.scan import FileStat, stat_of
from syncer.pull.placement import Placement

_REMEDY = "Stop the agent and pull again, or pull to another directory."


def refuse_live_agent(local: RunView, placement: Placement) -> None:
    attached = [
        Writer(writer.pid, under_root(root, writer.path))
        for root, location in placement.roots.items()
        for writer in writers_under(location)
    ]
    for writer in (*local.writers, *(w for w in attached if w.path in placement.entries)):
        message = f"{placement.to.directory} is in use: {writer} has {writer.path} open"
        raise ConflictError(message, _REMEDY)
    if local.change_seen:
        raise ConflictError(f"{placement.to.directory} is in use: its files are changing", _REMEDY)


def refuse_changes_since(
    local: Captured, placement: Placement, paths: Iterable[str], relinked: Mapping[str, FileStat]
) -> None:
    """Check again just before installing, as an agent may have started during the download."""
    local.view.look_again()
    refuse_live_agent(local.view, placement)
    in_use = {writer.path: writer for writer in local.agent.open_sessions(local.view)}
    for path in paths:
        if path in in_use and _is_rewritten(path, local.view, placement):
            message = f"{in_use[path]} is running, and may append to {placement.location(path)}"
            raise ConflictError(message, _REMEDY)
        for each in (path, f"{path}-wal") if path in local.view.databases else (path,):
            now = stat_of(placement.location(each))
            before = relinked.get(each) or local.listing.stats.get(each)
            is_ignored = before is None and any(left.path == each for left in local.view.left_out)
            if now != before and not is_ignored and not _under_link(each, local.view):
                raise ConflictError(f"{placement.location(each)} changed during the pull", _REMEDY)


def _is_rewritten(path: str, local: RunView, placement: Placement) -> bool:
    wanted = placement.entries.get(path)
    return wanted is None or wanted.identity != local.entries[path].identity


def _under_link(path: str, local: RunView) -> bool:
    """A path below a link is not the run's file: the pull replaces only the link itself."""
    return any(local.entries[p].kind == "link" for p in parents_of(path) if p in local.entries)
