"""Tell lost history from a revert, which also deletes messages but is itself recorded."""

from collections.abc import Iterator, Mapping

from manifests.agents.opencode.schema import ONE, Line
from manifests.agents.opencode.sessions import Conversation
from manifests.base.findings import Finding, finding
from manifests.contract.agent import Inspection
from manifests.model.manifest import Header

_KINDS = ("rows", "updated", "events")


def _mark(kind: str, line: Line, session: str) -> str:
    """Each line counts for itself, since a conversion to 2.x renumbers everything."""
    return f"{kind}-v{line.major}:{session}"


def marks_of(session: Conversation) -> dict[str, int]:
    values = zip(_KINDS, (session.rows, session.updated, session.counter), strict=True)
    return {_mark(kind, session.line, session.id): n for kind, n in values if n is not None}


def time_in(line: Line, session: str, marks: Mapping[str, int]) -> int | None:
    """When a line last changed the session; None if its tables do not have it."""
    return marks.get(_mark("updated", line, session))


def rolled_back(now: Inspection, before: Header, line: Line, path: str) -> Iterator[Finding]:
    for session in now.sessions:
        names = [_mark(kind, line, session.id) for kind in _KINDS]
        rows, updated, events = (_growth(name, now.marks, before.marks) for name in names)
        if line is ONE:  # its counter is optional, and a conversion to 2.x lowers it
            events = max(events, 0)
        if max(updated, events) > 0 or min(rows, updated, events) >= 0:
            continue
        message = "the session is older than it was"
        if rows < 0:
            message = f"the session had {before.marks[names[0]]} rows, now {now.marks[names[0]]}"
        # Losing turns can make the newest session look older, and then it would only warn.
        if session is not now.sessions[0] and before.sessions[0].id == session.id:
            yield finding("history-rolled-back", f"{session.id}: {message}", path)
        else:
            yield finding("history-rolled-back", message, path, session=session.id)


def _growth(name: str, now: Mapping[str, int], before: Mapping[str, int]) -> int:
    return now[name] - before[name] if name in now and name in before else 0
