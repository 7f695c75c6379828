"""The history of 1.x: `message` and `part`, and the event log that names each of their rows."""

import re
import sqlite3
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from sys import intern

from manifests.agents.kit.json_values import as_dict, as_text
from manifests.agents.opencode.histories import Rows, session_reader
from manifests.agents.opencode.sessions import Conversation, History
from manifests.base.text import count
from manifests.contract.folds import Folds

_NOT_SENT = frozenset({"step-start", "step-finish", "snapshot", "patch", "retry"})
_PARTS = _NOT_SENT | {"text", "reasoning", "file", "tool", "agent", "subtask", "compaction"}
_ROLES = frozenset({"user", "assistant"})
# Events repeat the history several times over, so only their first fields are read.
_EVENTS = Rows("event", "aggregate_id", ("seq",), "seq, type, substr(data, 1, 300)")
_MESSAGES = Rows("message", "session_id", ("time_created", "id"), "id, CAST(data AS BLOB)")
_PART_ROWS = Rows("part", "session_id", ("rowid",), "message_id, id, CAST(data AS BLOB)")
_MOST_ROWS_REMEMBERED = 500_000  # the id of each stays in memory
_FIELD = re.compile(r'"(id|messageID|partID|type)":"([\w-]+)"')


@dataclass
class _Events:
    logged: dict[str, str] = field(default_factory=dict)  # rows that reach the model -> message
    removed: set[str] = field(default_factory=set)
    last: int | None = None

    def add(self, seq: int, kind: object, head: object) -> None:
        self.last = seq
        fields = dict(reversed(_FIELD.findall(as_text(head))))  # the first of each name counts
        match as_text(kind).rpartition(".")[0]:
            case "message.updated" | "message.part.updated" if "id" in fields:
                self.removed.discard(row := fields["id"])
                if fields.get("type") not in _NOT_SENT:
                    self.logged[row] = intern(fields.get("messageID", row))  # to save memory
            case "message.removed" | "message.part.removed":
                self.removed.add(fields.get("partID") or fields.get("messageID", ""))


@dataclass
class _Messages(History):
    names: set[str] = field(default_factory=set)
    prompts: set[str] = field(default_factory=set)  # those that a reply names

    def add(self, name: str, stored: bytes | None) -> None:
        self.names.add(name)
        self.rows, self.messages = self.rows + 1, len(self.names)
        if (data := self.parsed(stored, f"message {name}")) is None:
            return
        self.note_type(data.get("role"), _ROLES, f"message {name}")
        if data.get("role") == "assistant":
            self.prompts.add(as_text(data.get("parentID")))
            self.provider = as_text(data.get("providerID"))
            self.model = as_text(data.get("modelID"))


@dataclass
class _Parts(History):
    names: set[str] = field(default_factory=set)
    owners: list[str] = field(default_factory=list)  # their messages, up to the first damage
    last_owner: str | None = None

    def add(self, message: str, name: str, stored: bytes | None) -> None:
        if message != self.last_owner or not self.names:
            self.last_owner, self.in_tool_call = message, False
            if "history-damaged" not in self.problems:
                self.owners.append(message)
        self.names.add(name)
        if (data := self.parsed(stored, f"part {name}")) is None:
            return
        self.note_type(data.get("type"), _PARTS, f"part {name}")
        self.rows += as_text(data.get("type")) not in _NOT_SENT
        if not (self.first_prompt or data.get("synthetic")):
            self.first_prompt = as_text(data.get("text"))[:200]
        self.in_tool_call |= as_dict(data.get("state")).get("status") in ("pending", "running")


def read_history(
    folds: Folds,
    database: sqlite3.Connection,
    tables: Collection[str],
    sessions: Mapping[str, Conversation],
) -> None:
    if folds.remembers and _row_count(database, tables) > _MOST_ROWS_REMEMBERED:
        folds = Folds()
    events = session_reader(folds, database, _EVENTS, _Events) if "event" in tables else None
    messages = session_reader(folds, database, _MESSAGES, _Messages)
    parts = session_reader(folds, database, _PART_ROWS, _Parts)
    for name, session in sessions.items():
        _combine(session, events(name) if events else _Events(), messages(name), parts(name))


def _row_count(database: sqlite3.Connection, tables: Collection[str]) -> int:
    present = (rows.table for rows in (_EVENTS, _MESSAGES, _PART_ROWS) if rows.table in tables)
    return sum(database.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in present)


def _combine(session: Conversation, events: _Events, messages: _Messages, parts: _Parts) -> None:
    logged, removed = events.logged, events.removed
    if events.last is not None and (session.counter is None or session.counter < events.last):
        message = "the session's event counter is behind its events, so opencode cannot add one"
        session.report("history-damaged", message)
    session.include(messages)
    if lost := sorted(messages.prompts.difference(messages.names, removed, [""])):
        session.report("history-damaged", f"the prompt {lost[0]} is gone, but its reply is here")
    if lost := [owner for owner in parts.owners if owner not in messages.names]:
        session.report("history-damaged", f"message {lost[0]} is gone, but its parts are here")
    session.include(parts)
    absent = (row for row in logged if row not in parts.names and row not in messages.names)
    if lost := [row for row in absent if not {row, logged[row]} & removed]:
        message = f"{count(len(lost), 'message or part', 'messages or parts')} that its events"
        code = "history-damaged" if messages.names else "history-missing"
        session.report(code, f"the session lacks {message} record, such as {lost[0]}")
    elif session.has_usage and not parts.names and not removed:
        session.report("history-missing", "the session has used tokens, but has no history")
