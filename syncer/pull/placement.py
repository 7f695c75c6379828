"""Where a snapshot's paths go on this machine.

Local settings choose where attached roots go. Paths from the store are untrusted.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from manifests.agents.kit.json_values import as_path, as_project
from manifests.agents.table import Unavailable
from manifests.base.codes import CODES
from manifests.base.errors import NotResumableError, UsageError
from manifests.base.findings import Finding
from manifests.contract.adaptation import Adapted
from manifests.contract.agent import Agent, Attachment, Destination
from manifests.directory.state import State
from manifests.judge.rules import run_rule
from manifests.model.manifest import Entry, Header, Manifest
from manifests.model.paths import first_collision, first_unsafe, split_root
from manifests.system.machine import PathMap


class Placement(NamedTuple):
    to: Destination
    roots: dict[str, Path]
    entries: dict[str, Entry]  # under their new names
    renames: list[Adapted]  # for the report
    workdirs: dict[str, str]  # the header's working directories, mapped to this machine
    failures: list[Finding]  # of the rules that rename and map

    def location(self, path: str) -> Path:
        root, below = split_root(path)
        return (self.roots[root] if root else self.to.directory) / below

    def attachments(self, agent: Agent, replaceable: Mapping[str, Entry]) -> list[Attachment]:
        """What to capture below each root: whole folders, or in a shared root the run's files."""
        paths: dict[str, set[str]] = {root: set() for root in self.roots}
        for path, entry in (*self.entries.items(), *replaceable.items()):
            root, below = split_root(path)
            if root in paths and root in agent.own_roots:
                paths[root].add(below.partition("/")[0])
            elif root in paths and entry.kind != "directory":
                # A copied `.runsync/` can put any path in `replaceable`, which a pull may remove.
                is_link = entry.kind == "link"
                if agent.admits(root, below, is_folder=False, is_link=is_link):
                    paths[root].add(below)
        return [Attachment(root, self.roots[root], sorted(paths[root])) for root in paths]


def destination(header: Header, directory: Path, asked: PathMap) -> Destination:
    implied = [(header.directory, str(directory)), (header.home, os.path.expanduser("~"))]
    usable = [(old, new) for old, new in implied if old.startswith("/") and old != "/"]
    # In order of precedence: the directory that the user named, --map, and the home folder.
    here = PathMap.of(
        [*usable[:1], *asked.pairs, *(p for p in usable[1:] if not asked.covers(p[0]))]
    )
    moved = here.after(PathMap.of(header.moved))
    own = [pair for pair in moved.pairs if pair[1] == str(directory)]
    return Destination(directory, asked, PathMap.of([*own, *asked.pairs, *moved.pairs]))


def place(manifest: Manifest, agent: Agent, to: Destination, *, as_is: bool) -> Placement:
    header, entries = manifest.header, manifest.entries
    used = {split_root(path)[0] for path in entries} - {""}
    roots = {root: _root_location(agent, root, header.roots[root], to) for root in sorted(used)}
    failures: list[Finding] = []
    settled = run_rule(lambda: _earlier_moves(manifest, agent, to), failures)
    to = to._replace(settled=settled or PathMap())
    rename = None if as_is else run_rule(lambda: agent.renaming(header, to), failures)
    renamed = {path: new for path in entries if (new := rename(path)) != path} if rename else {}
    if renamed:
        entries = _renamed(entries, renamed)
    for path, entry in entries.items() if roots else ():
        root, below = split_root(path)
        kinds = {"is_folder": entry.kind == "directory", "is_link": entry.kind == "link"}
        if root and not agent.admits(root, below, **kinds):
            raise _refusal(f"{path} is not one of {agent.name}'s session files")
    notes = [  # a path that only moved along with its folder gets no note of its own
        Adapted(path=new, change=f"renamed from {old}")
        for old, new in renamed.items()
        if old.rpartition("/")[2] != new.rpartition("/")[2] or "/" not in split_root(old)[1]
    ]

    def moved_workdirs() -> dict[str, str]:
        moved = {key: agent.moved_workdir(cwd, header, to) for key, cwd in header.workdirs.items()}
        return {renamed.get(key, key): cwd for key, cwd in moved.items()}

    workdirs = None if as_is else run_rule(moved_workdirs, failures)
    return Placement(to, roots, entries, notes, workdirs or {}, failures)


def refuse_collisions(paths: dict[str, Entry], probe_folder: Path) -> None:
    """Refuse names that differ only in a case or Unicode form that the filesystem ignores."""
    ignored = _folding_of(probe_folder)
    if any(ignored) and (pair := first_collision(paths, *ignored)):
        raise UsageError(
            f"{pair[0]} and {pair[1]} would be one file on this filesystem; nothing was written",
            "Pull to a filesystem that tells such names apart.",
        )


def _folding_of(folder: Path) -> tuple[bool, bool]:
    """Whether the filesystem of `folder` ignores case, and whether it ignores Unicode form."""
    probe = folder / os.fsdecode("probe-\u00e9".encode())
    probe.touch()
    try:
        others = ("PROBE-\u00e9", "probe-e\u0301")
        case, form = ((folder / os.fsdecode(name.encode())).exists() for name in others)
        return case, form
    finally:
        probe.unlink()


def _root_location(agent: Agent, root: str, origin: str, to: Destination) -> Path:
    if isinstance(agent, Unavailable):
        raise UsageError(
            f"The run has attached files, and its rules ({agent.name}) are not on this machine",
            "Pass them with --agent FILE.toml, or upgrade runsync.",
        )
    location = agent.root_location(root, origin, to)
    if location is None:
        raise _refusal(f"{agent.name} has no attached root called {root}")
    location = location.resolve()
    if location.is_relative_to(to.directory) or to.directory.is_relative_to(location):
        raise UsageError(
            f"The attached root {root} ({location}) and {to.directory} would overlap",
            "Pull to another directory, or move the root with --map OLD=NEW.",
        )
    return location


def _earlier_moves(stored: Manifest, agent: Agent, to: Destination) -> PathMap:
    """Where earlier pulls put each working directory, so that their --map is not undone."""
    local = State(to.directory).intact_manifest() if to.directory.is_dir() else None
    if local is None or local.header.agent != agent.name:
        return PathMap()
    moved_since, places = PathMap.of(local.header.moved), dict[str, set[str]]()
    for stored_key, local_key in agent.counterparts(stored, local):
        old = as_project(stored.header.workdirs.get(stored_key))
        if old and (new := as_path(local.header.workdirs.get(local_key))):
            places.setdefault(old, set()).add(moved_since(new))
    return PathMap.of((old, min(new)) for old, new in places.items() if len(new) == 1)


def _renamed(entries: dict[str, Entry], names: dict[str, str]) -> dict[str, Entry]:
    result: dict[str, Entry] = {}
    for path, entry in entries.items():
        new = names.get(path, path)
        other = result.setdefault(new, replace(entry, path=new) if new != path else entry)
        if other.identity != entry.identity:
            remedy = "Remove one of them where it was pushed, or pull --as-is."
            raise _refusal(f"two different files would both become {new}", remedy)
    if unsafe := first_unsafe(result):
        raise _refusal(f"{unsafe[0]} {unsafe[1]}")
    return result


def _refusal(reason: str, remedy: str = "Do not trust this store.") -> NotResumableError:
    message = f"The snapshot was refused: {reason}"
    return NotResumableError(message, f"Nothing was written. {remedy}")


def adapted_header(header: Header, placement: Placement) -> Header:
    """The header of a run that has been adapted to this machine."""
    cured = {name for name, code in CODES.items() if code.is_cured_by_adapting}
    here = {
        "findings": [found for found in header.findings if found.code not in cured],
        "roots": {root: str(location) for root, location in placement.roots.items()},
        "workdirs": placement.workdirs,
        "moved": [],
    }
    return header.model_copy(update=here)
