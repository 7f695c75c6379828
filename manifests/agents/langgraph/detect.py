"""Detect the tables of LangGraph's SQLite checkpointer."""

import sqlite3

from manifests.contract.agent import AgentSpec
from manifests.sqlite.health import column_names

LANGGRAPH_KEY = {"thread_id", "checkpoint_ns", "checkpoint_id"}


def has_langgraph_tables(database: sqlite3.Connection) -> bool:
    return any(column_names(database, t) >= LANGGRAPH_KEY for t in ("checkpoints", "writes"))


SPEC = AgentSpec("LangGraph", by_tables=has_langgraph_tables)
