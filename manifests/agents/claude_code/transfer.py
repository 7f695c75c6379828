"""One Claude Code session: its transcript, the folder beside it, and its folders in the home."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from manifests.agents.claude_code.detect import FOLDER, HOME
from manifests.agents.claude_code.provider import CLAUDE, TITLES, running_session
from manifests.agents.kit.detection import head_of, matches, provider_home
from manifests.agents.kit.file_transfer import (
    Copy,
    Entry,
    FileTransfer,
    Move,
    Role,
    with_text_replaced,
)
from manifests.agents.kit.json_values import as_dict, as_project, as_text, dicts_in
from manifests.agents.kit.project_folders import LONG_PATH
from manifests.agents.kit.session_files import entries_of, files_below, listed, strings_in
from manifests.base.text import as_fact, command
from manifests.contract.transfer import Arrival, Merged, MergeOutcome
from manifests.system.machine import relative_to
from manifests.system.processes import processes_named, working_directory

# Not `session-env`, whose scripts Claude Code runs before each shell command.
_BY_ID = ("file-history", "image-cache", "uploads", "tasks")
_ASKING_MODES = ("", "default", "manual", "plan")
_SCHEDULING_TOOLS = ("CronCreate", "ScheduleWakeup")
_GOAL = "<command-name>/goal</command-name>"


class _ClaudeTransfer(FileTransfer):
    title = CLAUDE.title
    moved_paths = re.compile("/tool-results/")

    def home_for(self, project: Path) -> Path:
        return provider_home(*HOME)

    def transcripts(
        self, home: Path, session: str = ""
    ) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
        folders = [entry.path for entry in listed(home) if matches(FOLDER, entry.name)]
        for folder in (str(home), *folders, *(e.path for e in listed(home / CLAUDE.store_name))):
            entries = {entry.name: entry for entry in listed(folder)}
            for name in entries.keys() & [f"{session}.jsonl"] if session else entries:
                entry = entries[name]
                if entry.is_file(follow_symlinks=False) and (key := CLAUDE.id_in_name(name)):
                    below = files_below(f"{entries[key].path}/subagents") if key in entries else ()
                    yield key, [entry, *(each for each in below if each.name.endswith(".jsonl"))]

    def own_folders(self, copy: Copy) -> list[Path]:
        return [copy.transcript.with_suffix(""), *(copy.home / name / copy.id for name in _BY_ID)]

    def project_of(self, home: Path, transcript: Path) -> str:
        cwds: dict[str, None] = {}
        for entry in entries_of(transcript):
            if (cwd := as_project(entry.get("cwd"))) and cwd not in cwds:
                if CLAUDE.is_folder_for(transcript.parent.name, cwd):
                    return cwd
                cwds[cwd] = None
        return next(iter(cwds), "")

    def locate(self, source: Copy, session: str, to: Arrival) -> Copy | None:
        """A pull renames a project's folder and leaves the old path in its transcripts."""
        found, project = super().locate(source, session, to), CLAUDE.seen_as(str(to.project))
        if found and CLAUDE.is_folder_for(found.transcript.parent.name, project):
            return found._replace(project=project)
        return found

    def place_for(self, source: Copy, session: str, to: Arrival) -> Copy:
        project, store = CLAUDE.seen_as(str(to.project)), to.home / CLAUDE.store_name
        used = sorted(e.name for e in listed(store) if CLAUDE.is_folder_for(e.name, project))
        name = CLAUDE.folder_for(project)
        # Claude Code may hash a long path otherwise, and then its own folder is the right one.
        if name not in used:
            name = next((each for each in used if self._is_of(store / each, project)), name)
        return Copy(to.home, store / name / f"{session}.jsonl", session, project)

    def _is_of(self, folder: Path, project: str) -> bool:
        found = (Path(entries[0]) for _, entries in self.transcripts(folder))
        return any(self.project_of(folder, file) == project for file in found)

    def said_in(self, entry: Entry) -> Iterable[str]:
        titles = [entry.get(key) for key in TITLES]
        return strings_in([as_dict(entry.get("message")).get("content"), *titles])

    def essence(self, entry: Entry) -> tuple[Role, object]:
        rest = {key: value for key, value in entry.items() if key not in ("cwd", "sessionId")}
        if "uuid" in entry or "message" in entry:
            return "history", rest
        return "label" if entry.keys() & {"customTitle", "tag"} else "bookkeeping", rest

    def moved(self, entry: Entry, move: Move, *, is_sub_agent: bool) -> Entry:
        _, recorded, target = move
        if entry.get("type") == "user":  # the model's own blocks are signed, so they stay
            old, new = (f"{c.transcript.with_suffix('')}/tool-results/" for c in (recorded, target))
            entry = with_text_replaced(entry, old, new)
        changes = {"sessionId": target.id} if "sessionId" in entry else {}
        if recorded.project and (cwd := as_text(entry.get("cwd"))):
            below = "" if cwd == recorded.project else relative_to(cwd, recorded.project)
            changes["cwd"] = cwd if below is None else str(Path(target.project, below))
        return entry | changes

    def processes_in(self, copy: Copy) -> Iterable[int]:
        """After /clear a note's id is stale, so any process in the project may have the session."""
        notes = (running_session(head_of(note)) for note in copy.home.glob("sessions/*.json"))
        noted = {note.pid: note.session for note in notes if note.pid}
        named = (pid for pid in processes_named("claude", sharing=copy.home) if pid not in noted)
        store, project = copy.home / CLAUDE.store_name, os.path.realpath(copy.project)
        return [
            pid
            for pid in (*noted, *(pid for pid in named if CLAUDE.is_home_of(pid, store.resolve())))
            if (place := working_directory(pid)) and (place == project or noted.get(pid) == copy.id)
        ]

    def describe(self, outcome: MergeOutcome, source: Copy, target: Copy) -> Merged:
        modes, has_schedule, has_goal = set(), False, False
        for file in filter(os.path.isfile, (source.transcript, target.transcript)):
            for entry in entries_of(file):
                content = as_dict(entry.get("message")).get("content")
                modes.add(as_fact(as_text(entry.get("permissionMode")), 40))
                has_schedule |= any(b.get("name") in _SCHEDULING_TOOLS for b in dicts_in(content))
                has_goal |= _GOAL in as_text(content) or _GOAL in as_text(entry.get("content"))
        permissions = [f"permission mode {mode}" for mode in sorted(modes - {*_ASKING_MODES})]
        override = ["--permission-mode", "default"] if permissions else []
        start = CLAUDE.setting_for(target.home / CLAUDE.store_name)
        if has_schedule:
            permissions.append("scheduled tasks")
            start += "CLAUDE_CODE_DISABLE_CRON=1 "
        start += command("claude", f"--resume={target.id}", *override)
        notes = ["it may have a goal, which a resume takes up. /goal clear ends it"] * has_goal
        if CLAUDE.is_hashed(target.transcript.parent.name):
            notes.append(f"it {LONG_PATH}")
        resume = f"{command('cd', target.project)} && {start}"
        return Merged(outcome, target.id, resume, tuple(permissions), tuple(notes))


TRANSFER = _ClaudeTransfer()
