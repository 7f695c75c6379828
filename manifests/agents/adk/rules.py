"""Google ADK: `AGENT/.adk/session.db` and its artifacts, or a database that the user named."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from sqlite3 import Connection

from manifests.agents.adk import machine
from manifests.agents.adk.artifacts import Artifacts, changed_versions, is_in_version
from manifests.agents.adk.detect import DATABASE, FOLDER, has_adk_tables, is_dotenv
from manifests.agents.adk.store import Key, Stored, read_store, uses_sqlalchemy
from manifests.agents.kit.detection import matches, matches_any
from manifests.agents.kit.sessions import (
    gone_sessions,
    links_to_sessions,
    lost_history,
    progress_mark,
)
from manifests.base.findings import Finding, Session, finding, select_session
from manifests.base.text import as_fact, count
from manifests.contract.agent import Agent, Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Header, Manifest
from manifests.model.paths import is_backup

_UPDATED = "updated:"  # the mark with each session's key and time
_SQLALCHEMY = "sqlalchemy:"  # the mark with each database, and 1 if it has that schema
_ARTIFACTS = "artifacts:"  # the mark of each session whose user has a folder of artifacts
_is_artifact = matches_any([r"(?:.*/)?artifacts/(?:(?:apps|users)(?:/.*)?)?"])
_is_state_folder = matches_any([r"(?:[^/]+/)?\.adk/(?:artifacts/)?"])


class Adk(Agent):
    name = "adk"
    tested_version = "2.17.1"
    shares_directory = True
    without_database = "; ADK would silently start afresh"
    follows_databases = staticmethod(_is_artifact)

    def own_folder(self, directory: Path) -> str | None:
        return FOLDER if (directory / FOLDER).is_dir() and not any(directory.glob("*.db")) else None

    def is_index(self, path: str) -> bool:
        return False

    def is_own_login(self, path: str) -> bool:
        return (is_dotenv(path) and not is_in_version(path)) or super().is_own_login(path)

    def is_session_database(self, path: str) -> bool:
        """By name. The agent's folder can also hold databases of the user's own."""
        folder, name = posixpath.split(path)
        is_named = "session" in name and path.count("/") < 2
        is_copy = is_backup(name, [DATABASE])
        return (is_named or posixpath.basename(folder) == FOLDER) and not is_copy

    def needs(self, path: str) -> bool:
        return _is_state_folder(path) or is_in_version(path)

    def required_databases(self, view: RunView) -> list[str]:
        stores = [path for path, _ in _stores(view)]
        homes = {posixpath.dirname(p) for p in view.entries if p.endswith(f"{FOLDER}/artifacts")}
        homes |= {""} if view.directory.name == FOLDER else set()
        # Older releases kept all the agents' artifacts in one folder, with no database in it.
        homes = {home for home in homes if not any(_serves(path, home) for path in stores)}
        used = (h for h in sorted(homes) if view.files(rf"{re.escape(h)}/?artifacts/.+"))
        return [*stores, *(posixpath.join(home, DATABASE) for home in used)]

    def inspect(self, view: RunView) -> Inspection:
        inspection, stores, artifacts = Inspection(), [p for p, _ in _stores(view)], Artifacts(view)
        findings, marks = inspection.findings, inspection.marks
        sessions = [s for path, db in _stores(view) for s in read_store(view, db, path, findings)]
        sessions.sort(key=lambda each: (_time_of(each), each.key), reverse=True)
        names = _names([session.key for session in sessions])
        for session in sessions:
            key, name, events = session.key, names[session.key], session.history.events
            are_local = machine.is_default_store(view.location(key.path))
            found = [*session.findings, *artifacts.check(session, are_local=are_local)]
            findings += [each.model_copy(update={"session": name}) for each in found]
            title = as_fact(f"{key.app}, {key.user}")
            inspection.sessions.append(Session(id=name, title=title, items=events))
            marks |= {
                progress_mark(name): events,
                _UPDATED + key.encoded(): _time_of(session) // 10**6,
            }
            if session.history.artifacts and artifacts.folders_of(key):
                marks[_ARTIFACTS + name] = 1
        marks |= {_SQLALCHEMY + path: int(uses_sqlalchemy(db)) for path, db in _stores(view)}
        if not sessions and all(found.severity == "warns" for found in findings):
            findings += self._without_sessions(view, stores)
        inspection.facts = {
            "sessions": len(sessions),
            "events": sum(session.history.events for session in sessions),
            "app": sorted({session.key.app for session in sessions}),
        }
        return inspection

    def _without_sessions(self, view: RunView, stores: Collection[str]) -> Iterator[Finding]:
        if stores or any(map(view.database, filter(self.is_session_database, view.databases))):
            yield finding("no-session", "there is no ADK session here")
        elif not self.required_databases(view):  # `judge_bytes` reports those
            message = f"no sound database has ADK's tables{self.without_database}"
            yield finding("database-missing", message)

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        def describe(reached: int, left: int) -> str:
            return f"the session had {count(reached, 'event')}, now {left:,}"

        findings = [
            *lost_history(now, before.header, None, describe),
            *gone_sessions(now, before.header, None, "ADK would silently start it afresh"),
            *_lost_artifacts(view, now, before),
        ]
        for mark in before.header.marks.keys() - now.marks.keys():
            path = mark.removeprefix(_SQLALCHEMY)
            # `judge_bytes` already reports a session database that cannot be opened.
            if path != mark and (view.database(path) or not self.is_session_database(path)):
                message = f"no longer holds sessions{self.without_database}"
                findings.append(finding("database-missing", message, path))
        return findings

    def inspect_origin(self, view: RunView) -> list[Finding]:
        def can_hold_sessions(link: str) -> bool:
            is_own = matches(
                r"(?:.*/)?\.adk(?:/artifacts(?:/.*)?)?", f"{view.directory.name}/{link}"
            )
            return is_own or os.path.exists(view.location(f"{link}/{FOLDER}/{DATABASE}"))

        return links_to_sessions(view, self, can_hold_sessions)

    def inspect_machine(self, view: RunView, header: Header) -> list[Finding]:
        findings, keys = list[Finding](), _keys(header.marks)
        stores = {key.path for key in keys if view.has_file(key.path)}
        for path in sorted(stores):
            findings += machine.check_store(view.location(path), path)
        apps = {(key.path, key.app) for key in keys if key.path in stores}
        misnamed = {(p, app): list(machine.check_name(view.location(p), app, p)) for p, app in apps}
        for key, name in _names(keys).items():
            found = [
                *misnamed.get((key.path, key.app), ()),
                *machine.check_clock(keys[key], key.path),
            ]
            findings += [each.model_copy(update={"session": name}) for each in found]
        return findings

    def resume_command(self, directory: Path, header: Header, session: str | None) -> str | None:
        chosen = select_session(header.sessions, session)
        for key, name in _names(_keys(header.marks)).items():
            if chosen and name == chosen.id and key.path in header.databases:
                is_sqlalchemy = bool(header.marks.get(_SQLALCHEMY + key.path))
                return machine.resume_command(directory, key, uses_sqlalchemy=is_sqlalchemy)
        return None


def _stores(view: RunView) -> Iterator[tuple[str, Connection]]:
    for path, database in view.databases_with(has_adk_tables):
        if not (is_in_version(path) or is_backup(path, view.entries)):
            yield path, database


def _serves(store: str, home: str) -> bool:
    """Whether a database could hold the sessions whose artifacts are in this `.adk` folder."""
    is_another_agents = store.endswith(f"{FOLDER}/{DATABASE}")
    return not is_another_agents or store.startswith(home.removesuffix(FOLDER))


def _time_of(session: Stored) -> int:
    """In microseconds."""
    return int(min(max(session.updated, session.history.last_time, 0), 2**40) * 10**6)


def _keys(marks: Mapping[str, int]) -> dict[Key, int]:
    own = (mark for mark in marks if mark.startswith(_UPDATED))
    return {Key.decoded(mark.removeprefix(_UPDATED)): marks[mark] for mark in own}


def _names(keys: Collection[Key]) -> dict[Key, str]:
    """What `--session` takes: the id, and as much more as makes it unique."""
    ids, places = Counter(key.id for key in keys), Counter(key[1:] for key in keys)
    return {
        key: key.id
        + (f"@{key.app}/{key.user}" if ids[key.id] > 1 else "")
        + (f"@{key.path}" if places[key[1:]] > 1 else "")
        for key in keys
    }


def _lost_artifacts(view: RunView, now: Inspection, before: Manifest) -> Iterator[Finding]:
    for session in now.sessions:
        if (mark := _ARTIFACTS + session.id) in before.header.marks and mark not in now.marks:
            message = "the folder with the session's artifacts is gone"
            yield finding("history-rolled-back", message, session=session.id)
    names = _names(_keys(now.marks))
    for path in changed_versions(view, before):
        owners = [name for key, name in names.items() if f"/{key.user}/sessions/{key.id}/" in path]
        # A user's artifact belongs to no one session. A deleted session's no longer matters.
        for name in owners if "/sessions/" in path else [None]:
            message = "has changed, though ADK never rewrites a saved artifact"
            yield finding("history-rolled-back", message, path, session=name)
