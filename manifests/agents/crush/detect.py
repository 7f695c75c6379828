"""Detect Crush's data folder, or a project that holds one."""

import json
import os
from collections.abc import Collection, Container
from contextlib import suppress
from pathlib import Path

from manifests.agents.kit.json_values import as_dict, as_path, as_text, dicts_in
from manifests.contract.agent import AgentSpec
from manifests.system.disk import cache_folder, cache_path, make_folders

FOLDER = ".crush"
DATABASE = "crush.db"
LOCK = "crush.lock"
_FILES = (DATABASE, "crush.db-wal", "crush.db-shm", "logs/crush.log", LOCK)
_IMPORTED = "crush-imports"  # in runsync's cache: a file with the path of each data folder


def is_crush(directory: Path, paths: Collection[str]) -> bool:
    in_project = (f"{FOLDER}/{sign}" in paths for sign in _FILES)
    is_behind_link = FOLDER in paths and os.path.exists(directory / FOLDER / DATABASE)
    return is_crush_folder(directory, paths) or any(in_project) or is_behind_link


def is_crush_folder(directory: Path, paths: Container[str]) -> bool:
    return directory.name == FOLDER or any(sign in paths for sign in _FILES)


def listed_projects() -> dict[Path, Path]:
    """The data folder of each project that Crush has been started in."""
    shared = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    file = Path(os.environ.get("CRUSH_GLOBAL_DATA") or f"{shared}/crush", "projects.json")
    with suppress(OSError, ValueError, RecursionError):
        listed = dicts_in(as_dict(json.loads(file.read_bytes())).get("projects"))
        places = ((as_path(each.get("path")), as_text(each.get("data_dir"))) for each in listed)
        return {Path(p): Path(p, data or FOLDER) for p, data in places if p and "\0" not in data}
    return {}


def project_of(folder: Path) -> Path | None:
    if folder.name == FOLDER:
        return folder.parent
    return next((project for project, data in listed_projects().items() if data == folder), None)


def nearest_folder(project: Path) -> Path:
    """Crush looks upwards for its folder, as far as the top of the repository."""
    places = [project, *project.parents]
    top = next((n for n, place in enumerate(places) if os.path.exists(place / ".git")), 0)
    folders = [place / FOLDER for place in places[: top + 1]]
    return next(filter(os.path.isdir, folders), folders[0])


def remember_import(folder: Path) -> None:
    """Crush lists a project only once it has started there, and its list is not ours to edit."""
    with suppress(OSError):
        make_folders((note := cache_path(_IMPORTED, folder)).parent)
        note.write_bytes(os.fsencode(folder))


def homes() -> list[Path]:
    folders = list(listed_projects().values())
    with suppress(OSError):
        noted = (os.fsdecode(note.read_bytes()) for note in cache_folder(_IMPORTED).iterdir())
        folders += sorted(Path(each) for each in noted if as_path(each).endswith(FOLDER))
    with suppress(FileNotFoundError):  # the current folder was deleted
        folders.append(nearest_folder(Path.cwd()))
    return folders


def user_logins() -> list[str]:
    """The user-wide configuration, in which Crush saves each provider's key."""
    folders = [".config/crush", ".local/share/crush"]
    folders += filter(None, map(os.environ.get, ("CRUSH_GLOBAL_CONFIG", "CRUSH_GLOBAL_DATA")))
    shared = filter(None, map(os.environ.get, ("XDG_CONFIG_HOME", "XDG_DATA_HOME")))
    folders += (f"{folder}/crush" for folder in shared)
    return [f"{folder}/crush.json" for folder in folders]


SPEC = AgentSpec(
    "Crush",
    is_crush,
    nested_markers=(LOCK, "logs/crush.log"),
    homes=homes,
    user_logins=user_logins,
    moves_sessions=True,
    login_names=("crush.json", ".crush.json", "crushrc", ".crushrc"),
)
