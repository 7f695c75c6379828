"""The history of 1.x: `message` and `part`, and the event log that names each of their rows."""

import re
import sqlite3
from collections.abc import Collection, Iterator, Mapping
from itertools import groupby
from operator import itemgetter

from manifests.agents.kit.json_values import as_dict, as_text
from manifests.agents.opencode.sessions import Conversation
from manifests.base.text import count

_NOT_SENT = frozenset({"step-start", "step-finish", "snapshot", "patch", "retry"})
_PARTS = _NOT_SENT | {"text", "reasoning", "file", "tool", "agent", "subtask", "compaction"}
_ROLES = frozenset({"user", "assistant"})
# Events repeat the history several times over, so only their first fields are read.
_EVENT_HEAD = 300
_FIELD = re.compile(r'"(id|messageID|partID|type)":"([\w-]+)"')


def read_history(
    database: sqlite3.Connection, tables: Collection[str], sessions: Mapping[str, Conversation]
) -> None:
    for session in sessions.values():
        logged, removed = _logged_rows(database, session) if "event" in tables else ({}, set())
        messages = _read_messages(database, session, removed)
        parts = set(_read_parts(database, session, messages))
        expected = (row for row, message in logged.items() if not {row, message} & removed)
        if lost := [row for row in expected if row not in messages and row not in parts]:
            message = f"{count(len(lost), 'message or part', 'messages or parts')} that its events"
            code = "history-damaged" if messages else "history-missing"
            session.report(code, f"the session lacks {message} record, such as {lost[0]}")
        elif session.has_usage and not parts and not removed:
            session.report("history-missing", "the session has used tokens, but has no history")
        session.messages = len(messages)


def _logged_rows(
    database: sqlite3.Connection, session: Conversation
) -> tuple[dict[str, str], set[str]]:
    """The rows that reach the model, each with its message; and those that were removed again."""
    logged, removed, last = dict[str, str](), set[str](), None
    query = f"SELECT seq, type, substr(data, 1, {_EVENT_HEAD}) FROM event WHERE aggregate_id = ?"
    for last, kind, head in database.execute(f"{query} ORDER BY seq", [session.id]):  # noqa: B007
        fields = dict(reversed(_FIELD.findall(as_text(head))))  # the first of each name counts
        match as_text(kind).rpartition(".")[0]:
            case "message.updated" | "message.part.updated" if "id" in fields:
                removed.discard(row := fields["id"])
                if fields.get("type") not in _NOT_SENT:
                    logged[row] = fields.get("messageID", row)
            case "message.removed" | "message.part.removed":
                removed.add(fields.get("partID") or fields.get("messageID", ""))
    if last is not None and (session.counter is None or session.counter < last):
        message = "the session's event counter is behind its events, so opencode cannot add one"
        session.report("history-damaged", message)
    return logged, removed


def _read_messages(
    database: sqlite3.Connection, session: Conversation, removed: Collection[str]
) -> set[str]:
    names, prompts = set(), set()
    query = "SELECT id, CAST(data AS BLOB) FROM message WHERE session_id = ?"
    for name, stored in database.execute(f"{query} ORDER BY time_created, id", [session.id]):
        names.add(name)
        session.rows += 1
        if (data := session.parsed(stored, f"message {name}")) is None:
            continue
        session.note_type(data.get("role"), _ROLES, f"message {name}")
        if data.get("role") == "assistant":
            prompts.add(as_text(data.get("parentID")))
            session.provider = as_text(data.get("providerID"))
            session.model = as_text(data.get("modelID"))
    if lost := sorted(prompts.difference(names, removed, [""])):
        session.report("history-damaged", f"the prompt {lost[0]} is gone, but its reply is here")
    return names


def _read_parts(
    database: sqlite3.Connection, session: Conversation, messages: Collection[str]
) -> Iterator[str]:
    query = "SELECT message_id, id, CAST(data AS BLOB) FROM part WHERE session_id = ?"
    rows = database.execute(f"{query} ORDER BY rowid", [session.id])
    for message, parts in groupby(rows, itemgetter(0)):
        if message not in messages:
            session.report("history-damaged", f"message {message} is gone, but its parts are here")
        session.in_tool_call = False
        for _, name, stored in parts:
            yield name
            if (data := session.parsed(stored, f"part {name}")) is not None:
                session.note_type(data.get("type"), _PARTS, f"part {name}")
                session.rows += as_text(data.get("type")) not in _NOT_SENT
                if not (session.first_prompt or data.get("synthetic")):
                    session.first_prompt = as_text(data.get("text"))[:200]
                status = as_dict(data.get("state")).get("status")
                session.in_tool_call |= status in ("pending", "running")
