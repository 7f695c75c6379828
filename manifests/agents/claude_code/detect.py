"""Detect Claude Code's home, or a folder of its transcripts."""

from collections.abc import Collection
from pathlib import Path

from manifests.agents.kit.detection import (
    UUID,
    are_in_store,
    head_of,
    is_named_home,
    is_session_folder,
    provider_home,
    transcripts_among,
)
from manifests.contract.agent import AgentSpec

HOME = ("CLAUDE_CONFIG_DIR", ".claude")
MIRROR = rf"ssh-{UUID}"  # the desktop app's copy of a session that runs on another host
FOLDER = rf"(?:projects/[^/]+|(?:[A-Za-z]-)?-[^/]*|{MIRROR})"
FILE_NAME = rf"(?P<id>{UUID})\.jsonl"
_BESIDE_SESSIONS = rf".*\.jsonl|{UUID}|memory|sessions-index\.json"


def is_claude_code(directory: Path, paths: Collection[str]) -> bool:
    if is_named_home(directory, paths, ".claude", ".credentials.json history.jsonl settings.json"):
        return True
    named = transcripts_among(paths, FOLDER, FILE_NAME)
    if directory == provider_home(*HOME) or are_in_store(directory, named, "projects"):
        return True
    # Other programs also name their logs after a UUID, so look for one of Claude Code's keys.
    return is_session_folder(named, paths, _BESIDE_SESSIONS) and any(
        b'"parentUuid"' in head_of(directory / path) for path in named[:20]
    )


SPEC = AgentSpec(
    "ClaudeCode",
    is_claude_code,
    run_markers=("projects/*/*.jsonl",),
    login_names=(".claude.json", ".credentials.json"),
    identity_names=("statsig",),
    homes=lambda: [provider_home(*HOME)],
    moves_sessions=True,
)
