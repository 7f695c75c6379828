"""A home in the format of Codex 0.177, whose rollouts have ordinals and may have a base."""

import itertools
import json
from datetime import UTC, datetime, timedelta

from tests.support.runs import execute, query

_START = datetime(2026, 3, 1, tzinfo=UTC)


def lines(rollout):
    return rollout.read_bytes().splitlines(keepends=True)


def id_of(rollout):
    return rollout.name[len("rollout-2026-03-01T00-00-00-") :][:36]


class CodexHome:
    """Each method that starts a rollout returns it, and points the index at it."""

    def __init__(self, user):
        self.path, self.project = user / ".codex", user / "app"
        self.index = self.path / "state_5.sqlite"
        self.history = self.path / "thread_history_1.sqlite"
        self._ticks = itertools.count(1)
        self.path.mkdir(parents=True)
        self.project.mkdir(exist_ok=True)

    def thread(self, *words, **header):
        return self._start(self._new_id(), words, **header)

    def subagent(self, parent, *words):
        source = {"subagent": {"thread_spawn": {"parent_thread_id": id_of(parent)}}}
        return self.thread(*words, source=source)

    def fork(self, base, *words):
        return self._start(self._new_id(), words, base=base, kept=lines(base))

    def revert(self, base, *words):
        kept = lines(base)
        self.say(base, "undone")
        segment, source = f"_{self._new_id()}", json.loads(kept[0])["payload"]["source"]
        return self._start(id_of(base), words, base=base, kept=kept, segment=segment, source=source)

    def archive(self, rollout):
        (self.path / "archived_sessions").mkdir(exist_ok=True)
        archived = rollout.rename(self.path / "archived_sessions" / rollout.name)
        self.point(archived)
        return archived

    def say(self, rollout, *words):
        for word in words:
            self.add(rollout, "event_msg", type="task_started")
            self.add(rollout, type="message", role="user", content=[{"text": word}])
            self.add(rollout, type="message", role="assistant", content=[{"text": "ok"}])
            self.add(rollout, "event_msg", type="task_complete")

    def add(self, rollout, kind="response_item", **payload):
        self._append(rollout, json.loads(lines(rollout)[-1])["ordinal"] + 1, kind, payload)

    def point(self, rollout):
        source = json.dumps(json.loads(lines(rollout)[0])["payload"]["source"])
        execute(
            self.index,
            "CREATE TABLE IF NOT EXISTS threads"
            " (id PRIMARY KEY, rollout_path, updated_at, cwd, archived, source);"
            f"REPLACE INTO threads VALUES ('{id_of(rollout)}', '{rollout}',"
            f" {int(self._now().timestamp())}, '{self.project}',"
            f" {'archived_sessions' in rollout.parts}, '{source}')",
        )

    def project_history(self, rollout):
        """Record that the history database has read the whole rollout."""
        ordinal = json.loads(lines(rollout)[-1])["ordinal"] + 1
        execute(
            self.history,
            "CREATE TABLE IF NOT EXISTS thread_history_projection_state"
            " (thread_id PRIMARY KEY, next_rollout_byte_offset, next_rollout_ordinal);"
            "REPLACE INTO thread_history_projection_state"
            f" VALUES ('{rollout.stem[-36:]}', {rollout.stat().st_size}, {ordinal})",
        )

    def _now(self):
        return _START + timedelta(seconds=next(self._ticks))

    def _new_id(self):
        return f"019f0000-0000-7000-8000-{next(self._ticks):012x}"

    def _append(self, rollout, ordinal, kind, payload):
        entry = {"timestamp": self._now().isoformat(), "ordinal": ordinal, "type": kind}
        with rollout.open("a") as file:
            print(json.dumps({**entry, "payload": payload}), file=file)

    def _start(self, thread, words, base=None, kept=(), segment="", **more):
        name = f"rollout-{self._now():%Y-%m-%dT%H-%M-%S}-{thread}{segment}.jsonl"
        rollout = self.path / "sessions/2026/03/01" / name
        rollout.parent.mkdir(parents=True, exist_ok=True)
        ordinal = json.loads(kept[-1])["ordinal"] + 1 if base else 0
        header = {
            "id": thread,
            "cwd": str(self.project),
            "cli_version": "0.177.3",
            "source": "cli",
            "model_provider": "openai",
            "history_mode": "paginated",
        }
        if base:
            header["history_base"] = {
                "thread_id": base.stem[-36:],
                "end_ordinal_exclusive": ordinal,
                "end_byte_offset": sum(map(len, kept)),
            }
        self._append(rollout, ordinal, "session_meta", header | more)
        self.say(rollout, *words)
        self.point(rollout)
        return rollout


def row_of(index, rollout):
    """The rollout and the project with which Codex would resume the thread."""
    (row,) = query(index, f"SELECT rollout_path, cwd FROM threads WHERE id = '{id_of(rollout)}'")
    return row
