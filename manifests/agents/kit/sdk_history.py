"""The OpenAI Agents SDK's session tables, which Strix uses too."""

import sqlite3
from collections import Counter
from typing import NamedTuple

from manifests.contract.view import parse_json
from manifests.sqlite.health import quoted

MESSAGES = "agent_messages"


class History(NamedTuple):
    items: int
    unreadable: int  # items that are not JSON, which the SDK silently skips
    last_row: int


def read_histories(database: sqlite3.Connection, table: str = MESSAGES) -> dict[str, History]:
    name = quoted(table)
    unreadable = Counter[str]()
    # SQLite's json_valid finds suspect rows quickly. Python's parser, which the SDK uses, decides.
    suspect = f"SELECT session_id, message_data FROM {name} WHERE json_valid(message_data) IS NOT 1"
    for session, data in database.execute(suspect):
        try:
            parse_json(data)
        except (ValueError, TypeError):
            unreadable[str(session)] += 1
    totals = f"SELECT session_id, count(*), max(rowid) FROM {name} GROUP BY session_id"
    return {
        str(session): History(items, unreadable[str(session)], last_row)
        for session, items, last_row in database.execute(totals)
    }
