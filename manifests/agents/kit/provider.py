"""How a coding agent that keeps one transcript per session lays out and names its files."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from manifests.agents.kit.detection import compiled, matches, provider_home
from manifests.agents.kit.transcripts import Transcript
from manifests.base.text import command
from manifests.contract.view import RunView
from manifests.system.processes import variables_of


class Provider(ABC):
    """The store is the folder `store_name` in the provider's home. Patterns match below it."""

    name: str  # as in Archon's rows, and the name of the attached root
    title: str
    variable: str  # the environment variable that sets the home
    default_home: str
    store_name: str
    file_name: str
    folder_pattern: str
    file_pattern: str
    depth = 1  # how many folders lie between the store and a transcript
    has_project_folders = True  # whether those folders are named after the project's path

    @abstractmethod
    def read(self, view: RunView, path: str) -> Transcript:
        """Parse a transcript as the provider itself would."""

    def store(self) -> Path:
        home = provider_home(self.variable, self.default_home)
        return Path(os.path.realpath(home / self.store_name))

    def is_home_of(self, pid: int, folder: Path) -> bool:
        """False if `folder` is in another store than the one that the agent's process uses."""
        stores = [each for each in (folder, *folder.parents[:1]) if each.name == self.store_name]
        variables = variables_of(pid, self.variable, "HOME")
        home = variables.get(self.variable) or f"~/{self.default_home}"
        if home.startswith("~/") and "HOME" in variables:
            home = variables["HOME"] + home[1:]
        own = Path(os.path.realpath(os.path.expanduser(f"{home}/{self.store_name}")))
        return not stores or own in stores

    def setting_for(self, store: Path) -> str:
        """The variable assignment that must precede a command for the provider to use `store`."""
        is_default = os.path.realpath(store) == str(self.store())
        # A relative value would name another folder once the command has entered the project.
        is_absolute = os.path.isabs(os.environ.get(self.variable) or "/")
        return "" if is_default and is_absolute else f"{self.variable}={command(store.parent)} "

    def seen_as(self, cwd: str) -> str:
        """`cwd` as the provider would record it. May read the disk, so `inspect` cannot use it."""
        return cwd

    def folder_for(self, cwd: str) -> str:
        return ""

    def is_folder_for(self, name: str, cwd: str) -> bool:
        return not self.has_project_folders or name == self.folder_for(cwd)

    def has_uncertain_folder(self, folder_name: str, transcript: Transcript) -> bool:
        """Whether the provider might look for this transcript under another folder name."""
        return False

    def admits(self, path: str, *, is_folder: bool) -> bool:
        return matches(self.folder_pattern if is_folder else self.file_pattern, path)

    def id_in_name(self, path: str) -> str:
        found = compiled(self.file_name).fullmatch(path.rpartition("/")[2])
        return found["id"] if found else ""

    def id_in(self, view: RunView, path: str) -> str:
        return self.id_of(path, view.head)

    def id_of(self, path: str, head: Callable[[str, int], bytes]) -> str:
        return self.id_in_name(path)
