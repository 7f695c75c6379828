"""Pi: `sessions/--project--/<time>_<id>.jsonl`, a header and then a chain of entries."""

import json
from pathlib import Path

from manifests.agents.kit.home import FoundSessions
from manifests.agents.kit.json_values import as_dict, as_path
from manifests.agents.kit.project_folders import ProjectFolders
from manifests.agents.kit.transcripts import parse_entry
from manifests.agents.pi.detect import FOLDER
from manifests.agents.pi.provider import PI, first_line, header_id
from manifests.base.findings import finding
from manifests.base.text import command
from manifests.contract.adaptation import Adaptation
from manifests.contract.agent import Inspection
from manifests.contract.view import RunView


class Pi(ProjectFolders):
    name = "pi"
    provider = PI
    logins = ("auth.json", "agent/auth.json", "oauth.json", "agent/oauth.json")
    folder_pattern = FOLDER
    opens_any_path = True  # with `pi --session FILE`

    def is_transcript(self, path: str) -> bool:
        return path.endswith(".jsonl") and self.is_in_project_folder(path)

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

    def start_command(self, transcript: Path, session: str) -> str:
        store = transcript.parent.parent
        setting = PI.setting_for(store) if store.name == PI.store_name else ""
        return setting + command("pi", "--session", transcript)

    def adapt(self, adaptation: Adaptation) -> None:
        """Rewrite each header's cwd: the `pi` command works there, and stops if it is missing."""
        view = adaptation.view
        for path in (path for paths in self.locate(view).values() for path in paths):
            first = first_line(view.head, path)
            if not header_id(parse_entry(first) or {}):
                continue
            header = as_dict(json.loads(first.decode(errors="replace")))
            old = as_path(header.get("cwd"))
            if old and (new := self.moved_workdir(old, adaptation.header, adaptation.to)) != old:
                line = json.dumps({**header, "cwd": new}, separators=(",", ":"), ensure_ascii=False)
                edited = line.encode(errors="backslashreplace")
                adaptation.write(path, b"".join(view.blocks(path)).replace(first, edited, 1))
                adaptation.note(path, f"{old} is now {new}")
