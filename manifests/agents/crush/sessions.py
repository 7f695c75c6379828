"""Read Crush's sessions as Crush would, and report what would keep each from resuming."""

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from manifests.agents.crush.parts import (
    CANNOT_LOAD,
    SHELL_COMMAND,
    Part,
    UnknownPartError,
    parse_parts,
    parse_value,
)
from manifests.agents.kit.json_values import as_count, as_text
from manifests.base.findings import Finding, finding
from manifests.base.text import count
from manifests.contract.folds import Folds
from manifests.sqlite.health import has_deleted_rows

_SESSION_NUMBERS = "message_count prompt_tokens completion_tokens cost updated_at created_at"
# What a normal turn has between two steps. Crush can also write some of these pairs itself, as for
# a queued prompt, so one counts as a loss only if a row was deleted between the two.
_LOST_BETWEEN = {
    ("answer", "reply"): "a prompt",
    ("prompt", "prompt"): "a reply",
    ("call", "prompt"): "a tool result",
    ("call", "reply"): "a tool result",
    ("result", "prompt"): "a reply",
}
_STEP_OF_FINISH = {"end_turn": "answer", "tool_use": "call"}


class _Message(NamedTuple):
    rowid: int
    id: object
    session_id: object
    role: str
    parts: object
    model: object
    finished_at: object
    size: int | None
    provider: object
    is_summary: object
    is_well_typed: bool


@dataclass(kw_only=True)
class _History:
    """The totals of a session's messages."""

    summary: object = None  # the id of the message that replaces all earlier ones
    messages: int = 0
    permanent: int = 0  # excludes unfinished replies and unused summaries, which Crush may delete
    size: int = 0
    first_prompt: str = ""
    has_summary: bool = False
    provider: str = ""
    model: str = ""
    open_calls: set[str] = field(default_factory=set)
    answered: set[str] = field(default_factory=set)
    stray_results: int = 0
    first_row: int = 0
    last_row: int = 0
    last_step: str = "answer"  # a session begins as it goes on after an answer
    lost: str = ""
    unreadable: str = ""
    unknown_part: str = ""


@dataclass
class _Messages:
    """The histories in the table `messages`. `summaries` has only the sessions that have one."""

    summaries: dict[object, object]
    histories: dict[object, _History] = field(default_factory=dict)
    last_row: int = 0
    last_deleted: int = 0  # the highest unused rowid so far

    def add(self, *row: Any) -> None:
        message = _Message(*row)
        if message.rowid != self.last_row + 1:
            self.last_deleted = message.rowid - 1
        self.last_row, name = message.rowid, message.session_id
        if (history := self.histories.get(name)) is None:
            history = self.histories[name] = _History(summary=self.summaries.get(name))
        _follow_turn(history, message, _add_message(history, message), self.last_deleted)


@dataclass
class Conversation(_History):
    """A row of `sessions`, with totals from its messages."""

    id: str
    parent: str | None
    title: str
    recorded_count: object
    cost: object
    updated_at: int
    todos: object
    is_well_typed: bool
    has_usage: bool

    @property
    def display_title(self) -> str:
        is_named = self.title not in ("", "New Session", "Untitled Session")
        return self.title if is_named else self.first_prompt or self.title

    @property
    def unanswered(self) -> int:
        return len(self.open_calls - self.answered)


def read_conversations(
    folds: Folds, database: sqlite3.Connection, columns: set[str]
) -> dict[str, Conversation]:
    """The sessions, newest first. `columns` are those that exist: an older schema lacks some."""

    def optional(*names: str) -> str:
        return ", ".join(name if name in columns else "NULL" for name in names)

    def numbers(names: str) -> str:
        return " AND ".join(f"typeof({name}) IN ('integer', 'real')" for name in names.split())

    sessions = database.execute(
        "SELECT CAST(id AS TEXT), CAST(parent_session_id AS TEXT), CAST(title AS TEXT), "
        "message_count, cost, updated_at, "
        f"{optional('sessions.summary_message_id', 'sessions.todos')}, "
        f"id NOT NULL AND title NOT NULL AND {numbers(_SESSION_NUMBERS)}, "
        "completion_tokens > 0 "
        "FROM sessions ORDER BY rowid DESC"
    ).fetchall()
    of_message = (
        "rowid, id, session_id, role, parts, model, finished_at, length(CAST(parts AS BLOB)), "
        f"{optional('messages.provider', 'messages.is_summary_message')}, "
        f"{numbers('created_at updated_at coalesce(finished_at,0)')}"
    )
    summaries: dict[object, object] = {
        as_text(name): summary
        for name, _, _, _, _, _, summary, *_ in sessions
        if summary is not None
    }
    histories = folds.fold(database, "messages", of_message, _Messages(summaries)).histories
    conversations = {}
    for name, parent, title, total, cost, updated, summary, *rest in sessions:
        totals = vars(histories.get(as_text(name)) or _History(summary=summary))
        conversations[as_text(name)] = Conversation(
            as_text(name), parent, as_text(title), total, cost, as_count(updated), *rest, **totals
        )
    for each in conversations.values():
        lacks_summary = each.summary and not each.has_summary and each.messages
        if lacks_summary and has_deleted_rows(database, "messages", each.first_row, each.last_row):
            each.lost = "the summary is gone, so Crush would send the history from before it"
    return conversations


def _add_message(history: _History, message: _Message) -> list[Part]:
    is_reply = message.role == "assistant"
    history.messages += 1
    history.size += message.size or 0
    is_unused = message.is_summary and message.id != history.summary
    if not is_unused and not (is_reply and message.finished_at is None):
        history.permanent += 1
    if is_reply:
        history.provider = as_text(message.provider)
        history.model = as_text(message.model)
    if history.summary and message.id == history.summary:
        # Crush sends the model nothing from before the summary, so earlier open calls are harmless.
        history.has_summary = True
        history.open_calls.clear()
    label = f"message {history.messages}"
    if not message.is_well_typed:
        history.unreadable = history.unreadable or f"{label} has a malformed time"
    try:
        parts = parse_parts(message.parts)
    except UnknownPartError as error:
        history.unknown_part = history.unknown_part or f"{label} {error}"
    except ValueError as error:
        history.unreadable = history.unreadable or f"{label} {error}"
    else:
        for kind, data in parts:
            if kind == "text" and not history.first_prompt:
                history.first_prompt = as_text(data.get("text"))[:200]
            elif kind == "tool_call" and not data.get("provider_executed"):
                history.open_calls.add(as_text(data.get("id")))
            elif kind == "tool_result":
                history.answered.add(as_text(data.get("tool_call_id")))
        return parts
    return []


def _follow_turn(
    session: _History, message: _Message, parts: list[Part], last_deleted: int
) -> None:
    """Notice a deleted message. A trigger lowers `message_count`, so that still agrees."""
    before, row = session.last_step, message.rowid
    step = {"user": "prompt", "assistant": "reply", "tool": "result"}.get(message.role, "")
    if message.is_summary or any(part.type == SHELL_COMMAND for part in parts):
        step = ""
    lost = _LOST_BETWEEN.get((before, step))
    results = (as_text(data.get("tool_call_id")) for kind, data in parts if kind == "tool_result")
    if step == "result" and not session.open_calls.issuperset(results):
        session.stray_results, lost = session.stray_results + 1, "a tool call"
    if message.id == session.summary:  # nothing before it reaches the model
        session.stray_results, session.lost, step = 0, "", "answer"
    elif lost and last_deleted >= (session.last_row or row - 1):
        session.lost = session.lost or f"{lost} is gone from before message {session.messages}"
    if step == "reply":
        reasons = (as_text(data.get("reason")) for kind, data in parts if kind == "finish")
        step = _STEP_OF_FINISH.get(next(reasons, ""), "")
    elif step == "result" and before not in ("call", "result"):  # the turn was cancelled
        step = ""
    session.first_row, session.last_row, session.last_step = session.first_row or row, row, step


def owner_of(conversation: Conversation, by_id: dict[str, Conversation]) -> Conversation | None:
    """The top-level session; None for a sub-agent whose parent session was deleted."""
    seen = set()
    while conversation.parent is not None:
        if conversation.id in seen or conversation.parent not in by_id:
            return None
        seen.add(conversation.id)
        conversation = by_id[conversation.parent]
    return conversation


def check_session(session: Conversation, path: str, *, newer_schema: bool) -> Iterator[Finding]:
    def found(code: str, message: str) -> Finding:
        return finding(code, message, path, session=session.id)

    if problem := session.unreadable or (not newer_schema and session.unknown_part):
        yield found("history-damaged", f'{problem}; Crush would stop with "{CANNOT_LOAD}"')
        return
    if session.unknown_part:
        yield found("session-unchecked", f"{session.unknown_part}, perhaps from a newer Crush")
    if session.lost:
        yield found("history-damaged", session.lost)
    if session.has_usage and not session.messages and not session.recorded_count:
        yield found("history-missing", "the session has used tokens, but has no message")
    if session.recorded_count != session.messages:
        recorded = as_count(session.recorded_count)
        message = f"the session counts {count(recorded, 'message')} but has {session.messages}"
        is_emptied = recorded and not session.messages
        yield found("history-missing" if is_emptied else "session-inconsistent", message)
    if session.summary and not session.has_summary and not session.lost:
        message = "the session's summary is gone, so Crush will send its whole history"
        yield found("session-inconsistent", message)
    if session.todos and not _is_todo_list(session.todos):
        yield found("session-inconsistent", "the session's todos cannot be read")
    if session.unanswered:
        message = f"the session has {count(session.unanswered, 'tool call')} with no result"
        yield found("tool-call-unanswered", message)
    elif session.stray_results and not session.lost:
        message = f"the session has {count(session.stray_results, 'tool result')} with no call"
        yield found("tool-call-unanswered", message)


def check_sub_agent(child: Conversation, owner: Conversation, path: str) -> Iterator[Finding]:
    """Only a warning: Crush never resumes a sub-agent, and the parent session has its answer."""
    if problem := child.unreadable or child.unknown_part:
        message = f"sub-agent {child.id} cannot be shown: {problem}"
        yield finding("session-inconsistent", message, path, session=owner.id)


def _is_todo_list(stored: object) -> bool:
    try:
        todos = parse_value(stored) or []
    except ValueError:
        return False
    return isinstance(todos, list) and all(isinstance(todo, dict) for todo in todos)
