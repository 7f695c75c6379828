"""Find the runs of known agents inside a directory, which is never more sound than they are."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

from manifests.agents import table
from manifests.base.findings import Finding, finding, weigh
from manifests.contract.agent import Agent
from manifests.contract.view import RunView
from manifests.model.manifest import GENERIC, DatabaseState, Entry, Header
from manifests.model.paths import DATABASE_SUFFIXES, SIDECARS, parents_of

Value = TypeVar("Value")
Nested = dict[str, Agent]  # by folder

_LEVELS_ABOVE_A_SIGN = 7  # as far as any agent keeps a session file below its folder
_SIGN_ENDINGS = (*DATABASE_SUFFIXES, *SIDECARS, ".jsonl", ".zst")


def find_by_files(directory: Path, paths: Collection[str], outer: Agent) -> Nested:
    """Only the folders above a database, a transcript or an agent's marker are examined."""
    markers = {marker for _, spec in table.specs() for marker in spec.nested_markers}
    signs = {path for path in paths if path.endswith(_SIGN_ENDINGS)}
    signs.update(path for marker in markers for path in paths if marker in path)
    if not (signs := {path for path in signs if "/" in path}):
        return {}
    # With --agent, the folders of the agent that the user overrode are not runs of their own.
    owner = outer if table.is_known_by_files(outer) else table.detect(directory, paths)
    candidates: dict[str, set[str]] = defaultdict(set)
    for path in (sign for sign in signs if not _is_claimed(sign, owner)):
        for folder in islice(parents_of(path), _LEVELS_ABOVE_A_SIGN):
            candidates[folder].add(path)
    for path in paths if candidates else ():
        if (folder := path.rpartition("/")[0]) in candidates:
            candidates[folder].add(path)
    found: Nested = {}
    for folder in sorted(candidates):
        if folder_of(folder, found) is None:
            agent = table.detect(directory / folder, _Below(folder, paths, candidates[folder]))
            is_owners = agent.name == owner.name and owner.own_folder(directory) in (None, folder)
            if agent.name != GENERIC and not is_owners:
                found[folder] = agent
    return found


def find_by_tables(view: RunView, outer: Agent, found: Nested) -> Nested:
    """The subfolders with the session database of another library than `outer`."""
    by_files, more = table.is_known_by_files(outer), Nested()
    for path in sorted(view.databases):
        folder = path.rpartition("/")[0]
        is_taken = folder_of(path, found | more) or (by_files and _is_claimed(path, outer))
        if folder and not is_taken and "://" not in path:
            agent = table.detect_by_tables(view, [path])
            if agent.name not in (GENERIC, outer.name):
                more[folder] = agent
    return more


def folder_of(path: str, nested: Nested) -> str | None:
    return next(filter(nested.__contains__, parents_of(path)), None) if nested else None


class WithNested(Agent):
    """For reading a directory: each path follows the file rules of the run that it lies in."""

    def __init__(self, outer: Agent, nested: Nested) -> None:
        self.name, self._outer, self._nested = outer.name, outer, nested
        if any(agent.follows_databases for agent in (outer, *nested.values())):
            self.follows_databases = self._follows_databases

    def is_index(self, path: str) -> bool:
        agent, path = self._owner(path)
        return agent.is_index(path)

    def is_login(self, path: str) -> bool:
        agent, own_path = self._owner(path)
        return agent.is_login(own_path) or self._outer.is_login(path)

    def is_session_database(self, path: str) -> bool:
        agent, path = self._owner(path)
        return agent.is_session_database(path)

    def login_tables(self, path: str) -> Collection[str]:
        agent, path = self._owner(path)
        return agent.login_tables(path)

    def _follows_databases(self, path: str) -> bool:
        agent, path = self._owner(path)
        return agent.follows_databases is not None and agent.follows_databases(path)

    def _owner(self, path: str) -> tuple[Agent, str]:
        folder = folder_of(path, self._nested)
        return (self._nested[folder], path[len(folder) + 1 :]) if folder else (self._outer, path)


def views(view: RunView, nested: Nested) -> Iterator[tuple[str, RunView]]:
    """Each nested run as its rules would see it on its own."""
    entries, images = _split(view.entries, nested), _split(view.images, nested)
    databases = _split(view.databases, nested)
    left_out = _split({left.path: left for left in view.left_out}, nested)
    holders = _split({holder.path: holder for holder in view.lock_holders}, nested)
    for folder in nested:
        yield (
            folder,
            RunView(
                view.directory / folder,
                {path: replace(entry, path=path) for path, entry in entries[folder].items()},
                partial(_source, view, folder),
                view.path_map,
                databases={p: _rebased(state, folder) for p, state in databases[folder].items()},
                left_out=[e.model_copy(update={"path": p}) for p, e in left_out[folder].items()],
                lock_holders=[each._replace(path=p) for p, each in holders[folder].items()],
                change_seen=view.change_seen,
                images=images[folder],
            ),
        )


def as_outer_findings(folder: str, header: Header, findings: Iterable[Finding]) -> list[Finding]:
    """Those that keep the nested run from resuming, with paths relative to the outer run."""
    grave = (each for each in weigh(findings, header.sessions, None) if each.severity != "warns")
    placed = ((each, f"{folder}/{each.path}" if each.path else folder) for each in grave)
    return [each.model_copy(update={"path": path, "session": None}) for each, path in placed]


def notice(folder: str, agent: Agent, *, is_whole: bool) -> Finding:
    if is_whole:
        return finding("nested-run", f"is a run of {agent.name}, inside this directory", folder)
    message = f"is a run of {agent.name} that keeps some files outside this directory"
    return finding("session-unchecked", message, folder, remedy="Check or push that run by itself.")


def _is_claimed(path: str, owner: Agent) -> bool:
    if owner.name == GENERIC:
        return False
    database = path.rpartition("-")[0] if path.endswith(SIDECARS) else path
    is_database = database.endswith(DATABASE_SUFFIXES)
    return owner.needs(path) or (is_database and owner.is_session_database(database))


def _split(by_path: Mapping[str, Value], nested: Nested) -> dict[str, dict[str, Value]]:
    parts: dict[str, dict[str, Value]] = {folder: {} for folder in nested}
    for path, value in by_path.items():
        if folder := folder_of(path, nested):
            parts[folder][path[len(folder) + 1 :]] = value
    return parts


def _source(view: RunView, folder: str, entry: Entry) -> Path:
    return view.source(view.entries[f"{folder}/{entry.path}"])


def _rebased(state: DatabaseState, folder: str) -> DatabaseState:
    if state.problem is None:
        return state
    path = (state.problem.path or "").removeprefix(f"{folder}/")
    return state.model_copy(update={"problem": state.problem.model_copy(update={"path": path})})


class _Below(Collection[str]):
    """The paths under a folder. Iteration gives only `notable` ones, so detection stays cheap."""

    def __init__(self, folder: str, paths: Collection[str], notable: set[str]) -> None:
        self._prefix, self._paths = f"{folder}/", paths
        self._notable = sorted(path.removeprefix(self._prefix) for path in notable)

    def __contains__(self, path: object) -> bool:
        return f"{self._prefix}{path}" in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._notable)

    def __len__(self) -> int:
        return len(self._notable)
