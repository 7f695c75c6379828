"""Codex's `state_N.sqlite`, whose `threads` table holds the absolute path of each rollout."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from manifests.agents.codex.detect import INDEX
from manifests.agents.kit.json_values import as_count, as_path, as_text
from manifests.base.text import count
from manifests.contract.adaptation import Adaptation
from manifests.contract.view import RunView
from manifests.sqlite.health import column_names


class Thread(NamedTuple):
    rollout_path: str
    cwd: str
    updated: int  # seconds; 0 if not known
    is_archived: bool


def index_in(view: RunView, home: str = "") -> str | None:
    """The highest-numbered index, since an upgrade leaves the old one. `home` ends in a slash."""
    return max(view.files(re.escape(home) + INDEX), key=lambda p: (len(p), p), default=None)


def read_threads(view: RunView, index: str) -> dict[str, Thread] | None:
    """None for an index that is damaged, or has an unknown schema."""
    database = view.database(index)
    columns = column_names(database, "threads") if database else set()
    if database is None or not columns >= {"id", "rollout_path"}:
        return None
    optional = ", ".join(c if c in columns else "NULL" for c in ("cwd", "updated_at", "archived"))
    return {
        as_text(thread): Thread(as_path(path), as_path(cwd), as_count(updated), bool(archived))
        for thread, path, cwd, updated, archived in database.execute(
            f"SELECT id, rollout_path, {optional} FROM threads"
        )
        if as_text(thread)
    }


def rollout_of(thread: Thread, paths: list[str]) -> str:
    """Of a session's files, the one that its row in the index points to."""
    return next((path for path in paths if thread.rollout_path.endswith(f"/{path}")), paths[0])


def repoint(adaptation: Adaptation, index: str, located: Mapping[str, list[str]]) -> None:
    """Rewrite the index's paths, or Codex would fail to resume or append to the old home."""
    view, to = adaptation.view, adaptation.to
    paths, cwds = [], []
    for session, thread in (read_threads(view, index) or {}).items():
        path = to.move(thread.rollout_path)
        if session in located:
            path = uncompressed(str(view.location(rollout_of(thread, located[session]))), thread)
        if path != thread.rollout_path:
            paths.append((path, session))
        if to.asked(thread.cwd) != thread.cwd:
            cwds.append((to.asked(thread.cwd), session))
    if not (paths or cwds):
        return
    with adaptation.database(index) as database:
        for column, rows in (("rollout_path", paths), ("cwd", cwds)):
            if rows:
                database.executemany(f"UPDATE threads SET {column} = ? WHERE id = ?", rows)
                adaptation.note(index, f"{column} of {count(len(rows), 'thread')} rewritten")


def uncompressed(path: str, thread: Thread) -> str:
    """Codex may compress a rollout and leave the name without .zst in its row."""
    return path if thread.rollout_path.endswith(".zst") else path.removesuffix(".zst")
