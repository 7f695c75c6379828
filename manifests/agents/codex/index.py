"""Codex's `state_N.sqlite`, whose `threads` table holds the absolute path of each rollout."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from manifests.agents.codex.detect import INDEX
from manifests.agents.codex.rollout import Name
from manifests.agents.kit.json_values import as_count, as_path, as_text
from manifests.agents.kit.transcripts import parse_entry
from manifests.base.text import count
from manifests.contract.adaptation import Adaptation
from manifests.contract.view import RunView
from manifests.sqlite.health import column_names

NAMES = "session_index.jsonl"
_ANY_INDEX = f"(?:[^/]+/)?{INDEX}"
_OPTIONAL_COLUMNS = ("cwd", "updated_at", "archived", "source", "model_provider", "name", "preview")


class Row(NamedTuple):
    rollout_path: str
    cwd: str
    updated: int  # seconds; 0 if not known
    is_set_aside: bool  # archived or a sub-agent's
    model_provider: str
    name: str  # given by the user
    preview: str  # the first prompt


def is_index(path: str) -> bool:
    return re.fullmatch(_ANY_INDEX, path) is not None


def index_in(view: RunView, folder: str = "") -> str | None:
    """The highest-numbered index, since an upgrade leaves the old one. `folder` ends in a slash."""
    return max(view.files(re.escape(folder) + INDEX), key=lambda p: (len(p), p), default=None)


def all_indexes(view: RunView) -> list[str]:
    """One for each folder that has any: a setting can move the databases to a subfolder."""
    folders = {folder_of(path) for path in view.files(_ANY_INDEX)}
    return [index for folder in sorted(folders) if (index := index_in(view, folder))]


def last_used_index(view: RunView) -> str | None:
    """The setting may be in the environment, so the files can only show which was used last."""

    def last_use(index: str) -> int:
        return max((row.updated for row in (read_rows(view, index) or {}).values()), default=0)

    indexes = all_indexes(view)
    return max(indexes, key=last_use) if len(indexes) > 1 else next(iter(indexes), None)


def folder_of(path: str) -> str:
    return path[: path.rfind("/") + 1]


def read_rows(view: RunView, index: str | None) -> dict[str, Row] | None:
    """None for an index that is absent or damaged, or has an unknown schema."""
    database = view.database(index) if index else None
    columns = column_names(database, "threads") if database else set()
    if database is None or not columns >= {"id", "rollout_path"}:
        return None
    optional = ", ".join(name if name in columns else "NULL" for name in _OPTIONAL_COLUMNS)
    return {
        thread: Row(
            as_path(path),
            as_path(cwd),
            as_count(updated),
            bool(archived) or "subagent" in as_text(source),
            *map(as_text, texts),
        )
        for thread, path, cwd, updated, archived, source, *texts in database.execute(
            f"SELECT id, rollout_path, {optional} FROM threads"
        )
        if as_text(thread)
    }


def names_in(lines: Iterable[bytes]) -> dict[str, str]:
    """The names that users gave to threads, from the lines of NAMES. The last one counts."""
    entries = filter(None, map(parse_entry, lines))
    return {as_text(entry.get("id")): as_text(entry.get("thread_name")) for entry in entries}


def rollout_of(row: Row, paths: Collection[str]) -> str | None:
    """Of a thread's files, the one that its row names. Any other segment has other turns."""
    if exact := next((path for path in paths if row.rollout_path.endswith(f"/{path}")), None):
        return exact
    wanted = Name.of(row.rollout_path)
    return next((path for path in paths if Name.of(path).segment == wanted.segment), None)


def repoint(
    adaptation: Adaptation,
    index: str,
    located: Mapping[str, list[str]],
    move_project: Callable[[str], str] | None = None,
) -> None:
    """Rewrite the index's paths, or Codex would fail to resume or append to the old home."""
    view, to = adaptation.view, adaptation.to
    paths, cwds = [], []
    for thread, row in (read_rows(view, index) or {}).items():
        rollout = rollout_of(row, located.get(thread, ()))
        path = as_recorded(view, rollout, row) if rollout else to.move(row.rollout_path)
        if path != row.rollout_path:
            paths.append((path, thread))
        if row.cwd and (cwd := (move_project or to.asked)(row.cwd)) != row.cwd:
            cwds.append((cwd, thread))
    if not (paths or cwds):
        return
    with adaptation.database(index) as database:
        for column, rows in (("rollout_path", paths), ("cwd", cwds)):
            if rows:
                database.executemany(f"UPDATE threads SET {column} = ? WHERE id = ?", rows)
                adaptation.note(index, f"{column} of {count(len(rows), 'thread')} rewritten")


def as_recorded(view: RunView, rollout: str, row: Row) -> str:
    """Codex may compress a rollout and leave the name without .zst in its row."""
    path = str(view.location(rollout))
    return path if row.rollout_path.endswith(".zst") else path.removesuffix(".zst")
