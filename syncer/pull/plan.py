"""Decide, with no I/O, which paths a pull writes or removes, and which ones conflict."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from manifests.model.manifest import Entry, Manifest
from manifests.model.paths import SIDECARS, parents_of, sidecar_owner
from syncer.pull.clearance import Clearance, Fate

ANY_STATE = "*"


class PullPlan(NamedTuple):
    conflicts: dict[str, str]  # path -> why
    strays: list[str]  # set aside without asking: see `Clearance`; or a sidecar with no database
    remove: list[str]

    @property
    def aside(self) -> list[str]:
        """The paths that are moved to `.runsync/replaced/`, since they would otherwise be lost."""
        return sorted({*self.conflicts, *self.strays})


def plan_pull(
    wanted: Mapping[str, Entry],
    local: Manifest,
    replaceable: Mapping[str, Entry],
    journal: Mapping[str, Sequence[str]],
    is_shared: Callable[[str], bool],
    clearance: Clearance,
    unread: Collection[str] = (),
) -> PullPlan:
    """A local file goes only if `journal` has it, or if `replaceable` has it and it is cleared.

    `unread` are the paths that the push could not read, so their absence is no deletion.
    """
    plan, staying = PullPlan({}, [], []), []
    absent_databases = {p for p, e in wanted.items() if e.kind == "database"} - local.entries.keys()
    for path, entry in local.entries.items():
        new, before = wanted.get(path), replaceable.get(path)
        if new is not None and new.identity == entry.identity:
            continue
        if new is None and unread and _is_among(path, unread):
            staying.append(path)
            continue
        states = journal.get(path, ())
        fate: Fate = "refuse"
        why = "was changed here" if before else "is here and was never pushed"
        if entry.identity in states or ANY_STATE in states:
            fate = "discard"
        elif before is not None and before.identity == entry.identity:
            fate, why = clearance.fate(entry, new), clearance.why
        if new is None and sidecar_owner(path) in absent_databases:
            (plan.remove if fate == "discard" else plan.strays).append(path)
        elif fate == "discard":
            if new is None:
                plan.remove.append(path)
        elif new is None and (before is None or fate == "spare") and is_shared(path):
            staying.append(path)
        elif new is None and entry.kind == "directory":
            (plan.remove if fate == "spare" else staying).append(path)
        elif fate == "refuse":
            plan.conflicts[path] = why
        else:
            plan.strays.append(path)
    for left in local.header.left_out:
        staying.append(left.path)
        if left.path in wanted and left.reason != "vanished":
            plan.conflicts[left.path] = f"is in the way ({left.reason})"
    for path in staying:
        for parent in parents_of(path):
            if parent in wanted and wanted[parent].kind != "directory":
                plan.conflicts[parent] = "is a folder with files that were never pushed"
    return plan


def _is_among(path: str, tops: Collection[str]) -> bool:
    return any(each in tops for each in (path, sidecar_owner(path), *parents_of(path)))


def possible_prefixes(
    wanted: Mapping[str, Entry], local: Manifest, conflicts: Iterable[str]
) -> list[Entry]:
    """The wanted files that may only extend the local files that are in their way."""
    pairs = ((local.entries.get(path), wanted.get(path)) for path in conflicts)
    return [
        new
        for old, new in pairs
        if old and new and old.kind == new.kind == "file" and old.size < new.size
    ]


def to_write(
    wanted: Mapping[str, Entry], local: Manifest, anyway: Collection[str] = ()
) -> list[Entry]:
    """The entries that differ from the local ones, lack their WAL, or are named in `anyway`."""
    intact = {path: entry.identity for path, entry in local.entries.items() if path not in anyway}
    for path, state in local.header.databases.items():
        if state.problem and state.problem.code == "wal-missing":
            intact.pop(path, None)
    return [e for path, e in wanted.items() if path not in intact or intact[path] != e.identity]


def journal_states(
    earlier: Mapping[str, Sequence[str]],
    written: Collection[Entry],
    removed: Collection[str],
    local: Mapping[str, Entry],
    aside: Collection[str],
) -> dict[str, list[str]]:
    """The contents that each path may have if this pull is interrupted.

    The next pull may replace those; any other content is a local change.
    """
    states = {path: set(known) for path, known in earlier.items()}
    for entry in written:
        states.setdefault(entry.path, set()).add(entry.identity)
    for path in (*(entry.path for entry in written), *removed):
        if path in local and path not in aside:
            states.setdefault(path, set()).add(local[path].identity)
            if local[path].kind == "database":
                states.update({path + end: {ANY_STATE} for end in SIDECARS})
    return {path: sorted(known) for path, known in states.items()}
