"""Detect Pi's home, or a folder of its transcripts."""

from collections.abc import Collection
from pathlib import Path

from manifests.agents.kit.detection import (
    are_in_store,
    is_named_home,
    is_session_folder,
    provider_home,
    transcripts_among,
)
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


SPEC = AgentSpec(
    "Pi",
    is_pi,
    run_markers=tuple(
        f"{top}sessions/{files}.jsonl" for top in ("", "agent/") for files in ("*", "*/*")
    ),
    login_names=("auth.json", "oauth.json", "mcp-auth.json", "mcp-oauth.json"),
)
