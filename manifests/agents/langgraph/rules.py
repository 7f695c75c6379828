"""LangGraph's `SqliteSaver`: a thread resumes from its latest checkpoint and that one's writes."""

import json
import re
from collections.abc import Iterator
from sqlite3 import Connection

import msgpack

from manifests.agents.kit.sdk_store import SessionStore, Thread
from manifests.agents.kit.sessions import lost_history
from manifests.agents.langgraph.detect import LANGGRAPH_KEY, has_langgraph_tables
from manifests.base.findings import Finding, finding
from manifests.contract.agent import Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Manifest
from manifests.sqlite.health import column_names

_COLUMNS = {
    "checkpoints": LANGGRAPH_KEY | {"parent_checkpoint_id", "type", "checkpoint", "metadata"},
    "writes": LANGGRAPH_KEY | {"task_id", "idx", "channel", "type", "value"},
}
_AT_CHECKPOINT = "WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"
_STATUSES = {"__interrupt__": "paused", "__error__": "failed"}
_WRITES = "writes@"
_MAP_TAGS = tuple(bytes([tag]) for tag in (*range(0x80, 0x90), 0xDE, 0xDF))  # of MessagePack
_UUID6 = r"([0-9a-f]{8})-([0-9a-f]{4})-6([0-9a-f]{3})-.*"
_UUID_TICKS_BEFORE_1970 = 0x01B21DD213814000


class LangGraph(SessionStore):
    name = "langgraph"
    items_fact = "checkpoints"
    if_lost = "LangGraph would start again from the first node"
    has_tables = staticmethod(has_langgraph_tables)

    def read(self, database: Connection, path: str, findings: list[Finding]) -> list[Thread]:
        present = {table: column_names(database, table) for table in _COLUMNS}
        if not present["checkpoints"]:
            message = f"lacks the table checkpoints; {self.if_lost}"
            findings.append(finding("history-missing", message, path))
            return []
        for table, columns in present.items():
            if columns and (absent := sorted(_COLUMNS[table] - columns)):
                message = f"lacks the column {table}.{absent[0]}"
                findings.append(finding("schema-mismatch", message, path))
                return []
        threads = _read_threads(database, path, has_writes=bool(present["writes"]))
        writers = "SELECT DISTINCT thread_id FROM writes"
        for (name,) in database.execute(writers) if present["writes"] else ():
            threads.setdefault(str(name), Thread(str(name)))
        for thread in threads.values():
            if not thread.items:
                message = f"the thread has no checkpoint of its graph; {self.if_lost}"
                thread.findings.append(finding("history-missing", message, path))
        return list(threads.values())

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        def describe(reached: int, left: int) -> str:
            return f"the thread has lost its last {(reached - left) / 1e6:,.3f} s of checkpoints"

        findings = super().compare(view, now, before)
        findings += lost_history(now, before.header, None, describe)
        for mark, reached in before.header.marks.items():
            if mark.startswith(_WRITES) and now.marks.get(mark, reached) < reached:
                message = "the thread lost writes of its last step, whose tasks will run again"
                session = mark.partition(":")[2]
                findings.append(finding("session-inconsistent", message, session=session))
        return findings


def _read_threads(database: Connection, path: str, *, has_writes: bool) -> dict[str, Thread]:
    threads: dict[str, Thread] = {}
    latest = (
        "SELECT thread_id, checkpoint_ns, max(checkpoint_id), count(*) FROM checkpoints "
        "GROUP BY thread_id, checkpoint_ns"
    )
    for *key, total in database.execute(latest):
        name, namespace, checkpoint = map(str, key)
        thread = threads.setdefault(name, Thread(name))
        query = f"SELECT type, checkpoint, metadata FROM checkpoints {_AT_CHECKPOINT}"
        kind, state, metadata = database.execute(query, key).fetchone() or (None,) * 3
        query = f"SELECT channel, type, value FROM writes {_AT_CHECKPOINT}"
        writes = database.execute(query, key).fetchall() if has_writes else []
        thread.findings += _check_latest(kind, state, metadata, writes, path)
        if checkpoint >= thread.recency[0]:
            thread.recency, thread.progress = (checkpoint, 0), _microseconds(checkpoint)
        if not namespace:  # a checkpoint with a namespace belongs to a subgraph
            thread.items = total
            # Old interrupts and errors stay in the table, so only the latest checkpoint's count.
            thread.status = next((_STATUSES[c] for c, _, _ in writes if c in _STATUSES), "")
            thread.counters[f"{_WRITES}{_microseconds(checkpoint)}"] = len(writes)
    return threads


def _check_latest(
    kind: object,
    checkpoint: object,
    metadata: object,
    writes: list[tuple[object, object, object]],
    path: str,
) -> Iterator[Finding]:
    is_state = kind != "msgpack" or (
        isinstance(checkpoint, bytes) and checkpoint.startswith(_MAP_TAGS)
    )
    loads = {
        "latest checkpoint": bool(checkpoint) and is_state and _would_load(kind, checkpoint),
        "latest checkpoint's metadata": metadata is None or _would_load("json", metadata),
    }
    answers = {_would_load(write_kind, value) for _, write_kind, value in writes}
    loads["last step's result"] = False if False in answers else None if None in answers else True
    if damaged := [what for what, answer in loads.items() if answer is False]:
        yield finding("history-damaged", f"the thread's {damaged[0]} cannot be decoded", path)
    elif None in loads.values():
        message = "the thread is encrypted, pickled, or written by the application's own serializer"
        yield finding("session-unchecked", message, path)


def _would_load(kind: object, value: object) -> bool | None:
    """Whether LangGraph could decode the value; None if only the application knows how."""
    if kind == "msgpack":
        return isinstance(value, bytes) and _is_one_msgpack_value(value)
    if kind in ("null", "bytes", "bytearray"):
        return True
    if kind != "json":
        return None if kind else False
    try:
        json.loads(value if isinstance(value, bytes | str) else "")
    except (ValueError, RecursionError):
        return False
    return True


def _is_one_msgpack_value(data: bytes) -> bool:
    """Skips the value, because decoding it as LangGraph does could import classes that it names."""
    unpacker = msgpack.Unpacker(max_buffer_size=len(data))
    unpacker.feed(data)
    try:
        unpacker.skip()
    except (msgpack.UnpackException, ValueError):
        return False
    return bool(unpacker.tell() == len(data))


def _microseconds(checkpoint: str) -> int | None:
    """The time in a checkpoint's id. Unlike counts or steps, pruning and forks never lower it."""
    if (found := re.fullmatch(_UUID6, checkpoint)) is None:
        return None
    return (int("".join(found.groups()), 16) - _UUID_TICKS_BEFORE_1970) // 10
