"""Read a database of `SqliteSessionService` (the default) or `DatabaseSessionService`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from sqlite3 import Connection
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from manifests.agents.adk.detect import METADATA
from manifests.agents.adk.events import History
from manifests.base.findings import Finding, finding
from manifests.base.text import as_fact, count
from manifests.contract.folds import Folds
from manifests.contract.view import RunView, parse_json
from manifests.sqlite.health import column_names, table_names

_KNOWN_VERSION = "1"
_COLUMNS = {
    "sessions": {"app_name", "user_id", "id", "state", "create_time", "update_time"},
    "events": {
        "id",
        "app_name",
        "user_id",
        "session_id",
        "invocation_id",
        "timestamp",
        "event_data",
    },
    "app_states": {"app_name", "state", "update_time"},
    "user_states": {"app_name", "user_id", "state", "update_time"},
}
_ROUNDING_SECONDS = 0.001
_SHARED_PREFIXES = ("app:", "user:", "temp:")


class Key(NamedTuple):
    """What identifies a session. Callers choose ids, so an id alone may not."""

    path: str
    app: str
    user: str
    id: str

    def encoded(self) -> str:
        return "/".join(quote(part, safe="", errors="surrogateescape") for part in self)

    @classmethod
    def decoded(cls, text: str) -> "Key":
        parts = [unquote(part, errors="surrogateescape") for part in text.split("/")]
        return cls(*[*parts, "", "", ""][:4])


@dataclass
class Stored:
    """One session. Its findings name no session yet."""

    key: Key
    created: float = 0
    updated: float = 0
    has_row: bool = False
    state: dict[str, Any] | None = None
    history: History = field(default_factory=History)
    findings: list[Finding] = field(default_factory=list)


@dataclass
class _Events:
    histories: dict[tuple[object, ...], History] = field(default_factory=dict)

    def add(self, time: object, data: bytes | None, *names: object) -> None:
        if (history := self.histories.get(names)) is None:
            history = self.histories[names] = History()
        history.events += 1
        history.last_time = max(history.last_time, _seconds(time))
        if (event := _object(data)) is None:
            history.unreadable += 1
        else:
            history.add(event)


def uses_sqlalchemy(database: Connection) -> bool:
    return METADATA in table_names(database)


def read_store(
    view: RunView, database: Connection, path: str, findings: list[Finding]
) -> list[Stored]:
    """Problems of the whole database are added to `findings`."""
    # ADK finds a session's events through an index, and quick_check does not verify indexes.
    if damage := view.check_indexes(database, path):
        findings.append(damage)
        return []
    findings += (problems := list(_check_schema(database, path)))
    if any(problem.severity != "warns" for problem in problems):
        return []
    sessions = _read_sessions(view.folds(path), database, path)
    apps = _states(database, "SELECT app_name, CAST(state AS BLOB) FROM app_states")
    users = _states(database, "SELECT app_name, user_id, CAST(state AS BLOB) FROM user_states")
    needs_rows = uses_sqlalchemy(database)
    for session in sessions:
        key, keys = session.key, session.history.state
        session.findings += [finding(code, text, path) for code, text in _check_session(session)]
        if session.history.is_waiting:
            message = "the last tool call has no result, so ADK will not send it to the model"
            remedy = "Check whether the tool had an effect; the model may call it again."
            session.findings.append(finding("tool-call-unanswered", message, path, remedy=remedy))
        for scope, states, row in (("app", apps, (key.app,)), ("user", users, (key.app, key.user))):
            is_needed = needs_rows or any(name.startswith(f"{scope}:") for name in keys)
            if states.get(row) is None and (is_needed or row in states):
                message = f"the state that the session shares with its {scope} is lost"
                session.findings.append(finding("history-damaged", message, path))
    return sessions


def _check_schema(database: Connection, path: str) -> Iterator[Finding]:
    columns = {table: column_names(database, table) for table in _COLUMNS}
    if "actions" in columns["events"] and "event_data" not in columns["events"]:
        message = "has ADK's old schema, whose events are pickles that runsync will not load"
        remedy = "Convert it with `adk migrate session`, or pass --accept session-unchecked."
        yield finding("session-unchecked", message, path, remedy=remedy)
        return
    version = _KNOWN_VERSION
    if uses_sqlalchemy(database):
        query = f"SELECT value FROM {METADATA} WHERE key = 'schema_version'"
        version = next((as_fact(str(value), 20) for (value,) in database.execute(query)), "")
    lacking = [table for table in _COLUMNS if _COLUMNS[table] - columns[table]]
    has_more = any(columns[table] - _COLUMNS[table] for table in _COLUMNS)
    if not version:
        yield finding("schema-mismatch", "has lost its schema version, so ADK refuses it", path)
    elif version != _KNOWN_VERSION:
        message = f"has schema version {version}, and runsync knows {_KNOWN_VERSION}"
        yield finding("session-unchecked" if lacking else "schema-newer", message, path)
    elif lacking and (has_more or _has_other_tables(database)):
        # The default schema records no version, so new names are the only sign of a newer one.
        message = f"keeps {lacking[0]} under names that runsync does not know"
        yield finding("session-unchecked", message, path)
    elif lacking:
        yield finding("schema-mismatch", f"lacks the table {lacking[0]}, or columns of it", path)
    elif has_more:
        yield finding("schema-newer", "has columns that runsync does not know", path)


def _has_other_tables(database: Connection) -> bool:
    others = (table for table in table_names(database) if table not in _COLUMNS)
    return any("app_name" in column_names(database, table) for table in others)


def _read_sessions(folds: Folds, database: Connection, path: str) -> list[Stored]:
    sessions: dict[tuple[object, ...], Stored] = {}
    query = (
        "SELECT app_name, user_id, id, CAST(state AS BLOB), create_time, update_time FROM sessions"
    )
    for *names, state, created, updated in database.execute(query):
        sessions[tuple(names)] = Stored(
            Key(path, *map(str, names)),
            _seconds(created),
            _seconds(updated),
            has_row=True,
            state=_object(state),
        )
    columns = "timestamp, CAST(event_data AS BLOB), app_name, user_id, session_id"
    events = folds.fold(database, "events", columns, _Events())
    for owner, history in events.histories.items():
        sessions.setdefault(owner, Stored(Key(path, *map(str, owner)))).history = history
    return list(sessions.values())


def _check_session(session: Stored) -> Iterator[tuple[str, str]]:
    history = session.history
    if not session.has_row:
        yield "history-missing", "the session's row is lost, so ADK would resume with no state"
    elif session.state is None:
        yield "history-damaged", "the session's state is not a JSON object"
    elif any(
        has_value and not name.startswith(_SHARED_PREFIXES) and name not in session.state
        for name, has_value in history.state.items()
    ):
        yield "history-damaged", "the session's state lacks keys that its events set"
    if history.unreadable:
        events = count(history.unreadable, "event")
        yield "history-damaged", f"the session has {events} that ADK cannot load"
        return
    yield from (("history-damaged", f"the session {loss}") for loss in history.losses())
    if not history.events and session.updated > session.created + _ROUNDING_SECONDS:
        yield "history-missing", "the session had events and has none, so ADK would start afresh"
    elif not history.events:
        yield "history-not-started", "the session has no events yet"
    elif history.dates_session and session.updated > history.last_time + _ROUNDING_SECONDS:
        yield "history-damaged", "the session has lost its last event"


def _states(database: Connection, query: str) -> dict[tuple[str, ...], dict[str, Any] | None]:
    return {tuple(map(str, names)): _object(state) for *names, state in database.execute(query)}


def _object(data: bytes | None) -> dict[str, Any] | None:
    with suppress(ValueError):
        if isinstance(value := parse_json(data or b""), dict):
            return value
    return None


def _seconds(time: object) -> float:
    """The default store writes Unix seconds, and SQLAlchemy writes text in UTC."""
    if isinstance(time, int | float):
        return time
    with suppress(ValueError):
        return datetime.fromisoformat(str(time)).replace(tzinfo=UTC).timestamp()
    return 0
