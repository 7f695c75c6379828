"""Sessions travel, but a machine keeps its own settings and identity unless the user names them."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence

from manifests.agents import table
from manifests.base.errors import UsageError
from manifests.capture.nested import Nested, find_by_files
from manifests.capture.owners import identity_names, other_agents
from manifests.contract.agent import Agent
from manifests.directory.run import Run
from manifests.model.manifest import Entry
from manifests.model.paths import parents_of, without_litter
from manifests.system.scan import scan
from syncer.pull.placement import Placement


class Homes(Agent):
    """The settings of each agent's home in a directory, whichever rules judge the directory."""

    def __init__(self, homes: Nested) -> None:
        self._homes = [
            (f"{folder}/" if folder else "", agent)
            for folder, agents in sorted(homes.items())
            for agent in agents
            if agent.settings
        ]

    def machine_part(self, path: str) -> str | None:
        """The outermost home decides: one inside it, as in an Archon run, is part of a session."""
        for prefix, agent in self._homes:
            if path.startswith(prefix):
                part = agent.machine_part(path.removeprefix(prefix))
                return part and prefix + part
        return None


def homes_in(run: Run, agent: Agent, placement: Placement, excludes: Sequence[str]) -> Agent:
    """Rules for the homes that the directory holds now, or will hold after the pull."""
    if agent.settings:
        return agent
    directory = run.directory
    stored = {path: None for path in placement.entries if "://" not in path}
    paths = without_litter({**scan(directory, [*run.excludes, *excludes]).stats, **stored})
    fitting = list(table.fitting_files(directory, paths))
    homes = find_by_files(directory, paths, agent, fitting, at_top=False)
    homes[""] = other_agents(fitting, agent)
    # This machine's own homes have settings before they have a session.
    for name, spec in table.specs():
        for home in spec.homes() if spec.homes else ():
            if directory in home.parents:
                folder = str(home.relative_to(directory))
                homes.setdefault(folder, []).append(table.recorded(name))
    return Homes(homes)


def parts_to_keep(
    placement: Placement, agent: Agent, take: Collection[str], unfinished: Iterable[str]
) -> set[str]:
    """The snapshot's settings that must not be written, each a file or a folder as a whole."""
    stored = set(filter(None, map(agent.machine_part, placement.entries)))
    if unknown := set(take) - stored:
        choices = f"Name one of {', '.join(sorted(stored))}." if stored else "Drop --take."
        raise UsageError(f"The snapshot has no setting called {min(unknown)}", choices)
    half_written = set(map(agent.machine_part, unfinished))
    unnamed = stored - set(take) - half_written
    names = identity_names()
    # Snapshots from earlier releases hold the identity of the machine that pushed them.
    identities = {part for part in unnamed if os.path.basename(part) in names}
    return identities | {part for part in unnamed if os.path.lexists(placement.location(part))}


def without(placement: Placement, agent: Agent, parts: Collection[str]) -> Placement:
    if not parts:
        return placement
    entries = {p: e for p, e in placement.entries.items() if agent.machine_part(p) not in parts}
    return placement._replace(entries=entries)


def with_local(placement: Placement, agent: Agent, local: Mapping[str, Entry]) -> Placement:
    """Count the machine's own files as wanted, so the pull neither removes nor reports them."""
    written = {None, *map(agent.machine_part, placement.entries)}
    own = {path: entry for path, entry in local.items() if agent.machine_part(path) not in written}
    if not own:
        return placement
    above = {folder: local[folder] for path in own for folder in parents_of(path)}
    return placement._replace(entries={**above, **placement.entries, **own})


def differing(
    agent: Agent, parts: Collection[str], stored: Mapping[str, Entry], local: Mapping[str, Entry]
) -> list[str]:
    """Those of `parts` that the snapshot would have changed."""
    changed = (p for p, e in stored.items() if p not in local or local[p].identity != e.identity)
    return sorted(set(parts).intersection(map(agent.machine_part, changed))) if parts else []


def not_stored(agent: Agent, merged: Placement, stored: Placement) -> list[str]:
    """The machine's own settings of which the snapshot has no equal copy."""
    theirs = stored.entries
    own = (
        p for p, e in merged.entries.items() if p not in theirs or theirs[p].identity != e.identity
    )
    return sorted(set(filter(None, map(agent.machine_part, own))))
