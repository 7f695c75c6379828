"""Gemini CLI: `tmp/<project>/chats/session-<time>-<id>.jsonl`. Despite `tmp`, the only copy."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from manifests.agents.gemini import projects, retention
from manifests.agents.gemini.detect import CHATS, HOME, MARKER
from manifests.agents.gemini.machine import UPDATED_MARK, Machine, open_sessions, start_command
from manifests.agents.gemini.replay import replay
from manifests.agents.gemini.sessions import (
    SHORT_ID,
    SUB_AGENT,
    TRANSCRIPT,
    Found,
    find_sessions,
    folder_of,
    seconds,
    short_id_in,
)
from manifests.agents.kit.detection import GIT_FILES, matches, matches_any
from manifests.agents.kit.home import cut_short
from manifests.agents.kit.project_folders import folder_renamer, moved_project
from manifests.agents.kit.sessions import (
    gone_sessions,
    links_to_sessions,
    lost_history,
    progress_mark,
)
from manifests.agents.kit.transcripts import as_time
from manifests.base.findings import Finding, Session, finding, select_session
from manifests.base.text import as_fact
from manifests.contract.adaptation import Adaptation
from manifests.contract.agent import Agent, Destination, Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Header, Manifest
from manifests.model.paths import MAX_PATH_LENGTH
from manifests.system.processes import Writer

_is_login = matches_any(
    rf"(?:\.gemini/)?{name}"
    for name in (
        r"(?:oauth_creds|google_accounts|gemini-credentials|(?:mcp|a2a)-oauth-tokens)[^/]*",
        r"(?:extensions/[^/]+/)?\.env",
        # Which folders and hooks the user allowed to run code on this machine.
        r"(?:trustedFolders|trusted_hooks)\.json",
    )
)
_is_needed = matches_any(
    [TRANSCRIPT, SUB_AGENT, rf"{CHATS}(?<=chats/)", r"(?:\.gemini/)?tmp/(?:[^/]+/\.project_root)?"]
)
_MACHINE_FILES = r"(?:\.gemini/)?(?:installation_id|projects\.json\.lock|tmp/bin/rg[^/]*)"
# As paths that begin with the name of the run's own folder.
_can_hold_sessions = matches_any(
    [
        r"[^/]+/\.gemini",
        r"(?:[^/]+/(?:\.gemini/)?)?tmp(?:/(?!bin$)[^/]+)?",
        r"(?:(?:[^/]+/)?(?:(?:\.gemini/)?tmp/)?[^/]+/)?chats(?:/[^/]+)?",
    ]
)
_is_index = matches_any([r"(?:\.gemini/)?projects\.json"])
_is_marker_in_home = matches_any([r"(?:\.gemini/)?(?:tmp|history)/[^/]+/\.project_root"])


class Gemini(Agent):
    name = "gemini"
    settings = (
        rf"(?:\.gemini/)?(?:{GIT_FILES}|(?:settings|keybindings|state)\.json|[^/]+\.md|user_id)",
        r"(?:\.gemini/)?(?:agents|commands|extensions|policies|skills)/[^/]+",
    )
    tested_version = "0.72.0"
    shares_directory = True
    is_machine_file = staticmethod(matches_any([_MACHINE_FILES]))

    def own_folder(self, directory: Path) -> str | None:
        return HOME if (directory / HOME).is_dir() else None

    def is_index(self, path: str) -> bool:
        return _is_index(path)

    def is_append_only(self, path: str) -> bool:
        return path.endswith(".jsonl")

    def is_own_login(self, path: str) -> bool:
        return _is_login(path) or super().is_own_login(path)

    def is_expendable(self, view: RunView, path: str) -> bool:
        """The registry is a cache, and `renaming` keeps other projects' markers out of the way."""
        return _is_index(path) or _is_marker_in_home(path)

    def is_session_database(self, path: str) -> bool:
        return False

    def needs(self, path: str) -> bool:
        return _is_needed(path)

    def inspect(self, view: RunView) -> Inspection:
        owners = projects.claims(view)
        inspection = Inspection(workdirs={folder: paths[0] for folder, paths in owners.items()})
        sessions = find_sessions(view, owners)
        for session in sessions:
            _add(inspection, session, owners.get(folder_of(session.path), []))
        inspection.facts = {"sessions": len(sessions)}
        inspection.facts["messages"] = sum(each.items or 0 for each in inspection.sessions)
        if not sessions:
            inspection.findings.append(finding("no-session", "there is no Gemini CLI session here"))
        elif (newest := sessions[0].read) and newest.model:
            inspection.facts["model"] = newest.model
        return inspection

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        _list_emptied(view, now, before.header)
        return [
            *lost_history(now, before.header, None, lambda *n: f"the transcript {cut_short(*n)}"),
            *_older_documents(now, before.header),
            *gone_sessions(now, before.header, None, "Gemini CLI deletes old sessions by itself"),
        ]

    def inspect_origin(self, view: RunView) -> list[Finding]:
        top = view.directory.name
        return links_to_sessions(view, self, lambda link: _can_hold_sessions(f"{top}/{link}"))

    def inspect_machine(self, view: RunView, header: Header) -> list[Finding]:
        machine = Machine(view, header)
        return [
            found.model_copy(update={"session": session.id})
            for session in header.sessions
            for found in machine.check(session.id)
        ]

    def open_sessions(self, view: RunView) -> list[Writer]:
        return open_sessions(view)

    def resume_command(self, directory: Path, header: Header, session: str | None) -> str | None:
        if (chosen := select_session(header.sessions, session)) is None:
            return None
        ends = tuple(f"-{chosen.id[:SHORT_ID]}{suffix}" for suffix in (".json", ".jsonl"))
        folders = ("", "chats/", "*/chats/", "tmp/*/chats/", f"{HOME}/tmp/*/chats/")
        copies = [
            (header.workdirs.get(folder_of(str(file.relative_to(directory))), ""), file)
            for folder in folders
            for file in directory.glob(f"{folder}session-*")
            if file.name.endswith(ends)
        ]
        if not copies:
            return None
        project, file = max(copies, key=lambda copy: (os.path.isdir(copy[0]), copy[1]))
        return start_command(file, chosen.id, project)

    def moved_workdir(self, cwd: str, header: Header, to: Destination) -> str:
        """Node.js reports its working directory with links resolved."""
        place = moved_project(cwd, header, to)
        return os.path.realpath(place) if os.path.isdir(place) else place

    def counterparts(self, stored: Manifest, local: Manifest) -> Iterable[tuple[str, str]]:
        """A project's folder can have another name on each machine, but the same transcripts."""
        theirs, ours = (
            {os.path.basename(p): folder_of(p) for p in each.entries if matches(TRANSCRIPT, p)}
            for each in (stored, local)
        )
        return {(theirs[name], ours[name]) for name in theirs.keys() & ours.keys()}

    def renaming(self, header: Header, to: Destination) -> Callable[[str], str]:
        moved = {key: self.moved_workdir(cwd, header, to) for key, cwd in header.workdirs.items()}
        short_ids = {session.id[:SHORT_ID] for session in header.sessions}
        return folder_renamer(projects.free_names(to.directory, moved, short_ids))

    def adapt(self, adaptation: Adaptation) -> None:
        view, header, to = adaptation.view, adaptation.header, adaptation.to
        projects.rewrite(adaptation, lambda project: self.moved_workdir(project, header, to))
        retention.renew(adaptation, find_sessions(view, projects.claims(view)))


def _add(inspection: Inspection, session: Found, owners: list[str]) -> None:
    read, findings = session.read, session.findings
    if len(owners) > 1:
        message = f"its project's two {MARKER} files disagree, so Gemini CLI would not start"
        remedy = f"Write the project's path into {MARKER} in both its tmp and history folders."
        findings = [
            *findings,
            finding("session-not-resumable", message, session.path, remedy=remedy),
        ]
    inspection.findings += [found.model_copy(update={"session": session.id}) for found in findings]
    inspection.sessions.append(
        Session(
            id=session.id,
            title=read.title if read else "",
            items=read.turns if read else None,
            project=as_fact(owners[0] if owners else "", MAX_PATH_LENGTH),
            updated=as_time(seconds(read.used if read else "") or session.time),
            size=session.size,
        )
    )
    if read:
        inspection.marks[progress_mark(session.id)] = read.records
        inspection.marks[UPDATED_MARK + session.id] = max(0, int(session.time))


def _older_documents(now: Inspection, before: Header) -> Iterator[Finding]:
    """A session in the old format has no count of lines that only grows, but its date does."""
    for session in now.sessions:
        mark = UPDATED_MARK + session.id
        is_document = before.marks.get(progress_mark(session.id)) == 0
        if is_document and now.marks.get(mark, math.inf) < before.marks.get(mark, 0):
            yield finding(
                "history-rolled-back", "the transcript is an older copy", session=session.id
            )


def _list_emptied(view: RunView, now: Inspection, before: Header) -> None:
    """List a session whose file is still here but gives no session, or it would seem deleted."""
    listed = {session.id for session in now.sessions}
    unlisted = [session for session in before.sessions if session.id not in listed]
    files = {short_id_in(path): path for path in view.files(TRANSCRIPT)} if unlisted else {}
    for session in unlisted:
        path, mark = files.get(session.id[:SHORT_ID]), progress_mark(session.id)
        if not path:
            continue
        # A rewind to the first prompt also leaves no conversation, but adds a line.
        if (records := replay(view, path).records) < before.marks.get(mark, 0):
            now.sessions.append(session.model_copy(update={"items": 0}))
            now.marks[mark] = records
