"""Find the runs of known agents inside a directory, which is never more sound than they are."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from manifests.agents import table
from manifests.base.findings import Finding, finding, weigh
from manifests.contract.agent import Agent
from manifests.contract.view import RunView
from manifests.model.manifest import GENERIC, DatabaseState, Entry, Header
from manifests.model.paths import DATABASE_SUFFIXES, SIDECARS, parents_of, sidecar_owner

Value = TypeVar("Value")
Nested = dict[str, list[Agent]]  # by folder, which is "" for a second agent in the run's own

_LEVELS_ABOVE_A_SIGN = 7  # as far as any agent keeps a session file below its folder
_DATABASE_ENDINGS = (*DATABASE_SUFFIXES, *SIDECARS)
# Every agent names its transcripts with an id or a time.
_TRANSCRIPT = re.compile(r"(?:[0-9a-fA-F]{8}|\d-\d\dT\d)[^/]*\.jsonl(?:\.zst)?$")


def find_by_files(
    directory: Path, paths: Collection[str], outer: Agent, fitting: Sequence[str], *, at_top: bool
) -> Nested:
    """A folder is a run if an agent detects it and claims a sign there that no run above it does.

    A sign is a database, a transcript or one of the agents' markers. `fitting` has the agents
    that recognise the directory itself.
    """
    specs = {name: spec for name, spec in table.specs() if spec.by_files}
    markers = {marker for spec in specs.values() for marker in spec.nested_markers}
    signs = {path for path in paths if path.endswith(_DATABASE_ENDINGS)}
    signs.update(path for path in paths if ".jsonl" in path and _TRANSCRIPT.search(path))
    joined = "\0".join(paths)  # most markers are in no path, which one search shows
    signs.update(path for marker in markers if marker in joined for path in paths if marker in path)
    if not signs:
        return {}
    # With --agent, the files of the agent that the user overrode are not signs of another run.
    owner = outer if outer.name in specs else table.first_of(fitting)
    signs -= _claimed(signs, "", owner)
    notable: dict[str, set[str]] = defaultdict(set)
    for path in signs:
        for folder in islice(_folders_above(path), _LEVELS_ABOVE_A_SIGN):
            notable[folder].add(path)
    for path in paths if notable else ():
        if (folder := path.rpartition("/")[0]) in notable:
            notable[folder].add(path)
    found: Nested = {}
    for folder in sorted(notable.keys() if at_top else notable.keys() - {""}):
        if signs.isdisjoint(notable[folder]):
            continue
        below = _Below(folder, paths, notable[folder])
        above = {owner.name, *(agent.name for agent, _ in _owners(folder, found))}
        for name, spec in specs.items():
            if not (spec.by_files and spec.by_files(directory / folder, below)):
                continue
            agent, unclaimed = table.recorded(name), notable[folder] & signs
            own = _claimed(unclaimed, folder, agent)
            if name not in above:  # a part of a run has that agent's markers too
                own.update(p for p in unclaimed for marker in spec.nested_markers if marker in p)
            if own:
                found.setdefault(folder, []).append(agent)
                signs -= own
    return found


def find_by_tables(view: RunView, outer: Agent, found: Nested, *, at_top: bool) -> Nested:
    """`found`, and each other folder that holds the session database of a library."""
    claimers = {**found, "": [*found.get("", []), *[outer] * table.is_known_by_files(outer)]}
    stores: dict[tuple[str, str], Agent] = {}
    for path in sorted(view.databases):
        if "://" not in path and not any(_claims(*each) for each in _owners(path, claimers)):
            agent = table.detect_by_tables(view, [path])
            stores[path.rpartition("/")[0], agent.name] = agent
    # The outer run's own rules weigh only the newest session of all its folders.
    has_siblings = sum(name == outer.name for _, name in stores) > 1
    more = {folder: list(agents) for folder, agents in found.items()}
    for (folder, name), agent in stores.items():
        is_judged = name == outer.name and not (has_siblings and folder)
        if name != GENERIC and not is_judged and (folder or at_top):
            more.setdefault(folder, []).append(agent)
    return more


def is_inside(path: str, nested: Nested) -> bool:
    return any(map(nested.__contains__, parents_of(path)))


class WithNested(Agent):
    """For reading a directory: each path follows the file rules of the runs that it lies in."""

    def __init__(self, outer: Agent, nested: Nested) -> None:
        self.name, self._runs = outer.name, {**nested, "": [outer, *nested.get("", [])]}
        agents = [agent for agents in self._runs.values() for agent in agents]
        if any(agent.follows_databases for agent in agents):
            self.follows_databases = self._follows_databases
        if any(agent.is_machine_file for agent in agents):
            self.is_machine_file = self._is_machine_file

    def is_index(self, path: str) -> bool:
        agent, own = next(_owners(path, self._runs))
        return agent.is_index(own)

    def is_login(self, path: str) -> bool:
        return any(agent.is_login(own) for agent, own in _owners(path, self._runs))

    def needs(self, path: str) -> bool:
        return any(agent.needs(own) for agent, own in _owners(path, self._runs))

    def is_session_database(self, path: str) -> bool:
        return any(agent.is_session_database(own) for agent, own in _owners(path, self._runs))

    def login_tables(self, path: str) -> Collection[str]:
        tables = (agent.login_tables(own) for agent, own in _owners(path, self._runs))
        return next(filter(None, tables), ())

    def _follows_databases(self, path: str) -> bool:
        owners = _owners(path, self._runs)
        return any(each.follows_databases and each.follows_databases(own) for each, own in owners)

    def _is_machine_file(self, path: str) -> bool:
        owners = _owners(path, self._runs)
        return any(each.is_machine_file and each.is_machine_file(own) for each, own in owners)


def views(view: RunView, nested: Nested) -> Iterator[tuple[str, Agent, RunView]]:
    """Each nested run as its rules would see it on its own."""
    if not nested:
        return
    entries, images = _split(view.entries, nested), _split(view.images, nested)
    databases = _split(view.databases, nested)
    left_out = _split({left.path: left for left in view.left_out}, nested)
    holders = _split({holder.path: holder for holder in view.lock_holders}, nested)
    for folder, agents in nested.items():
        own_view = RunView(
            view.directory / folder,
            {path: replace(entry, path=path) for path, entry in entries[folder].items()},
            partial(_source, view, folder),
            view.path_map,
            databases={p: _rebased(state, folder) for p, state in databases[folder].items()},
            left_out=[e.model_copy(update={"path": p}) for p, e in left_out[folder].items()],
            lock_holders=[each._replace(path=p) for p, each in holders[folder].items()],
            change_seen=view.change_seen,
            images=images[folder],
            readings=view.readings,
            recall=view.recall,
            budget=view.budget,
        )
        yield from ((folder, agent, own_view) for agent in agents)


def as_outer_findings(folder: str, header: Header, findings: Iterable[Finding]) -> list[Finding]:
    """Those that keep the nested run from resuming, with paths relative to the outer run."""
    grave = (each for each in weigh(findings, header.sessions, None) if each.severity != "warns")
    placed = ((each, _joined(folder, each.path or "").rstrip("/") or None) for each in grave)
    return [each.model_copy(update={"path": path, "session": None}) for each, path in placed]


def notice(folder: str, agent: Agent, *, is_whole: bool) -> Finding:
    if is_whole:
        return finding("nested-run", f"is a run of {agent.name}, inside this one", folder or ".")
    message = f"is a run of {agent.name} that keeps some files outside this directory"
    remedy = "Check or push that run by itself."
    return finding("session-unchecked", message, folder or ".", remedy=remedy)


def _folders_above(path: str) -> Iterator[str]:
    return chain(parents_of(path), [""])


def _joined(folder: str, path: str) -> str:
    return f"{folder}/{path}" if folder else path


def _owners(path: str, runs: Nested) -> Iterator[tuple[Agent, str]]:
    """The agents whose runs hold `path`, innermost first, each with the path as it knows it."""
    for folder in _folders_above(path):
        yield from ((each, path.removeprefix(_joined(folder, ""))) for each in runs.get(folder, ()))


def _claimed(signs: Iterable[str], folder: str, agent: Agent) -> set[str]:
    return {sign for sign in signs if _claims(agent, sign.removeprefix(_joined(folder, "")))}


def _claims(agent: Agent, path: str) -> bool:
    if agent.name == GENERIC:
        return False
    database = sidecar_owner(path) or path
    return agent.needs(path) or (
        database.endswith(DATABASE_SUFFIXES) and agent.is_session_database(database)
    )


def _split(by_path: Mapping[str, Value], nested: Nested) -> dict[str, dict[str, Value]]:
    parts: dict[str, dict[str, Value]] = {folder: {} for folder in nested}
    for path, value in by_path.items():
        for folder in filter(parts.__contains__, _folders_above(path)) if "://" not in path else ():
            parts[folder][path.removeprefix(_joined(folder, ""))] = value
    return parts


def _source(view: RunView, folder: str, entry: Entry) -> Path:
    return view.source(view.entries[_joined(folder, entry.path)])


def _rebased(state: DatabaseState, folder: str) -> DatabaseState:
    if state.problem is None:
        return state
    path = (state.problem.path or "").removeprefix(_joined(folder, ""))
    return state.model_copy(update={"problem": state.problem.model_copy(update={"path": path})})


class _Below(Collection[str]):
    """The paths under a folder. Iteration gives only `notable` ones, so detection stays cheap."""

    def __init__(self, folder: str, paths: Collection[str], notable: set[str]) -> None:
        self._prefix, self._paths = _joined(folder, ""), paths
        self._notable = sorted(path.removeprefix(self._prefix) for path in notable)

    def __contains__(self, path: object) -> bool:
        return f"{self._prefix}{path}" in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._notable)

    def __len__(self) -> int:
        return len(self._notable)
