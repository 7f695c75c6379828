"""Detect Crush's data folder, or a project that holds one."""

from collections.abc import Collection, Container
from pathlib import Path

from manifests.contract.agent import AgentSpec

FOLDER = ".crush"
DATABASE = "crush.db"
LOCK = "crush.lock"
_FILES = (DATABASE, "crush.db-wal", "crush.db-shm", "logs/crush.log", LOCK)


def is_crush(directory: Path, paths: Collection[str]) -> bool:
    in_project = (f"{FOLDER}/{sign}" in paths for sign in _FILES)
    return is_crush_folder(directory, paths) or any(in_project)


def is_crush_folder(directory: Path, paths: Container[str]) -> bool:
    return directory.name == FOLDER or any(sign in paths for sign in _FILES)


SPEC = AgentSpec(
    "Crush",
    is_crush,
    nested_markers=(LOCK, "logs/crush.log"),
    login_names=("crush.json", ".crush.json", "crushrc", ".crushrc"),
)
