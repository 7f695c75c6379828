"""One Pi session is one file. Only its header names its id and its project."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from manifests.agents.kit.detection import matches, provider_home
from manifests.agents.kit.file_transfer import Copy, Entry, FileTransfer, Move, Role
from manifests.agents.kit.json_values import as_dict, as_project
from manifests.agents.kit.session_files import first_bytes, listed, strings_in
from manifests.agents.kit.transcripts import parse_entry
from manifests.agents.pi.detect import FILE_NAME, HOME, session_folder
from manifests.agents.pi.machine import check_login
from manifests.agents.pi.provider import PI, first_line
from manifests.agents.pi.rules import Pi
from manifests.base.text import command
from manifests.contract.transfer import Arrival, Merged, MergeOutcome
from manifests.system.processes import processes_named, working_directory

_RULES = Pi()
_PLAIN_ID = r"[A-Za-z0-9][A-Za-z0-9._-]{0,150}"
_UNKNOWN_START = "1970-01-01T00-00-00-000Z"


class _PiTransfer(FileTransfer):
    title = PI.title

    def home_for(self, project: Path) -> Path:
        home = provider_home(*HOME)
        chosen = _chosen_folder(home, project)
        return chosen if chosen and not chosen.is_relative_to(home) else home

    def transcripts(
        self, home: Path, session: str = ""
    ) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
        """Pi names a file by its id, so the other headers are read only if no such file has it."""
        named = list(_transcripts_named(home, session)) if session else []
        if any(key == session for key, _ in named):
            return iter(named)
        return _transcripts_named(home, "")

    def own_folders(self, copy: Copy) -> list[Path]:
        return []

    def project_of(self, home: Path, transcript: Path) -> str:
        header = parse_entry(first_line(first_bytes, str(transcript)))
        return as_project(as_dict(header).get("cwd"))

    def place_for(self, source: Copy, session: str, to: Arrival) -> Copy | None:
        project, home = os.path.realpath(to.project), to.home.resolve()
        folder = to.home / PI.store_name / PI.folder_for(project)
        for chosen in (_chosen_folder(each, to.project) for each in (provider_home(*HOME), home)):
            if chosen and home in (chosen, chosen.parent):
                folder = to.home / chosen.relative_to(home)
        name = source.transcript.name
        start = name.partition("_")[0] if matches(FILE_NAME, name) else _UNKNOWN_START
        file = folder / f"{start}_{session}.jsonl"
        is_free = matches(_PLAIN_ID, session) and not os.path.lexists(file)
        return Copy(to.home, file, session, project) if is_free else None

    def said_in(self, entry: Entry) -> Iterable[str]:
        message = as_dict(entry.get("message"))
        said = [] if message.get("role") == "system" else ["content", "command", "output"]
        notes = [entry.get(key) for key in ("name", "summary", "content")]
        return strings_in([*map(message.get, said), *notes])

    def essence(self, entry: Entry) -> tuple[Role, object]:
        """Any entry can be the parent of the next, so even a title is history."""
        is_header = entry.get("type") == "session"
        return "history", entry | {"id": "", "cwd": ""} if is_header else entry

    def moved(self, entry: Entry, move: Move, *, is_sub_agent: bool) -> Entry:
        is_header = entry.get("type") == "session"
        return entry | {"id": move.target.id, "cwd": move.target.project} if is_header else entry

    def processes_in(self, copy: Copy) -> Iterable[int]:
        """Pi does not show which session it has open, so any of its project's may be the one."""
        project, folder = os.path.realpath(copy.project), copy.transcript.parent.resolve()
        return [
            pid
            for pid in processes_named("pi", "pi-rpc", sharing=copy.home)
            if working_directory(pid) == project and PI.is_home_of(pid, folder)
        ]

    def describe(self, outcome: MergeOutcome, source: Copy, target: Copy) -> Merged:
        start = _RULES.start_command(target.transcript, target.id)
        resume = f"{command('cd', target.project)} && {start}"
        findings = tuple(check_login(target.home, "auth.json"))
        return Merged(outcome, target.id, resume, findings=findings)


TRANSFER = _PiTransfer()


def _transcripts_named(home: Path, part: str) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    pending = [""]
    while pending:
        folder = pending.pop()
        for entry in listed(os.path.join(home, folder)):
            path = folder + entry.name
            if entry.is_file(follow_symlinks=False):
                is_wanted = part in entry.name and _RULES.is_transcript(path)
                if is_wanted and (key := PI.id_of(entry.path, first_bytes)):
                    yield key, [entry]
            elif entry.is_dir() and (folder in ("", "agent/") or _RULES.can_hold_sessions(path)):
                pending.append(f"{path}/")


def _chosen_folder(home: Path, project: Path) -> Path | None:
    folder = session_folder(home)
    return (project / folder).resolve() if folder else None
