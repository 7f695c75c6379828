"""The interface of an agent's rules, in four parts. The defaults are the generic rules."""

import os
import re
import sqlite3
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from manifests.base.findings import Fact, Finding, Session
from manifests.contract.view import RunView
from manifests.model.manifest import GENERIC, Header, Manifest
from manifests.model.paths import DATABASE_SUFFIXES, is_near_top, original_name, parents_of
from manifests.system.machine import PathMap
from manifests.system.processes import Writer

if TYPE_CHECKING:
    from manifests.contract.adaptation import Adaptation

_LOGINS_ANYWHERE = (".credentials.json", ".claude.json")
# Folders in which agents keep checkouts of code, where an `auth.json` is somebody's source file.
_CODE_FOLDERS = frozenset(
    {"worktree", "worktrees", "workspaces", "repos", "git", "node_modules"}
    | {"extensions", "plugins", "skills"}
)


@dataclass
class Inspection:
    """What the rules learned from a run's bytes."""

    findings: list[Finding] = field(default_factory=list)
    facts: dict[str, Fact] = field(default_factory=dict)
    sessions: list[Session] = field(default_factory=list)  # the most recent first
    marks: dict[str, int] = field(default_factory=dict)  # progress counters, for a later `compare`
    workdirs: dict[str, str] = field(default_factory=dict)  # folder or role -> an outside path
    finished: bool = False


class Attachment(NamedTuple):
    """Files or folders outside the run that belong to it."""

    root: str
    location: Path
    paths: list[str]


class Destination(NamedTuple):
    """Where a pull is going."""

    directory: Path
    asked: PathMap  # only the user's --map
    move: PathMap  # recorded paths to this machine's: --map, the directory and the home
    # Maps recorded paths to where earlier pulls into this directory put them. Those paths came
    # partly from the store and are untrusted, so they never choose an attached root's location.
    settled: PathMap = PathMap()

    def as_before(self, *spellings: str) -> str | None:
        """Where an earlier pull put a path, if that place exists and --map does not override it."""
        if any(map(self.asked.covers, spellings)):
            return None
        places = (self.asked(self.settled(path)) for path in spellings if self.settled.covers(path))
        return next(filter(os.path.exists, places), None)


class AgentSpec(NamedTuple):
    """How to detect an agent without importing its rules: `SPEC` in its folder's detect.py.

    Any one identifying file should be enough, because the others may be the ones that were lost.
    """

    rules: str  # the name of the `Agent` subclass in the folder's rules.py
    by_files: Callable[[Path, Collection[str]], bool] | None = None
    # Runs once the databases are pinned. Files that `may_be_login` selects are not read till then.
    by_tables: Callable[[sqlite3.Connection], bool] | None = None
    # Globs for the files below the top level that `by_files` looks for among all paths. They let
    # it detect a folder that is not listed, such as a backup's ROOT or a home above the run.
    run_markers: tuple[str, ...] = ()
    # Parts of paths that suggest a run in a subfolder, as any database or JSONL file does.
    nested_markers: tuple[str, ...] = ()
    may_be_login: Callable[[str], bool] | None = None  # asked only of paths with a login name
    # The folders that the agent would use on this machine. They need not exist.
    homes: Callable[[], Iterable[Path]] | None = None
    # The folder has a transfer.py, so single sessions can be exported and imported.
    moves_sessions: bool = False
    # How the names of its files with logins begin. The folders above such a file are examined.
    login_names: tuple[str, ...] = ()
    # Detects a folder that has the agent's logins although the agent has not run there yet.
    is_set_up: Callable[[Path], bool] | None = None
    # Files with logins that lie outside every run: absolute, or relative to a user's home.
    user_logins: Callable[[], Iterable[str]] | None = None
    # The names of its machine files that identify a machine. A pull installs them only on request.
    identity_names: tuple[str, ...] = ()


class FileRules:
    """Which files make up a run, and the order in which a capture reads them."""

    # The directory also holds files of the user or of other programs, which a pull leaves alone.
    shares_directory = False
    # Attached roots that belong to this run alone, so a file added there is a local change.
    own_roots: tuple[str, ...] = ()
    # Paths of files with credentials, which stay on this machine.
    logins: Collection[str] = ()
    # Selects files and folders that belong to one machine, and that the agent makes again.
    # They are neither stored nor pulled.
    is_machine_file: Callable[[str], bool] | None = None
    # Selects files that indexes or databases refer to. A capture lists and reads them after the
    # databases, so that the copy has no dangling reference.
    follows_databases: Callable[[str], bool] | None = None
    # Regular expressions for a home's settings, each a file or a folder as a whole. They are
    # stored, but a pull installs one only where there is none.
    settings: tuple[str, ...] = ()

    def machine_part(self, path: str) -> str | None:
        """The setting or machine file that `path` is, or lies in."""
        if self.settings and (match := re.match(rf"(?:{'|'.join(self.settings)})(?=/|$)", path)):
            return match[0]
        if self.is_machine_file is None:
            return None
        return min(filter(self.is_machine_file, (path, *parents_of(path))), key=len, default=None)

    def own_folder(self, directory: Path) -> str | None:
        """The subfolder with the agent's state, if the rest of `directory` is a user's project."""
        return None

    def is_index(self, path: str) -> bool:
        """An index is rewritten in place. It is read just before the databases, and pulled last."""
        return "/" not in path and path.endswith(".json")

    def is_append_only(self, path: str) -> bool:
        """Whether the file only grows, so that a pull may replace it with one that extends it."""
        return False

    def is_login(self, path: str) -> bool:
        """A login file, or a copy of one under a backup's name or in another folder of the run."""
        if self.is_own_login(path):
            return True
        folder, slash, name = path.rpartition("/")
        original = original_name(name)
        is_copy = (original != name and self.is_own_login(folder + slash + original)) or (
            self.is_own_login(original) and _CODE_FOLDERS.isdisjoint(folder.split("/"))
        )
        return is_copy and not self.needs(path)

    def is_own_login(self, path: str) -> bool:
        """A login file where the agent itself keeps it."""
        return path in self.logins or path.rpartition("/")[2].startswith(_LOGINS_ANYWHERE)

    def login_tables(self, path: str) -> Collection[str]:
        """The tables of a database whose rows are logins. It is stored with those tables empty."""
        return ()

    def is_expendable(self, view: RunView, path: str) -> bool:
        """Whether a file holds no work, so that a pull sets it aside without asking."""
        return False

    def needs(self, path: str) -> bool:
        """Whether excluding this file would break a resume. Session databases always would."""
        return False

    def is_session_database(self, path: str) -> bool:
        """Called for SQLite files, and for empty files that are named like one."""
        return is_near_top(path)

    def required_databases(self, view: RunView) -> list[str]:
        return []

    def attachments(self, view: RunView) -> list[Attachment]:
        return []


class ContentRules:
    """Whether a run's files hold what a resume needs. The findings are stored with a snapshot."""

    # Appended to the message about a missing session database: what the agent would then do.
    without_database = ""
    # The newest release that the rules were written for. A newer `version` fact gets a warning.
    tested_version = ""

    def inspect(self, view: RunView) -> Inspection:
        """Use only the run's bytes, so that the result is the same on every machine."""
        return Inspection()

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        """Report history that was lost since `before`, the last resumable manifest."""
        return []

    def search(self, directory: Path, text: str) -> set[str]:
        """For a run that moves whole: the sessions whose conversation has `text` in any case."""
        return set()

    def inspect_origin(self, view: RunView) -> list[Finding]:
        """Report problems that only the capturing machine can see."""
        return []

    def commits(self, view: RunView, earlier: Mapping[str, str]) -> dict[str, str]:
        """For each session, the git commit that it needs from a repository outside the run."""
        return {}


class HostRules:
    """Whether, and with which command, this machine can resume a run."""

    def inspect_machine(self, view: RunView, header: Header) -> list[Finding]:
        """Report missing outside paths, missing write access and held locks."""
        return []

    def is_live(self, view: RunView) -> bool:
        """Whether the agent has a session open. A pull refuses any writer, whatever this says."""
        return view.live or bool(self.open_sessions(view))

    def open_sessions(self, view: RunView) -> list[Writer]:
        """Transcripts that a running agent may append to, although it has no file open."""
        return []

    def installed_version(self) -> str | None:
        return None

    def resume_command(self, directory: Path, header: Header, session: str | None) -> str | None:
        return None


class MoveRules:
    """Where a pull puts a run's files, and which recorded paths it rewrites."""

    def root_location(self, root: str, origin: str, to: Destination) -> Path | None:
        """Where this machine keeps an attached root. `origin` is from the store, so untrusted."""
        return None

    def admits(self, root: str, path: str, *, is_folder: bool, is_link: bool) -> bool:
        """Whether a pull may write `path` below an attached root."""
        return False

    def moved_workdir(self, cwd: str, header: Header, to: Destination) -> str:
        """Where one of `header.workdirs` is on this machine."""
        return to.move(cwd)

    def counterparts(self, stored: Manifest, local: Manifest) -> Iterable[tuple[str, str]]:
        """Pairs of keys in the two manifests' `workdirs` that mean the same place."""
        return [(key, key) for key in stored.header.workdirs]

    def renaming(self, header: Header, to: Destination) -> Callable[[str], str] | None:
        """Rename paths that encode a location, such as a folder named after its project."""
        return None

    def adapt(self, adaptation: "Adaptation") -> None:
        """Edit the staged copy so that it works at its destination."""


class Agent(FileRules, ContentRules, HostRules, MoveRules):
    """One agent's rules. A subclass overrides only what differs from an unknown agent."""

    name = GENERIC


def is_named_like_database(path: str) -> bool:
    return path.endswith(DATABASE_SUFFIXES)
