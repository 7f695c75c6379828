"""`AdvancedSQLiteSession` loads a branch through an index, which must agree with the items."""

from collections.abc import Iterator
from itertools import groupby, takewhile
from operator import itemgetter
from sqlite3 import Connection
from typing import Any

from manifests.agents.kit.sdk_history import STRUCTURE
from manifests.base.findings import Finding, finding
from manifests.base.text import count
from manifests.sqlite.health import column_names, quoted

_RESERVATIONS = "branch_reservations"
_COLUMNS = "session_id, branch_id, sequence_number, branch_turn_number, message_type, message_id"


def indexed_table(database: Connection) -> str | None:
    """The table of messages that has branches, if there is one."""
    if not column_names(database, STRUCTURE) >= set(_COLUMNS.split(", ")):
        return None
    keys = database.execute(f"PRAGMA foreign_key_list({STRUCTURE})")
    return next((str(key[2]) for key in keys if key[3] == "message_id"), None)


def check_branches(database: Connection, table: str, path: str) -> Iterator[tuple[str, Finding]]:
    """Each finding comes with its session."""
    # Releases without this column left stray rows behind when they popped or deleted.
    is_tidy = "is_empty" in column_names(database, _RESERVATIONS)
    reserved: dict[str, set[str]] = {}
    query = f"SELECT session_id, branch_id FROM {_RESERVATIONS}"
    for session, branch in database.execute(query) if is_tidy else ():
        reserved.setdefault(str(session), set()).add(branch)
    query = f"SELECT {_COLUMNS} FROM {STRUCTURE} ORDER BY session_id, sequence_number"
    indexes = {
        str(name): list(rows) for name, rows in groupby(database.execute(query), itemgetter(0))
    }
    for session in sorted(indexes.keys() | reserved.keys()):
        query = f"SELECT id FROM {quoted(table)} WHERE session_id = ?"
        messages = {row for (row,) in database.execute(query, [session])}
        branches = reserved.get(session, set()) if is_tidy else None
        if problem := _problem(indexes.get(session, []), messages, branches):
            yield (
                session,
                finding("history-damaged" if is_tidy else "session-inconsistent", problem, path),
            )


def _problem(index: list[Any], messages: set[int], reserved: set[str] | None) -> str | None:
    listed, branches = {row[5] for row in index}, {row[1] for row in index}
    if lost := listed - messages:
        return f"has lost {count(len(lost), 'item')} that {STRUCTURE} lists"
    # Earlier items may be from before the application began to use branches.
    start = min(listed, default=0)
    if hidden := sum(row > start for row in messages - listed):
        return f"has {count(hidden, 'item')} that {STRUCTURE} lacks, so the SDK would not load them"
    if reserved is not None and (unknown := branches - reserved):
        return f"has the branch {min(unknown)}, which {_RESERVATIONS} lacks"
    turns = {(branch, turn) for _, branch, _, turn, _, _ in index if turn}
    if headless := turns - {
        (branch, turn) for _, branch, _, turn, kind, _ in index if kind == "user"
    }:
        return "has lost the user's message in branch {}, turn {}".format(*min(headless))
    # Until a second branch began, only a branch that was since deleted can have left a gap.
    trunk = list(takewhile(lambda row: row[1] == index[0][1], index))
    if trunk and reserved == branches and trunk[-1][2] - trunk[0][2] >= len(trunk):
        return f"has a gap in branch {trunk[0][1]}"
    return None
