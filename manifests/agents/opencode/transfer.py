"""One opencode session: its rows and its sub-agents', its attachments, and its tools' output."""

from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from manifests.agents.kit.installed import installed_version
from manifests.agents.kit.json_values import as_dict, as_path, as_text, dicts_in
from manifests.agents.kit.session_files import copy_out, strings_in
from manifests.agents.kit.session_rows import (
    explained,
    family_of,
    no_such_session,
    read_if_there,
    versions_of,
)
from manifests.agents.kit.sessions import top_sessions
from manifests.agents.opencode import detect, schema
from manifests.agents.opencode.moving import layouts
from manifests.agents.opencode.moving.layouts import LAYOUTS
from manifests.agents.opencode.moving.merge import Merge
from manifests.agents.opencode.moving.projects import project_at
from manifests.agents.opencode.rules import command_for
from manifests.agents.opencode.schema import ONE, TWO, Line
from manifests.base.errors import NotResumableError
from manifests.contract.transfer import Arrival, Home, Merged, SessionTransfer
from manifests.sqlite.health import connect_immutable, table_names
from manifests.sqlite.live import read_consistently
from manifests.sqlite.rows import (
    Database,
    Table,
    copy_rows,
    copy_table,
    insert,
    new_database,
    plain_schema,
    rows_of,
    rows_with,
)

_MIGRATION_TABLES = ("migration", "__drizzle_migrations")
_PROJECTS = Table("project", "id")
_PROJECT_COLUMNS = ("id", "worktree", "vcs", "time_created", "time_updated")  # not its commands
_SAID = ("text", "summary", "command", "output", "prompt", "input", "error", "content")


class OpencodeTransfer(SessionTransfer):
    def versions(self, home: Home) -> dict[str, str]:
        file = detect.database_in(home.path)
        return read_if_there(file, lambda database: versions_of(_version_rows(database))) or {}

    def search(self, home: Home, text: str) -> set[str]:
        def read(database: Database) -> set[str]:
            found, folded, parents = set(), text.casefold(), dict[str, str | None]()
            tables = table_names(database)
            for table in {"part", "session_message", "session_part"}.intersection(tables):
                for session, data in rows_with(database, table, "data", text):
                    if session not in found and any(folded in s.casefold() for s in _said_in(data)):
                        found.add(session)
            for line in schema.lines_in(tables):
                parents |= dict(database.execute(f"SELECT id, parent_id FROM {line.sessions}"))
            tops = top_sessions(parents)
            return {tops[session] for session in found if session in tops}

        return read_if_there(detect.database_in(home.path), read) or set()

    def extract(self, home: Home, session: str, into: Path) -> None:
        file = detect.database_in(home.path)

        def copy(source: Database) -> set[str]:
            if not (lines := layouts.latest_lines(source, session)):
                raise no_such_session(file, session)
            with new_database(into / detect.DATABASE, plain_schema(source)) as target:
                return _copy_session(source, target, lines, session)

        with explained(file):
            named = read_consistently(file, copy)
        for name in named:
            is_plain = (home.path / name).resolve() == home.path.resolve() / name
            with suppress(FileNotFoundError):  # opencode deletes them after a week
                if is_plain and (home.path / name).is_file():
                    copy_out(home.path / name, into / name)

    def home_for(self, project: Path) -> Path:
        return detect.home()

    def merge(self, incoming: Home, session: str, to: Arrival) -> Merged:
        source, file = incoming.path / detect.DATABASE, detect.database_in(to.home)
        with explained(source), closing(connect_immutable(source)) as database:
            if not (lines := layouts.latest_lines(database, session)):
                raise no_such_session(source, session)
            line = _line_for(file, lines)
            project = project_at(to.project, line)
            merge = Merge(database, line, session, (source, file), project)
            plan = merge.run(file, dry_run=to.dry_run)
            permissions, notes = merge.permissions(), list(plan.notes)
            notes += merge.left_out() if plan.writes else ()
        stays_in = None
        if plan.moves:
            notes.append("the project of the copy here is missing, so the import gives it this one")
        if plan.writes and permissions:
            notes.append("the session's permissions were left out, so this machine's apply")
        elif plan.here and not plan.writes and plan.here["directory"] != str(project.directory):
            stays_in = as_path(plan.here["directory"])
        resume = command_for(file, plan.session, stays_in or str(to.project), is_two=line is TWO)
        return Merged(
            plan.outcome, plan.session, resume, tuple(permissions), tuple(notes), stays_in=stays_in
        )


def _version_rows(database: Database) -> Iterator[tuple[Any, ...]]:
    """The counts come from indexes alone. A converted session has a row for each line."""
    tables = table_names(database)
    counter = "(SELECT seq FROM event_sequence WHERE aggregate_id = s.id)"
    for line in schema.lines_in(tables):
        history = (table.name for table in LAYOUTS[line].history if table.name in tables)
        signs = [f"(SELECT count(*) FROM {name} WHERE session_id = s.id)" for name in history]
        signs += [counter] * ("event_sequence" in tables)
        columns = ", ".join(["id, parent_id, time_updated, title, directory", *signs])
        yield from database.execute(f"SELECT {columns} FROM {line.sessions} s")


def _said_in(stored: object) -> Iterator[str]:
    data = as_dict(layouts.parsed(stored))
    for part in (data, *dicts_in(data.pop("content", None))):
        for fields in (part, as_dict(part.get("state"))):
            yield from strings_in([fields.get(name) for name in _SAID])


def _copy_session(source: Database, target: Database, lines: list[Line], session: str) -> set[str]:
    """Returns the files that the rows name."""
    owners: dict[Table, set[str]] = {}
    named, projects = set[str](), set[str]()
    for layout in (LAYOUTS[line] for line in lines):
        family = family_of(source, layout, session)
        named |= layouts.output_files(source, layout, family)
        projects |= {as_text(row["project_id"]) for row in rows_of(source, layout.sessions, family)}
        for table in (*layout.tables, *layouts.WAITING_WORK):
            owners.setdefault(table, set()).update(family)
        for table, hashes in layouts.shared_rows(source, family):
            owners.setdefault(table, set()).update(hashes)
    for table, names in owners.items():
        copy_rows(source, target, table, names, gaps=table.name == "session_message")
    for row in rows_of(source, _PROJECTS, projects):
        insert(
            target, "project", {name: row[name] for name in _PROJECT_COLUMNS} | {"sandboxes": "[]"}
        )
    for name in _MIGRATION_TABLES:
        copy_table(source, target, name)
    copy_rows(source, target, Table("kv", "key"), [schema.CONVERSION])
    return named


def _line_for(file: Path, offered: list[Line]) -> Line:
    """The line whose tables get the session: one that this machine's opencode will read."""
    installed = schema.release(installed_version("opencode") or "")

    def read_by_opencode(database: Database) -> list[Line]:
        present = schema.lines_in(table_names(database))
        if installed[:1] == [ONE.major] and ONE in present:
            return [ONE]
        # 2.x takes over the sessions of 1.x only once.
        return [TWO] if schema.is_converted(database) else present

    if (usable := read_if_there(file, read_by_opencode)) is None:
        # An earlier release cannot open the database that would be created.
        is_too_old = installed and file.parent == detect.home()
        usable = [n for n in offered if not is_too_old or installed >= schema.release(n.tested)]
    if (line := next((line for line in offered if line in usable), None)) is None:
        theirs = f"opencode {offered[0].major}.x"
        raise NotResumableError(
            f"the session is from {theirs}, and the opencode that uses {file} would not read it",
            "Start the same release of opencode once on both machines, then export it again.",
        )
    return line


TRANSFER = OpencodeTransfer()
