"""The guard against lost work: what a pull may do with a file that is as it was last synced.

Such a file is discarded only if the store's current history has what it holds. Otherwise it is set
aside and named, or the pull is refused. A file that changed here is always a conflict.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from manifests.base.findings import Session, select_session
from manifests.model.manifest import Entry

# What the pulled snapshot is to the directory's position. "later": its writer did not say.
Direction = Literal["same", "earlier", "descendant", "later", "override"]
Storage = Literal["intact", "pruned", "damaged"]
# "spare": stay in place if the folder is shared and the snapshot has no such path; else set aside.
Fate = Literal["discard", "set-aside", "spare", "refuse"]


class Clearance(NamedTuple):
    removed: Fate = "discard"
    shrunk: Fate = "discard"  # replaced by a smaller file, or by any other database
    replaced: Fate = "discard"
    why: str = ""

    def fate(self, old: Entry, new: Entry | None) -> Fate:
        if old.kind == "directory" and self.removed == "set-aside":
            return "discard"  # it is removed only once it is empty
        if new is None:
            return self.removed
        return self.shrunk if old.kind == "database" or new.size < old.size else self.replaced


def clear(
    direction: Direction,
    storage: Storage,
    here: Sequence[Session],
    pulled: Sequence[Session],
    session: str | None,
) -> Clearance:
    """`storage` is that of the position's snapshot, and `session` is the one the user named."""
    items = {each.id: each.items or 0 for each in pulled}
    gone = {each.id for each in here} - items.keys()
    behind = gone | {each.id for each in here if items.get(each.id, 0) < (each.items or 0)}
    if storage == "damaged" or (direction == "earlier" and storage == "pruned"):
        return Clearance("refuse", "refuse", "refuse", "is no longer intact in the store")
    if direction == "earlier" and session is not None:
        named = select_session(pulled, session)
        if behind - {named.id if named else ""}:
            why = "would be rolled back along with other sessions than the one named"
            return Clearance("refuse", "refuse", "refuse", why)
    if direction == "override" or (direction == "later" and behind):
        why = "was pushed over the one that this directory had, and does not carry its work on"
        return Clearance("spare", "set-aside", "set-aside", why)
    # A descendant may have compacted a session, but an earlier snapshot simply has less of it.
    if gone or (direction == "earlier" and behind):
        return Clearance("set-aside", "set-aside", why="lacks history that this directory had")
    if storage == "pruned" and direction != "same":
        return Clearance("set-aside", why="lacks files that the store no longer has")
    return Clearance()
