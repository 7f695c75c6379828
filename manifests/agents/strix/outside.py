"""What a Strix run needs outside its directory: clones, local targets and Strix itself."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from manifests.agents.kit.json_values import as_dict, as_path, as_text, dicts_in, load_json
from manifests.agents.strix.detect import RECORD
from manifests.base.codes import Severity
from manifests.base.findings import Finding, finding
from manifests.base.text import as_fact
from manifests.contract.agent import Attachment, Destination
from manifests.contract.view import RunView
from manifests.model.paths import is_plain_relative, under_root

if TYPE_CHECKING:
    from manifests.contract.adaptation import Adaptation

CLONES = "clones"

_CLONES_FOLDER = "strix_repos"
_CLONE_KEY = "cloned_repo_path"
_CLONE_PATH = re.compile(rf"(/.*/{_CLONES_FOLDER}/[^/]+)/([^/]+)", re.DOTALL)


class Reference(NamedTuple):
    """An absolute path in run.json: `holder[key]`."""

    holder: dict[str, Any]
    key: str
    what: str
    if_missing: Severity = "blocks"

    @property
    def path(self) -> str:
        return as_text(self.holder.get(self.key))


def read_record(view: RunView) -> dict[str, Any]:
    return as_dict(load_json(view, RECORD, dict, []))


def _references(record: dict[str, Any]) -> Iterator[Reference]:
    found = [Reference(record, "workspace_mount", "working directory")]
    for target in dicts_in(record.get("targets_info")):
        details = as_dict(target.get("details"))
        found.append(Reference(details, "target_path", "local target"))
        found.append(Reference(details, _CLONE_KEY, "cloned repository"))
    for file in dicts_in(record.get("workspace_files")):
        found.append(Reference(file, "source_path", "workspace file", "warns"))
    return (reference for reference in found if reference.path)


def local_paths(record: dict[str, Any]) -> dict[str, str]:
    """The outside paths that are not pushed. Each key has the scan's id, so scans never mix."""
    scan = as_fact(as_text(record.get("run_id")) or as_text(record.get("run_name")))
    return {
        f"{reference.what} {number} of {scan}": reference.path
        for number, reference in enumerate(_references(record), 1)
        if scan and reference.key != _CLONE_KEY and as_path(reference.path)
    }


def moved(old: str, to: Destination) -> str:
    if place := to.as_before(old):
        return place
    # Guess a path under the new home only if the target is not at its recorded path.
    is_likely = not os.path.exists(old) and os.path.exists(to.move(old))
    return to.move(old) if to.asked.covers(old) or is_likely else old


def _clone_paths(view: RunView, record: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Only paths in Strix's clone folder count, or a run.json could get any folder uploaded."""
    for reference in _references(record):
        match = _CLONE_PATH.fullmatch(view.path_map(reference.path))
        if reference.key == _CLONE_KEY and match and is_plain_relative(match[0][1:]):
            yield match[1], match[2]


def clones(view: RunView, record: dict[str, Any]) -> list[Attachment]:
    paths = list(_clone_paths(view, record))
    if not paths:
        return []
    folder = paths[0][0]
    return [Attachment(CLONES, Path(folder), [name for parent, name in paths if parent == folder])]


def missing_clones(view: RunView, record: dict[str, Any]) -> list[Finding]:
    """Only a warning: `missing_paths` blocks the resume on a machine that lacks the clone."""
    message = "the cloned repository is not part of this run's files"
    remedy = "Clone it again at the path in run.json wherever you resume."
    paths = (under_root(CLONES, name) for _, name in _clone_paths(view, record))
    missing = (path for path in paths if not view.has_folder(path))
    return [finding("file-missing", message, p, remedy=remedy, severity="warns") for p in missing]


def missing_paths(view: RunView, record: dict[str, Any]) -> Iterator[Finding]:
    for reference in _references(record):
        if not os.path.exists(os.path.expanduser(path := view.path_map(reference.path))):
            message = f"the {reference.what} {path} is not on this machine"
            yield finding("path-missing", message, RECORD, severity=reference.if_missing)


def clones_location(origin: str, to: Destination) -> Path:
    parent = os.path.dirname(os.path.normpath(origin))
    if not (to.asked.covers(parent) and os.path.basename(to.asked(parent)) == _CLONES_FOLDER):
        return Path(tempfile.gettempdir(), _CLONES_FOLDER, to.directory.name)
    return Path(to.asked(parent), to.directory.name)


def repoint(adaptation: "Adaptation") -> None:
    """Rewrite the paths in run.json for the destination."""
    view, to, record, moves = adaptation.view, adaptation.to, read_record(adaptation.view), {}
    for reference in _references(record):
        old, name = reference.path, os.path.basename(reference.path)
        if reference.key == _CLONE_KEY and view.has_folder(under_root(CLONES, name)):
            moves[old] = str(view.roots[CLONES] / name)
        else:
            moves[old] = moved(old, to)
    moves = {old: new for old, new in moves.items() if old != new}
    holders = [reference.holder for reference in _references(record)]
    for holder in (*holders, *dicts_in(record.get("local_sources"))):
        for key in ("workspace_mount", "target_path", _CLONE_KEY, "source_path"):
            if (old := as_text(holder.get(key))) in moves:
                holder[key] = moves[old]
    if moves:
        adaptation.write(RECORD, json.dumps(record, indent=2).encode())
    for old, new in moves.items():
        adaptation.note(RECORD, f"{old} is now {new}")


def installed_version() -> str | None:
    """Read from the installed package's metadata, because `strix` takes seconds to start."""
    if (program := shutil.which("strix")) is None:
        return None
    environment = Path(program).resolve().parent.parent
    for found in environment.glob("lib/python*/site-packages/strix_agent-*.dist-info"):
        return found.name.removeprefix("strix_agent-").removesuffix(".dist-info")
    return None
