"""The faults of a session that only its whole home shows, and its extracted copy does not.

To judge a home costs time by its size, so that is done only after a cheap sign of trouble.
"""

import os
import sqlite3
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from manifests.agents.kit.session_files import listed
from manifests.base.findings import Finding, Session
from manifests.contract.agent import is_named_like_database
from manifests.contract.transfer import Home
from manifests.directory.state import State
from manifests.model.manifest import Manifest
from manifests.model.paths import without_litter
from manifests.sessions.extracts import judge
from manifests.sqlite.header import MAGIC, read_head
from manifests.sqlite.health import connect_immutable

_LOST_HISTORY = ("history-rolled-back", "database-empty", "wal-missing", "wal-damaged", "wal-stale")
_ID_IN_NAME = 8  # every agent names a transcript with at least this much of its id
_LARGEST_CHECKED = 8 * 2**20  # of a larger database, only the size and the schema are checked


def before_export(agent: str, home: Home, alone: Home, session: Session) -> list[Finding]:
    """`alone` is the extracted copy, and `session` describes it."""
    if not may_lack_history(home, alone, session, State(home.path).baseline()):
        return []
    return losses(session.id, judge(agent, home).header.findings)


def after_import(
    agent: str, home: Home, alone: Home, session: Session, *, was_absent: bool
) -> list[Finding]:
    """The session is to be resumed in this home, so every fault of the home counts too.

    One that `was_absent` is whole as it was exported, even if the home once had a longer copy.
    """
    baseline = State(home.path).baseline()
    if not (may_lack_history(home, alone, session, baseline) or has_damaged_database(home)):
        return []
    findings = judge(agent, home).header.findings
    grave = (f for f in findings if f.severity != "warns" and f.session in (None, session.id))
    return [f.as_warning() if was_absent and f.code == "history-rolled-back" else f for f in grave]


def before_import(agent: str, home: Home) -> list[Finding]:
    """For a dry run: the faults that would keep any session from resuming there."""
    findings = judge(agent, home).header.findings if has_damaged_database(home) else []
    return [
        f for f in findings if f.severity != "warns" and not f.session and f.code != "no-session"
    ]


def losses(session: str, findings: Iterable[Finding]) -> list[Finding]:
    """Those that would travel with the session. An export rescues it from any other fault."""
    return [
        each
        for each in findings
        if each.severity == "blocks"
        and (each.session == session or (each.session is None and each.code in _LOST_HISTORY))
    ]


def may_lack_history(home: Home, alone: Home, session: Session, baseline: Manifest | None) -> bool:
    """Whether the session has shrunk since the baseline, or a file syncer left a copy of it."""
    earlier = (
        was for was in (baseline.header.sessions if baseline else ()) if was.id == session.id
    )
    has_shrunk = any(
        (was.items or 0) > (session.items or 0) or (was.size or 0) > (session.size or 0)
        for was in earlier
    )
    folders = (home.path / Path(each).relative_to(alone.path) for each, _, _ in os.walk(alone.path))
    names = (entry.name for folder in folders for entry in listed(folder))
    return has_shrunk or any(
        session.id[:_ID_IN_NAME] in n and "conflict" in n.lower() for n in names
    )


def has_damaged_database(home: Home) -> bool:
    """Looks at the top of the home, takes no lock and copies nothing. True may be a false alarm."""
    with suppress(OSError):
        named = {f.name: f for f in home.path.iterdir() if is_named_like_database(f.name)}
        return any(
            _looks_damaged(file) for file in without_litter(named).values() if file.is_file()
        )
    return False


def _looks_damaged(file: Path) -> bool:
    if not MAGIC.startswith(read_head(file, len(MAGIC))):
        return True
    with suppress(FileNotFoundError):
        if os.path.getsize(f"{file}-wal"):  # the main file alone need not be consistent
            return False
    try:
        with closing(connect_immutable(file)) as database:
            database.execute("SELECT count(*) FROM sqlite_master")
            is_small = file.stat().st_size <= _LARGEST_CHECKED
            return is_small and database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",)
    except (sqlite3.Error, UnicodeError):
        return True
