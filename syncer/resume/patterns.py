"""A DIR that ends in `*`, for an agent that names its own directory."""

import glob
import re
from contextlib import suppress
from pathlib import Path

from manifests.base.errors import UnavailableError, UsageError
from manifests.directory.state import State
from syncer.repository.repository import Repository
from syncer.tracking.takeover import has_run

# A stored name reaches the agent's command line, so it must not look like a flag or a path.
_SAFE_NAME = re.compile(r"\w[\w .+@=,-]*")


def is_pattern(directory: Path) -> bool:
    return "*" in directory.name and not directory.exists()


def matches(pattern: Path) -> set[Path]:
    found = (pattern.parent / name for name in glob.glob(pattern.name, root_dir=pattern.parent))
    return {path for path in found if path.is_dir()}


def directory_for(pattern: Path, repository: Repository) -> Path | None:
    url, newest = repository.url, repository.head.newest

    def belongs_to_store(directory: Path) -> bool:
        state = State(directory.resolve())
        with suppress(UnavailableError):
            return state.settings.url == url or url in state.ledger.positions
        return False

    known = sorted(filter(belongs_to_store, matches(pattern)))
    if newest and (named := [path for path in known if path.name == newest.name]):
        return named[0]
    if len(known) > 1:
        raise UsageError(f"Both {known[0]} and {known[1]} belong to {url}", "Name one as DIR.")
    if known or not has_run(repository.head):
        return known[0] if known else None
    name = newest.name if newest else ""
    if not (_SAFE_NAME.fullmatch(name) and Path(name).match(pattern.name)):
        raise UsageError(
            f"The run at {url} is called {name}, which does not match {pattern}",
            "Name its directory as DIR.",
        )
    return pattern.with_name(name)
