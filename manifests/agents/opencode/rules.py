"""opencode: the sessions of all projects in `opencode.db`, in its data folder."""

import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from manifests.agents.kit.detection import matches, matches_any
from manifests.agents.kit.home import needs_pull
from manifests.agents.kit.installed import installed_version
from manifests.agents.kit.sessions import gone_sessions, moment, top_sessions
from manifests.agents.opencode import databases, history_v1, history_v2, paths, progress, schema
from manifests.agents.opencode.detect import ANY_DATABASE, DATABASE, FOLDER, data_folder
from manifests.agents.opencode.schema import ONE, TWO, release
from manifests.agents.opencode.sessions import Conversation, read_conversations
from manifests.base.findings import Fact, Finding, Session, finding, select_session
from manifests.base.text import as_fact, command
from manifests.contract.adaptation import Adaptation
from manifests.contract.agent import Agent, Destination, Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Header, Manifest
from manifests.model.paths import original_name
from manifests.sqlite.blanking import credential_columns, with_credential_tables
from manifests.sqlite.health import table_names
from manifests.system.machine import is_read_only

_LOGIN_TABLES = ("credential", "account", "account_state", "control_account", "session_share")
_JUDGED = "database:"  # the mark with its path, if its name alone does not tell
_JSON_SESSIONS = r"storage/session/.*\.json"


class Opencode(Agent):
    name = "opencode"
    tested_version = TWO.tested
    shares_directory = True
    logins = ("auth.json", "mcp-auth.json")
    follows_databases = staticmethod(matches_any(["(?:tool-output|shell|snapshot)/.*"]))
    without_database = "; opencode would start with no sessions"

    def login_tables(self, path: str) -> Collection[str]:
        # OPENCODE_DB can give it any name, and a user's backup of it has the same logins.
        is_copy = "/" not in path and matches(r".*\.(?:db|sqlite3?)(?:[._~-].*)?", path)
        name = path.rpartition("/")[2]
        is_copy |= name.startswith(FOLDER) and original_name(name).endswith(".db")
        return _LOGIN_TABLES if is_copy else ()

    def is_expendable(self, view: RunView, path: str) -> bool:
        """Logging in, or only starting opencode, makes a log and a database with no session."""
        if not self.is_session_database(path) or (database := view.database(path)) is None:
            return matches(r"log/[^/]*\.log", path)
        return bool(schema.lines_in(table_names(database))) and not databases.has_sessions(database)

    def is_session_database(self, path: str) -> bool:
        return matches(ANY_DATABASE, path)

    def required_databases(self, view: RunView) -> list[str]:
        path = databases.database_path(view)
        is_unused = all(each.startswith("log/") or self.is_login(each) for each in view.files(".*"))
        is_lost = any(left.path == path for left in view.left_out)
        has_none = not is_lost and (is_unused or view.files(_JSON_SESSIONS))
        return [] if has_none and path not in view.entries else [path]

    def inspect(self, view: RunView) -> Inspection:
        path = databases.database_path(view)
        if (database := view.database(path)) is not None:
            inspection = _inspect_database(view, database, path)
            inspection.findings += databases.unjudged(view, path)
            if path != databases.by_name(view.entries):
                inspection.marks[_JUDGED + path] = 1
            return inspection
        if self.required_databases(view):
            return Inspection()
        if view.files(_JSON_SESSIONS):
            message = "holds sessions as JSON files, as opencode did before it had a database"
            return Inspection([finding("session-unchecked", message, "storage")])
        return Inspection([finding("no-session", "opencode has no session here")])

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        path, consequence = databases.database_path(view), "opencode would fail or start it empty"
        return [
            *progress.rolled_back(now, before.header, ONE, path),
            *progress.rolled_back(now, before.header, TWO, path),
            *gone_sessions(now, before.header, path, consequence),
        ]

    def inspect_machine(self, view: RunView, header: Header) -> list[Finding]:
        path = databases.database_path(view)
        if (database := view.database(path)) is None:
            return []
        findings = [
            finding("not-writable", "is read-only for this user", each)
            for each in (".", path, f"{path}-wal", f"{path}-shm")
            if is_read_only(view.location(each))
        ]
        for session in header.sessions:
            folder = header.workdirs.get(_workdir_key(session.id))
            if folder and not os.path.isdir(view.path_map(folder)):
                message = f"the session's project, {folder}, is not here"
                findings.append(finding("path-missing", message, session=session.id))
            elif folder and view.path_map(folder) != folder:
                message = f"opencode still looks for the session's project in {folder}"
                findings.append(needs_pull(message, session=session.id))
        if installed := release(self.installed_version() or ""):
            findings += _other_line(database, header, installed[0])
        return findings

    def installed_version(self) -> str | None:
        return installed_version("opencode")

    def resume_command(self, directory: Path, header: Header, session: str | None) -> str | None:
        if (chosen := select_session(header.sessions, session)) is None:
            return None
        is_two = progress.time_in(TWO, chosen.id, header.marks) is not None
        folder = header.workdirs.get(_workdir_key(chosen.id), "")
        judged = (path for path in header.databases if _JUDGED + path in header.marks)
        file = directory / next(judged, databases.by_name(header.databases))
        return command_for(file, chosen.id, folder, is_two=is_two)

    def moved_workdir(self, cwd: str, header: Header, to: Destination) -> str:
        return paths.moved(cwd, header, to)

    def renaming(self, header: Header, to: Destination) -> Callable[[str], str]:
        return paths.snapshot_renaming(header, to)

    def adapt(self, adaptation: Adaptation) -> None:
        paths.repoint(adaptation, databases.database_path(adaptation.view))


def command_for(file: Path, session: str, folder: str, *, is_two: bool) -> str:
    directory, setting, words = file.parent, "", ["opencode"]
    if file.name != DATABASE or (directory != data_folder() and directory.name != FOLDER):
        setting = f"OPENCODE_DB={command(file)} "
    elif directory != data_folder():
        setting = f"XDG_DATA_HOME={command(directory.parent)} "
    if setting and is_two:
        words.append("--standalone")  # a running service would use its own database
    start = f"{command('cd', folder)} && " if folder else ""
    return start + setting + command(*words, f"--session={session}")


def _workdir_key(session: str) -> str:
    return f"session:{session}"


def _inspect_database(view: RunView, database: sqlite3.Connection, path: str) -> Inspection:
    tables, applied = table_names(database), schema.applied_migrations(database)
    findings = list(schema.check_schema(applied, tables, path))
    findings += _stored_credentials(database, path)
    lines = [line for line in schema.lines_in(tables) if set(line.history) <= set(tables)]
    # opencode finds a session's rows through indexes, which quick_check does not verify.
    if problem := view.check_indexes(database, path):
        return Inspection([problem])
    if not lines:
        return Inspection(findings)
    found: list[Conversation] = []
    for line in lines:
        sessions = read_conversations(database, line)
        history = history_v1 if line is ONE else history_v2
        history.read_history(view.folds(path), database, tables, sessions)
        found += sessions.values()
    inspection = _inspect_sessions(found, path)
    if schema.is_newer(applied, tables) and (
        new := next(schema.unknown_history(database, tables), "")
    ):
        message = f"has history in a table that runsync does not know: {as_fact(new, 60)}"
        findings.append(finding("session-unchecked", message, path))
        inspection.findings = [each for each in inspection.findings if each.code != "no-session"]
    inspection.findings[:0] = findings
    inspection.workdirs |= paths.project_folders(database)
    if applied:
        inspection.facts["schema"] = applied[-1].partition("_")[0]
    return inspection


def _stored_credentials(database: sqlite3.Connection, path: str) -> Iterator[Finding]:
    """A table that may also hold history cannot be emptied."""
    emptied = with_credential_tables(_LOGIN_TABLES, database)
    remedy = "Push with --encrypt, or upgrade runsync for rules that know this table."
    for table, column in credential_columns(database).items():
        if table.lower() not in emptied:
            message = f"may hold logins in {as_fact(f'{table}.{column}', 60)}, which is stored"
            yield finding("schema-newer", message, path, remedy=remedy)


def _inspect_sessions(found: list[Conversation], path: str) -> Inspection:
    # Each line continues its own copy of a converted session. The later one counts, or else 2.x's.
    current = {each.id: each for each in sorted(found, key=lambda each: each.updated)}
    listed = [each for each in current.values() if not each.parent]
    # opencode makes a session before its first prompt, so an empty one is not the one to resume.
    listed.sort(key=lambda each: (bool(each.rows or each.problems), each.updated), reverse=True)
    if not listed or not (listed[0].rows or listed[0].problems):
        return Inspection([finding("no-session", "holds no session to resume", path)])
    inspection = Inspection(facts=_facts(listed))
    for each in current.values():
        inspection.findings += _findings_of(each, current, path)
    for each in (each for each in found if not each.parent):
        inspection.marks |= progress.marks_of(each)
    sizes = Counter[str]()
    for name, top in top_sessions({n: each.parent or None for n, each in current.items()}).items():
        sizes[top] += current[name].size
    for each in listed:
        status = "in a tool call" if each.in_tool_call else "suspended" * each.is_suspended
        inspection.sessions += [
            Session(
                id=each.id,
                title=as_fact(each.display_title, 100),
                status=status,
                items=each.messages,
                project=each.directory,
                updated=moment(each.updated / 1000),
                size=sizes[each.id],
            )
        ]
        if each.directory:
            inspection.workdirs[_workdir_key(each.id)] = each.directory
    wrote = release(version := str(inspection.facts.get("version", "")))[:2]
    if release(ONE.tested)[:2] < wrote < [TWO.major]:  # `tested_version` covers only 2.x
        message = f"opencode {version} wrote this run, and the rules are for versions"
        inspection.findings.append(finding("version-newer", f"{message} up to {ONE.tested}"))
    return inspection


def _findings_of(
    session: Conversation, by_id: Mapping[str, Conversation], path: str
) -> Iterator[Finding]:
    if session.parent:
        # Only a warning: the parent session has the sub-agent's answer.
        owner, seen = session, {session.id}
        while owner.parent in by_id and owner.parent not in seen:
            seen.add((owner := by_id[owner.parent]).id)
        for message in () if owner.parent else session.problems.values():
            message = f"sub-agent {session.id}: {message}"
            yield finding("session-inconsistent", message, path, session=owner.id)
        return
    for code, message in session.problems.items():
        yield finding(code, message, path, session=session.id)
    if not (session.rows or session.problems):
        message, remedy = "the session has no message yet", "Expect it to be empty."
        yield finding("history-not-started", message, path, session=session.id, remedy=remedy)
    if session.is_suspended:
        message = "the session is in a turn, which opencode's service continues when it starts"
        yield finding("session-suspended", message, path, session=session.id)


def _facts(listed: list[Conversation]) -> dict[str, Fact]:
    facts: dict[str, Fact] = {
        "sessions": len(listed),
        "messages": sum(each.messages for each in listed),
        "cost": round(sum(each.cost for each in listed), 4),
        "provider": next((each.provider for each in listed if each.model), ""),
        "model": next((each.model for each in listed if each.model), ""),
        # A session records the release that created it.
        "version": max((each.version for each in listed), key=release),
    }
    return {name: value for name, value in facts.items() if value != ""}


def _other_line(database: sqlite3.Connection, header: Header, installed: int) -> Iterable[Finding]:
    """Sessions whose latest turns are in tables that the installed line does not read."""
    ours, theirs = (ONE, TWO) if installed == ONE.major else (TWO, ONE)
    if ours is TWO and not schema.is_converted(database):
        return
    for session in header.sessions:
        here, there = (progress.time_in(line, session.id, header.marks) for line in (ours, theirs))
        if (there or 0) > (here or 0):
            message = f"its latest turns are from opencode {theirs.major}.x, and {installed}.x"
            message += " is installed here"
            remedy = f"Install opencode {theirs.major}.x."
            yield finding("agent-unfit", message, session=session.id, remedy=remedy)
