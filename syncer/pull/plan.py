"""What a pull must do to each path, and what stands in its way."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from manifests.base.findings import Finding, finding
from manifests.model.manifest import Entry, Manifest
from manifests.model.paths import SIDECARS, parents_of, sidecar_owner

ANY_STATE = "*"


@dataclass
class PullPlan:
    conflicts: dict[str, str] = field(default_factory=dict)  # path -> why
    strays: list[str] = field(default_factory=list)  # sidecars without a database: set aside
    remove: list[str] = field(default_factory=list)

    def findings(self) -> list[Finding]:
        return [finding("local-change", why, path) for path, why in self.conflicts.items()]


def plan_pull(
    target: Mapping[str, Entry],
    local: Manifest,
    position: Mapping[str, Entry],
    journal: Mapping[str, Sequence[str]],
    leave_alone: Callable[[str], bool],
) -> PullPlan:
    """`leave_alone` names the paths that are not ours to remove or to object to."""
    plan, staying = PullPlan(), []
    for path, entry in local.entries.items():
        wanted, before = target.get(path), position.get(path)
        if wanted is not None and wanted.identity == entry.identity:
            continue
        states = journal.get(path, ())
        is_ours = before is not None and before.identity == entry.identity
        is_ours = is_ours or entry.identity in states or ANY_STATE in states
        if wanted is None and _is_stray_sidecar(path, target, local.entries):
            (plan.remove if is_ours else plan.strays).append(path)
        elif wanted is None and before is None and leave_alone(path):
            staying.append(path)
        elif is_ours:
            if wanted is None:
                plan.remove.append(path)
        elif wanted is None and entry.kind == "directory":
            staying.append(path)
        else:
            plan.conflicts[path] = "was changed here" if before else "is here and was never pushed"
    for left in local.header.left_out:
        staying.append(left.path)
        if left.path in target and left.reason != "vanished":
            plan.conflicts[left.path] = f"is in the way ({left.reason})"
    for path in staying:
        for parent in parents_of(path):
            if parent in target and target[parent].kind != "directory":
                plan.conflicts[parent] = "is a folder with files that were never pushed"
    return plan


def _is_stray_sidecar(path: str, target: Mapping[str, Entry], local: Mapping[str, Entry]) -> bool:
    owner = sidecar_owner(path) or ""
    is_database = owner in target and target[owner].kind == "database"
    return is_database and owner not in local


def to_write(target: Mapping[str, Entry], local: Manifest) -> list[Entry]:
    """A database with the right content is still replaced if a leftover sidecar spoils it."""
    here = local.entries
    spoiled = {
        path
        for path, state in local.header.databases.items()
        if state.problem and state.problem.code == "wal-missing"
    }
    return [
        entry
        for path, entry in target.items()
        if path not in here or here[path].identity != entry.identity or path in spoiled
    ]


def journal_states(
    earlier: Mapping[str, Sequence[str]],
    written: Collection[Entry],
    removed: Collection[str],
    local: Mapping[str, Entry],
    conflicts: Collection[str],
) -> dict[str, list[str]]:
    """Every identity that a path may have, and be ours, if the pull stops half way."""
    states = {path: set(known) for path, known in earlier.items()}
    for entry in written:
        states.setdefault(entry.path, set()).add(entry.identity)
    for path in (*(entry.path for entry in written), *removed):
        if path in local and path not in conflicts:
            states.setdefault(path, set()).add(local[path].identity)
            if local[path].kind == "database":
                states.update({path + end: {ANY_STATE} for end in SIDECARS})
    return {path: sorted(known) for path, known in states.items()}
