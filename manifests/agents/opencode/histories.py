"""Read a table of history in one pass, and each session's rows in the order that opencode does."""

import sqlite3
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple

from manifests.contract.folds import Folds, State


class Rows(NamedTuple):
    table: str
    owner: str  # the column that names the session
    order: tuple[str, ...]
    columns: str


@dataclass
class _BySession(Generic[State]):
    states: defaultdict[object, State]
    order_columns: int
    reached: dict[object, tuple[Any, ...]] = field(default_factory=dict)
    out_of_order: set[object] = field(default_factory=set)

    def add(self, session: object, *row: Any) -> None:
        place, before = row[: self.order_columns], self.reached.get(session, ())
        self.reached[session] = place
        with suppress(TypeError):  # only SQLite can order values of different types
            if place > before:
                self.states[session].add(*row[self.order_columns :])
                return
        self.out_of_order.add(session)


def read_by_session(
    folds: Folds, database: sqlite3.Connection, rows: Rows, kind: type[State]
) -> defaultdict[object, State]:
    """Rows are nearly always written in order. A session whose rows were not is read again."""
    order, start = ", ".join(rows.order), _BySession(defaultdict(kind), len(rows.order))
    found = folds.fold(database, rows.table, f"{rows.owner}, {order}, {rows.columns}", start)
    query = f"SELECT {rows.columns} FROM {rows.table} WHERE {rows.owner} = ? ORDER BY {order}"
    for session in found.out_of_order:
        found.states[session] = kind()
        for row in database.execute(query, [session]):
            found.states[session].add(*row)
    return found.states
