"""Pi: `sessions/--project--/<time>_<id>.jsonl`, a header and then a chain of entries."""

import json
import os
from pathlib import Path

from manifests.agents.kit.detection import GIT_FILES, matches, matches_any
from manifests.agents.kit.home import FoundSessions
from manifests.agents.kit.json_values import as_dict, as_path, as_project
from manifests.agents.kit.project_folders import TOP, ProjectFolders, folder_of
from manifests.agents.kit.transcripts import parse_entry
from manifests.agents.pi.detect import FILE_NAME, FOLDER, STORE, session_folder
from manifests.agents.pi.machine import check_home
from manifests.agents.pi.provider import PI, first_line, header_id
from manifests.base.findings import Finding, finding
from manifests.base.text import command
from manifests.contract.adaptation import Adaptation
from manifests.contract.agent import Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Header
from manifests.system.processes import Writer, processes_named, working_directory

# With any ending, because Pi keeps oauth.json.migrated and users keep auth.json.bak.
_is_login = matches_any([r"(?:agent/)?(?:mcp-)?o?auth\.json[^/]*"])
_is_in_flat_folder = matches_any([rf"{STORE}/[^/]+", rf"(?:agent/)?[^/]+/{FILE_NAME}"])


class Pi(ProjectFolders):
    name = "pi"
    settings = (
        rf"(?:agent/)?(?:{GIT_FILES}|(?:settings|models|keybindings|mcp|trust)\.json|[A-Z_]+\.md)",
        r"(?:agent/)?(?:extensions|prompts|skills|themes)/[^/]+",
    )
    provider = PI
    tested_version = "1.10.0"
    folder_pattern = FOLDER
    opens_any_path = True  # with `pi --session FILE`

    def is_transcript(self, path: str) -> bool:
        return path.endswith(".jsonl") and (
            self.is_in_project_folder(path) or _is_in_flat_folder(path)
        )

    def is_own_login(self, path: str) -> bool:
        return _is_login(path) or super().is_own_login(path)

    def can_hold_sessions(self, folder: str) -> bool:
        return folder == "agent" or super().can_hold_sessions(folder.removeprefix("agent/"))

    def is_flat(self, place: Path, folder: str) -> bool:
        if folder == TOP:
            return place.name == PI.store_name or place == Path(session_folder(PI.store().parent))
        return not matches(PI.folder_pattern, place.name)

    def is_stray(self, path: str) -> bool:
        return super().is_stray(path) or matches(rf"{STORE}/[^/]*\.jsonl[^/]*", path)

    def inspect_other_files(
        self, view: RunView, inspection: Inspection, found: FoundSessions
    ) -> None:
        super().inspect_other_files(view, inspection, found)
        message = "holds no reply, though Pi seldom writes a file before the first one"
        remedy = "Unless the session has only just begun, copy the file again."
        inspection.findings += [
            finding("history-not-started", message, transcript.path, session=session, remedy=remedy)
            for session, transcripts in found.read.items()
            for transcript in transcripts
            if transcript.roles == {"user"}
        ]

    def inspect_machine(self, view: RunView, header: Header) -> list[Finding]:
        return [*super().inspect_machine(view, header), *check_home(view)]

    def open_sessions(self, view: RunView) -> list[Writer]:
        """Pi does not show which session it has open, so any of its project's may be the one."""
        pids = processes_named("pi", "pi-rpc", sharing=view.directory)
        running = {pid: working_directory(pid) for pid in pids}
        found = []
        for path in filter(self.is_transcript, view.entries) if running else ():
            header = parse_entry(first_line(view.head, path)) if view.has_file(path) else None
            if cwd := as_path((header or {}).get("cwd")):
                project, folder = os.path.realpath(cwd), view.directory / folder_of(path)
                found += [
                    Writer(pid, path)
                    for pid, place in running.items()
                    if place == project and PI.is_home_of(pid, folder)
                ]
        return found

    def start_command(self, transcript: Path, session: str) -> str:
        stores = (folder for folder in transcript.parents[:2] if folder.name == PI.store_name)
        setting = next(map(PI.setting_for, stores), "")
        return setting + command("pi", "--session", transcript)

    def adapt(self, adaptation: Adaptation) -> None:
        """Rewrite each header's cwd: the `pi` command works there, and stops if it is missing."""
        view = adaptation.view
        for path in (path for paths in self.locate(view).values() for path in paths):
            first = first_line(view.head, path)
            if not header_id(parse_entry(first) or {}):
                continue
            header = as_dict(json.loads(first.decode(errors="replace")))
            old = as_project(header.get("cwd"))
            if old and (new := self.moved_workdir(old, adaptation.header, adaptation.to)) != old:
                line = json.dumps({**header, "cwd": new}, separators=(",", ":"), ensure_ascii=False)
                edited = line.encode(errors="backslashreplace")
                adaptation.write(path, b"".join(view.blocks(path)).replace(first, edited, 1))
                adaptation.note(path, f"{old} is now {new}")
