"""Choose the database to judge, in a data folder that has several or one of another name."""

import sqlite3
from collections.abc import Collection, Iterator

from manifests.agents.kit.detection import matches
from manifests.agents.opencode import schema
from manifests.agents.opencode.detect import ANY_DATABASE, DATABASE, FOLDER
from manifests.base.findings import Finding, finding
from manifests.contract.view import RunView
from manifests.model.paths import is_backup
from manifests.sqlite.health import table_names


def database_path(view: RunView) -> str:
    """The usual one, unless it is absent or unused and another has sessions."""
    usual = by_name(view.entries)
    other = next(_others_in_use(view, usual), None)
    if other is None or usual not in view.entries:
        return other or usual
    database = view.database(usual)
    is_unused = database is not None and not has_sessions(database)
    return other if is_unused and matches(ANY_DATABASE, other) else usual


def _others_in_use(view: RunView, path: str) -> Iterator[str]:
    """The databases of other channels, or that OPENCODE_DB names. Not a user's backups."""
    for other in sorted(each for each in view.databases if each != path and "/" not in each):
        database = None if is_backup(other, [DATABASE, path]) else view.database(other)
        if database is not None and has_sessions(database):
            yield other


def has_sessions(database: sqlite3.Connection) -> bool:
    tables = (line.sessions for line in schema.lines_in(table_names(database)))
    return any(database.execute(f"SELECT 1 FROM {name}").fetchone() for name in tables)


def unjudged(view: RunView, path: str) -> Iterator[Finding]:
    message = f"has sessions too, which are stored but not judged: the verdict is on {path}"
    remedy = "To have them judged, keep that database in a folder of its own, with OPENCODE_DB."
    for other in _others_in_use(view, path):
        yield finding("session-unchecked", message, other, remedy=remedy, severity="warns")


def by_name(known: Collection[str]) -> str:
    others = (path for path in known if path.startswith(FOLDER) and matches(ANY_DATABASE, path))
    return DATABASE if DATABASE in known else min(others, default=DATABASE)
