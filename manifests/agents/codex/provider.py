"""Where Codex keeps its rollouts: they are filed by date, not by project."""

from manifests.agents.codex.detect import FILE_NAME, HOME
from manifests.agents.codex.rollout import read_rollout
from manifests.agents.kit.provider import Provider
from manifests.agents.kit.transcripts import Transcript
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
        return read_rollout(view, path)


CODEX = _Codex()
