"""Codex's rollout format. Rollouts are filed by date, not by project."""

from manifests.agents.codex.detect import FILE_NAME, HOME
from manifests.agents.kit.json_values import as_dict, as_text
from manifests.agents.kit.provider import Provider
from manifests.agents.kit.transcripts import TURNS, Transcript, read_entries
from manifests.contract.view import RunView


class _Codex(Provider):
    name = "codex"
    title = "Codex"
    variable, default_home = HOME
    store_name = "sessions"
    file_name = FILE_NAME
    folder_pattern = r"\d{4}(?:/\d\d){0,2}"
    file_pattern = rf"\d{{4}}/\d\d/\d\d/{FILE_NAME}"
    depth = 3
    has_project_folders = False

    def read(self, view: RunView, path: str) -> Transcript:
        transcript = Transcript(path, id="", is_set_aside=path.startswith("archived_sessions/"))
        for _, entry in read_entries(view, transcript, errors="strict"):
            kind, payload = entry.get("type"), as_dict(entry.get("payload"))
            if transcript.entries == 1 and kind == "session_meta":
                transcript.id = as_text(payload.get("id"))
                transcript.saw_cwd(payload.get("cwd"))
                transcript.version = as_text(payload.get("cli_version"))
                transcript.is_set_aside |= "subagent" in as_dict(payload.get("source"))
            elif kind == "compacted":
                transcript.roles.update(TURNS)
            elif kind == "response_item" and payload.get("role") in TURNS:
                transcript.roles.add(payload["role"])
        return transcript


CODEX = _Codex()
