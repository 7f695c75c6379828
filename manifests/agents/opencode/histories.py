"""Read each session's rows from a table of history, in the order that opencode does."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable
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


def session_reader(
    folds: Folds, database: sqlite3.Connection, rows: Rows, kind: type[State]
) -> Callable[[str], State]:
    """Reading one session at a time takes the least memory, but only a whole table is remembered.

    Rows are nearly always written in order. A session whose rows were not is read again.
    """
    order, whole = ", ".join(rows.order), _BySession(defaultdict(kind), len(rows.order))
    if folds.remembers:
        whole = folds.fold(database, rows.table, f"{rows.owner}, {order}, {rows.columns}", whole)
    query = f"SELECT {rows.columns} FROM {rows.table} WHERE {rows.owner} = ? ORDER BY {order}"

    def read(session: str) -> State:
        if folds.remembers and session not in whole.out_of_order:
            return whole.states[session]
        state = kind()
        for row in database.execute(query, [session]):
            state.add(*row)
        return state

    return read
