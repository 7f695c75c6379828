"""Detect Gemini CLI's home, the folder that holds it, or a part of it with sessions."""

import os
from collections.abc import Collection
from pathlib import Path

from manifests.agents.kit.detection import is_named_home, matches
from manifests.contract.agent import AgentSpec

HOME = ".gemini"
VARIABLE = "GEMINI_CLI_HOME"  # replaces the user's home directory, so HOME is still added to it
MARKER = ".project_root"
# What precedes a transcript's name, if the run is the home or anything from there down to `chats`.
CHATS = r"(?:(?:(?:(?:\.gemini/)?tmp/)?[^/]+/)?chats/)?"
_TRANSCRIPT = rf"{CHATS}session-\d{{4}}-\d\d-\d\dT\d\d-\d\d-[^/]+\.jsonl?"
_MARKERS = r"(?:\.gemini/)?(?:tmp|history)/[^/]+/\.project_root"
_IN_HOME = (f"tmp/*/{MARKER}", f"history/*/{MARKER}", "tmp/*/chats/session-*")


def configured_home() -> Path:
    return Path(os.path.realpath(Path(os.environ.get(VARIABLE) or Path.home(), HOME)))


def homes() -> list[Path]:
    """Under the macOS sandbox, Gemini CLI keeps its sessions in the second."""
    return [configured_home(), Path(os.environ.get(VARIABLE) or Path.home(), ".cache", HOME)]


def is_gemini(directory: Path, paths: Collection[str]) -> bool:
    if is_named_home(directory, paths, ".gemini", "oauth_creds.json installation_id settings.json"):
        return True
    named = os.environ.get(VARIABLE)
    if directory == configured_home() or (named and os.path.realpath(named) == str(directory)):
        return True
    signs = [p for p in paths if p.endswith(MARKER) or "session-" in p]
    signs = [p for p in signs if matches(f"{_TRANSCRIPT}|{_MARKERS}", p)]
    if any(path.startswith(f"{HOME}/") for path in signs):
        # A user's whole home directory also holds other programs' files.
        return all(path.partition("/")[0] == HOME for path in paths)
    # A project can keep an exported transcript among its own files.
    return any("/" in path or directory.name == "chats" for path in signs)


SPEC = AgentSpec(
    "Gemini",
    is_gemini,
    run_markers=("chats/session-*", *_IN_HOME, *(f"{HOME}/{sign}" for sign in _IN_HOME)),
    nested_markers=("/chats/session-", MARKER),
    login_names=(
        ".env",
        "oauth_creds",
        "google_accounts",
        "gemini-cred",
        "mcp-",
        "a2a-",
        "trusted",
    ),
    identity_names=("installation_id",),
    homes=homes,
    moves_sessions=True,
)
