"""The sessions of several homes. One that cannot be read does not hide the others."""

import os
from collections.abc import Mapping

from manifests.base.errors import explained
from manifests.base.progress import Meter
from manifests.sessions.cache import SessionCache
from manifests.sessions.describe import describe
from manifests.sessions.homes import AgentHome
from manifests.sessions.selection import Found, Origin, Project, Query, Row
from manifests.system.machine import host_name


def in_homes(
    homes: Mapping[AgentHome, Project | None], query: Query, version: str, meter: Meter
) -> Found:
    """A home that comes with a project contributes only that project's sessions."""
    rows: list[Row] = []
    ids: set[str] = set()
    errors, skipped = [], 0
    for each, project in homes.items():
        if not query.wants_agent(each.agent):
            continue
        # Only a session's description tells its project and its time.
        newest = None if project or query.project or query.since else query.limit
        try:
            os.listdir(each.path)  # an agent's rules may take an unreadable home for an empty one
            found = describe(each, SessionCache(each, version), meter, query.grep, newest)
        except Exception as error:
            if os.environ.get("RUNSYNC_DEBUG"):
                raise
            errors.append((str(each.path), explained(error)))
            continue
        origin = Origin(each.agent, host_name(), str(each.path), os.path.expanduser("~"))
        own = (Row(session, origin) for session in found.sessions)
        rows += (row for row in own if query.wants(row) and (not project or project.holds(row)))
        ids.update(found.ids)
        skipped += found.skipped
    return Found(rows, skipped, ids, errors)
