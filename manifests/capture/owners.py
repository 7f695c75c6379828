"""Find each agent that owns a file, so that its logins stay behind whichever rules judge the run.

The owner of a file is any known agent whose folder holds it. That folder may be the run itself,
under other rules than the detected ones, or lie inside the run, or above it.
"""

import glob
import os
import sqlite3
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from manifests.agents import table
from manifests.base.errors import RunsyncError
from manifests.base.progress import Meter
from manifests.contract.agent import Agent, AgentSpec, is_named_like_database
from manifests.contract.view import RunView
from manifests.directory.run import Run, RunOptions
from manifests.model.paths import STATE_FOLDER, original_name
from manifests.sqlite.health import connect_immutable
from manifests.system.scan import Listing

_MATCHES_OF_A_MARKER = 50


def agent_at(folder: Path) -> Agent | None:
    """The agent whose run or home this is, by a few of its files. No folder is walked."""
    fitting = (name for name, spec in table.specs() if _has_files_of(spec, folder))
    return next(map(table.recorded, fitting), None)


def other_agents(fitting: Iterable[str], chosen: Agent) -> list[Agent]:
    """The agents with logins that detect the run's own folder, although other rules judge it."""
    specs = dict(table.specs())
    return [table.recorded(n) for n in fitting if n != chosen.name and specs[n].login_names]


def identity_names() -> tuple[str, ...]:
    return tuple(name for _, spec in table.specs() for name in spec.identity_names)


class WithOwners(Agent):
    """The file rules `rules`, with the logins and machine files of every other owner added."""

    def __init__(self, rules: Agent, directory: Path, fitting: Iterable[str]) -> None:
        self.name, self.follows_databases = rules.name, rules.follows_databases
        self.is_machine_file = self._is_machine_file
        self._rules, self._directory, self._specs = rules, directory, dict(table.specs())
        self._login_names = tuple(n for spec in self._specs.values() for n in spec.login_names)
        self._identity_names = identity_names()
        self._user_logins = _user_logins()
        self._user_login_names = tuple({end.rpartition("/")[2] for end in self._user_logins})
        self._links: dict[str, list[str]] = {}  # by the file that they point to
        self._is_home: dict[tuple[str, Path], bool] = {}
        # Each with its folder. These own a file whatever its name is.
        overridden = other_agents(fitting, rules)
        self._owners = [*_recorded_above(directory), *((agent, directory) for agent in overridden)]
        self._machine_tests = [a.is_machine_file for a in (rules, *overridden) if a.is_machine_file]

    def add_links(self, listing: Listing) -> None:
        """A login that is a link, even an excluded one, makes a login of the file it points to."""
        links = [path for path, found in listing.stats.items() if stat.S_ISLNK(found.mode)]
        links += [left.path for left in listing.left_out if left.reason == "excluded"]
        for link in filter(lambda p: self._is_named_login(p) or table.may_be_login(p), links):
            target = os.path.relpath(os.path.realpath(self._directory / link), self._directory)
            if target in listing.stats and not self._rules.needs(target):
                self._links.setdefault(target, []).append(link)

    def may_be_login(self, path: str) -> bool:
        """Whether an owner that only its tables identify would leave this file out."""
        is_target = path in self._links and any(map(table.may_be_login, self._links[path]))
        return is_target or table.may_be_login(path)

    def add_by_tables(self, view: RunView, *, owns_all: Collection[str]) -> None:
        """`owns_all`: the databases whose agent owns the whole run, not only their folder."""
        for path in view.databases:
            if "://" not in path:
                top = self._directory if path in owns_all else (self._directory / path).parent
                self._owners.append((table.detect_by_tables(view, [path]), top))

    def is_index(self, path: str) -> bool:
        return self._rules.is_index(path)

    def is_session_database(self, path: str) -> bool:
        return self._rules.is_session_database(path)

    def is_login(self, path: str) -> bool:
        is_target = path in self._links and any(map(self._is_named_login, self._links[path]))
        return is_target or self._is_named_login(path)

    def _is_named_login(self, path: str) -> bool:
        is_login = self._rules.is_login(path) or self._is_user_login(path)
        if is_login or not self._may_be_owned(path):
            return is_login
        # An agent may leave a file alone because a resume needs it, as Archon does in a workflow.
        is_login = any(agent.is_login(own) for agent, own in self._owners_of(path))
        return is_login and not (self.name in table.AGENTS and self._rules.needs(path))

    def login_tables(self, path: str) -> Collection[str]:
        if (tables := self._rules.login_tables(path)) or not self._may_be_owned(path):
            return tables
        return next(filter(None, (a.login_tables(own) for a, own in self._owners_of(path))), ())

    def _is_user_login(self, path: str) -> bool:
        folder, slash, name = path.rpartition("/")
        if not name.startswith(self._user_login_names):
            return False
        full = f"{self._directory}/{folder}{slash}"
        return any((full + n).endswith(self._user_logins) for n in (name, original_name(name)))

    def _is_machine_file(self, path: str) -> bool:
        if self._machine_tests and any(test(path) for test in self._machine_tests):
            return True
        # A home with no session yet is no nested run, but it already has its identity.
        return path.endswith(self._identity_names) and any(
            agent.is_machine_file and agent.is_machine_file(own)
            for agent, own in self._owners_of(path)
        )

    def _may_be_owned(self, path: str) -> bool:
        """A quick test that rules out nearly every file of most runs."""
        is_suspect = path.startswith(self._login_names, path.rfind("/") + 1)
        return (is_suspect or bool(self._owners)) and "://" not in path

    def _owners_of(self, path: str) -> Iterator[tuple[Agent, str]]:
        """Each owner, and the path as its rules know it."""
        file_name = original_name(path.rpartition("/")[2])
        full = f"{self._directory}/{path}"
        for agent, folder in self._owners:
            if full.startswith(prefix := f"{folder}/"):
                yield agent, full[len(prefix) :]
        for name, spec in self._specs.items():
            is_suspect = file_name.startswith(spec.login_names) or file_name in spec.identity_names
            for folder in Path(full).parents[:-1] if is_suspect else ():
                if (name, folder) not in self._is_home:
                    self._is_home[name, folder] = self._has_signs(spec, folder)
                if self._is_home[name, folder]:
                    yield table.recorded(name), full[len(f"{folder}/") :]

    def _has_signs(self, spec: AgentSpec, folder: Path) -> bool:
        """The run's own databases are left to `add_by_tables`, which sees them with their WALs."""
        if spec.is_set_up and spec.is_set_up(folder):
            return True
        is_above = not folder.is_relative_to(self._directory)
        return _has_files_of(spec, folder) or (is_above and _has_tables_of(spec, folder))


def _user_logins() -> tuple[str, ...]:
    """How their full paths end: in anyone's home, and behind any link in this user's."""
    paths = [p for _, spec in table.specs() if spec.user_logins for p in spec.user_logins()]
    here = (os.path.realpath(os.path.join(os.path.expanduser("~"), path)) for path in paths)
    return (*here, *(os.path.join("/", path) for path in paths))


def _recorded_above(directory: Path) -> Iterator[tuple[Agent, Path]]:
    """The folders above that were pushed or pulled as runs, perhaps with a rules file."""
    for folder in directory.parents:
        if os.path.isdir(folder / STATE_FOLDER):
            with suppress(RunsyncError, OSError):  # another run's state must not stop this one
                if agent := Run(folder, RunOptions(), Meter(None)).known_agent:
                    yield agent, folder


def _has_files_of(spec: AgentSpec, folder: Path) -> bool:
    return spec.by_files is not None and spec.by_files(folder, _Signs(folder, spec.run_markers))


def _has_tables_of(spec: AgentSpec, folder: Path) -> bool:
    if spec.by_tables is None:
        return False
    for file in (folder / name for name in _Signs(folder, ()) if is_named_like_database(name)):
        with suppress(sqlite3.Error, OSError):
            if file.is_file():
                with closing(connect_immutable(file)) as database:
                    if spec.by_tables(database):
                        return True
    return False


class _Signs(Collection[str]):
    """The paths in a folder. Iteration gives only the top level, and some that `markers` match."""

    def __init__(self, folder: Path, markers: tuple[str, ...]) -> None:
        self._folder, self._markers = folder, markers

    @cached_property
    def _paths(self) -> list[str]:
        paths = []
        with suppress(OSError):
            paths += [name for name in os.listdir(self._folder) if name != STATE_FOLDER]
        for marker in self._markers:
            paths += islice(glob.iglob(marker, root_dir=self._folder), _MATCHES_OF_A_MARKER)
        return paths

    def __contains__(self, path: object) -> bool:
        return os.path.lexists(f"{self._folder}/{path}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)
