"""sessions."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime

from manifests.agents import table
from manifests.base.errors import UsageError
from manifests.base.progress import Meter, OnProgress
from manifests.sessions.homes import AgentHome, on_this_machine
from manifests.sessions.listing import in_homes
from manifests.sessions.selection import Project, Query, SessionsResult, listing
from runsync import __version__
from runsync._api.arguments import StrPath, local_path
from runsync._api.durations import Seconds, duration
from runsync._api.session_sources import session_source
from runsync._process.isolation import isolated
from syncer.stores.options import StoreOptions


@isolated
def sessions(
    source: StrPath | None = None,
    *,
    agent: str | Sequence[str] = (),
    project: StrPath | None = None,
    since: Seconds | datetime | None = None,
    grep: str | None = None,
    limit: int | None = None,
    at: int | str | datetime | None = None,
    store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> SessionsResult:
    """List the sessions on this machine, in a folder or at a URL, newest first."""
    for name, text in (("--grep", grep), ("--project", project)):
        if text is not None and (not os.fspath(text).strip() or "\0" in os.fspath(text)):
            raise UsageError(f"{name} is empty or malformed", "Give it some text, or drop it.")
    if limit is not None and limit < 1:
        raise UsageError(f"limit is {limit}", "Give 1 or more.")
    names = [agent] if isinstance(agent, str) else agent or ()
    query = Query(
        [table.named(name).name for name in names],
        None if project is None else Project(os.fspath(project)),
        None if since is None else _moment(since),
        grep,
        limit,
    )
    found, meter = session_source(source, store), Meter(progress)
    if not isinstance(found, list):
        from syncer.sessions.stored_listing import in_store

        return listing(in_store(found, at, query, meter), limit)
    if at is not None:
        raise UsageError("--at chooses a snapshot of a stored run", "Give its URL, or drop --at.")
    return listing(in_homes(_with_project(source, found), query, __version__, meter), limit)


def _moment(since: Seconds | datetime) -> datetime:
    if isinstance(since, datetime):
        return since.astimezone()
    return datetime.now(UTC) - duration(since, "since")


def _with_project(
    directory: StrPath | None, homes: list[AgentHome]
) -> dict[AgentHome, Project | None]:
    """A folder that is no home may be a project, whose sessions are in this machine's homes."""
    own: dict[AgentHome, Project | None] = dict.fromkeys(homes)
    if directory is None or any(each.path == local_path(directory).resolve() for each in homes):
        return own
    project = Project(os.path.abspath(local_path(directory)))
    return own | {each: project for each in on_this_machine() if each not in own}
