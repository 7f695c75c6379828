"""Which sessions a listing shows, and in what order."""

import os
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from manifests.base.documents import Model, Text
from manifests.base.errors import RunsyncError, worst
from manifests.base.findings import Session
from manifests.model.report import ErrorInfo, Result
from manifests.sessions.ids import short_ids
from manifests.system.machine import relative_to

_LONG_AGO = datetime.min.replace(tzinfo=UTC)


class SessionInfo(Session):
    """`home` is the agent's folder on `host`. A stored session has `url` and `snapshot`.

    `deleted`: only an older snapshot holds it. `short_id` is enough for `export`.
    """

    short_id: Text
    agent: Text
    host: Text
    home: Text
    url: Text | None = None
    snapshot: int | None = None
    deleted: bool = False


class Unread(Model):
    """A home or a stored run whose sessions may be missing from a listing."""

    place: Text
    error: ErrorInfo


class SessionsResult(Result):
    """Newest first. `total` also counts those beyond the limit. A verdict sets no exit code."""

    sessions: list[SessionInfo]
    total: int
    unread: list[Unread]

    def _exit_code(self) -> int:
        return worst([each.error.exit_code for each in self.unread])


class Origin(NamedTuple):
    """What the sessions of one home or one snapshot share."""

    agent: str
    host: str
    home: str
    user_home: str
    url: str | None = None
    snapshot: int | None = None
    saved: datetime | None = None
    deleted: bool = False


class Row(NamedTuple):
    session: Session
    origin: Origin

    @property
    def time(self) -> datetime:
        """An older runsync stored no time, but a session is no newer than its snapshot."""
        return self.session.updated or self.origin.saved or _LONG_AGO


class Found(NamedTuple):
    rows: list[Row]
    skipped: int  # sessions that fit, but were too old to be read
    ids: Collection[str]  # all that a short id must differ from
    errors: list[tuple[str, RunsyncError]]


class Project:
    """A project as the user typed it: a folder, or a name in a project's path."""

    def __init__(self, typed: str) -> None:
        path = os.path.expanduser(typed)
        self._folders = {os.path.abspath(path), os.path.realpath(path)}
        self._name = None if os.path.isabs(path) else f"/{os.path.normpath(path)}/"
        self._user_home = os.path.expanduser("~")

    def holds(self, row: Row) -> bool:
        """The same place under another user's home counts too."""
        places = [project := row.session.project]
        if (below := relative_to(project, row.origin.user_home)) is not None:
            places.append(os.path.join(self._user_home, below))
        if project and any(relative_to(p, f) is not None for p in places for f in self._folders):
            return True
        return self._name is not None and self._name in f"{project}/"


class Query(NamedTuple):
    agents: Sequence[str] = ()
    project: Project | None = None
    since: datetime | None = None
    grep: str | None = None
    limit: int | None = None

    def wants_agent(self, agent: str) -> bool:
        return not self.agents or agent in self.agents

    def wants(self, row: Row) -> bool:
        """By all but `grep`, which needs the session's files."""
        return (
            self.wants_agent(row.origin.agent)
            and (self.since is None or row.time >= self.since)
            and (self.project is None or self.project.holds(row))
        )


def listing(found: Found, limit: int | None) -> SessionsResult:
    shown = sorted(found.rows, key=lambda row: row.time, reverse=True)[:limit]
    short = short_ids((row.session.id for row in shown), found.ids)
    sessions = [
        SessionInfo.model_construct(
            **vars(session),
            short_id=short[session.id],
            agent=origin.agent,
            host=origin.host,
            home=origin.home,
            url=origin.url,
            snapshot=origin.snapshot,
            deleted=origin.deleted,
        )
        for session, origin in shown
    ]
    unread = [Unread(place=place, error=ErrorInfo.of(error)) for place, error in found.errors]
    total = len(found.rows) + found.skipped
    return SessionsResult.model_construct(sessions=sessions, total=total, unread=unread)
