"""A session's row in either line, and what reading its history found."""

import json
import sqlite3
from dataclasses import dataclass, field
from typing import Any

from manifests.agents.kit.json_values import as_count, as_path, as_text, refuse_constant
from manifests.agents.opencode.schema import Line
from manifests.base.text import as_fact
from manifests.sqlite.health import column_names

_COLUMNS = "id parent_id title directory version time_updated cost tokens_output time_suspended"
_decode = json.JSONDecoder(parse_constant=refuse_constant).decode


@dataclass(kw_only=True)
class History:
    """What reading a session's rows has found."""

    messages: int = 0
    rows: int = 0  # the messages and parts that can reach the model
    size: int = 0
    first_prompt: str = ""
    provider: str = ""
    model: str = ""
    in_tool_call: bool = False
    problems: dict[str, str] = field(default_factory=dict)  # the first message for each code

    def report(self, code: str, message: str) -> None:
        self.problems.setdefault(code, message)

    def parsed(self, stored: bytes | None, what: str) -> dict[str, Any] | None:
        """A row's JSON object. opencode fails on the whole session if one is unreadable."""
        self.size += len(stored or b"")
        try:
            if isinstance(value := _decode((stored or b"").decode()), dict):
                return value
        except (ValueError, RecursionError):
            pass
        self.report("history-damaged", f"{what} is not valid JSON, so opencode cannot load it")
        return None

    def note_type(self, kind: object, known: frozenset[str], what: str) -> None:
        if not (isinstance(kind, str) and kind):
            self.report("history-damaged", f"{what} has no type")
        elif kind not in known:
            message = f"{what} has the unknown type {as_fact(kind, 40)}"
            self.report("schema-newer", f"{message}, perhaps from a newer opencode")


@dataclass
class Conversation(History):
    line: Line
    id: str
    parent: str
    title: str
    directory: str
    version: str
    updated: int
    cost: float
    has_usage: bool
    is_suspended: bool
    counter: int | None  # the number of its last event

    @property
    def display_title(self) -> str:
        """1.x has a placeholder until a model has named the session."""
        is_named = self.title and not self.title.startswith("New session - ")
        return self.title if is_named else self.first_prompt or self.title

    def include(self, history: History) -> None:
        """Add what was found in one more table."""
        self.messages += history.messages
        self.rows += history.rows
        self.size += history.size
        self.first_prompt = self.first_prompt or history.first_prompt
        self.provider, self.model = history.provider or self.provider, history.model or self.model
        self.in_tool_call |= history.in_tool_call
        for code, message in history.problems.items():
            self.report(code, message)


def read_conversations(database: sqlite3.Connection, line: Line) -> dict[str, Conversation]:
    present = column_names(database, line.sessions)  # older releases lack some
    columns = ", ".join(name if name in present else "NULL" for name in _COLUMNS.split())
    counters = {}
    if column_names(database, "event_sequence"):
        counters = dict(database.execute("SELECT aggregate_id, seq FROM event_sequence"))
    found = {}
    for row in database.execute(f"SELECT {columns} FROM {line.sessions} ORDER BY rowid"):
        name, parent, title, directory, version, updated, cost, tokens, suspended = row
        found[as_text(name)] = Conversation(
            line,
            as_text(name),
            as_text(parent),
            as_text(title),
            as_path(directory),
            as_text(version),
            as_count(updated),
            cost if isinstance(cost, float) and 0 <= cost < 1e9 else 0.0,
            has_usage=as_count(tokens) > 0,
            is_suspended=suspended is not None,
            counter=counters[name] if isinstance(counters.get(name), int) else None,
        )
    return found
