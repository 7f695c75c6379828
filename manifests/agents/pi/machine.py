"""Check the files in Pi's home that are not transcripts, as they are on this machine."""

from collections.abc import Iterator
from pathlib import Path

from manifests.agents.kit.json_values import as_path
from manifests.agents.pi.detect import parsed, session_folder, text_of
from manifests.base.findings import Finding, finding
from manifests.contract.view import RunView


def check_home(view: RunView) -> Iterator[Finding]:
    for prefix in ("", "agent/"):
        home = view.directory / prefix
        yield from check_login(view.directory, f"{prefix}auth.json")
        if (folder := session_folder(home)) and not _is_inside(view, folder):
            message = f"Pi is set to keep new sessions in {folder}, which is not in this run"
            remedy = "Push that folder as a run of its own."
            yield finding("session-unchecked", message, remedy=remedy, severity="warns")


def check_login(directory: Path, path: str) -> Iterator[Finding]:
    if (login := text_of(directory / path)) and parsed(login) is None:
        message = "is not valid JSON, so Pi stops as it starts"
        remedy = "Remove the file, and sign in again."
        yield finding("settings-invalid", message, path, remedy=remedy)


def _is_inside(view: RunView, folder: str) -> bool:
    """A relative folder is in each project, so it is outside."""
    return bool(as_path(folder)) and view.inside(folder) is not None
