"""Archon's database as typed records. Tables and columns come and go between its versions."""

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple

from manifests.agents.archon.detect import CAPTURE, DATABASE
from manifests.agents.kit.json_values import as_count, as_dict, as_path, as_text, json_has_text
from manifests.base.findings import Finding, finding
from manifests.contract.view import RunView, parse_json
from manifests.model.paths import parents_of
from manifests.sqlite.health import column_names, table_names
from manifests.system.machine import relative_to

PREFIX = "remote_agent_"
FINISHED = ("completed", "cancelled")

_REQUIRED = {
    "workflow_runs": {"id", "workflow_name", "status", "conversation_id", "working_path"},
    "workflow_events": {"workflow_run_id", "event_type", "step_name", "data"},
    "conversations": {"id"},
    "codebases": {"id"},
}
_OTHER_TABLES = (
    "schema_version users user_identities user_github_tokens user_provider_keys user_ai_prefs "
    "codebase_env_vars sessions isolation_environments messages workflow_run_node_sessions "
    "workflow_node_sessions"
)
_RUN_COLUMNS = (
    "id workflow_name status conversation_id codebase_id parent_run_id working_path output_root "
    "metadata started_at completed_at last_activity_at"
)
_SUCCESSES = ("node_completed", "node_skipped_prior_success")
_PROJECT = r"(/.+)/workspaces/[^/]+/[^/]+"
_OWN_PATH = re.compile(rf"(/.+)/(?:workspaces/[^/]+/[^/]+|{CAPTURE})", re.DOTALL)
_CHECKOUT = re.compile(rf"{_PROJECT}/(?:worktrees/.+|source)", re.DOTALL)


class Progress(NamedTuple):
    completed: dict[str, dict[str, Any]]  # node -> the data of the event that completed it
    providers: dict[str, str]  # node -> the provider that it last started on


@dataclass
class WorkflowRun:
    id: str
    workflow: str
    status: str
    conversation: str
    codebase: str
    parent: str
    working_path: str
    output_root: str
    metadata: dict[str, Any]
    active_at: str

    @property
    def is_finished(self) -> bool:
        return self.status in FINISHED

    @property
    def updated(self) -> datetime | None:
        """SQLite's own times are in UTC, and do not say so."""
        with suppress(ValueError):
            moment = datetime.fromisoformat(self.active_at)
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        return None

    @property
    def is_in_container(self) -> bool:
        return self.metadata.get("isolation") == "container"

    @property
    def source_root(self) -> str:
        return as_path(as_dict(self.metadata.get("workflow_source")).get("root"))

    def finding(self, code: str, message: str, path: str | None = None, **more: Any) -> Finding:
        message = f"run {self.id[:8]} ({self.workflow}): {message}"
        return finding(code, message, path, session=self.id, **more)


@dataclass
class Rows:
    view: RunView
    database: sqlite3.Connection
    _progress: dict[str, Progress] = field(default_factory=dict)

    @classmethod
    def of(cls, view: RunView) -> "Rows | None":
        """None if the database is missing, corrupt or has an unknown schema."""
        database = view.database(DATABASE)
        return cls(view, database) if database and not schema_problem(database) else None

    def select(self, table: str, columns: str, *, run: str | None = None) -> list[tuple[Any, ...]]:
        """An absent table has no rows, and an absent column is NULL."""
        if not (present := column_names(self.database, PREFIX + table)):
            return []
        wanted = ", ".join(name if name in present else "NULL" for name in columns.split())
        query = f"SELECT {wanted} FROM {PREFIX}{table}"
        if run is None:
            return self.database.execute(query).fetchall()
        query += " WHERE workflow_run_id = ? AND event_type LIKE 'node%'"
        return self.database.execute(query, (run,)).fetchall()

    def texts(self, table: str, columns: str) -> list[tuple[str, ...]]:
        return [tuple(map(as_text, row)) for row in self.select(table, columns)]

    @cached_property
    def runs(self) -> dict[str, WorkflowRun]:
        """The most recent first. A child follows its parent, through which it is resumed."""
        runs = {row[0]: _run(row) for row in self.texts("workflow_runs", _RUN_COLUMNS)}
        tops = {name: [run, *ancestors(run, runs)][-1] for name, run in runs.items()}
        latest: dict[str, str] = {}
        for name, top in tops.items():
            latest[top.id] = max(latest.get(top.id, ""), runs[name].active_at)

        def rank(run: WorkflowRun) -> tuple[str, str, bool, str]:
            top = tops[run.id]
            return latest[top.id], top.id if not top.is_finished else "", run is top, run.active_at

        return {run.id: run for run in sorted(runs.values(), key=rank, reverse=True)}

    @cached_property
    def unfinished(self) -> list[WorkflowRun]:
        return [run for run in self.runs.values() if not run.is_finished]

    @cached_property
    def repositories(self) -> dict[str, str]:
        return {name: as_path(cwd) for name, cwd in self.texts("codebases", "id default_cwd")}

    @cached_property
    def conversations(self) -> dict[str, str]:
        """The working directory of each conversation."""
        return {
            name: as_path(cwd) or self.repositories.get(codebase, "")
            for name, cwd, codebase in self.texts("conversations", "id cwd codebase_id")
        }

    @cached_property
    def branches(self) -> dict[str, str]:
        """The worktrees that Archon made, by their paths."""
        columns = "status working_path provider branch_name"
        rows = sorted(self.texts("isolation_environments", columns), reverse=True)  # active last
        return {path: branch for _, path, provider, branch in rows if provider == "worktree"}

    @cached_property
    def version(self) -> str:
        return next((row[0] for row in self.texts("schema_version", "app_version")), "")

    def event_counts(self) -> dict[str, int]:
        query = f"SELECT workflow_run_id, count(*) FROM {PREFIX}workflow_events GROUP BY 1"
        return dict(self.database.execute(query).fetchall())

    def progress(self, run: WorkflowRun) -> Progress:
        if run.id not in self._progress:
            columns = "created_at event_order id event_type step_name data"
            events = self.select("workflow_events", columns, run=run.id)
            events.sort(key=lambda e: (as_text(e[0]), as_count(e[1]), as_text(e[2])))
            self._progress[run.id] = _replay([(e[3], as_text(e[4]), e[5]) for e in events])
        return self._progress[run.id]

    @cached_property
    def homes(self) -> list[str]:
        """Every path that this home has had according to its rows, the longest first."""
        homes = {str(self.view.directory)}
        for run in self.runs.values():
            own = map(_OWN_PATH.fullmatch, (run.output_root, run.source_root))
            homes.update(found[1] for found in own if found)
            # Older runs record only a working path. That could be the user's own checkout, so it
            # counts only if this home holds it.
            found = _CHECKOUT.fullmatch(run.working_path)
            if found and run.working_path[len(found[1]) + 1 :] in self.view.entries:
                homes.add(found[1])
        return sorted(homes, key=len, reverse=True)

    def home_of(self, recorded: str) -> str | None:
        return next((home for home in self.homes if relative_to(recorded, home) is not None), None)

    def inside(self, recorded: str) -> str | None:
        """A recorded path relative to the home, or None if it is outside. Reads no file."""
        recorded = os.path.normpath(recorded)
        if (home := self.home_of(recorded)) is not None:
            return relative_to(recorded, home)
        return relative_to(self.view.path_map(recorded), str(self.view.directory))

    def here(self, recorded: str) -> str:
        """What a recorded path would be, once adapted to the view's directory."""
        below = self.inside(recorded)
        return self.view.path_map(recorded) if below is None else str(self.view.directory / below)

    def lost_checkout(self, run: WorkflowRun) -> str | None:
        """The run's working directory, if it is missing from the home and not behind a link."""
        entries = self.view.entries
        name = self.inside(run.working_path) if run.working_path else None
        if not name or name in entries:
            return None
        return None if any(p in entries and entries[p].target for p in parents_of(name)) else name

    def with_parents(self, findings: list[Finding]) -> list[Finding]:
        """Copy each blocking finding to the run's parents, which wait for their children."""
        return findings + [
            found.model_copy(update={"session": parent.id, "message": f"child {found.message}"})
            for found in findings
            if found.severity != "warns" and found.session in self.runs
            for parent in ancestors(self.runs[found.session], self.runs)
            if not parent.is_finished
        ]


def schema_problem(database: sqlite3.Connection) -> Finding | None:
    tables = table_names(database)
    if not tables:
        message = f"has no tables; Archon leaves them in {DATABASE}-wal, which a copy must bring"
        return finding("database-empty", message, DATABASE)
    for table, columns in _REQUIRED.items():
        if PREFIX + table not in tables:
            return finding("schema-mismatch", f"lacks the table {PREFIX}{table}", DATABASE)
        if absent := columns - column_names(database, PREFIX + table):
            message = f"is from an Archon whose {PREFIX}{table} has no column {min(absent)}"
            return finding("session-unchecked", message, DATABASE)
    return None


def newer_schema(database: sqlite3.Connection) -> Iterator[Finding]:
    known = {PREFIX + table for table in (*_REQUIRED, *_OTHER_TABLES.split())}
    if unknown := [t for t in table_names(database) if t.startswith(PREFIX) and t not in known]:
        message = f"has a table that runsync copies but does not know: {min(unknown)}"
        yield finding("schema-newer", message, DATABASE)


def ancestors(run: WorkflowRun, runs: dict[str, WorkflowRun]) -> Iterator[WorkflowRun]:
    seen = {run.id}
    while run.parent in runs and run.parent not in seen:
        seen.add(run.parent)
        run = runs[run.parent]
        yield run


def _json_object(text: object) -> dict[str, Any] | None:
    with suppress(ValueError):
        return as_dict(parse_json(as_text(text)))
    return None


def runs_with_text(database: sqlite3.Connection, text: str) -> set[str]:
    """By a run's prompt and its nodes' output. The providers' transcripts are in their homes."""
    events = database.execute(f"SELECT workflow_run_id, data FROM {PREFIX}workflow_events")
    found = {run for run, data in events if json_has_text(data, text)}
    if "user_message" in column_names(database, f"{PREFIX}workflow_runs"):
        prompts = database.execute(f"SELECT id, user_message FROM {PREFIX}workflow_runs")
        found |= {run for run, prompt in prompts if text.casefold() in as_text(prompt).casefold()}
    return found


def _run(row: tuple[str, ...]) -> WorkflowRun:
    name, workflow, status, conversation, codebase, parent, working, output, metadata, *times = row
    return WorkflowRun(
        name,
        workflow,
        status,
        conversation,
        codebase,
        parent,
        as_path(working),
        as_path(output),
        _json_object(metadata) or {},
        max(time.replace("T", " ") for time in times),
    )


def _replay(events: list[tuple[object, str, object]]) -> Progress:
    progress = Progress({}, {})
    for kind, node, text in events:
        if not node or (data := _json_object(text)) is None:
            continue
        if kind == "node_started":
            progress.providers[node] = as_text(data.get("provider"))
        elif kind == "node_failed":
            progress.completed.pop(node, None)
        elif kind in _SUCCESSES and isinstance(data.pop("node_output", None), str):
            progress.completed[node] = data
    return progress
