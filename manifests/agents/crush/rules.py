"""Crush: every session of a project in `.crush/crush.db`. The run is that folder or the project."""

import os
import re
import sqlite3
from collections import Counter
from collections.abc import Container, Iterator
from pathlib import Path

from manifests.agents.crush import machine, schema
from manifests.agents.crush.detect import DATABASE, FOLDER, LOCK, is_crush_folder, project_of
from manifests.agents.crush.sessions import (
    Conversation,
    check_session,
    check_sub_agent,
    owner_of,
    read_conversations,
)
from manifests.agents.kit.json_values import as_dict, as_text, load_json
from manifests.agents.kit.sessions import (
    gone_sessions,
    links_to_sessions,
    lost_history,
    moment,
    progress_mark,
)
from manifests.base.findings import Fact, Finding, Session, finding, select_session
from manifests.base.text import as_fact, command, count
from manifests.contract.agent import Agent, Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Header, Manifest

IN_PROJECT = f"{FOLDER}/{DATABASE}"


class Crush(Agent):
    name = "crush"
    tested_version = "0.46.1"
    shares_directory = True
    # These configuration files can hold API keys, and no session needs them.
    logins = ("crush.json", ".crush.json", "crushrc", ".crushrc", f"{FOLDER}/crush.json")
    installed_version = staticmethod(machine.installed_version)

    def own_folder(self, directory: Path) -> str | None:
        return None if is_crush_folder(directory, os.listdir(directory)) else FOLDER

    def is_index(self, path: str) -> bool:
        return os.path.basename(path) == LOCK

    def is_session_database(self, path: str) -> bool:
        return path in (DATABASE, IN_PROJECT)

    def required_databases(self, view: RunView) -> list[str]:
        return [_database_path(view.directory, view.entries)]

    def inspect(self, view: RunView) -> Inspection:
        path = _database_path(view.directory, view.entries)
        if (database := view.database(path)) is None:
            return Inspection()
        applied = schema.applied_migrations(database)
        columns = schema.present_columns(database)
        findings = list(schema.check_schema(applied, columns, path))
        by_id = {}
        if schema.is_readable(columns):
            findings += _check_integrity(view, database, path)
            by_id = read_conversations(view.folds(path), database, columns)
        elif findings:
            return Inspection(findings)
        inspection = _inspect_sessions(
            by_id, path, schema.is_newer(applied), _worked_in(view, path)
        )
        inspection.findings[:0] = findings
        known = {"schema": str(max(applied, default="")), "version": _server_version(view, path)}
        inspection.facts |= {name: value for name, value in known.items() if value}
        return inspection

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        def describe(reached: int, left: int) -> str:
            return f"the session and its sub-agents had {count(reached, 'message')}, now {left}"

        path = _database_path(view.directory, view.entries)
        consequence = 'Crush would say "failed to get session" or "session not found"'
        return [
            *lost_history(now, before.header, path, describe),
            *gone_sessions(now, before.header, path, consequence),
        ]

    def inspect_origin(self, view: RunView) -> list[Finding]:
        return links_to_sessions(view, self, lambda link: link == FOLDER)

    def inspect_machine(self, view: RunView, header: Header) -> list[Finding]:
        path = _database_path(view.directory, view.entries)
        if (database := view.database(path)) is None:
            return []
        findings = [
            *machine.unwritable(view, path),
            *machine.held_locks(view, path),
            *machine.too_old(view, path, header),
        ]
        # Check only the newest session: files nearly always changed after an older one read them.
        if header.sessions and (project := _project(view.directory, path)):
            findings += machine.stale_reads(database, header.sessions[0].id, project)
        return findings

    def resume_command(self, directory: Path, header: Header, session: str | None) -> str:
        words = ["crush"]
        chosen = select_session(header.sessions, session)
        if chosen and not machine.is_older_than(machine.TAKES_SESSION_FLAG):
            words.append(f"--session={chosen.id}")
        if project := _project(directory, _database_path(directory, header.databases)):
            return f"{command('cd', project)} && {command(*words)}"
        return command(*words, f"--data-dir={directory}")


def _database_path(directory: Path, paths: Container[str]) -> str:
    is_project = IN_PROJECT in paths or not is_crush_folder(directory, paths)
    return IN_PROJECT if is_project else DATABASE


def _project(directory: Path, path: str) -> Path | None:
    """The project's directory. None for a renamed data folder, whose project is unknown."""
    if path == IN_PROJECT:
        return directory
    return directory.parent if directory.name == FOLDER else None


def _worked_in(view: RunView, path: str) -> str:
    """No row records the project, so it follows from where the folder is, or was copied from."""
    origins = (Path(old) for old, new in view.path_map.pairs if Path(new) == view.directory)
    return str(project_of((next(origins, view.directory) / path).parent) or "")


def _check_integrity(view: RunView, database: sqlite3.Connection, path: str) -> Iterator[Finding]:
    # Crush finds a session's messages through an index, and quick_check does not verify indexes.
    if problem := view.check_indexes(database, path):
        yield problem
    elif orphans := sum(1 for _ in database.execute("PRAGMA foreign_key_check")):
        message = (
            f"has {count(orphans, 'row')} whose session is lost; "
            'Crush would say "failed to get session"'
        )
        yield finding("history-missing", message, path)


def _inspect_sessions(
    by_id: dict[str, Conversation], path: str, newer: bool, project: str
) -> Inspection:
    listed = [each for each in by_id.values() if each.parent is None]
    # Times are whole seconds, so ties are common. The stable sort keeps the newer session first.
    listed.sort(key=lambda each: each.updated_at, reverse=True)
    if not listed:
        return Inspection([finding("no-session", "holds no session to resume", path)])
    findings: list[Finding] = []
    marks = {progress_mark(each.id): 0 for each in listed}
    sizes = Counter[str]()
    for each in by_id.values():
        if (owner := owner_of(each, by_id)) is None:
            continue
        marks[progress_mark(owner.id)] += each.permanent
        sizes[owner.id] += each.size
        if each is not owner:
            findings += check_sub_agent(each, owner, path)
        elif each.is_well_typed:
            findings += check_session(each, path, newer_schema=newer)
        else:
            message = f"has a malformed row for session {each.id}, so Crush can list none"
            findings.append(finding("history-damaged", message, path))
    sessions = [
        Session(
            id=each.id,
            title=as_fact(each.display_title, 100),
            status="in a tool call" if each.unanswered else "",
            items=each.messages,
            project=project,
            updated=moment(each.updated_at),
            size=sizes[each.id],
        )
        for each in listed
    ]
    return Inspection(findings, _facts(listed), sessions, marks)


def _facts(listed: list[Conversation]) -> dict[str, Fact]:
    # A session's cost includes that of its sub-agents.
    costs = (each.cost for each in listed)
    facts: dict[str, Fact] = {
        "sessions": len(listed),
        "messages": sum(each.messages for each in listed),
        "cost": round(sum(c for c in costs if isinstance(c, float) and 0 <= c < 1e9), 4),
        "provider": next((each.provider for each in listed if each.model), ""),
        "model": next((each.model for each in listed if each.model), ""),
    }
    return {name: value for name, value in facts.items() if value != ""}


def _server_version(view: RunView, path: str) -> str:
    """Only Crush in server mode records its version, in the lock file."""
    lock = os.path.join(os.path.dirname(path), LOCK)
    version = as_text(as_dict(load_json(view, lock, dict, [])).get("version"))
    found = re.search(r"\d+\.\d+\.\d+", version)
    return found[0] if found else ""
