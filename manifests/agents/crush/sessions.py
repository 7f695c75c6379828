"""Read Crush's sessions as Crush would, and report what would keep each from resuming."""

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field

from manifests.agents.crush.parts import CANNOT_LOAD, UnknownPartError, parse_parts, parse_value
from manifests.agents.kit.json_values import as_count, as_text
from manifests.base.findings import Finding, finding
from manifests.base.text import count

_SESSION_NUMBERS = "message_count prompt_tokens completion_tokens cost updated_at created_at"


@dataclass
class Conversation:
    """A row of `sessions`, with totals from its messages."""

    id: str
    parent: str | None
    title: str
    recorded_count: object
    cost: object
    updated_at: int
    summary: object
    todos: object
    is_well_typed: bool
    messages: int = 0
    permanent: int = 0  # excludes summaries and unfinished replies, which Crush may delete
    has_summary: bool = False
    provider: str = ""
    model: str = ""
    open_calls: set[str] = field(default_factory=set)
    answered: set[str] = field(default_factory=set)
    unreadable: str = ""
    unknown_part: str = ""

    @property
    def unanswered(self) -> int:
        return len(self.open_calls - self.answered)


def read_conversations(database: sqlite3.Connection, columns: set[str]) -> dict[str, Conversation]:
    """The sessions, newest first. `columns` are those that exist: an older schema lacks some."""

    def optional(*names: str) -> str:
        return ", ".join(name if name in columns else "NULL" for name in names)

    def numbers(names: str) -> str:
        return " AND ".join(f"typeof({name}) IN ('integer', 'real')" for name in names.split())

    sessions = database.execute(
        "SELECT CAST(id AS TEXT), CAST(parent_session_id AS TEXT), CAST(title AS TEXT), "
        "message_count, cost, updated_at, "
        f"{optional('sessions.summary_message_id', 'sessions.todos')}, "
        f"id NOT NULL AND title NOT NULL AND {numbers(_SESSION_NUMBERS)} "
        "FROM sessions ORDER BY rowid DESC"
    )
    conversations = {
        as_text(name): Conversation(
            as_text(name), parent, as_text(title), total, cost, as_count(updated), *rest
        )
        for name, parent, title, total, cost, updated, *rest in sessions
    }
    messages = database.cursor()
    messages.row_factory = sqlite3.Row
    messages.execute(
        "SELECT id, session_id, role, parts, model, finished_at, "
        f"{optional('messages.provider')} AS provider, "
        f"{optional('messages.is_summary_message')} AS is_summary, "
        f"{numbers('created_at updated_at coalesce(finished_at,0)')} AS is_well_typed "
        "FROM messages ORDER BY rowid"
    )
    for message in messages:
        if conversation := conversations.get(message["session_id"]):
            _add_message(conversation, message)
    return conversations


def _add_message(conversation: Conversation, message: sqlite3.Row) -> None:
    is_reply = message["role"] == "assistant"
    conversation.messages += 1
    if not message["is_summary"] and not (is_reply and message["finished_at"] is None):
        conversation.permanent += 1
    if is_reply:
        conversation.provider = as_text(message["provider"])
        conversation.model = as_text(message["model"])
    if conversation.summary and message["id"] == conversation.summary:
        # Crush sends the model nothing from before the summary, so earlier open calls are harmless.
        conversation.has_summary = True
        conversation.open_calls.clear()
    label = f"message {conversation.messages}"
    if not message["is_well_typed"]:
        conversation.unreadable = conversation.unreadable or f"{label} has a malformed time"
    try:
        parts = parse_parts(message["parts"])
    except UnknownPartError as error:
        conversation.unknown_part = conversation.unknown_part or f"{label} {error}"
    except ValueError as error:
        conversation.unreadable = conversation.unreadable or f"{label} {error}"
    else:
        for kind, data in parts:
            if kind == "tool_call" and not data.get("provider_executed"):
                conversation.open_calls.add(as_text(data.get("id")))
            elif kind == "tool_result":
                conversation.answered.add(as_text(data.get("tool_call_id")))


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
    if session.recorded_count != session.messages:
        recorded = as_count(session.recorded_count)
        message = f"the session counts {count(recorded, 'message')} but has {session.messages}"
        is_emptied = recorded and not session.messages
        yield found("history-missing" if is_emptied else "session-inconsistent", message)
    if session.summary and not session.has_summary:
        message = "the session's summary is gone, so Crush will send its whole history"
        yield found("session-inconsistent", message)
    if session.todos and not _is_todo_list(session.todos):
        yield found("session-inconsistent", "the session's todos cannot be read")
    if session.unanswered:
        message = f"the session has {count(session.unanswered, 'tool call')} with no result"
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
