"""Detect the OpenAI Agents SDK's session tables, under any name."""

import sqlite3

from manifests.contract.agent import AgentSpec
from manifests.sqlite.health import column_names, table_names

SDK_SESSION_COLUMNS = {"session_id", "created_at", "updated_at"}
_SDK_MESSAGE_COLUMNS = {"id", "session_id", "message_data", "created_at"}


def has_sdk_tables(database: sqlite3.Connection) -> bool:
    has_sessions = column_names(database, "agent_sessions") == SDK_SESSION_COLUMNS
    return has_sessions or bool(sdk_message_tables(database))


def sdk_message_tables(database: sqlite3.Connection) -> list[str]:
    return [t for t in table_names(database) if column_names(database, t) >= _SDK_MESSAGE_COLUMNS]


SPEC = AgentSpec("OpenAIAgents", by_tables=has_sdk_tables)
