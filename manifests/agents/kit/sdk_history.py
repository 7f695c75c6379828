"""The OpenAI Agents SDK's session tables, which Strix uses too.

A history is a stack: the SDK appends items, pops the last one, or clears them all. It never
reuses a row's id, and the items of one model call get consecutive ids.
"""

import json
import sqlite3
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from manifests.agents.kit.json_values import as_count, as_dict, as_text
from manifests.base.text import count
from manifests.contract.folds import Folds
from manifests.contract.view import RunView, parse_json
from manifests.sqlite.health import column_names, quoted, table_names

MESSAGES = "agent_messages"
STRUCTURE = "message_structure"  # AdvancedSQLiteSession lists each branch's messages here
ROWS_MARK = "rows:"

_KEYS = ("type", "role", "call_id", "name", "async", "__enc__")
# SQLite picks out the keys quickly. If it cannot, Python's parser, which the SDK uses, decides.
_ITEM = (
    "CASE WHEN json_valid(message_data) THEN json_extract(message_data, "
    + ", ".join(f"'$.{key}'" for key in _KEYS)
    + ") ELSE CAST(message_data AS BLOB) END"
)
_CALLS = {f"{tool}_call" for tool in ("function", "custom_tool", "computer", "apply_patch")}


class Item(NamedTuple):
    kind: str
    role: str
    call: str
    tool: str
    is_async: bool
    is_encrypted: bool


@dataclass
class History:
    """What one pass over a session's items, or a branch's, has found."""

    first_row: int
    last_row: int = 0
    last_step: int = 0  # the row at which the last group of tool calls begins
    items: int = 0
    unreadable: int = 0  # items that are not JSON, which the SDK silently skips
    is_encrypted: bool = False
    lacks_opening: bool = False  # it begins with the model's item, and an earlier row is gone
    lacks_ending: bool = False  # it ends in a call with no output, and the next row is gone
    stray_outputs: int = 0  # tool outputs with no call
    stray_reasoning: int = 0  # reasoning that the user's next message follows directly
    lacks_prompt: bool = False  # the model goes on after its own reply, and a row between is gone
    last_kind: str = ""
    last_role: str = ""
    kinds: set[str] = field(default_factory=set)
    tools: dict[str, str] = field(default_factory=dict)  # every call's id -> its tool
    unanswered: set[str] = field(default_factory=set)
    outputs_lost: set[str] = field(default_factory=set)  # the model went on, so it had an output
    output_rows: dict[str, int] = field(default_factory=dict)  # by call, for the watched tools
    _of_this_turn: set[str] = field(default_factory=set)  # unanswered since the user last spoke

    def add(
        self, row: int, item: Item | None, *, follows_gap: bool, watch: Collection[str]
    ) -> None:
        """`follows_gap`: the row after the previous item is gone; for the first, any before it."""
        self.items, self.last_row = self.items + 1, row
        if item is None:
            self.unreadable += 1
            return
        if item.role == "user":
            # Popping an output leaves its call behind, but then the user speaks next.
            self._of_this_turn.clear()
            self.stray_reasoning += self.last_kind == "reasoning"
        elif follows_gap and self.items == 1:
            self.lacks_opening = bool(item.kind or item.role)
        elif follows_gap:
            has_spoken = self.last_role == "assistant" or self.last_kind == "compaction"
            self.lacks_prompt |= has_spoken and (
                item.role == "assistant" or item.kind.endswith(("_call", "reasoning"))
            )
            self.outputs_lost |= self._of_this_turn
            self._of_this_turn.clear()
        if item.kind in _CALLS and self.last_kind not in _CALLS:
            self.last_step = row
        self.is_encrypted |= item.is_encrypted
        self.last_kind, self.last_role = item.kind, item.role
        self.kinds.add(item.kind)
        if item.call and item.kind.endswith("_call_output"):
            self.stray_outputs += item.call not in self.tools
            for calls in (self.unanswered, self.outputs_lost, self._of_this_turn):
                calls.discard(item.call)
            if self.tools.get(item.call) in watch:
                self.output_rows[item.call] = row
        elif item.call:
            self.tools[item.call] = item.tool
            if item.kind in _CALLS and not item.is_async:
                self.unanswered.add(item.call)
                self._of_this_turn.add(item.call)

    def end_at_gap(self) -> None:
        self.lacks_ending = bool(self._of_this_turn)

    def damage(self, reader: str = "the SDK") -> str | None:
        """What makes a resume fail or forget, worded to follow the session's name."""
        if self.unreadable:
            return f"has {count(self.unreadable, 'item')} that {reader} would skip as not JSON"
        if self.stray_outputs:
            outputs = count(self.stray_outputs, "tool output")
            return f"has {outputs} with no call, which the model's API refuses"
        if self.outputs_lost:
            return f"has lost the output of {count(len(self.outputs_lost), 'tool call')}"
        return None


@dataclass
class _Table:
    """The histories whose items take turns in one table."""

    watch: tuple[str, ...] = ()
    histories: dict[Any, History] = field(default_factory=dict)
    before_gap: set[object] = field(default_factory=set)
    last_owner: object = None
    last_row: int = 0
    has_gap: bool = False

    def add(self, owner: object, row: int, data: str | bytes | None) -> None:
        if row > self.last_row + 1:
            self.before_gap.add(self.last_owner)
            self.has_gap = True
        if owner in self.histories:
            follows_gap = owner in self.before_gap
        else:
            self.histories[owner], follows_gap = History(row), self.has_gap
        self.histories[owner].add(row, _item(data), follows_gap=follows_gap, watch=self.watch)
        self.before_gap.discard(owner)
        self.last_owner, self.last_row = owner, row

    def finish(self, reached: int = 0) -> dict[Any, History]:
        """`reached` is the highest id that the table has given out."""
        if reached > self.last_row:
            self.before_gap.add(self.last_owner)
        for owner in self.before_gap & self.histories.keys():
            self.histories[owner].end_at_gap()
        return self.histories


def read_histories(
    folds: Folds, database: sqlite3.Connection, table: str = MESSAGES, watch: Collection[str] = ()
) -> dict[str, History]:
    columns = f"CAST(session_id AS TEXT), rowid, {_ITEM}"
    counter = "SELECT seq FROM sqlite_sequence WHERE name = ?"
    has_counters = "sqlite_sequence" in table_names(database)
    (reached,) = (has_counters and database.execute(counter, [table]).fetchone()) or (0,)
    return folds.fold(database, table, columns, _Table(tuple(watch))).finish(as_count(reached))


def read_branches(database: sqlite3.Connection, table: str) -> dict[tuple[str, str], History]:
    """By session and branch. The rows are those of `STRUCTURE`."""
    rows = database.execute(
        f"SELECT s.session_id, s.branch_id, s.rowid, {_ITEM} FROM {STRUCTURE} s "
        f"CROSS JOIN {quoted(table)} m ON m.id = s.message_id ORDER BY s.rowid"
    )
    branches = _Table()
    for name, branch, row, data in rows:
        branches.add((str(name), str(branch)), row, data)
    return branches.finish()


def _item(data: str | bytes | None) -> Item | None:
    try:
        values = (
            json.loads(data)
            if isinstance(data, str)
            else map(as_dict(parse_json(data or b"")).get, _KEYS)
        )
    except (ValueError, RecursionError):
        return None
    kind, role, call, tool, is_async, envelope = values
    return Item(
        as_text(kind), as_text(role), as_text(call), as_text(tool), is_async is True, envelope == 1
    )


class Span(NamedTuple):
    """The rows that held a history when a manifest was made. Its mark counts them."""

    path: str
    table: str
    session: str
    branch: str | None
    first_row: int
    last_row: int

    @property
    def mark(self) -> str:
        return ROWS_MARK + json.dumps(self, separators=(",", ":"))


class Loss(NamedTuple):
    """Rows of a span that are gone, although the history was not cleared."""

    span: Span
    items: int
    from_start: bool  # as when an application trims a history
    from_end: bool  # popping items could explain all of it


def lost_rows(view: RunView, marks: Mapping[str, int]) -> Iterator[Loss]:
    for mark, items in marks.items():
        if not mark.startswith(ROWS_MARK):
            continue
        span = Span(*json.loads(mark.removeprefix(ROWS_MARK)))
        database = view.database(span.path)
        if database is None or "session_id" not in column_names(database, span.table):
            continue
        query = f"SELECT count(*), min(rowid), max(rowid) FROM {quoted(span.table)} "
        query += "WHERE session_id = :session AND rowid BETWEEN :first_row AND :last_row"
        query += "" if span.branch is None else " AND branch_id = :branch"
        left, first, last = database.execute(query, span._asdict()).fetchone()
        if 0 < left < items:
            lost, from_start = items - left, first > span.first_row
            yield Loss(span, lost, from_start, not from_start and lost <= span.last_row - last)
