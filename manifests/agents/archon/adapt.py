"""Adapt a pulled Archon home to this machine: rows, links, worktrees and provider folders."""

import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from manifests.agents.archon import worktrees
from manifests.agents.archon.detect import DATABASE
from manifests.agents.archon.rows import PREFIX, Rows
from manifests.agents.archon.stores import CODEX_HOME, transcripts_in
from manifests.agents.claude_code import expiry as claude_expiry
from manifests.agents.codex import index as codex_index
from manifests.agents.codex.detect import INDEX as CODEX_INDEX
from manifests.agents.codex.provider import CODEX
from manifests.agents.kit.json_values import as_path
from manifests.base.text import count
from manifests.contract.adaptation import Adaptation, Adapted
from manifests.contract.agent import Destination
from manifests.model.manifest import Header
from manifests.sqlite.health import column_names
from manifests.system.machine import PathMap, relative_to

Move = Callable[[str], str]

_CHECKOUTS = r"(?:workspaces|worktrees)/.+"


class _Field(NamedTuple):
    """A column that holds a path, or a key in a column of JSON that does."""

    table: str
    column: str
    key: str = ""

    @property
    def value(self) -> str:
        if not self.key:
            return self.column
        extracted = f"json_extract({self.column}, '$.{self.key}')"
        return f"CASE WHEN json_valid({self.column}) THEN {extracted} END"

    @property
    def update(self) -> str:
        new = f"json_set({self.column}, '$.{self.key}', ?)" if self.key else "?"
        return f"UPDATE {PREFIX}{self.table} SET {self.column} = {new} WHERE rowid = ?"


_FIELDS = (
    _Field("workflow_runs", "working_path"),
    _Field("workflow_runs", "output_root"),
    _Field("workflow_runs", "metadata", "workflow_source.root"),
    _Field("workflow_runs", "metadata", "workflow_source.origin"),
    _Field("workflow_events", "data", "node_output_spill_path"),
    _Field("codebases", "default_cwd"),
    _Field("conversations", "cwd"),
    _Field("isolation_environments", "working_path"),
)


def moved(recorded: str, header: Header, to: Destination) -> str:
    """Where a path of the pushing machine is on this one."""
    origin = PathMap.of(header.moved)(recorded)
    for path in (recorded, origin):
        if (below := relative_to(path, header.directory)) is not None:
            return str(to.directory / below)
    if to.asked.covers(recorded) or to.asked.covers(origin):
        return to.move(recorded)
    guess = to.move(recorded)
    # The finding about a missing repository shows the guessed path, so --map may name that too.
    if to.asked.covers(guess):
        return to.asked(guess)
    if place := to.as_before(recorded, origin):
        return place
    return origin if os.path.exists(origin) and not os.path.exists(guess) else guess


def adapt_home(adaptation: Adaptation) -> None:
    if (rows := Rows.of(adaptation.view)) is None:
        return

    @cache
    def move(path: str) -> str:
        if rows.home_of(os.path.normpath(path)) is None:
            return moved(path, adaptation.header, adaptation.to)
        return str(adaptation.to.directory / (rows.inside(path) or ""))

    _rewrite_rows(adaptation, rows, move)
    _repoint_sources(adaptation, move)
    _repoint_worktrees(adaptation, move)
    _repoint_codex_homes(adaptation)
    claude_expiry.renew(adaptation, adaptation.view.files("claude://.+"))


def _rewrite_rows(adaptation: Adaptation, rows: Rows, move: Move) -> None:
    changes = {field: list(_changes(rows, field, move)) for field in _FIELDS}
    dead = [run for run in rows.unfinished if run.status == "running"]
    if not dead and not any(changes.values()):
        return
    with adaptation.database(DATABASE) as database:
        for field, changed in changes.items():
            if changed:
                database.executemany(field.update, changed)
                name = ".".join(filter(None, field))
                adaptation.note(DATABASE, f"{name} rewritten in {count(len(changed), 'row')}")
        for run in dead:
            update = f"UPDATE {PREFIX}workflow_runs SET status = 'failed' WHERE id = ?"
            database.execute(update, (run.id,))
            adaptation.note(DATABASE, f"run {run.id} was running and is now failed")


def _changes(rows: Rows, field: _Field, move: Move) -> Iterator[tuple[str, int]]:
    if field.column in column_names(rows.database, PREFIX + field.table):
        query = f"SELECT rowid, {field.value} FROM {PREFIX}{field.table}"
        for row, value in rows.database.execute(query):
            if (old := as_path(value)) and move(old) != old:
                yield move(old), row


def _repoint_sources(adaptation: Adaptation, move: Move) -> None:
    for path, entry in list(adaptation.view.entries.items()):
        parts, old = path.split("/"), as_path(entry.target)
        is_source = len(parts) == 4 and (parts[0], parts[3]) == ("workspaces", "source")
        if is_source and old and move(old) != old:
            adaptation.relink(path, move(old))
            adaptation.note(path, f"{old} is now {move(old)}")


def _repoint_worktrees(adaptation: Adaptation, move: Move) -> None:
    view = adaptation.view

    def repoint(path: str, prefix: bytes, follow: Move) -> None:
        old = as_path(worktrees.linked_path(view.head(path, worktrees.LONGEST_LINK), prefix))
        if old and (new := follow(old)) != old:
            adaptation.write(path, prefix + os.fsencode(new) + b"\n")
            adaptation.note(path, f"{old} is now {new}")

    def move_with_repository(admin: str) -> str:
        repository = worktrees.repository_of(admin)
        return move(repository) + admin[len(repository) :]

    # A repository that Archon cloned is inside the home, so its links to worktrees move too.
    for path in view.files(rf"{_CHECKOUTS}/\.git/worktrees/[^/]+/gitdir"):
        repoint(path, b"", move)
    for path in view.files(rf"{_CHECKOUTS}/\.git"):
        if "/workflow-source/" not in path:
            repoint(path, worktrees.GITDIR, move_with_repository)
            name = path.removesuffix("/.git")
            adaptation.afterwards.append(partial(_repair, str(view.directory / name), name))


def _repair(worktree: str, name: str) -> list[Adapted]:
    file = worktrees.repair(worktree, name)
    return [Adapted(path=file, change=f"now points to {worktree}")] if file else []


def _repoint_codex_homes(adaptation: Adaptation) -> None:
    view = adaptation.view
    rollouts = transcripts_in(view)
    for index in view.files(rf"workspaces/.+{CODEX_HOME}{CODEX_INDEX}"):
        home = index.rpartition("/")[0] + "/"
        located = {
            session: [path]
            for (provider, session), path in rollouts.items()
            if provider == CODEX.name and path.startswith(home)
        }
        codex_index.repoint(adaptation, index, located)
