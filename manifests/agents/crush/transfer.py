"""One Crush session: its rows and its sub-agents' in `sessions`, `messages` and the file tables."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path

from manifests.agents.crush import machine, schema
from manifests.agents.crush.detect import (
    DATABASE,
    FOLDER,
    listed_projects,
    nearest_folder,
    project_of,
    remember_import,
)
from manifests.agents.crush.parts import parse_parts, parse_value
from manifests.agents.kit.json_values import as_count, as_dict, as_text
from manifests.agents.kit.session_files import fork_id, strings_in
from manifests.agents.kit.session_rows import (
    Layout,
    Plan,
    RowMerge,
    Step,
    explained,
    family_of,
    no_such_session,
    read_if_there,
    top_row,
    versions_of,
)
from manifests.agents.kit.sessions import top_sessions
from manifests.base.errors import NotResumableError
from manifests.base.text import as_fact, command
from manifests.contract.transfer import Arrival, Home, Merged, SessionTransfer
from manifests.sqlite.health import connect_immutable
from manifests.sqlite.live import read_consistently
from manifests.sqlite.rows import (
    Database,
    Row,
    Table,
    copy_rows,
    copy_table,
    new_database,
    plain_schema,
    rows_of,
    rows_with,
)
from manifests.system.machine import PathMap
from manifests.system.scratch import Scratch

_SESSIONS, _MESSAGES, _FILES = Table("sessions", "id"), Table("messages"), Table("files")
_READS = Table("read_files", key=("path",))
_LAYOUT = Layout(_SESSIONS, "parent_session_id", (_MESSAGES,), (_FILES, _READS), ("created_at", 1))
_IDS = ("id", "session_id", "parent_session_id", "summary_message_id")
# A streamed reply changes only its own row, so the newest message is part of the version.
_VERSIONS = """
    SELECT s.id, parent_session_id, s.updated_at, title, message_count, total, newest,
        (SELECT updated_at || ':' || quote(finished_at) FROM messages WHERE rowid = newest)
    FROM sessions s LEFT JOIN (
        SELECT session_id, count(*) AS total, max(rowid) AS newest FROM messages GROUP BY 1
    ) ON session_id = s.id ORDER BY s.rowid DESC
"""


class CrushTransfer(SessionTransfer):
    def versions(self, home: Home) -> dict[str, str]:
        return read_if_there(_file(home.path), lambda db: versions_of(db.execute(_VERSIONS))) or {}

    def search(self, home: Home, text: str) -> set[str]:
        def read(database: Database) -> set[str]:
            found, folded = set(), text.casefold()
            for session, parts in rows_with(database, "messages", "parts", text):
                if session not in found and any(folded in s.casefold() for s in _said_in(parts)):
                    found.add(session)
            tops = top_sessions(
                dict(database.execute("SELECT id, parent_session_id FROM sessions"))
            )
            return {tops[session] for session in found if session in tops}

        return read_if_there(_file(home.path), read) or set()

    def extract(self, home: Home, session: str, into: Path) -> None:
        file = _file(home.path)

        def copy(source: Database) -> None:
            if top_row(source, _LAYOUT, session) is None:
                raise no_such_session(file, session)
            family = family_of(source, _LAYOUT, session)
            with new_database(into / file.relative_to(home.path), plain_schema(source)) as target:
                copy_table(source, target, schema.VERSION_TABLE)
                for table in _LAYOUT.tables:
                    copy_rows(source, target, table, family, gaps=table is _MESSAGES)

        with explained(file):
            read_consistently(file, copy)

    def home_for(self, project: Path) -> Path:
        for name in (".crush.json", "crush.json"):
            with suppress(OSError, ValueError, RecursionError):
                options = as_dict(as_dict(json.loads((project / name).read_bytes())).get("options"))
                if configured := as_text(options.get("data_directory")):
                    return project / configured
        nearest = nearest_folder(project)
        return nearest if nearest.is_dir() else listed_projects().get(project, nearest)

    def merge(self, incoming: Home, session: str, to: Arrival) -> Merged:
        source = _file(incoming.path)
        file = to.home / FOLDER / DATABASE if to.home == to.project else _file(to.home)
        old = project_of((incoming.origin / source.relative_to(incoming.path)).parent)
        move = PathMap.of([(str(old), str(to.project))] if old else [])
        with explained(source), closing(connect_immutable(source)) as database:
            if (row := top_row(database, _LAYOUT, session)) is None:
                raise no_such_session(source, session)
            plan = _Merge(database, session, file, move).run(file, dry_run=to.dry_run)
        if file.parent.name == FOLDER and not to.dry_run:
            remember_import(file.parent)
        words, notes = ["crush"], list(plan.notes)
        if machine.is_older_than(machine.TAKES_SESSION_FLAG):
            title = as_text((plan.here or {}).get("title")) or _title(row, plan)
            notes.append(f'in Crush, press ctrl+s and choose "{as_fact(title, 100)}"')
        else:
            words.append(f"--session={plan.session}")
        if file.parent != to.project / FOLDER:
            words.append(f"--data-dir={file.parent}")
        resume = f"{command('cd', to.project)} && {command(*words)}"
        return Merged(plan.outcome, plan.session, resume, notes=tuple(notes))


class _Merge(RowMerge):
    def __init__(self, source: Database, session: str, file: Path, move: PathMap) -> None:
        super().__init__(source, _LAYOUT, session)
        self._file, self._move = file, move

    def step(self, table: Table, row: Row) -> Step:
        is_unfinished = row["role"] == "assistant" and row["finished_at"] is None
        # Times are whole seconds, but a reply only grows.
        progress = len(as_text(row["parts"])) if is_unfinished else None
        return Step.of((row["role"], row["parts"]), progress)

    def new_id(self, old: str, fork: int) -> str:
        """A sub-agent's id begins with that of the message which called it."""
        message, separator, call = old.partition("$$")
        return fork_id(message, fork) + separator + call

    def renamed(self, row: Row, names: Mapping[str, str]) -> Row:
        return row | {name: names.get(row[name], row[name]) for name in _IDS if name in row}

    def arriving(self, table: Table, row: Row, here: Row | None, plan: Plan) -> Row:
        if table is _SESSIONS and row["id"] == plan.session:
            return row | {"title": _title(row, plan)}
        has_path = table is _FILES and isinstance(row["path"], str)
        return row | {"path": self._move(row["path"])} if has_path else row

    def schema(self) -> list[str]:
        return schema.new_schema()

    def admit(self, database: Database, plan: Plan) -> None:
        applied, columns = schema.applied_migrations(database), schema.present_columns(database)
        findings = schema.check_schema(applied, columns, DATABASE)
        blocking = [found for found in findings if found.severity == "blocks"]
        if blocking or not schema.is_readable(columns):
            remedy = f"Run `{command('runsync', 'check', self._file.parent)}`."
            raise NotResumableError(f"Crush cannot use {self._file}", remedy, blocking)
        # One malformed row would keep Crush from listing any session.
        for row in rows_of(self.source, _SESSIONS, self.family):
            numbers = "message_count prompt_tokens completion_tokens updated_at created_at"
            is_sound = all(as_count(row[name]) == row[name] for name in numbers.split())
            if not (is_sound and isinstance(row["cost"], int | float)):
                raise NotResumableError("the session's row is malformed", "Export it again.")

    def prepare(self, database: Database, scratch: Scratch, *, is_new: bool) -> None:
        """Crush keeps its folder out of git in this way, but only once it has started."""
        if is_new and self._file.parent.name == FOLDER:
            (draft := scratch.new_file()).write_text("*\n")
            with suppress(FileExistsError):
                self._file.with_name(".gitignore").hardlink_to(draft)


def _file(home: Path) -> Path:
    """A home may be given as the project that holds it."""
    in_project = home / FOLDER / DATABASE
    return in_project if in_project.parent.is_dir() else home / DATABASE


def _title(row: Row, plan: Plan) -> str:
    """The picker shows only titles, so a fork needs one of its own."""
    return as_text(row["title"]) + " (imported)" * bool(plan.names)


def _said_in(stored: object) -> Iterator[str]:
    with suppress(ValueError):
        for kind, data in parse_parts(stored):
            names = ("text", "thinking", "content", "command", "output")
            yield from (as_text(data.get(name)) for name in names)
            if kind == "tool_call":
                with suppress(ValueError):
                    yield from strings_in(parse_value(data.get("input")))


TRANSFER = CrushTransfer()
