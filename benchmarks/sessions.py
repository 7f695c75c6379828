"""A home of 5,000 sessions and 400 MB, against a home of ten."""

import json
import os
import random
import shutil
import sqlite3
import uuid
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

from benchmarks.rig import RUNSYNC, program
from benchmarks.transfers import medians
from benchmarks.workloads import text
from tests.support import crush
from tests.support.transcripts import claude_folder

_MANY, _FEW = 5_000, 10
_TURNS, _TURN_SIZE = 20, 3_550
_PHRASE = "login bug"  # in one session of 500
_FIRST_SECOND = 1_760_000_000
# grep stops at the first match in a binary file without -a, and in any file if nothing reads it.
_GREP = '"$0" -ra "$1" "$2" | cat'


class ClaudeCode:
    title = "Claude Code"

    def __init__(self, user):
        self.project, self.path = user / "app", user / ".claude"
        self.project.mkdir(parents=True)
        self.folder = self.path / "projects" / claude_folder(self.project)
        self.folder.mkdir(parents=True)

    def add(self, turns):
        """Each turn is a session's id, the turn's number, its time and its text."""
        for session, number, second, said in turns:
            role = ("user", "assistant")[number % 2]
            entry = {
                "parentUuid": f"e{number - 1}" if number else None,
                "isSidechain": False,
                "type": role,
                "message": {"role": role, "content": said},
                "uuid": f"e{number}",
                "timestamp": datetime.fromtimestamp(second, UTC).isoformat(),
                "cwd": str(self.project),
                "sessionId": session,
            }
            with (file := self.folder / f"{session}.jsonl").open("a") as transcript:
                print(json.dumps(entry, ensure_ascii=False), file=transcript)
            os.utime(file, (second, second))


class Codex:
    title = "Codex"

    def __init__(self, user):
        self.project, self.path = user / "app", user / ".codex"
        self.project.mkdir(parents=True)
        self.folder = self.path / "sessions/2025/10/09"
        self.folder.mkdir(parents=True)

    def add(self, turns):
        with closing(sqlite3.connect(self.path / "state_5.sqlite")) as index, index:
            index.execute(
                "CREATE TABLE IF NOT EXISTS threads "
                "(id TEXT PRIMARY KEY, rollout_path TEXT, cwd TEXT, updated_at INT, archived INT)"
            )
            for session, number, second, said in turns:
                role, kind = (("user", "input_text"), ("assistant", "output_text"))[number % 2]
                header = {"id": session, "cwd": str(self.project), "cli_version": "0.148.0"}
                message = {
                    "type": "message",
                    "role": role,
                    "content": [{"type": kind, "text": said}],
                }
                time = datetime.fromtimestamp(second, UTC).isoformat()
                entries = [("session_meta", header)] * (number == 0) + [("response_item", message)]
                file = self.folder / f"rollout-2025-10-09T08-00-00-{session}.jsonl"
                with file.open("a") as rollout:
                    for name, payload in entries:
                        entry = {"timestamp": time, "type": name, "payload": payload}
                        print(json.dumps(entry, ensure_ascii=False), file=rollout)
                os.utime(file, (second, second))
                row = session, str(file), str(self.project), second
                index.execute("INSERT OR REPLACE INTO threads VALUES (?, ?, ?, ?, 0)", row)


class Crush:
    title = "Crush"

    def __init__(self, user):
        self.project = crush.project(user, "clean")
        self.path = self.project / ".crush"
        with closing(sqlite3.connect(self.path / "crush.db")) as database, database:
            for table in ("messages", "files", "read_files", "sessions"):
                database.execute(f"DELETE FROM {table}")

    def add(self, turns):
        with closing(sqlite3.connect(self.path / "crush.db")) as database, database:
            for session, number, second, said in turns:
                database.execute(
                    "INSERT OR IGNORE INTO sessions (id, title, updated_at, created_at) "
                    "VALUES (?1, 'A job', ?2, ?2)",
                    (session, second),
                )
                parts = [
                    {"type": "text", "data": {"text": said}},
                    {"type": "finish", "data": {"reason": "stop", "time": second}},
                ]
                role = ("user", "assistant")[number % 2]
                database.execute(
                    "INSERT INTO messages (id, session_id, role, parts, created_at, updated_at, "
                    "finished_at) VALUES (?1, ?2, ?3, ?4, ?5, ?5, ?5)",
                    (f"{session}-{number}", session, role, json.dumps(parts), second),
                )


class _User:
    """Has one agent's home, in which the newest session is small."""

    def __init__(self, rig, agent, size, seed):
        self.rig, self.folder = rig, rig.folder / f"work/user-{seed}"
        self.home, self.rng = agent(self.folder), random.Random(seed)
        self.turns, self.second = {}, _FIRST_SECOND
        self.home.add(
            turn
            for number in range(size)
            for turn in self._turns(self._new_id(), _TURNS, _PHRASE * (number % 500 == 0))
        )
        self.newest = list(self.turns)[-1]

    def _new_id(self):
        return str(uuid.UUID(int=self.rng.getrandbits(128), version=4))

    def _turns(self, session, count, phrase=""):
        for _ in range(count):
            number = self.turns[session] = self.turns.get(session, -1) + 1
            self.second += 1
            yield session, number, self.second, text(self.rng, _TURN_SIZE) + phrase

    def run(self, *words):
        # Crush is found by the current folder, as a user in the project would find it.
        command = ["sh", "-c", 'cd "$0" && exec "$@"', self.home.project, RUNSYNC, *words]
        return self.rig.measure(command, HOME=str(self.folder))

    def list_after_a_turn(self):
        self.home.add(self._turns(self.newest, 2))
        return self.run("sessions")

    def export(self):
        (file := self.folder / "small.runsync").unlink(missing_ok=True)
        return self.run("export", self.newest[-8:], file)

    def import_from(self, other):
        """A session that is new here each time."""
        other.newest = other._new_id()
        other.home.add(other._turns(other.newest, _TURNS))
        other.export()
        return self.run("import", other.folder / "small.runsync", "--project", self.home.project)


def _measure(rig, rounds, agent):
    rig.clear()
    few, many, sender = (_User(rig, agent, n, seed) for seed, n in enumerate((_FEW, _MANY, 1)))
    first = many.run("sessions", "--json")
    few.run("sessions")
    peaks = [first.peak_mb]

    def compare(*measurements):
        samples = [[measure() for measure in measurements] for _ in range(rounds)]
        peaks.extend(sample.peak_mb for row in samples for sample in row)
        return [medians(column).seconds for column in zip(*samples, strict=True)]

    def both(action):
        return compare(partial(action, few), partial(action, many))

    name = f"{agent.title}, {_MANY:,} sessions:"
    yield f"{name} the first `sessions --json`", first.seconds, "s", None
    for what, action, factor in (
        ("`sessions`", lambda user: user.run("sessions"), 3),
        ("`sessions` after one has grown", _User.list_after_a_turn, 3),
        ("`export` of a small one", _User.export, 2),
        ("`import` of a small one", lambda user: user.import_from(sender), 2),
    ):
        small, large = both(action)
        yield f"{name} {what}", large, "s", factor * small
    many.run("sessions")
    plain, searching, grep = compare(
        partial(many.run, "sessions"),
        partial(many.run, "sessions", "--grep", _PHRASE),
        partial(rig.measure, ["sh", "-c", _GREP, program("grep"), _PHRASE, many.home.path]),
    )
    yield f"{name} what `--grep` adds", searching - plain, "s", 3 * grep
    yield f"{name} peak memory", max(peaks), "MB", 250
    shutil.rmtree(rig.folder / "work")


def sessions(rig, rounds):
    for agent in (ClaudeCode, Codex, Crush):
        yield from _measure(rig, rounds, agent)
