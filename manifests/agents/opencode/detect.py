"""Detect opencode's data folder."""

import os
from collections.abc import Collection
from pathlib import Path

from manifests.agents.kit.detection import is_named_home, matches, provider_home
from manifests.contract.agent import AgentSpec

FOLDER = "opencode"
DATABASE = "opencode.db"
ANY_DATABASE = r"opencode(?:-[\w.-]+)?\.db"  # a build that is no release adds its channel
_BEGINNINGS = ("opencode", "log/", "snapshot/", "tool-output/", "shell/", "storage/session/")
_SIGNS = (
    rf"{ANY_DATABASE}(?:-wal|-shm)?",
    r"log/opencode\.log",
    r"snapshot/(?:[0-9a-f]{40}|global)/[0-9a-f]{40}/HEAD",
    r"tool-output/tool_\w{26}",
    r"shell/\w+/sh_\w{26}\.out",
    r"storage/session/\w+/ses_\w{26}\.json",
)


def data_folder() -> Path:
    """Where opencode looks on this machine."""
    return (provider_home("XDG_DATA_HOME", ".local/share") / FOLDER).resolve()


def is_opencode(directory: Path, paths: Collection[str]) -> bool:
    if is_named_home(directory, paths, "opencode", "auth.json mcp-auth.json"):
        return True
    if directory.name == ".opencode":  # Crush's ancestor had the same name, and other tables
        return False
    named = os.path.basename(os.environ.get("OPENCODE_DB", ""))
    if named and named in paths and directory == home():
        return True
    likely = (path for path in paths if path.startswith(_BEGINNINGS))
    return any(matches("|".join(_SIGNS), path) for path in likely) or directory == data_folder()


def database_in(folder: Path) -> Path:
    """The file that opencode uses in a data folder. It may not exist."""
    if (named := os.environ.get("OPENCODE_DB")) and home() == folder.resolve():
        return folder / os.path.basename(named)
    others = (file for file in folder.glob("opencode-*.db") if matches(ANY_DATABASE, file.name))
    usual = folder / DATABASE
    return usual if os.path.lexists(usual) else min(others, default=usual)


def home() -> Path:
    """The data folder, unless OPENCODE_DB puts the database elsewhere."""
    named = os.environ.get("OPENCODE_DB", "")
    return Path(named).parent.resolve() if os.path.isabs(named) else data_folder()


SPEC = AgentSpec(
    "Opencode",
    is_opencode,
    run_markers=("log/opencode.log", "snapshot/*/*/HEAD", "storage/session/*/*"),
    nested_markers=(f"{FOLDER}/",),
    homes=lambda: [home()],
    moves_sessions=True,
    login_names=("auth.json", "mcp-auth.json", "opencode"),
)
