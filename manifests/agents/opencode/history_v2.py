"""The history of 2.x: `session_message` in the order of `seq`, and the blobs that it needs."""

import sqlite3
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from manifests.agents.kit.json_values import as_count, as_dict, as_text, dicts_in
from manifests.agents.opencode.histories import Rows, session_reader
from manifests.agents.opencode.sessions import Conversation, History
from manifests.contract.folds import Folds
from manifests.sqlite.health import column_names, has_deleted_rows

_SWITCHES = frozenset({"agent-switched", "model-switched", "location-switched"})
_TYPES = _SWITCHES | {
    "user",
    "assistant",
    "idle",
    "system",
    "synthetic",
    "shell",
    "skill",
    "compaction",
}
_MESSAGES = Rows(
    "session_message", "session_id", ("seq",), "rowid, id, type, seq, CAST(data AS BLOB)"
)
_QUEUE = "session_inbox"
# A reply takes three events, and more for each thing in it.
_EVENTS_OF_REPLY, _EVENTS_OF_TEXT, _EVENTS_OF_CALL = 3, 2, 4


class _Message(NamedTuple):
    rowid: int
    type: str
    seq: int
    next_seq: int  # the lowest that the next message can have
    awaits_reply: bool  # a prompt, or a reply that called tools
    succeeded: bool  # an `idle` message that ends a turn which was neither stopped nor failed


@dataclass
class _Messages(History):
    last: _Message | None = None
    # Up to the first damage, each odd turn: the rowids around it, and what a gap there would mean.
    odd_turns: list[tuple[int, int, str]] = field(default_factory=list)

    def add(self, rowid: int, name: str, kind: str, seq: object, stored: bytes | None) -> None:
        self.note_type(kind, _TYPES, f"message {name}")
        data, last_seq = self.parsed(stored, f"message {name}") or {}, as_count(seq)
        self.rows += kind != "idle"
        self.messages += kind in ("user", "assistant")
        content, events = dicts_in(data.get("content")), 1
        if kind == "user" and not self.first_prompt:
            self.first_prompt = as_text(data.get("text"))[:200]
        if kind == "assistant":
            model = as_dict(data.get("model"))
            self.provider = as_text(model.get("providerID"))
            self.model = as_text(model.get("id"))
            calls = [as_dict(part.get("state")) for part in content if part.get("type") == "tool"]
            self.in_tool_call = any(c.get("status") in ("streaming", "running") for c in calls)
            events = _EVENTS_OF_REPLY + _EVENTS_OF_CALL * len(calls)
            events += _EVENTS_OF_TEXT * (len(content) - len(calls))
        awaits_reply = kind == "user" or data.get("finish") == "tool-calls"
        succeeded = data.get("outcome") == "succeeded"
        now = _Message(rowid, kind, last_seq, last_seq + events, awaits_reply, succeeded)
        if (lost := _seems_lost(self.last, now)) and "history-damaged" not in self.problems:
            first = self.last.rowid if self.last else rowid - 1
            self.odd_turns.append((first, rowid, f"{lost} is gone from before message {name}"))
        self.last = now


def read_history(
    folds: Folds,
    database: sqlite3.Connection,
    tables: Collection[str],
    sessions: Mapping[str, Conversation],
) -> None:
    messages = session_reader(folds, database, _MESSAGES, _Messages)
    for name, session in sessions.items():
        _check_messages(database, session, messages(name))
    if "session_part" in tables:
        _read_parts(database, sessions)
    if {"instruction_state", "instruction_blob"} <= set(tables):
        _check_instructions(database, sessions)
    if {"blob_ref", "blob"} <= set(tables):
        query = "SELECT session_id FROM blob_ref WHERE hash NOT IN (SELECT hash FROM blob)"
        for (name,) in database.execute(query):
            if name in sessions:
                sessions[name].report("history-damaged", "an attachment of the session is gone")


def _check_messages(
    database: sqlite3.Connection, session: Conversation, messages: _Messages
) -> None:
    # An odd turn alone can come from opencode's API, so it counts only beside a deleted row.
    for first, last, message in messages.odd_turns:
        if has_deleted_rows(database, "session_message", first, last):
            session.report("history-damaged", message)
    session.include(messages)
    before = messages.last
    if before is None and session.has_usage:
        session.report("history-missing", "the session has used tokens, but has no history")
    elif before is not None and (session.counter is None or session.counter < before.seq):
        message = "the session's event counter is behind, so a new prompt would sort first"
        session.report("history-damaged", message)
    elif before is not None and _lacks_last_reply(database, session, before):
        session.report("history-damaged", "the reply that was in progress is gone")


def _seems_lost(before: _Message | None, now: _Message) -> str:
    """What a normal turn would have between two messages."""
    if before is None or (before.type == "idle" and before.succeeded):
        if now.type == "assistant":
            return "a prompt"
        return "a turn" if now.succeeded else ""
    skips_a_call = now.seq - before.next_seq >= _EVENTS_OF_REPLY + _EVENTS_OF_CALL
    is_lost = before.awaits_reply and (now.succeeded or (now.type == "assistant" and skips_a_call))
    return "a reply" if is_lost else ""


def _lacks_last_reply(database: sqlite3.Connection, session: Conversation, last: _Message) -> bool:
    """A turn that was cut off has counted the events of a reply that is not there."""
    if not (session.is_suspended and last.awaits_reply and session.counter):
        return False
    unexplained = session.counter + 1 - last.next_seq
    if unexplained >= _EVENTS_OF_REPLY + _EVENTS_OF_TEXT and column_names(database, _QUEUE):
        query = f"SELECT count(*) FROM {_QUEUE} WHERE session_id = ?"
        unexplained -= database.execute(query, [session.id]).fetchone()[0]
    return unexplained >= _EVENTS_OF_REPLY + _EVENTS_OF_TEXT


def _read_parts(database: sqlite3.Connection, sessions: Mapping[str, Conversation]) -> None:
    query = (
        "SELECT session_id, message_id, CAST(data AS BLOB), "
        "message_id IN (SELECT id FROM session_message) FROM session_part"
    )
    for name, message, stored, has_message in database.execute(query):
        if session := sessions.get(name):
            session.rows += 1
            session.parsed(stored, f"a part of message {message}")
            if not has_message:
                lost = f"message {message} is gone, but its parts are here"
                session.report("history-damaged", lost)


def _check_instructions(database: sqlite3.Connection, sessions: Mapping[str, Conversation]) -> None:
    query = "SELECT hash FROM instruction_blob WHERE value IS NULL OR json_valid(value)"
    sound = {name for (name,) in database.execute(query)}
    values = "CAST(initial_values AS BLOB), CAST(current_values AS BLOB)"
    for name, *states in database.execute(f"SELECT session_id, {values} FROM instruction_state"):
        if (session := sessions.get(name)) is None:
            continue
        for state in states:
            hashes = (session.parsed(state, "the list of its instructions") or {}).values()
            if not sound.issuperset(each for each in hashes if isinstance(each, str)):
                message = "the session's instructions are gone or unreadable, so opencode fails"
                session.report("history-damaged", message)
