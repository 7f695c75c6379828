"""Move the project paths that opencode records: in its rows, and in its snapshots for undo."""

import hashlib
import json
import os
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import suppress

from manifests.agents.kit.json_values import as_path
from manifests.base.text import count
from manifests.contract.adaptation import Adaptation
from manifests.contract.agent import Destination
from manifests.model.manifest import Header
from manifests.sqlite.health import column_names
from manifests.system.machine import PathMap, relative_to

_COLUMNS = (
    ("session", "directory"),
    ("session_v2", "directory"),
    ("project", "worktree"),
    ("project", "sandboxes"),  # a JSON list
    ("project_directory", "directory"),
    ("worktree", "directory"),
    ("workspace", "directory"),
)
_SNAPSHOT = r"(snapshot/[^/]+/)([0-9a-f]{40})(/.*)?"
_SNAPSHOT_SETTINGS = r"snapshot/[^/]+/[^/]+/(?:config|objects/info/alternates)"
_PATH_IN_SETTINGS = re.compile(r'^(\s*worktree = )?(/[^\n"\\]*)$', re.MULTILINE)


def project_folders(database: sqlite3.Connection) -> dict[str, str]:
    if not column_names(database, "project") >= {"id", "worktree"}:
        return {}
    rows = database.execute("SELECT id, worktree FROM project")
    return {f"project:{name}": folder for name, folder in rows if as_path(folder) not in ("", "/")}


def moved(path: str, header: Header, to: Destination) -> str:
    origin, guess = PathMap.of(header.moved)(path), to.move(path)
    if relative_to(origin, header.directory) is not None:  # a worktree that opencode made
        return guess
    if place := to.as_before(path, origin):
        return place
    is_mapped = to.asked.covers(path) or to.asked.covers(origin)
    # Guess a path under the new home only if the project is not at its recorded path.
    return guess if is_mapped or (not os.path.isdir(origin) and os.path.isdir(guess)) else origin


def snapshot_renaming(header: Header, to: Destination) -> Callable[[str], str]:
    """A snapshot's folder is named after the hash of its worktree's path."""
    moves = {_hashed(old): _hashed(moved(old, header, to)) for old in header.workdirs.values()}
    names: dict[str, str] = {}
    for old, new in moves.items():
        if new not in moves and new not in names.values():  # two snapshots cannot be merged
            names[old] = new

    def rename(path: str) -> str:
        found = re.fullmatch(_SNAPSHOT, path, re.DOTALL)
        return f"{found[1]}{names.get(found[2], found[2])}{found[3] or ''}" if found else path

    return rename


def _hashed(path: str) -> str:
    return hashlib.sha1(os.fsencode(path), usedforsecurity=False).hexdigest()


def repoint(adaptation: Adaptation, path: str) -> None:
    """Without this, opencode fails on a moved project, or runs its tools in the old one."""
    view = adaptation.view

    def move(recorded: str) -> str:
        return moved(recorded, adaptation.header, adaptation.to) if as_path(recorded) else recorded

    if (database := view.database(path)) and (updates := list(_updates(database, move))):
        with adaptation.database(path) as database:
            # REPLACE would delete a project's row, and with it all its sessions.
            rows = sum(database.execute(update, values).rowcount for update, *values in updates)
        adaptation.note(path, f"project paths in {count(rows, 'row')} rewritten")
    rewritten = 0
    for file in view.files(_SNAPSHOT_SETTINGS):
        old = os.fsdecode(view.read(file))
        new = _PATH_IN_SETTINGS.sub(lambda found: (found[1] or "") + move(found[2]), old)
        if new != old:
            adaptation.write(file, os.fsencode(new))
            rewritten += 1
    if rewritten:
        adaptation.note("snapshot", f"project paths in {count(rewritten, 'file')} rewritten")


def _updates(
    database: sqlite3.Connection, move: Callable[[str], str]
) -> Iterator[tuple[str, str, int]]:
    """By rowid, so that a path which is both an old and a new one is moved only once."""
    for table, column in (each for each in _COLUMNS if each[1] in column_names(database, each[0])):
        query = f"SELECT rowid, {column} FROM {table} WHERE typeof({column}) = 'text'"
        for rowid, old in database.execute(query):
            new = _moved_list(old, move) if column == "sandboxes" else move(old)
            if new != old:
                yield f"UPDATE OR IGNORE {table} SET {column} = ? WHERE rowid = ?", new, rowid


def _moved_list(stored: str, move: Callable[[str], str]) -> str:
    with suppress(ValueError):
        if isinstance(old := json.loads(stored), list) and (new := list(map(move, old))) != old:
            return json.dumps(new)
    return stored
