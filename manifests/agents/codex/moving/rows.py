"""A thread's rows in Codex's databases. A resume by id needs none, but the picker and screen do."""

import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from manifests.agents.codex.databases import Position
from manifests.agents.kit.json_values import as_count
from manifests.agents.kit.session_rows import explained
from manifests.sqlite.health import column_names, quoted, table_names, uri
from manifests.sqlite.live import read_consistently
from manifests.sqlite.rows import Row, Table, insert, new_database, rows_of

GOALS = "goals_1.sqlite"
THREADS = Table("threads", "id")
EDGES = Table("thread_spawn_edges", "child_thread_id")
THREAD_GOALS = Table("thread_goals", "thread_id")
POSITIONS = Table("thread_history_projection_state", "thread_id")
# Prompts that are queued are left out, because Codex would run them at both ends.
BESIDE_THREADS = (
    EDGES,
    Table("thread_attachments", "thread_id"),
    Table("thread_dynamic_tools", "thread_id"),
    Table("session_model_ids", "session_id"),
)
GOAL_TABLES = (THREAD_GOALS, Table("thread_goal_continuation_deferrals", "thread_id"))
# These name a rollout by its key. Deleting a position also deletes items, so it comes first.
HISTORY_TABLES = (
    POSITIONS,
    *(Table(f"thread_{name}", "thread_id") for name in ("turns", "items", "realtime_items")),
)
_LOCK_WAIT_SECONDS = 10

Rows = dict[Table, list[Row]]


def read_rows(file: Path | None, tables: Iterable[Table], owners: Collection[str]) -> Rows:
    """The tables that the database has, if there is one."""

    def read(database: sqlite3.Connection) -> Rows:
        return {table: list(rows_of(database, table, owners)) for table in _among(database, tables)}

    if file is None or not _exists(file):
        return {}
    with explained(file):
        return read_consistently(file.resolve(), read)


def position_in(row: Row) -> Position:
    offset, ordinal = row.get("next_rollout_byte_offset"), row.get("next_rollout_ordinal")
    return Position(as_count(offset), as_count(ordinal))


def _exists(file: Path) -> bool:
    return file.is_file() and file.stat().st_size > 0


def _among(database: sqlite3.Connection, tables: Iterable[Table]) -> list[Table]:
    names = table_names(database)
    return [t for t in tables if t.name in names and t.owner in column_names(database, t.name)]


def history_before(history: Rows, ends: Mapping[str, Position]) -> Rows:
    """The rows as they were when Codex had read each rollout in `ends` up to that place."""

    def cut(table: Table, row: Row) -> Row | None:
        if (end := ends.get(row["thread_id"])) is None:
            return row
        if table == POSITIONS:
            offset, ordinal = min(position_in(row), end)
            return row | {"next_rollout_byte_offset": offset, "next_rollout_ordinal": ordinal}
        ordinals = (row.get("rollout_ordinal"), row.get("updated_at_ordinal"))
        if max(map(as_count, ordinals)) >= end.ordinal:
            return None
        if as_count(row.get("rollout_end_ordinal")) >= end.ordinal:
            later = ("error_json", "completed_at", "duration_ms", "final_agent_item_id")
            unknown = dict.fromkeys((*later, "rollout_end_ordinal", "rollout_end_byte_offset"))
            return row | unknown | {"status": "inProgress"}
        return row

    return {
        table: [kept for row in rows if (kept := cut(table, row))]
        for table, rows in history.items()
    }


def save_rows(file: Path, rows: Rows) -> None:
    """Write bare tables, so that nothing of a stranger's schema is ever run."""
    filled = {table.name: each for table, each in rows.items() if each}
    if not filled:
        return
    schema = [f"CREATE TABLE {n} ({', '.join(map(quoted, r[0]))})" for n, r in filled.items()]
    with explained(file), new_database(file, schema) as database:
        for table, each in filled.items():
            for row in each:
                insert(database, table, row)


class Writer:
    """Writes untrusted rows in the tables and columns that this machine's Codex has."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._types = {
            table: {
                name: kind.upper()
                for _, name, kind, *_ in database.execute(f"PRAGMA table_info({quoted(table)})")
            }
            for table in table_names(database)
        }

    def replace(self, rows: Rows, owners: Collection[str]) -> None:
        """A row that breaks a constraint, such as one with another thread's key, is left out."""
        tables = _among(self._database, rows)
        for table in tables:
            query = f"DELETE FROM {table.name} WHERE {table.owner} = ?"
            self._database.executemany(query, [(owner,) for owner in owners])
        for table in tables:
            for row in rows[table]:
                if row[table.owner] in owners:
                    insert(self._database, table.name, self._fit(table, row), "INSERT OR IGNORE")

    def put_thread(self, row: Row) -> None:
        """The columns that `row` lacks, such as a pin, keep their values."""
        if not (row := self._fit(THREADS, row)):
            return
        changes = ", ".join(f"{quoted(name)} = ?" for name in row)
        query = f"UPDATE threads SET {changes} WHERE id = ?"
        if not self._database.execute(query, [*row.values(), row["id"]]).rowcount:
            insert(self._database, THREADS.name, row)

    def _fit(self, table: Table, row: Row) -> Row:
        """Codex fails on a value of the wrong type, also when it lists the other threads."""
        types = self._types.get(table.name, {})
        return {n: value for n, value in row.items() if n in types and _fits(value, types[n])}


def _fits(value: Any, declared: str) -> bool:
    wanted = {"TEXT": str, "INTEGER": int, "BOOLEAN": int}.get(declared)
    return value is None or wanted is None or type(value) is wanted


@contextmanager
def _transaction(file: Path) -> Iterator[sqlite3.Connection]:
    address = uri(file.resolve(), "mode=rw")
    with (
        explained(file),
        closing(sqlite3.connect(address, timeout=_LOCK_WAIT_SECONDS, uri=True)) as database,
    ):
        database.executescript("PRAGMA synchronous=FULL; PRAGMA fullfsync=ON; BEGIN IMMEDIATE")
        yield database


def write_rows(file: Path | None, write: Callable[[Writer], None], *, keep: bool = True) -> None:
    """One transaction, if the database exists. Only Codex can make one, with its migrations."""
    if file is not None and _exists(file):
        with _transaction(file) as database:
            write(Writer(database))
            if keep:
                database.commit()
