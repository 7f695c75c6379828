"""Choose the folder on this machine in which an imported session goes on."""

import os
import re
from pathlib import Path

from manifests.agents.kit.json_values import as_path
from manifests.base.errors import UsageError
from manifests.model.paths import is_plain_relative
from manifests.sessions.git import Checkout, Git
from manifests.system.machine import relative_to

# For a home that was copied from another account, whose own home folder is unknown.
_USUAL_HOME = re.compile(r"/(?:home|Users)/[^/]+|/root")


def place_under_home(project: str, user_home: str) -> str | None:
    """The project's path below its user's home folder, which is "" for that folder itself."""
    usual = _USUAL_HOME.match(project)
    homes = [user_home, os.path.realpath(user_home), *([usual[0]] if usual else [])]
    places = (relative_to(project, home) for home in homes if home.startswith("/") and home != "/")
    return next((place for place in places if place is not None), None)


def given_project(folder: Path) -> Path:
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist on this machine"
        raise UsageError(
            f"The project {folder} {problem}",
            "Clone or create it. In a command for ssh, quote ~ so that it is expanded there.",
        )
    return folder.resolve()


def find_project(recorded: str, under_home: str | None, stood: Checkout | None) -> Path:
    """All three arguments come from the export, and are untrusted."""
    same_place = ""
    if under_home is not None and (under_home == "" or is_plain_relative(under_home)):
        same_place = as_path(os.path.join(os.path.expanduser("~"), under_home))
    if os.path.isdir(same_place):
        return Path(same_place).resolve()
    if stood and stood.remote and (git := Git.at(Path.cwd())) and git.has_remote(stood.remote):
        inner = git.top / stood.folder if is_plain_relative(stood.folder) else git.top
        return (inner if os.path.isdir(inner) else git.top).resolve()
    if under_home is None and os.path.isdir(as_path(recorded)):
        return Path(recorded).resolve()
    remote = f", or import from within a clone of {stood.remote}" if stood and stood.remote else ""
    looked_for = same_place or recorded
    raise UsageError(
        f"The session's project, {looked_for}, is not on this machine"
        if looked_for
        else "The session does not say which project it belongs to",
        f"Name its folder with --project DIR{remote}",
    )
