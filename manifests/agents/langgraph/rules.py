"""LangGraph's `SqliteSaver`: a thread resumes from its latest checkpoint and that one's writes."""

import re
from collections.abc import Iterator
from sqlite3 import Connection

from manifests.agents.kit.json_values import as_count, as_dict, as_text
from manifests.agents.kit.sdk_store import SessionStore, Thread, unknown_tables
from manifests.agents.kit.sessions import lost_history
from manifests.agents.langgraph.checkpoints import Checkpoint, Graph, replay
from manifests.agents.langgraph.detect import LANGGRAPH_KEY, has_langgraph_tables
from manifests.agents.langgraph.values import decode
from manifests.base.findings import Finding, finding
from manifests.contract.agent import Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Manifest
from manifests.sqlite.health import column_names

_COLUMNS = {
    "checkpoints": LANGGRAPH_KEY | {"parent_checkpoint_id", "type", "checkpoint", "metadata"},
    "writes": LANGGRAPH_KEY | {"task_id", "idx", "channel", "type", "value"},
}
_OPTIONAL_COLUMNS = {"task_path"}
_CHECKPOINT_FORMAT = 4
_STATUSES = {"__interrupt__": "paused", "__error__": "failed"}
_WRITES = "writes@"
_REPLAYED = "replayed@"
_UUID6 = r"([0-9a-f]{8})-([0-9a-f]{4})-6([0-9a-f]{3})-.*"
_UUID_TICKS_BEFORE_1970 = 0x01B21DD213814000


class LangGraph(SessionStore):
    name = "langgraph"
    tested_version = "1.3.6"
    items_fact = "checkpoints"
    if_lost = "LangGraph would start again from the first node"
    has_tables = staticmethod(has_langgraph_tables)

    def read(
        self, view: RunView, database: Connection, path: str, findings: list[Finding]
    ) -> list[Thread]:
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
            if unknown := sorted(columns - _COLUMNS[table] - _OPTIONAL_COLUMNS):
                message = f"has a column that runsync does not know: {table}.{unknown[0]}"
                findings.append(finding("schema-newer", message, path))
        threads = _read_threads(database, path, has_writes=bool(present["writes"]))
        writers = "SELECT DISTINCT thread_id FROM writes"
        for (name,) in database.execute(writers) if present["writes"] else ():
            threads.setdefault(str(name), Thread(str(name)))
        for thread in threads.values():
            if not thread.items:
                message = f"the thread has no checkpoint of its graph; {self.if_lost}"
                thread.findings.append(finding("history-missing", message, path))
        findings += unknown_tables(database, path, _COLUMNS, "thread_id", threads)
        return list(threads.values())

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        def describe(reached: int, left: int) -> str:
            return f"the thread has lost its last {(reached - left) / 1e6:,.3f} s of checkpoints"

        findings = super().compare(view, now, before)
        findings += lost_history(now, before.header, None, describe)
        for mark, reached in before.header.marks.items():
            if now.marks.get(mark, reached) >= reached:
                continue
            session = mark.partition(":")[2]
            if mark.startswith(_WRITES):
                message = "the thread lost writes of its last step, whose tasks will run again"
                findings.append(finding("session-inconsistent", message, session=session))
            elif mark.startswith(_REPLAYED):
                message = "the thread lost writes from which a delta channel is rebuilt"
                findings.append(finding("history-rolled-back", message, session=session))
        return findings


def _read_threads(database: Connection, path: str, *, has_writes: bool) -> dict[str, Thread]:
    threads: dict[str, Thread] = {}
    heads: dict[tuple[str, str], str] = {}
    # This order puts each graph before its subgraphs.
    query = (
        "SELECT thread_id, checkpoint_ns, max(checkpoint_id), count(*) FROM checkpoints "
        "GROUP BY thread_id, checkpoint_ns ORDER BY thread_id, checkpoint_ns"
    )
    for *key, total in database.execute(query):
        name, namespace, head = map(str, key)
        thread = threads.setdefault(name, Thread(name))
        graph, heads[name, namespace] = Graph(database, key[0], key[1], has_writes), head
        latest, writes = graph.checkpoint(key[2]), graph.writes(key[2])
        thread.findings += _check_latest(latest, writes, path)
        if head >= thread.recency[0]:
            thread.recency, thread.progress = (head, 0), _microseconds(head)
        if not namespace:  # a checkpoint with a namespace belongs to a subgraph
            thread.items = total
            # Old interrupts and errors stay in the table, so only the latest checkpoint's count.
            thread.status = next((_STATUSES[c] for c, _, _ in writes if c in _STATUSES), "")
            thread.counters[f"{_WRITES}{_microseconds(head)}"] = len(writes)
        if latest is not None and latest.state.state == "sound":
            around = [(as_text(at), heads.get((name, ns))) for ns, at in latest.enclosing.items()]
            _check_ancestry(thread, graph, latest, around, path)
    return threads


def _check_latest(
    latest: Checkpoint | None, writes: list[tuple[str, object, object]], path: str
) -> Iterator[Finding]:
    states = {
        "latest checkpoint": {latest.state.state if latest else "damaged"},
        "latest checkpoint's metadata": {latest.metadata.state} if latest else set(),
        "last step's result": {decode(kind, value).state for _, kind, value in writes},
    }
    if damaged := [what for what, found in states.items() if "damaged" in found]:
        yield finding("history-damaged", f"the thread's {damaged[0]} cannot be decoded", path)
    elif any("foreign" in found for found in states.values()):
        message = "the thread is encrypted, pickled, or written by the application's own serializer"
        yield finding("session-unchecked", message, path)
    elif latest and (version := as_count(as_dict(latest.state.data).get("v"))) > _CHECKPOINT_FORMAT:
        message = (
            f"the thread's checkpoint has format {version}; runsync knows {_CHECKPOINT_FORMAT}"
        )
        yield finding("schema-newer", message, path)


def _check_ancestry(
    thread: Thread,
    graph: Graph,
    latest: Checkpoint,
    around: list[tuple[str, str | None]],
    path: str,
) -> None:
    """`around`: for each enclosing graph, its checkpoint that called this one, and its latest."""
    # A subgraph's namespace has its task's id, unless it keeps its state between calls.
    if ":" in str(graph.namespace):
        if any(head is not None and caller > head for caller, head in around):
            message = "the thread has lost the checkpoint from which a subgraph was called"
            thread.findings.append(finding("history-rolled-back", message, path))
        if any(caller != head for caller, head in around):
            return  # that call is over, so nothing will read its state again
    if not graph.namespace and graph.is_interrupted_after(latest.id):
        message = "the thread has lost the checkpoint at which it was interrupted"
        thread.findings.append(finding("history-rolled-back", message, path))
    replayed = replay(graph, latest)
    if replayed.problem:
        thread.findings.append(finding("history-damaged", replayed.problem, path))
    elif replayed.writes:
        thread.counters[f"{_REPLAYED}{_microseconds(str(latest.id))}"] = replayed.writes


def _microseconds(checkpoint: str) -> int | None:
    """The time in a checkpoint's id. Unlike counts or steps, pruning and forks never lower it."""
    if (found := re.fullmatch(_UUID6, checkpoint)) is None:
        return None
    return (int("".join(found.groups()), 16) - _UUID_TICKS_BEFORE_1970) // 10
