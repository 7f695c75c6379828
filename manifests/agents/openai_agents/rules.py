"""The OpenAI Agents SDK's `SQLiteSession`. The application may rename its two tables."""

from sqlite3 import Connection

from manifests.agents.kit.sdk_history import MESSAGES, read_histories
from manifests.agents.kit.sdk_store import SessionStore, Thread
from manifests.agents.openai_agents.detect import (
    SDK_SESSION_COLUMNS,
    has_sdk_tables,
    sdk_message_tables,
)
from manifests.base.findings import Finding, finding
from manifests.base.text import count
from manifests.sqlite.health import column_names, quoted


class OpenAIAgents(SessionStore):
    name = "openai-agents"
    items_fact = "items"
    if_lost = "the SDK would begin a new conversation without a word"
    has_tables = staticmethod(has_sdk_tables)

    def read(self, database: Connection, path: str, findings: list[Finding]) -> list[Thread]:
        tables = sdk_message_tables(database)
        if not tables:
            message = f"lacks the table {MESSAGES}, or columns of it; {self.if_lost}"
            findings.append(finding("history-missing", message, path))
        threads: dict[str, Thread] = {}
        for table in tables:
            _add_histories(threads, database, table, path)
        for name in sorted(_listed_sessions(database, tables) - threads.keys()):
            emptied = finding("history-missing", f"the session has no items; {self.if_lost}", path)
            threads[name] = Thread(name, findings=[emptied])
        return list(threads.values())


def _add_histories(threads: dict[str, Thread], database: Connection, table: str, path: str) -> None:
    written_at = f"SELECT created_at FROM {quoted(table)} WHERE rowid = ?"
    for name, history in read_histories(database, table).items():
        thread = threads.setdefault(name, Thread(name))
        (time,) = database.execute(written_at, [history.last_row]).fetchone()
        thread.items += history.items
        thread.recency = max(thread.recency, (str(time), history.last_row))
        if history.unreadable:
            message = f"has {count(history.unreadable, 'item')} that the SDK would skip as not JSON"
            thread.findings.append(finding("history-damaged", message, path))


def _listed_sessions(database: Connection, message_tables: list[str]) -> set[str]:
    parents = {
        key[2]
        for table in message_tables
        for key in database.execute(f"PRAGMA foreign_key_list({quoted(table)})")
    }
    return {
        str(name)
        for table in parents
        if column_names(database, table) >= SDK_SESSION_COLUMNS
        for (name,) in database.execute(f"SELECT session_id FROM {quoted(table)}")
    }
