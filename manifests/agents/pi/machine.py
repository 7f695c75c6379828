"""Check the files in Pi's home that are not transcripts, as they are on this machine."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from manifests.agents.kit.json_values import as_dict, as_path, as_text
from manifests.agents.pi.provider import PI
from manifests.base.findings import Finding, finding
from manifests.contract.view import RunView


def check_home(view: RunView) -> Iterator[Finding]:
    for prefix in ("", "agent/"):
        home = view.directory / prefix
        if (login := _text_of(home / "auth.json")) and _parsed(login) is None:
            message = "is not valid JSON, so Pi stops as it starts"
            remedy = "Remove the file, and sign in again."
            yield finding("settings-invalid", message, f"{prefix}auth.json", remedy=remedy)
        if (folder := session_folder(home)) and not _is_inside(view, folder):
            message = f"Pi is set to keep new sessions in {folder}, which is not in this run"
            remedy = "Push that folder as a run of its own."
            yield finding("session-unchecked", message, remedy=remedy, severity="warns")


def session_folder(home: Path) -> str:
    """The folder that the user chose for all new sessions, or "" for the default layout."""
    is_in_use = home == PI.store().parent
    variable = os.environ.get("PI_CODING_AGENT_SESSION_DIR") if is_in_use else None
    settings = as_dict(_parsed(_text_of(home / "settings.json")))
    folder = variable or as_text(settings.get("sessionDir"))
    return os.path.expanduser("~") + folder[1:] if folder.startswith("~/") else folder


def _is_inside(view: RunView, folder: str) -> bool:
    """A relative folder is in each project, so it is outside."""
    return bool(as_path(folder)) and view.inside(folder) is not None


def _text_of(file: Path) -> str:
    with suppress(OSError):
        if file.is_file():
            return file.read_text("utf-8-sig", "replace")
    return ""


def _parsed(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None
