"""The OpenAI Agents SDK's `SQLiteSession`. The application may rename its two tables."""

from collections.abc import Iterator
from sqlite3 import Connection

from manifests.agents.kit.sdk_history import (
    MESSAGES,
    STRUCTURE,
    History,
    Span,
    lost_rows,
    read_branches,
    read_histories,
)
from manifests.agents.kit.sdk_store import SessionStore, Thread, unknown_tables
from manifests.agents.openai_agents.branches import check_branches, indexed_table
from manifests.agents.openai_agents.detect import (
    SDK_SESSION_COLUMNS,
    has_sdk_tables,
    sdk_message_tables,
)
from manifests.base.findings import Finding, finding
from manifests.base.text import as_fact, count
from manifests.contract.agent import Inspection
from manifests.contract.folds import Folds
from manifests.contract.view import RunView
from manifests.model.manifest import Manifest
from manifests.sqlite.health import column_names, quoted

_ADVANCED_TABLES = (STRUCTURE, "turn_usage", "branch_reservations", "session_clear_generations")
_KINDS = {"", "message", "reasoning", "compaction", "item_reference", "program", "additional_tools"}
# Tools come and go with the API, but their items are all named in these ways.
_TOOL_KINDS = ("_call", "_output", "_list_tools", "_approval_request", "_approval_response")


class OpenAIAgents(SessionStore):
    name = "openai-agents"
    tested_version = "0.28.0"
    items_fact = "items"
    if_lost = "the SDK would begin a new conversation without a word"
    has_tables = staticmethod(has_sdk_tables)

    def read(
        self, view: RunView, database: Connection, path: str, findings: list[Finding]
    ) -> list[Thread]:
        tables = sdk_message_tables(database)
        if not tables:
            message = f"lacks the table {MESSAGES}, or columns of it; {self.if_lost}"
            findings.append(finding("history-missing", message, path))
        threads: dict[str, Thread] = {}
        for table in tables:
            _add_histories(threads, view.folds(path), database, table, path)
        for name in sorted(_listed_sessions(database, tables) - threads.keys()):
            emptied = finding("history-missing", f"the session has no items; {self.if_lost}", path)
            threads[name] = Thread(name, findings=[emptied])
        known = {*tables, *_session_tables(database, tables), *_ADVANCED_TABLES}
        findings += unknown_tables(database, path, known, "session_id", threads)
        return list(threads.values())

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        findings, names = super().compare(view, now, before), {s.id for s in now.sessions}
        for span, items, from_start, from_end in lost_rows(view, before.header.marks):
            name = span.session if span.session in names else f"{span.session}@{span.path}"
            lost = f"the session has lost {count(items, 'item')}"
            if from_start:
                code, message = "session-inconsistent", f"{lost}, beginning with its oldest"
            else:
                code, message = "history-rolled-back", f"{lost} from the middle of its history"
            if not from_end:
                findings.append(finding(code, message, span.path, session=name))
        return findings


def _add_histories(
    threads: dict[str, Thread], folds: Folds, database: Connection, table: str, path: str
) -> None:
    has_branches = indexed_table(database) == table
    branches: dict[str, dict[str | None, History]] = {}
    for (name, fork), history in read_branches(database, table).items() if has_branches else ():
        branches.setdefault(name, {})[fork] = history
    written_at = f"SELECT created_at FROM {quoted(table)} WHERE rowid = ?"
    for name, whole in read_histories(folds, database, table).items():
        thread = threads.setdefault(name, Thread(name))
        (time,) = database.execute(written_at, [whole.last_row]).fetchone()
        thread.items += whole.items
        thread.recency = max(thread.recency, (str(time), whole.last_row))
        for branch, history in branches.get(name, {None: whole}).items():
            thread.findings += _check_history(history, branch, path)
            rows = table if branch is None else STRUCTURE
            span = Span(path, rows, name, branch, history.first_row, history.last_row)
            thread.marks[span.mark] = history.items
    for name, found in check_branches(database, table, path) if has_branches else ():
        if name in threads:
            threads[name].findings.append(found)


def _check_history(history: History, branch: str | None, path: str) -> Iterator[Finding]:
    subject = "the session" if branch is None else f"branch {branch}"
    if damage := history.damage():
        yield finding("history-damaged", f"{subject} {damage}", path)
        return
    if history.is_encrypted:
        message = f"{subject} is encrypted; the SDK skips items that expired or have another key"
        remedy = "Check the application's key and ttl, then pass --accept session-unchecked."
        yield finding("session-unchecked", message, path, remedy=remedy)
    if history.unanswered:
        message = f"{subject} has {count(len(history.unanswered), 'tool call')} with no output"
        remedy = "Resume any pending approval; otherwise the SDK does not send the call."
        yield finding("tool-call-unanswered", message, path, remedy=remedy)
    if history.stray_reasoning or history.last_kind == "reasoning":
        message = f"{subject} has reasoning with no reply or call after it"
        remedy = "If the model's API refuses the session, remove that item."
        yield finding("session-inconsistent", message, path, remedy=remedy)
    if history.lacks_prompt:
        # Only a warning: an application can pop a prompt and run the agent with no new input.
        message = f"{subject} has two replies in a row, and an item between them was deleted"
        remedy = "Unless the application removed that prompt, restore the database."
        yield finding("session-inconsistent", message, path, remedy=remedy)
    if unknown := [kind for kind in history.kinds - _KINDS if not kind.endswith(_TOOL_KINDS)]:
        message = f"{subject} has items of a type that runsync does not know"
        yield finding("schema-newer", f"{message}: {as_fact(min(unknown), 40)}", path)


def _session_tables(database: Connection, message_tables: list[str]) -> set[str]:
    return {
        key[2]
        for table in message_tables
        for key in database.execute(f"PRAGMA foreign_key_list({quoted(table)})")
    }


def _listed_sessions(database: Connection, message_tables: list[str]) -> set[str]:
    return {
        str(name)
        for table in _session_tables(database, message_tables)
        if column_names(database, table) >= SDK_SESSION_COLUMNS
        for (name,) in database.execute(f"SELECT session_id FROM {quoted(table)}")
    }
