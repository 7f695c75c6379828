"""Detect Pi's home, or a folder of its transcripts."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from manifests.agents.kit.detection import (
    are_in_store,
    is_named_home,
    is_session_folder,
    provider_home,
    transcripts_among,
)
from manifests.agents.kit.json_values import as_dict, as_path, as_text
from manifests.contract.agent import AgentSpec

HOME = ("PI_CODING_AGENT_DIR", ".pi/agent")
FOLDER = r"(?:(?:agent/)?sessions/)?--[^/]*--"
STORE = r"(?:agent/)?sessions"  # with the `sessionDir` setting, transcripts can lie directly in it
FILE_NAME = r"\d{4}-\d\d-\d\dT[\d-]+Z_(?P<id>[^/]+)\.jsonl"


def is_pi(directory: Path, paths: Collection[str]) -> bool:
    if is_named_home(directory, paths, ".pi/agent", "auth.json settings.json") or is_named_home(
        directory, paths, ".pi", "agent/auth.json agent/settings.json"
    ):
        return True
    if provider_home(*HOME) in (directory, directory / "agent"):
        return True
    named = transcripts_among(paths, f"(?:{FOLDER}|{STORE})", FILE_NAME)
    return are_in_store(directory, named, "sessions") or is_session_folder(
        named, paths, r".*\.jsonl"
    )


def session_folder(home: Path) -> str:
    """The folder that the user chose for all new sessions, or "" for the default layout."""
    is_in_use = home == provider_home(*HOME)
    variable = os.environ.get("PI_CODING_AGENT_SESSION_DIR") if is_in_use else None
    settings = as_dict(parsed(text_of(home / "settings.json")))
    folder = variable or as_text(settings.get("sessionDir"))
    return os.path.expanduser("~") + folder[1:] if folder.startswith("~/") else folder


def text_of(file: Path) -> str:
    with suppress(OSError):
        if file.is_file():
            return file.read_text("utf-8-sig", "replace")
    return ""


def parsed(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def homes() -> list[Path]:
    """The home, and the folder that the user chose for sessions if that is elsewhere."""
    home = provider_home(*HOME)
    folder = as_path(session_folder(home))
    chosen = Path(os.path.realpath(folder or home))
    return [home] if chosen.is_relative_to(home) else [home, chosen]


SPEC = AgentSpec(
    "Pi",
    is_pi,
    run_markers=tuple(
        f"{top}sessions/{files}.jsonl" for top in ("", "agent/") for files in ("*", "*/*")
    ),
    login_names=("auth.json", "oauth.json", "mcp-auth.json", "mcp-oauth.json"),
    homes=homes,
    moves_sessions=True,
)
