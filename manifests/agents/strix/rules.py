"""Strix: `strix_runs/<name>/`, an agent graph in JSON and each agent's history in SQLite."""

import re
import sqlite3
from collections.abc import Iterator
from math import inf
from pathlib import Path
from typing import Any

from manifests.agents.kit.json_values import (
    as_count,
    as_dict,
    as_text,
    dicts_in,
    json_has_text,
    load_json,
)
from manifests.agents.kit.sdk_history import (
    MESSAGES,
    ROWS_MARK,
    History,
    Span,
    lost_rows,
    read_histories,
)
from manifests.agents.strix import outside
from manifests.agents.strix.detect import DATABASE, GRAPH, RECORD, RUNS_FOLDER
from manifests.agents.strix.outside import read_record
from manifests.agents.strix.stores import (
    COVERAGE,
    FILLED_BY,
    NOTES,
    STORES,
    TODOS,
    check_stores,
    sizes,
)
from manifests.base.findings import Fact, Finding, finding
from manifests.base.text import command, count
from manifests.contract.agent import Agent, Attachment, Destination, Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Header, Manifest
from manifests.sqlite.health import table_names
from manifests.sqlite.live import read_consistently

FINDINGS = "vulnerabilities.json"
SARIF = "findings.sarif"

_REPORT = r"vulnerabilities/vuln-\d+\.md"
_LOADED = (RECORD, GRAPH, FINDINGS, *STORES)
_UNDELIVERED = "undelivered messages"
# The file that each mark counts in. Compaction lowers the number of items, so that is not a mark.
_COUNTED_IN = {"requests": RECORD, "agents": GRAPH, _UNDELIVERED: GRAPH} | {p: p for p in STORES}
_LOWERED_BY_AGENTS = (NOTES, TODOS, _UNDELIVERED)


class Strix(Agent):
    name = "strix"
    tested_version = "1.8.0"
    without_database = '; Strix would say "missing SDK session database"'
    own_roots = (outside.CLONES,)
    follows_databases = staticmethod(lambda path: path.startswith("vulnerabilities/"))
    installed_version = staticmethod(outside.installed_version)
    adapt = staticmethod(outside.repoint)

    def is_index(self, path: str) -> bool:
        return path in _LOADED or path == SARIF

    def needs(self, path: str) -> bool:
        return path in _LOADED

    def is_session_database(self, path: str) -> bool:
        return path == DATABASE

    def required_databases(self, view: RunView) -> list[str]:
        return [DATABASE]

    def attachments(self, view: RunView) -> list[Attachment]:
        return outside.clones(view, read_record(view))

    def inspect(self, view: RunView) -> Inspection:
        findings = [
            finding("file-missing", "is missing, and Strix cannot resume without it", path)
            for path in (RECORD, GRAPH)
            if not view.has_file(path)
        ]
        record = load_json(view, RECORD, dict, findings)
        graph = load_json(view, GRAPH, dict, findings)
        reports = load_json(view, FINDINGS, list, findings)
        stores = {path: load_json(view, path, dict, findings) for path in STORES}
        histories = _histories(view)
        if record is not None:
            findings += _check_record(record, histories)
        if graph is not None:
            findings += _check_graph(graph)
            if histories is not None:
                findings += _check_histories(
                    graph, histories, _agents_that_worked(record, graph, stores)
                )
        if histories and (database := view.database(DATABASE)):
            findings += check_stores(view, database, histories, stores)
        if reports is not None or not view.has_file(FINDINGS):
            findings += _check_reports(view, dicts_in(reports), as_dict(record))
        findings += _check_layout(view)
        findings += outside.missing_clones(view, as_dict(record))
        return Inspection(
            findings,
            facts=_facts(view, as_dict(record), as_dict(graph), dicts_in(reports), histories),
            marks=_marks(as_dict(record), as_dict(graph), histories or {}) | sizes(stores),
            workdirs=outside.local_paths(as_dict(record)),
            finished=as_dict(record).get("status") == "completed",
        )

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        findings = [
            finding("file-missing", "is gone, and Strix would go on without its content", path)
            for path in (FINDINGS, *STORES)
            if path in before.entries and path not in view.entries
        ]
        marks = before.header.marks
        # A mark is absent now only if its file is unreadable, which `inspect` reports.
        fallen = [mark for mark in _COUNTED_IN if now.marks.get(mark, inf) < marks.get(mark, 0)]
        has_worked = before.header.live or _progress(now.marks) != _progress(marks)
        for mark in fallen:
            if not (has_worked and mark in _LOWERED_BY_AGENTS):
                what = "entries" if mark in STORES else mark
                message = f"{what} fell from {marks[mark]} to {now.marks[mark]}"
                findings.append(finding("history-rolled-back", message, _COUNTED_IN[mark]))
        # Strix clears a history to rewrite it, but never pops or trims one.
        for loss in lost_rows(view, marks):
            message = f"agent {loss.span.session} has lost {count(loss.items, 'item')}"
            findings.append(finding("history-rolled-back", message, DATABASE))
        return findings

    def search(self, directory: Path, text: str) -> set[str]:
        def read(database: sqlite3.Connection) -> bool:
            rows = database.execute(f"SELECT message_data FROM {MESSAGES}")
            return any(json_has_text(message, text) for (message,) in rows)

        file = directory / DATABASE
        return {directory.name} if file.is_file() and read_consistently(file, read) else set()

    def inspect_machine(self, view: RunView, header: Header) -> list[Finding]:
        return list(outside.missing_paths(view, read_record(view)))

    def resume_command(self, directory: Path, header: Header, session: str | None) -> str:
        resume = command("strix", f"--resume={directory.name}")
        if directory.parent.name == RUNS_FOLDER:
            return f"{command('cd', directory.parent.parent)} && {resume}"
        # Strix finds a run only in ./strix_runs, so the command links it there.
        link = command("ln", "-s", directory, f"{RUNS_FOLDER}/")
        return f"mkdir -p {RUNS_FOLDER} && {link} && {resume}"

    def root_location(self, root: str, origin: str, to: Destination) -> Path | None:
        return outside.clones_location(origin, to) if root == outside.CLONES else None

    def admits(self, root: str, path: str, *, is_folder: bool, is_link: bool) -> bool:
        return is_folder or "/" in path

    def moved_workdir(self, cwd: str, header: Header, to: Destination) -> str:
        return outside.moved(cwd, to)


def _histories(view: RunView) -> dict[str, History] | None:
    if (database := view.database(DATABASE)) is None:
        return None
    if MESSAGES not in table_names(database):
        return {}
    return read_histories(view.folds(DATABASE), database, watch=FILLED_BY)


def _check_layout(view: RunView) -> Iterator[Finding]:
    for path in view.files(r"\.state/[^./][^/]*\.(?:json|jsonl|db)"):
        if path not in (*_LOADED, DATABASE):
            yield finding("schema-newer", "is state that runsync copies but does not know", path)


def _check_record(
    record: dict[str, Any], histories: dict[str, History] | None
) -> Iterator[Finding]:
    if not any(record.get(key) for key in ("targets_info", "workspace_mount", "user_instruction")):
        yield finding("json-invalid", "names no target, workspace or instruction", RECORD)
    if histories and not isinstance(record.get("llm_usage"), dict):
        yield finding("usage-missing", "has no llm_usage", RECORD)


def _check_graph(graph: dict[str, Any]) -> Iterator[Finding]:
    maps = ("statuses", "parent_of", "names", "metadata", "pending_counts", "errors")
    if bad := [key for key in maps if not isinstance(graph.get(key, {}), dict)]:
        yield finding("json-invalid", f"has a malformed {bad[0]}", GRAPH)
    elif not all(isinstance(task, dict) for task in graph.get("metadata", {}).values()):
        yield finding("json-invalid", "has malformed metadata", GRAPH)
    elif None not in graph.get("parent_of", {}).values():
        yield finding("json-invalid", "names no root agent", GRAPH)


def _agent_ids(graph: dict[str, Any]) -> list[str]:
    return list({**as_dict(graph.get("parent_of")), **as_dict(graph.get("statuses"))})


def _usage_by_agent(record: object) -> dict[str, int]:
    agents = dicts_in(as_dict(as_dict(record).get("llm_usage")).get("agents"))
    return {as_text(agent.get("agent_id")): as_count(agent.get("requests")) for agent in agents}


def _agents_that_worked(record: object, graph: dict[str, Any], stores: dict[str, Any]) -> set[str]:
    """Strix saves an agent's first message before any of these records, so each has history."""
    worked = {agent for agent, requests in _usage_by_agent(record).items() if requests}
    worked.update(map(as_text, as_dict(graph.get("parent_of")).values()))
    worked.update(
        a for a, status in as_dict(graph.get("statuses")).items() if status == "completed"
    )
    worked.update(agent for agent, todos in as_dict(stores[TODOS]).items() if todos)
    for path in (NOTES, COVERAGE):
        worked.update(as_text(as_dict(i).get("agent_id")) for i in as_dict(stores[path]).values())
    return worked


def _check_histories(
    graph: dict[str, Any], histories: dict[str, History], worked: set[str]
) -> Iterator[Finding]:
    agents, names = _agent_ids(graph), as_dict(graph.get("names"))
    unlisted = sorted(set(histories) - set(agents))
    if unlisted and agents and len(unlisted) == len(histories):
        message = f"belongs to another run: none of its agents is in {GRAPH}"
        yield finding("history-missing", message, DATABASE)
        return
    if not histories and worked.isdisjoint(agents):
        yield finding("no-session", "has no history yet for any agent", DATABASE)
        return
    for agent in agents:
        label = f"agent {agent} ({names[agent]})" if agent in names else f"agent {agent}"
        if agent not in histories and agent in worked:
            message = f"has no history for {label}, which has worked"
            yield finding("history-missing", message, DATABASE)
        elif agent not in histories:
            yield finding("history-not-started", f"has no history yet for {label}", DATABASE)
        elif damage := histories[agent].damage("Strix"):
            yield finding("history-damaged", f"{label} {damage}", DATABASE)
        elif histories[agent].lacks_opening:
            yield finding("history-damaged", f"{label} has lost the item with its task", DATABASE)
        elif histories[agent].lacks_ending:  # Strix saves a call together with its output
            yield finding("history-damaged", f"{label} has lost its last tool output", DATABASE)
    for agent in unlisted:
        items = histories[agent].items
        message = f"lacks agent {agent}, which has {count(items, 'item')} of history"
        # An agent with only its task was spawned during the capture. Its parent will spawn another.
        yield finding("index-stale", message, GRAPH, severity="blocks" if items > 1 else "warns")


def _check_reports(
    view: RunView, reports: list[dict[str, Any]], record: dict[str, Any]
) -> Iterator[Finding]:
    def files_of(listed: list[dict[str, Any]]) -> set[str]:
        return {f"vulnerabilities/{as_text(report.get('id'))}.md" for report in listed}

    listed, present = files_of(reports), set(view.files(_REPORT))
    withdrawn = files_of(dicts_in(record.get("deleted_vulnerability_reports")))
    for path in sorted(listed - present):
        if re.fullmatch(_REPORT, path):
            yield finding("report-missing", f"is listed in {FINDINGS} but absent", path)
    for path in sorted(present - listed - withdrawn):
        yield finding("report-unlisted", f"is not listed in {FINDINGS}", path)


def _facts(
    view: RunView,
    record: dict[str, Any],
    graph: dict[str, Any],
    reports: list[dict[str, Any]],
    histories: dict[str, History] | None,
) -> dict[str, Fact]:
    usage = as_dict(record.get("llm_usage"))
    runs = dicts_in(as_dict(load_json(view, SARIF, dict, [])).get("runs"))
    driver = as_dict(as_dict(runs[0].get("tool")).get("driver")) if runs else {}
    cost = usage.get("cost")
    facts: dict[str, Fact] = {
        "target": [as_text(t.get("original")) for t in dicts_in(record.get("targets_info"))],
        "status": as_text(record.get("status")),
        "agents": len(_agent_ids(graph)),
        "items": sum(history.items for history in (histories or {}).values()),
        "vulnerabilities": len(reports),
        "requests": as_count(usage.get("requests")),
        "cost": round(cost, 4) if isinstance(cost, float) and 0 <= cost < 1e9 else as_count(cost),
        "model": sorted({as_text(a.get("model")) for a in dicts_in(usage.get("agents"))} - {""}),
        "version": as_text(driver.get("version")),
    }
    return {name: value for name, value in facts.items() if value not in ("", [])}


def _marks(
    record: dict[str, Any], graph: dict[str, Any], histories: dict[str, History]
) -> dict[str, int]:
    marks = {
        Span(
            DATABASE, MESSAGES, agent, None, history.first_row, history.last_row
        ).mark: history.items
        for agent, history in histories.items()
    }
    if record:
        marks["requests"] = as_count(as_dict(record.get("llm_usage")).get("requests"))
    if graph:
        marks["agents"] = len(_agent_ids(graph))
        marks[_UNDELIVERED] = sum(
            len(dicts_in(box)) for box in as_dict(graph.get("mailboxes")).values()
        )
    return marks


def _progress(marks: dict[str, int]) -> dict[str, int]:
    """The marks that change whenever an agent asks the model or is given a message."""
    return {
        mark: n for mark, n in marks.items() if mark == "requests" or mark.startswith(ROWS_MARK)
    }
