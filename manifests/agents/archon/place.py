"""Check that Archon would use this home's database, and that its recorded paths lead here."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from manifests.agents.archon.rows import Rows, WorkflowRun
from manifests.agents.archon.sessions import ProviderSessions
from manifests.agents.archon.stores import PROVIDERS, Handle, project_folder
from manifests.agents.archon.worktrees import is_same
from manifests.agents.kit.home import needs_pull
from manifests.base.findings import Finding
from manifests.base.text import command
from manifests.contract.view import RunView
from manifests.system.machine import relative_to

# Matches an assignment as Archon's dotenv library parses it, which skips a BOM.
_SETS_DATABASE_URL = re.compile(
    rb"(?:^|\r)(?:\xef\xbb\xbf)?[ \t]*(?:export[ \t]+)?DATABASE_URL(?:[ \t]*=|: )[ \t\"'`]*[\w$]",
    re.M,
)


def uses_postgres(view: RunView) -> bool:
    """The URL holds a password, so only its presence is looked at."""
    with suppress(OSError):
        settings = view.directory / ".env"
        if settings.is_file() and _SETS_DATABASE_URL.search(settings.read_bytes()):
            return True
    return bool(os.environ.get("DATABASE_URL"))


def old_home(rows: Rows, run: WorkflowRun, *, mapped: bool) -> str | None:
    """The other home that the run's paths point into, if any. `mapped` applies --map first."""
    view = rows.view
    for recorded in filter(None, (run.source_root, run.working_path)):
        if (below := rows.inside(recorded)) is not None:
            path = view.path_map(recorded) if mapped else recorded
            if not is_same(path, str(view.directory / below)):
                return os.path.normpath(recorded).removesuffix(below).rstrip("/")
    return None


def check_place(rows: Rows) -> list[Finding]:
    findings, lost = [], set()
    for run in rows.unfinished:
        if (home := old_home(rows, run, mapped=False)) is None:
            continue
        if old_home(rows, run, mapped=True) is None:
            message = f"the rows still name {home}; the verdict assumes that a pull rewrites them"
            findings.append(needs_pull(message))
            continue
        lost.add(run.id)
        option = command("--map", "=".join(_shortest_map(home, rows.view.directory)))
        remedy = f"Push it with {option} and pull it, which rewrites the paths."
        findings.append(run.finding("run-moved", f"its paths lead to {home}", remedy=remedy))
    sessions = ProviderSessions(rows)
    for handle in sessions.handles:
        is_judged = handle.kind != "unused" and not (handle.run and handle.run.id in lost)
        if is_judged and handle.cwd and (path := sessions.path_of(handle)):
            findings += _check_folder(rows, handle, path)
    return rows.with_parents(list({found.identity: found for found in findings}.values()))


def _shortest_map(home: str, directory: Path) -> tuple[str, str]:
    """If `.archon` moved under its own name, the repositories beside it probably did too."""
    old = Path(home)
    if old.name == directory.name and len(old.parts) > 2:
        return str(old.parent), str(directory.parent)
    return home, str(directory)


def _check_folder(rows: Rows, handle: Handle, path: str) -> Iterator[Finding]:
    if (folder := project_folder(path)) is None:
        return
    view, provider = rows.view, PROVIDERS[handle.provider]
    place, cwd = view.location(folder), provider.seen_as(handle.cwd)
    right = place.parent / provider.folder_for(cwd)
    if provider.is_folder_for(place.name, cwd) or is_same(str(place), str(right)):
        return
    if any(
        relative_to(handle.cwd, end) is not None for pair in view.path_map.pairs for end in pair
    ):
        message = f"{provider.title}'s folders are not yet named after the new paths"
        yield needs_pull(message)
        return
    problem = f"is not in the folder for {cwd}, so Archon could not resume the exact session"
    remedy = f"Move the files of {place} into {right}"
    yield handle.finding("transcript-misplaced", problem, path, remedy=remedy)
