"""Describe a run's sessions, and report those that it has lost or that a copy would lose."""

import os
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime

from manifests.base.findings import Finding, finding
from manifests.contract.agent import Agent, Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Header
from manifests.system.machine import relative_to


def moment(seconds: float) -> datetime | None:
    """None for a time that is unset, or that only a damaged row could have."""
    return datetime.fromtimestamp(seconds, UTC) if 0 < seconds < 2**37 else None


def top_sessions(parents: Mapping[str, str | None]) -> dict[str, str]:
    """Map each session and sub-agent to the session that a user resumes, if that still exists."""
    tops = {name: name for name, parent in parents.items() if parent is None}
    while found := {n: tops[p] for n, p in parents.items() if n not in tops and p in tops and p}:
        tops |= found
    return tops


def progress_mark(session: str) -> str:
    """The key in `marks` for a counter that never falls while the session exists."""
    return f"session:{session}"


def lost_history(
    now: Inspection, before: Header, path: str | None, describe: Callable[[int, int], str]
) -> Iterator[Finding]:
    """Report each session whose counter fell. `describe` words the old and the new value."""
    for session in now.sessions:
        mark = progress_mark(session.id)
        reached = before.marks.get(mark)
        if reached is not None and now.marks.get(mark, reached) < reached:
            message = describe(reached, now.marks[mark])
            is_demoted = session is not now.sessions[0] and _was_most_recent(session.id, before)
            if is_demoted:
                # Losing turns can make the newest session look older, and a finding about an
                # older session only warns. So this one is about the whole run.
                yield finding("history-rolled-back", f"session {session.id}: {message}", path)
            else:
                yield finding("history-rolled-back", message, path, session=session.id)


def _was_most_recent(session: str, before: Header) -> bool:
    return bool(before.sessions) and before.sessions[0].id == session


def gone_sessions(
    now: Inspection, before: Header, path: str | None, consequence: str
) -> Iterator[Finding]:
    """Only a warning, because users delete sessions. The caller reports a run with none left."""
    present = {session.id for session in now.sessions}
    for session in before.sessions if present else ():
        if session.id not in present:
            message = f"the session is no longer here; {consequence}"
            yield finding("session-gone", message, path, session=session.id)


def conflict_copies(
    view: RunView, transcripts: Mapping[str, tuple[str, int]], length_of: Callable[[str], int]
) -> Iterator[Finding]:
    """`transcripts` has each file's session and length. A longer copy has turns that it lacks."""
    named = (path for path in view.entries if "conflict" in path.rpartition("/")[2].lower())
    for path in filter(view.has_file, named):
        # A file syncer adds its remark to the end of the name, or before the extension.
        twins = (x for x in transcripts if x != path and path.startswith(x.rpartition(".")[0]))
        twins = (x for x in twins if os.path.dirname(x) == os.path.dirname(path))
        if twin := min(twins, key=len, default=None):
            session, length = transcripts[twin]
            message, is_longer = "is a file syncer's copy of a transcript", length_of(path) > length
            message += ", with more entries than the transcript" * is_longer
            found = finding("transcript-ignored", message, path, session=session, severity="blocks")
            yield found if is_longer else found.as_warning()


def links_to_sessions(
    view: RunView, agent: Agent, can_hold_sessions: Callable[[str], bool]
) -> list[Finding]:
    """A link is stored as a link, so the sessions behind it would be in no snapshot."""
    remedy = "Move the folder here; or push it as a run of its own, and --exclude the link."
    message = "is a link to {}, so its sessions are neither checked nor stored"
    return [
        finding("link-outside", message.format(entry.target), path, remedy=remedy)
        for path, entry in view.entries.items()
        if entry.kind == "link"
        and not agent.needs(path)  # `judge_bytes` reports those
        and can_hold_sessions(path)
        and _hides_sessions(view, path)
    ]


def _hides_sessions(view: RunView, link: str) -> bool:
    """A link to nothing counts too, because its disk may only be unmounted."""
    target = os.path.realpath(view.location(link))
    if relative_to(target, str(view.directory)) is not None:
        return False
    return not os.path.exists(target) or (
        os.path.isdir(target)
        and (not os.access(target, os.R_OK) or any(names for _, _, names in os.walk(target)))
    )
