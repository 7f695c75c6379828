"""What a Strix run needs outside its directory: clones, local targets and Strix itself."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from manifests.agents.kit.json_values import as_dict, as_path, as_text, dicts_in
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
    needed: bool

    @property
    def path(self) -> str:
        return as_text(self.holder.get(self.key))


def _references(record: dict[str, Any]) -> Iterator[Reference]:
    found = [Reference(record, "workspace_mount", "working directory", True)]
    for target in dicts_in(record.get("targets_info")):
        details = as_dict(target.get("details"))
        found.append(Reference(details, "target_path", "local target", True))
        found.append(Reference(details, _CLONE_KEY, "cloned repository", True))
    for file in dicts_in(record.get("workspace_files")):
        found.append(Reference(file, "source_path", "workspace file", False))
    return (reference for reference in found if reference.path)


def local_paths(record: dict[str, Any]) -> dict[str, str]:
    """Those that do not travel, under names that this scan alone has on every machine."""
    scan = as_fact(as_text(record.get("run_id")) or as_text(record.get("run_name")))
    return {
        f"{reference.what} {number} of {scan}": reference.path
        for number, reference in enumerate(_references(record), 1)
        if scan and reference.key != _CLONE_KEY and as_path(reference.path)
    }


def moved(old: str, to: Destination) -> str:
    if place := to.as_before(old):
        return place
    # A guess from the new home must never point a scan away from a target that is here.
    is_likely = not os.path.exists(old) and os.path.exists(to.move(old))
    return to.move(old) if to.asked.covers(old) or is_likely else old


def _clone_paths(view: RunView, record: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Only paths shaped like Strix's own, so that a run.json cannot attach any folder."""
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
    """A clone that is gone cannot travel. Whether that stops a resume is up to each machine."""
    return [
        finding(
            "file-missing",
            "the cloned repository is not part of this run's files",
            under_root(CLONES, name),
            remedy="Clone it again at the path in run.json wherever you resume.",
            severity="warns",
        )
        for _, name in _clone_paths(view, record)
        if not view.has_folder(under_root(CLONES, name))
    ]


def missing_paths(view: RunView, record: dict[str, Any]) -> list[Finding]:
    return [
        finding(
            "path-missing",
            f"the {reference.what} {view.path_map(reference.path)} is not on this machine",
            "run.json",
            severity="blocks" if reference.needed else "warns",
        )
        for reference in _references(record)
        if not os.path.exists(os.path.expanduser(view.path_map(reference.path)))
    ]


def clones_location(origin: str, to: Destination) -> Path:
    parent = os.path.dirname(os.path.normpath(origin))
    if not (to.asked.covers(parent) and os.path.basename(to.asked(parent)) == _CLONES_FOLDER):
        return Path(tempfile.gettempdir(), _CLONES_FOLDER, to.directory.name)
    return Path(to.asked(parent), to.directory.name)


def repoint(record: dict[str, Any], adaptation: "Adaptation") -> list[tuple[str, str]]:
    """Rewrite `record` for the destination. Returns the (old, new) paths."""
    view, to, moves = adaptation.view, adaptation.to, {}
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
    return list(moves.items())


def installed_version() -> str | None:
    """Read from the package beside the `strix` on PATH, which takes seconds to start."""
    if (program := shutil.which("strix")) is None:
        return None
    environment = Path(program).resolve().parent.parent
    for found in environment.glob("lib/python*/site-packages/strix_agent-*.dist-info"):
        return found.name.removeprefix("strix_agent-").removesuffix(".dist-info")
    return None
