"""Which project owns each folder in `tmp`. Marker files decide; projects.json is only a cache."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from manifests.agents.gemini.detect import HOME, MARKER
from manifests.agents.gemini.sessions import TOP, short_id_in
from manifests.agents.kit.detection import head_of
from manifests.agents.kit.json_values import as_dict, as_path, as_text
from manifests.contract.adaptation import Adaptation
from manifests.contract.view import RunView, parse_json

_REGISTRY = "projects.json"
_MARKERS = r"(?:(?:(?:\.gemini/)?(?:tmp|history)/)?[^/]+/)?\.project_root"
_IN_HOME = re.compile(r"(?P<home>(?:\.gemini/)?)(?:tmp|history)/(?P<slug>[^/]+)")
_MARKER_SIZE = 2**13


def claims(view: RunView) -> dict[str, list[str]]:
    """The paths that each project folder's markers name. More than one is a contradiction."""
    found: dict[str, list[str]] = {}
    for path in sorted(view.files(_MARKERS), reverse=True):  # `tmp` before `history`
        # Gemini CLI reads an empty marker as the current directory, so it fits any project.
        if owner := _owner_in(view.read(path)):
            owners = found.setdefault(_folder_of_marker(path), [])
            owners += [] if owner in owners else [owner]
    for owner, folder in _registered(view).items():
        found.setdefault(folder, [owner])
    return found


def folder_used_for(view: RunView, owners: Mapping[str, list[str]]) -> dict[str, str]:
    """The one folder in which Gemini CLI looks for each project's sessions."""
    used = {owners[folder][0]: folder for folder in sorted(owners, reverse=True)}
    return used | {p: folder for p, folder in _registered(view).items() if owners[folder] == [p]}


def owner_of(folder: Path) -> str:
    """The project of a folder in `tmp` on this machine, or ""."""
    registry = _registry_in(folder.parent.parent)
    listed = (project for project, slug in registry.items() if slug == folder.name)
    return next(filter(None, (*_marked(folder), *map(as_path, listed))), "")


def folder_in(home: Path, project: str) -> Path:
    """The folder that Gemini CLI uses for a project, or would use once its marker is there."""
    registry, store = _registry_in(home), home / "tmp"
    known = as_text(registry.get(project))
    if re.fullmatch("[a-z0-9-]+", known) and {*_marked(store / known)} <= {"", project}:
        return store / known
    slugs = {marker.parent.name for marker in home.glob(f"*/*/{MARKER}")}
    for slug in sorted(slugs):
        if {*_marked(store / slug)} - {""} == {project}:
            return store / slug
    base = re.sub("[^a-z0-9]+", "-", os.path.basename(project).lower()).strip("-") or "project"
    names = (f"{base}-{number}" if number else base for number in count())
    free = (name for name in names if name not in slugs and name not in registry.values())
    return store / next(name for name in free if not (store / name / "chats").exists())


def _marked(folder: Path) -> list[str]:
    twins = [folder.parent.parent / "history" / folder.name] if folder.parent.name == "tmp" else []
    return [_owner_in(head_of(each / MARKER, _MARKER_SIZE)) for each in (folder, *twins)]


def _registry_in(home: Path) -> dict[str, Any]:
    with suppress(ValueError):
        return as_dict(as_dict(parse_json(head_of(home / _REGISTRY, 2**24))).get("projects"))
    return {}


def twin_of(folder: str) -> str | None:
    """The project's other folder, which holds its checkpoints and its second marker."""
    found = _IN_HOME.fullmatch(folder)
    return f"{found['home']}history/{found['slug']}" if found else None


def free_names(directory: Path, projects: Mapping[str, str], short_ids: Set[str]) -> dict[str, str]:
    """New names for the folders of `projects`, because a used home has given out its own."""
    names: dict[str, str] = {}
    for folder, project in projects.items():
        if (found := _IN_HOME.fullmatch(folder)) is None:
            continue
        store, slug = f"{found['home']}tmp", found["slug"]
        markers = (directory / store).glob(f"*/{MARKER}")
        here = {f"{store}/{m.parent.name}": _owner_in(head_of(m, _MARKER_SIZE)) for m in markers}
        if here.get(folder) == project:
            continue
        new = next((name for name in sorted(here) if here[name] == project), folder)
        taken = {*here, *projects, *names.values()}
        if new == folder and folder in here and not _holds_only(directory / folder, short_ids):
            new = next(name for n in count(1) if (name := f"{store}/{slug}-{n}") not in taken)
        if new != folder:
            names[folder] = new
    return names | {str(twin_of(old)): str(twin_of(new)) for old, new in names.items()}


def rewrite(adaptation: Adaptation, moved: Callable[[str], str]) -> None:
    """Make the markers and projects.json name each project's path on this machine."""
    view = adaptation.view
    marked = reversed(claims(view).items())  # so that a marker wins over the registry
    slugs = {owners[0]: os.path.basename(folder) for folder, owners in marked}
    for path in view.files(_MARKERS):
        if (old := as_path(_owner_in(view.read(path)))) and (new := moved(old)) != old:
            adaptation.write(path, os.fsencode(new))
            adaptation.note(path, f"{old} is now {new}")
    for path, document in list(_registries(view)):
        before = as_dict(document.get("projects"))
        after = {moved(p) if as_path(p) else p: slugs.get(p, slug) for p, slug in before.items()}
        if after != before:
            adaptation.write(path, json.dumps(document | {"projects": after}, indent=2).encode())
            adaptation.note(path, "lists the projects as they are on this machine")


def _holds_only(folder: Path, short_ids: Set[str]) -> bool:
    """If so, an earlier pull made the folder, and it can follow its project to a new path."""
    held = {short_id_in(file.name) for file in folder.glob("chats/session-*")}
    return bool(held) and held <= short_ids


def _owner_in(marker: bytes) -> str:
    text = os.fsdecode(marker).removeprefix("\ufeff").strip()
    return os.path.normpath(text) if text else ""


def _folder_of_marker(path: str) -> str:
    folder = os.path.dirname(path) or TOP
    found = _IN_HOME.fullmatch(folder)
    return f"{found['home']}tmp/{found['slug']}" if found else folder


def _registered(view: RunView) -> dict[str, str]:
    return {
        project: f"{path.removesuffix(_REGISTRY)}tmp/{slug}"
        for path, document in _registries(view)
        for project, slug in as_dict(document.get("projects")).items()
        if as_path(project) and as_text(slug)
    }


def _registries(view: RunView) -> Iterator[tuple[str, dict[str, Any]]]:
    for path in filter(view.has_file, (_REGISTRY, f"{HOME}/{_REGISTRY}")):
        with suppress(ValueError):  # Gemini CLI rebuilds a broken one from the markers.
            yield path, as_dict(view.json(path))
