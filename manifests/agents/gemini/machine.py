"""Whether Gemini CLI on this machine would find a session, and keep it."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from manifests.agents.gemini import projects, retention
from manifests.agents.gemini.detect import HOME, VARIABLE, configured_home
from manifests.agents.gemini.replay import replay
from manifests.agents.gemini.sessions import SHORT_ID, TRANSCRIPT, folder_of, seconds, short_id_in
from manifests.agents.kit.home import check_writable, needs_pull
from manifests.agents.kit.installed import installed_version
from manifests.base.findings import Finding, finding
from manifests.base.text import command
from manifests.contract.view import RunView
from manifests.model.manifest import Header
from manifests.system.processes import (
    Writer,
    arguments_of,
    processes_named,
    variables_of,
    working_directory,
)

UPDATED_MARK = "updated:"
_LAST_WITHOUT_JSONL = [0, 38]
_PROCESS_NAMES = ("node", "MainThread", "node-MainThread", "gemini")  # by the version of Node.js
_IMPORT = "The printed command imports it as a new session, without its sub-agents"


def home_of(transcript: Path) -> Path | None:
    """The home in which Gemini CLI could find this file by its id."""
    store = transcript.parent.parent.parent
    is_home = store.parent.name == HOME or store.parent == configured_home()
    return (
        store.parent
        if is_home and (store.name, transcript.parent.name) == ("tmp", "chats")
        else None
    )


def start_command(transcript: Path, session: str, project: str) -> str:
    """By id, because `--resume latest` silently starts afresh if it finds no session."""
    start = command("gemini", "--session-file", transcript)
    if project and (home := home_of(transcript)):
        setting = "" if home == configured_home() else f"{VARIABLE}={command(home.parent)} "
        start = setting + command("gemini", f"--resume={session}")
    return f"{command('cd', project)} && {start}" if project else start


def running(sharing: Path) -> Iterator[tuple[int, Path, str | None]]:
    """Each process of Gemini CLI, with its home and its project."""
    for pid in filter(_is_gemini, processes_named(*_PROCESS_NAMES, sharing=sharing)):
        variables = variables_of(pid, VARIABLE, "HOME")
        home = Path(variables.get(VARIABLE) or variables.get("HOME", ""), HOME)
        yield pid, Path(os.path.realpath(home)), working_directory(pid)


def open_sessions(view: RunView) -> list[Writer]:
    """Gemini CLI opens its transcript only to append, so any of its project's may be in use."""
    found = []
    for pid, home, project in running(view.directory):
        owners = projects.claims(view)
        found += [
            Writer(pid, path)
            for path in view.files(TRANSCRIPT)
            if view.location(path).is_relative_to(home)
            and project in owners.get(folder_of(path), ())
        ]
    return found


def _is_gemini(pid: int) -> bool:
    script = next((word for word in arguments_of(pid)[1:] if not word.startswith("-")), "")
    return os.path.basename(script) in ("gemini", "gemini.js") or "/gemini-cli/" in script


def check_version(installed: str, path: str) -> Iterator[Finding]:
    release = [int(number) for number in re.findall(r"[0-9]{1,9}", installed)[:2]]
    if release and release <= _LAST_WITHOUT_JSONL and path.endswith(".jsonl"):
        message = f"Gemini CLI {installed} cannot read it, and would start afresh"
        remedy = "Upgrade Gemini CLI."
        yield finding("version-differs", message, path, remedy=remedy, severity="blocks")


class Machine:
    def __init__(self, view: RunView, header: Header) -> None:
        self._view, self._header = view, header
        self._owners = projects.claims(view)
        self._used = projects.folder_used_for(view, self._owners)
        self._kept = retention.seconds_kept(view)
        self._version = installed_version("gemini") or ""
        self._files: dict[str, list[str]] = {}
        for path in view.files(TRANSCRIPT):
            self._files.setdefault(short_id_in(path), []).append(path)

    def check(self, session: str) -> Iterator[Finding]:
        files = self._files.get(session[:SHORT_ID], [])
        if not files:
            return
        path = max(files, key=lambda each: (folder_of(each) in self._used.values(), each))
        yield from self._check_place(path)
        yield from check_writable(self._view, path, session)
        yield from check_version(self._version, path)
        if self._kept is not None:
            yield from self._check_twins(
                [p for p in files if folder_of(p) == folder_of(path)], self._kept
            )
            if updated := self._header.marks.get(UPDATED_MARK + session):
                yield from retention.check_age(path, updated, self._kept)

    def _check_place(self, path: str) -> Iterator[Finding]:
        view, folder = self._view, folder_of(path)
        if folder not in self._owners:
            message = "no marker file in the run says which project it belongs to"
            remedy = f"{_IMPORT}; run it in the project."
            yield finding("transcript-misplaced", message, path, remedy=remedy, severity="warns")
            return
        recorded = self._owners[folder][0]
        project = view.path_map(recorded)
        if not os.path.isdir(project):
            remedy = f"Put it there, or pull with {command('--map', f'{recorded}=NEW')}."
            message = f"the project {project} is not on this machine"
            yield finding("path-missing", message, path, remedy=remedy)
        elif project != recorded:
            yield needs_pull(
                f"is still filed under {recorded}, where Gemini CLI will not look", path
            )
        elif os.path.realpath(project) != project:
            message = f"is filed under {project}, which Gemini CLI knows by the link's target"
            yield finding("transcript-misplaced", message, path)
        elif (used := self._used[recorded]) != folder:
            message = f"is not where Gemini CLI looks for the sessions of {project}"
            remedy = f"Move it into {view.location(used) / 'chats'}."
            yield finding("transcript-misplaced", message, path, remedy=remedy)
        elif home_of(view.location(path)) is None:
            message = f"is not in a folder called {HOME}, where Gemini CLI would find it"
            remedy = (
                f"{_IMPORT}. To resume it as it is, pull the whole home to {configured_home()}."
            )
            yield finding("transcript-misplaced", message, path, remedy=remedy, severity="warns")

    def _check_twins(self, files: list[str], kept: int) -> Iterator[Finding]:
        """The cleanup deletes an unusable or old file, and all others with the same short id."""
        reads = [replay(self._view, path) for path in files] if len(files) > 1 else []
        doomed = [r for r in reads if not r.is_usable or time.time() - seconds(r.updated) > kept]
        for read in doomed if len(doomed) < len(reads) else ():
            message = "is empty or old, so Gemini CLI would delete it, and the session with it"
            remedy = "Move this file out of the folder before you start Gemini CLI."
            yield finding("transcript-misplaced", message, read.path, remedy=remedy)
