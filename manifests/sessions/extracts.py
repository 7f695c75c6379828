"""Take one session out of a home, and judge it apart from the others."""

from pathlib import Path

from manifests.agents import table
from manifests.base.progress import Meter
from manifests.capture.capture import CaptureRequest, capture
from manifests.contract.transfer import Home
from manifests.directory.run import Run, RunOptions
from manifests.model.manifest import Manifest
from manifests.system.machine import PathMap


def extract(agent: str, home: Home, session: str, parent: Path) -> Home:
    """The result is a new folder in `parent`, named like the home, as some rules go by the name."""
    (folder := parent / (home.origin.name or "home")).mkdir(0o700, parents=True)
    table.transfer(agent).extract(home, session, folder)
    return Home(folder, home.origin)


def as_run(agent: str, home: Home, session: str | None = None) -> Run:
    moved = [] if home.path == home.origin else [(str(home.origin), str(home.path))]
    options = RunOptions(agent=agent, session=session, path_map=PathMap.of(moved))
    return Run(home.path, options, Meter())


def judge(agent: str, home: Home) -> Manifest:
    """Hashes nothing and writes nothing. The sessions and findings are in the header."""
    with capture(as_run(agent, home), CaptureRequest(hashes=False)) as captured:
        return captured.manifest
