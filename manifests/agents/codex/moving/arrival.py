"""Carry out a plan. What the session needs comes first, then its last rollout, then its row."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from manifests.agents.codex.databases import HISTORY, Position
from manifests.agents.codex.index import NAMES
from manifests.agents.codex.moving import rows
from manifests.agents.codex.moving.extract import ATTACHMENTS, attachments_in, name_entry, name_of
from manifests.agents.codex.moving.plan import Piece, Plan, Renaming
from manifests.agents.codex.moving.settings import Ending
from manifests.agents.codex.moving.survey import Survey
from manifests.agents.kit.json_values import as_count, as_text
from manifests.agents.kit.session_files import add_files, blocks_of, listed
from manifests.sqlite.rows import Row, Table
from manifests.system.disk import flush, flush_path, make_folders, open_private

# Not a pin, section, project, account or parent, which would tie the thread to others here.
_CARRIED_COLUMNS = (
    *("title", "name", "preview", "first_user_message", "tokens_used", "has_user_event"),
    *("git_sha", "git_branch", "git_origin_url", "model", "reasoning_effort", "memory_mode"),
    *("agent_nickname", "agent_role", "agent_path", "sandbox_policy", "approval_mode"),
)
_LATEST_TIME = 2**35  # in seconds. Codex cannot list any thread if one's time is out of range.


class Head(NamedTuple):
    """The rollout that Codex will open for a thread."""

    piece: Piece
    ending: Ending


class Arriving:
    def __init__(self, plan: Plan, there: Survey, here: Survey, project: Path) -> None:
        self.plan, self._there, self._here, self._project = plan, there, here, project
        self._home = here.home.path
        threads = {piece.source.name.thread for piece in plan.own}
        self.heads = {head.piece.name.thread: head for head in map(self._head, sorted(threads))}
        self._state = self._read(there.index, (rows.THREADS, *rows.BESIDE_THREADS), threads)
        self.goals = self._read(there.databases / rows.GOALS, rows.GOAL_TABLES, threads)
        self._rows = {row["id"]: row for row in self._state.pop(rows.THREADS, ())}

    def _head(self, thread: str) -> Head:
        pieces = [piece for piece in self.plan.own if piece.source.name.thread == thread]
        sent, local = self._there.head(thread), self._here.head(self.plan.renaming.id(thread))
        heads = (p for p in pieces if p.source == sent or (local and p.here == local))
        piece = next(heads, pieces[0])  # the later segment, so that no revert is undone
        earlier = self._there.lines_of_bases(piece.source)
        return Head(piece, Ending.of(chain(earlier, piece.lines())))

    def _read(self, file: Path | None, tables: Iterable[Table], owners: set[str]) -> rows.Rows:
        return _renamed(rows.read_rows(file, tables, owners), self.plan.renaming)

    def is_due(self) -> bool:
        """Also true of a copy that is the same, if a kill kept an import from finishing."""
        if self.plan.outcome != "unchanged":
            return self.plan.outcome != "older"
        head = self._here.head(self.plan.session)
        if (
            head
            and not head.is_archived
            and any(p.here and p.here.is_archived for p in self.plan.own)
        ):
            return True
        threads = {thread for thread, each in self.heads.items() if each.ending.header}
        threads.add(self.plan.session)
        if not threads <= self._here.rows.keys():
            return self._here.index is not None
        return any(map(self._has_stale_row, threads))

    def _has_stale_row(self, thread: str) -> bool:
        row, head = self._here.rows[thread], self._here.head(thread)
        recorded = _plain(Path(as_text(row.rollout_path) or "/none")).resolve()
        if head and recorded != _plain(Path(head.path)).resolve():
            return True
        carried = as_count(self._rows.get(thread, {}).get("updated_at"))
        is_behind = as_count(row.updated_at) < carried < _LATEST_TIME
        return is_behind or head != self.heads[thread].piece.here

    def write(self) -> None:
        here, pieces = self._here, [*self.plan.bases, *self.plan.own]
        rows.write_rows(here.index, self._write_state, keep=False)  # fail before any change
        for piece in pieces:
            if piece.is_written and piece.overlap and piece.overlap.has_more_here:
                self._forget_history(piece)
        self._copy_history([piece for piece in pieces if piece.here is None])
        rows.write_rows(here.databases / rows.GOALS, self._write_goals)
        self._write_files()
        self._copy_history([piece for piece in pieces if piece.here and piece.is_written])
        self._write_name()
        rows.write_rows(here.index, self._write_state)

    def _write_files(self) -> None:
        """Earlier segments wait on the shelf, or a kill would leave the thread rewound."""
        last = self.heads[self.plan.session].piece
        is_new = self.plan.outcome in ("added", "forked")
        files: list[tuple[Path, Iterable[bytes]]] = list(self._attachments())
        files += ((p.path_in(self._home, on_shelf=True), p.lines()) for p in self.plan.bases)
        places = []
        for piece in _in_writing_order(self.plan, last):
            waits = is_new and piece is not last and piece.name.thread == self.plan.session
            place = piece.path_in(self._home, on_shelf=waits)
            place = Path(piece.here.path) if piece.here else place
            head = self.heads[piece.name.thread]
            ending = head.ending.moving_entry(piece.name.thread, self._project)
            ending = ending if head.piece is piece and head.ending.header else []
            if piece.is_written or ending:
                files.append((_plain(place), chain(piece.lines(), ending)))
            places.append((piece, place, bool(piece.is_written or ending)))
        add_files(files)
        for piece, place, was_written in reversed(places):
            if was_written and place != _plain(place):
                place.unlink()
            now = _plain(place) if was_written else place
            if now.parent != (final := self._final(piece)).parent:
                make_folders(final.parent)
                now.rename(final.with_name(now.name))
                flush_path(final.parent)

    def _final(self, piece: Piece) -> Path:
        """A session is imported to be resumed, so it leaves the archive."""
        usual = piece.path_in(self._home, on_shelf=False)
        if piece.here is None:
            return usual
        now = _plain(Path(piece.here.path))
        return usual.with_name(now.name) if piece.here.is_archived else now

    def _attachments(self) -> Iterator[tuple[Path, Iterable[bytes]]]:
        """A folder with a file that the session does not have belongs to another, and is left."""
        for folder in listed(self._there.home.path / ATTACHMENTS):
            sent = {e.name: Path(e) for e in attachments_in(self._there.home.path, folder.name)}
            present = {entry.name for entry in attachments_in(self._home, folder.name)}
            target = self._home / ATTACHMENTS / folder.name
            if not target.is_symlink() and all(n in sent or n[0] == "." for n in present):
                yield from ((target / n, blocks_of(sent[n])) for n in sorted(sent.keys() - present))

    def _forget_history(self, piece: Piece) -> None:
        """Codex reads the rollout anew, and would otherwise go on from a wrong offset."""
        none: rows.Rows = {table: [] for table in rows.HISTORY_TABLES}
        write = partial(rows.Writer.replace, rows=none, owners=[piece.name.key])
        rows.write_rows(self._here.databases / HISTORY, write)

    def _copy_history(self, pieces: list[Piece]) -> None:
        """What the screen shows. Codex fills that in only for the rollout that it writes to."""
        for piece in pieces:
            sent = self._there.databases / HISTORY
            history = rows.read_rows(sent, rows.HISTORY_TABLES, [piece.source.name.key])
            if not any(_is_in(piece, rows.position_in(r)) for r in history.get(rows.POSITIONS, ())):
                if piece.here:
                    continue
                history = {}
            history = {table: history.get(table, []) for table in rows.HISTORY_TABLES}
            renamed = _renamed(history, piece.renaming)
            write = partial(rows.Writer.replace, rows=renamed, owners=[piece.name.key])
            rows.write_rows(self._here.databases / HISTORY, write)

    def _write_goals(self, writer: rows.Writer) -> None:
        old, new = (f"{home}/{ATTACHMENTS}/" for home in (self._there.home.origin, self._home))
        goals = [
            row | {"objective": as_text(row.get("objective")).replace(old, new)}
            for row in self.goals.get(rows.THREAD_GOALS, ())
        ]
        writer.replace(self.goals | {rows.THREAD_GOALS: goals}, {g["thread_id"] for g in goals})

    def _write_name(self) -> None:
        """This file keeps the name when Codex has yet to build its index, or builds it again."""
        source = self.heads[self.plan.session].piece.source
        name = name_of(self._there, source.name.thread)
        if not name or name == name_of(self._here, self.plan.session):
            return
        entry = name_entry(self.plan.session, name, datetime.now(UTC).isoformat())
        flags = os.O_RDWR | os.O_APPEND
        with open(open_private((self._home / NAMES).resolve(), flags), "a+b") as file:
            size = file.seek(0, os.SEEK_END)
            is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + entry if is_torn else entry)
            file.flush()
            flush(file.fileno())

    def _write_state(self, writer: rows.Writer) -> None:
        for thread, head in self.heads.items():
            if head.ending.header:
                writer.put_thread(self._row(thread, head))
        edges = [
            row
            for row in self._state.get(rows.EDGES, ())
            if row.get("parent_thread_id") in self.heads
        ]
        writer.replace(self._state | {rows.EDGES: edges}, self.heads)

    def _row(self, thread: str, head: Head) -> Row:
        """Made from the rollout as Codex would, so a session that had no row gets one too."""
        carried, ending, header = self._rows.get(thread, {}), head.ending, head.ending.header
        source = header.get("source", "cli")
        row: Row = {
            **dict.fromkeys(("title", "preview", "first_user_message"), ending.prompt[:1000]),
            "has_user_event": int(bool(ending.prompt)),
            "sandbox_policy": json.dumps(ending.current.get("permission_profile") or "read-only"),
            "approval_mode": as_text(ending.current.get("approval_policy")) or "on-request",
            **{name: carried[name] for name in _CARRIED_COLUMNS if carried.get(name) is not None},
            **{name: as_text(header.get(name)) or None for name in ("originator", "thread_source")},
            "id": thread,
            "rollout_path": str(self._final(head.piece)),
            "cwd": str(self._project),
            "source": as_text(source) or json.dumps(source, separators=(",", ":")),
            "model_provider": ending.provider,
            "cli_version": as_text(header.get("cli_version")),
            "history_mode": as_text(header.get("history_mode")) or "legacy",
            "archived": 0,
            "archived_at": None,
        }
        for name, time in (
            ("created_at", header.get("timestamp") or ending.time),
            ("updated_at", ending.time),
            ("recency_at", ending.time),
        ):
            ms = as_count(carried.get(f"{name}_ms")) or as_count(carried.get(name)) * 1000
            ms = ms if 0 < ms < _LATEST_TIME * 1000 else _milliseconds(as_text(time))
            row |= {name: ms // 1000, f"{name}_ms": ms}
        return row


def _in_writing_order(plan: Plan, last: Piece) -> list[Piece]:
    """The sub-agents and then the session, each from its oldest segment on.

    A sub-agent precedes its own sub-agents, or a repeated import would take those for strangers.
    """
    family = list(dict.fromkeys(piece.name.thread for piece in plan.own))

    def place(piece: Piece) -> tuple[bool, bool, int, str]:
        thread = piece.name.thread
        return piece is last, thread == plan.session, family.index(thread), piece.name.segment

    return sorted(plan.own, key=place)


def _milliseconds(time: str) -> int:
    with suppress(ValueError, OverflowError):
        if 0 < (seconds := datetime.fromisoformat(time).timestamp()) < _LATEST_TIME:
            return int(seconds * 1000)
    return int(datetime.now(UTC).timestamp() * 1000)


def _plain(path: Path) -> Path:
    """Codex's rows name a rollout without .zst, and it reads the plain file if there are both."""
    return path.with_name(path.name.removesuffix(".zst"))


def _renamed(tables: rows.Rows, renaming: Renaming) -> rows.Rows:
    return {
        table: [{name: renaming.value(value) for name, value in row.items()} for row in each]
        for table, each in tables.items()
    }


def _is_in(piece: Piece, position: Position) -> bool:
    """Whether a line ends at that offset, with the ordinal before."""
    before = b""
    offset = 0
    for line in piece.source.lines():
        if (offset := offset + len(line)) > position.offset:
            return offset - len(line) == position.offset and _precedes(before, position)
        before = line
    return offset == position.offset and _precedes(before, position)


def _precedes(line: bytes, position: Position) -> bool:
    return Ending.of([line]).ordinal == position.ordinal - 1
