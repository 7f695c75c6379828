"""Detect an Archon home by its database or a captured workflow."""

import os
from collections.abc import Collection
from pathlib import Path

from manifests.agents.kit.detection import is_named_home, matches, provider_home
from manifests.contract.agent import AgentSpec
from manifests.model.paths import SIDECARS

HOME = ("ARCHON_HOME", ".archon")
DATABASE = "archon.db"
DATABASE_FILES = tuple(DATABASE + end for end in ("", *SIDECARS))
ARTIFACTS = r"workspaces/[^/]+/[^/]+/artifacts/runs/[^/]+"
SOURCE = "workflow-source"
# Archon used to capture a workflow among the run's artifacts, and a home can have both layouts.
CAPTURE = rf"(?:workspaces/[^/]+/[^/]+/{SOURCE}/runs/[^/]+|{ARTIFACTS}/{SOURCE})"


def is_archon(directory: Path, paths: Collection[str]) -> bool:
    if is_named_home(directory, paths, ".archon", "credential-key .env workspaces"):
        return True
    if any(name in paths for name in DATABASE_FILES):
        return True
    return "workspaces" in paths and any(map(is_archon_source, paths))


def is_archon_source(path: str) -> bool:
    return f"/{SOURCE}/" in path and matches(f"{CAPTURE}/.*", path)


def used_home() -> list[Path]:
    """A home with neither a database nor a captured workflow holds only settings."""
    home = provider_home(*HOME)
    signs = (*DATABASE_FILES, *SPEC.run_markers)
    is_unused = os.access(home, os.X_OK) and not any(any(home.glob(sign)) for sign in signs)
    return [] if is_unused else [home]


SPEC = AgentSpec(
    "Archon",
    is_archon,
    run_markers=(f"workspaces/*/*/{SOURCE}/runs/*/*",),
    login_names=(".env", "credential-key", "auth.json"),
    homes=used_home,
)
