"""Detect a Strix run by its state, log or report."""

import os
from collections.abc import Collection
from pathlib import Path

from manifests.agents.kit.detection import head_of
from manifests.contract.agent import AgentSpec

RUNS_FOLDER = "strix_runs"
RECORD = "run.json"
GRAPH = ".state/agents.json"
DATABASE = ".state/agents.db"
_FILES = (GRAPH, DATABASE, "strix.log", "penetration_test_report.md")


def is_strix(directory: Path, paths: Collection[str]) -> bool:
    if any(sign in paths for sign in _FILES):
        return True
    return RECORD in paths and b'"targets_info"' in head_of(directory / RECORD)


def runs_here() -> list[Path]:
    """Strix looks only below the current folder."""
    return [
        run
        for run in sorted(Path(RUNS_FOLDER).glob("*/"))
        if any(os.path.lexists(run / sign) for sign in (RECORD, *_FILES))
    ]


def user_logins() -> list[str]:
    """Strix saves its environment variables, such as LLM_API_KEY, in the first."""
    names = ("cli-config", "mcp-servers", "platform-auth", "subscription-auth", "viewer-auth")
    return [f".strix/{name}.json" for name in names]


SPEC = AgentSpec(
    "Strix", is_strix, nested_markers=(GRAPH,), homes=runs_here, user_logins=user_logins
)
