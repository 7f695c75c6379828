"""A thread's checkpoints, and the earlier rows from which a `DeltaChannel` is replayed."""

from collections import Counter
from sqlite3 import Connection
from typing import Any, NamedTuple

from manifests.agents.kit.json_values import as_count, as_dict
from manifests.agents.langgraph.values import Value, decode
from manifests.base.text import as_fact

_AT_CHECKPOINT = "WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"


class Checkpoint(NamedTuple):
    id: object
    parent: object
    state: Value
    metadata: Value

    def part(self, key: str) -> dict[str, Any]:
        return as_dict(as_dict(self.state.data).get(key))

    @property
    def enclosing(self) -> dict[str, Any]:
        """For a subgraph, the checkpoint that each graph around it was at, by namespace."""
        return as_dict(as_dict(self.metadata.data).get("parents"))

    @property
    def updates(self) -> dict[str, int]:
        """For each delta channel, how many steps have written to it since its last snapshot."""
        counters = as_dict(as_dict(self.metadata.data).get("counters_since_delta_snapshot"))
        return {name: as_count(n[0]) for name, n in counters.items() if isinstance(n, list) and n}

    def replays(self, channel: str) -> bool:
        """Whether the channel has a value here that is not stored here."""
        return channel in self.part("channel_versions") and channel not in self.part(
            "channel_values"
        )


class Graph(NamedTuple):
    """The rows of a thread's own graph, whose namespace is empty, or of one of its subgraphs."""

    database: Connection
    thread: object
    namespace: object
    has_writes: bool

    def checkpoint(self, name: object) -> Checkpoint | None:
        query = "SELECT parent_checkpoint_id, type, checkpoint, metadata FROM checkpoints"
        if not (rows := self._at(query, name)):
            return None
        parent, kind, stored, metadata = rows[0]
        state = decode(kind, stored)
        if not stored or (state.state == "sound" and not isinstance(state.data, dict)):
            state = Value("damaged")
        return Checkpoint(
            name, parent, state, decode("json", "{}" if metadata is None else metadata)
        )

    def writes(self, name: object) -> list[tuple[str, object, object]]:
        """The channel, type and value of what the tasks that ran from a checkpoint wrote."""
        return self._at("SELECT channel, type, value FROM writes", name) if self.has_writes else []

    def is_interrupted_after(self, name: object) -> bool:
        query = "SELECT 1 FROM writes WHERE thread_id = ? AND checkpoint_ns = ? "
        query += "AND checkpoint_id > ? AND channel = '__interrupt__'"
        key = self.thread, self.namespace, name
        return self.has_writes and self.database.execute(query, key).fetchone() is not None

    def _at(self, query: str, name: object) -> list[Any]:
        key = self.thread, self.namespace, name
        return self.database.execute(f"{query} {_AT_CHECKPOINT}", key).fetchall()


class Replay(NamedTuple):
    writes: int
    problem: str | None = None


def replay(graph: Graph, latest: Checkpoint) -> Replay:
    """Follow the parents back to each delta channel's snapshot, as LangGraph does on a resume."""
    child, seen, total = latest, {latest.id}, 0
    channels = set(filter(latest.replays, latest.updates))
    while channels and child.parent and child.parent not in seen:
        seen.add(child.parent)
        if (parent := graph.checkpoint(child.parent)) is None:
            return _broken(min(channels), "a checkpoint that is gone")
        if parent.state.state == "damaged":
            return _broken(min(channels), "a checkpoint that cannot be decoded")
        written = Counter[str]()
        for channel, kind, value in graph.writes(parent.id):
            if channel in channels and decode(kind, value).state == "damaged":
                return _broken(channel, "a write that cannot be decoded")
            written[channel] += 1
        for channel in sorted(channels):
            # With durability="exit", one checkpoint holds the writes of several steps.
            if written[channel] < child.updates.get(channel, 0) - parent.updates.get(channel, 0):
                return _broken(channel, "writes that are gone")
            total += written[channel]
        child, channels = parent, set(filter(parent.replays, channels))
    return Replay(total)


def _broken(channel: str, source: str) -> Replay:
    return Replay(0, f"the thread's delta channel {as_fact(channel, 40)} is rebuilt from {source}")
