"""Detect an ADK agent's folder, its `.adk`, a folder of agents, or ADK's tables under any name."""

import os
import sqlite3
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from manifests.agents.kit.detection import matches
from manifests.contract.agent import AgentSpec
from manifests.sqlite.health import column_names

FOLDER = ".adk"
DATABASE = "session.db"
METADATA = "adk_internal_metadata"
_CODE_READ = 2**16
_OWN_FILES = r"(?:session\.db(?:-journal|-wal)?|artifacts/(?:apps|users)/.+)"


def is_adk(directory: Path, paths: Collection[str]) -> bool:
    # `~/.adk` holds only settings, so the folder's name is not enough.
    if directory.name == FOLDER:
        return any(matches(_OWN_FILES, path) for path in paths)
    return any(
        matches(rf"(?:[^/]+/)?\.adk/{_OWN_FILES}", path)
        # Nothing behind a link is listed.
        or (matches(r"(?:[^/]+/)?\.adk", path) and os.path.exists(directory / path / DATABASE))
        for path in paths
        if FOLDER in path
    )


def is_app(folder: Path) -> bool:
    """Other frameworks have an `agent.py` too, so it must name ADK."""
    with suppress(OSError):
        if (folder / "agent.py").is_file():
            with (folder / "agent.py").open("rb") as code:
                if b"google.adk" in code.read(_CODE_READ):
                    return True
        return (folder / "root_agent.yaml").is_file()
    return False


def has_adk_tables(database: sqlite3.Connection) -> bool:
    return (
        column_names(database, "events") >= {"app_name", "user_id", "session_id", "invocation_id"}
        or column_names(database, "sessions") >= {"app_name", "user_id", "state", "update_time"}
        or bool(column_names(database, METADATA))
    )


def is_dotenv(path: str) -> bool:
    dotenv = r"(?:.*/)?\.env(?:\.(?!example$|sample$|template$)[^/]+)?"
    return ".env" in path and matches(dotenv, path)


SPEC = AgentSpec(
    "Adk",
    is_adk,
    has_adk_tables,
    run_markers=(f"{FOLDER}/{DATABASE}*", f"{FOLDER}/artifacts/*/*"),
    nested_markers=(f"{FOLDER}/",),
    may_be_login=is_dotenv,
    login_names=(".env",),
    is_set_up=is_app,
)
