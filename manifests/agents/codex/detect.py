"""Detect Codex's home, or a folder of its rollouts."""

from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

from manifests.agents.kit.detection import (
    UUID,
    is_named_home,
    is_session_folder,
    matches,
    provider_home,
)
from manifests.contract.agent import AgentSpec

HOME = ("CODEX_HOME", ".codex")
INDEX = r"state_\d{1,9}\.sqlite"
# A revert continues the thread in a new file, a segment, whose name has a second id.
FILE_NAME = rf"rollout-[\dT-]+-(?P<id>{UUID})(?:_(?P<segment>{UUID}))?\.jsonl(?:\.zst)?"
_BESIDE_INDEX = r"(?:thread_history|logs|goals|memories|queue)_\d+\.sqlite"


def is_codex(directory: Path, paths: Collection[str]) -> bool:
    if is_named_home(directory, paths, ".codex", "auth.json config.toml installation_id"):
        return True
    if directory == provider_home(*HOME):
        return True
    databases = [path for path in paths if path.endswith(".sqlite")]
    if all(any(matches(n, p) for p in databases) for n in (INDEX, _BESIDE_INDEX)):
        return True
    return is_session_folder(list(filter(is_codex_rollout, paths)), paths, FILE_NAME)


def is_codex_rollout(path: str) -> bool:
    return "rollout-" in path and _has_rollout_name(path)


@lru_cache(maxsize=2**15)  # the rules ask several times for each path
def _has_rollout_name(path: str) -> bool:
    return matches(rf"(?:(?:archived_)?sessions/)?(?:\d+/){{0,3}}{FILE_NAME}", path)


SPEC = AgentSpec(
    "Codex",
    is_codex,
    run_markers=("sessions/*/*/*/rollout-*", "*sessions/rollout-*"),
    login_names=("auth.json", ".env"),
    identity_names=("installation_id",),
    homes=lambda: [provider_home(*HOME)],
    moves_sessions=True,
)
