"""Session files of Pi, Claude Code and Codex, written to their formats."""

import json
import re
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

OLDER, NEWER = "11111111-1111-4111-8111-111111111111", "22222222-2222-4222-8222-222222222222"
HOMES = {"pi": ".pi/agent", "claude-code": ".claude", "codex": ".codex"}
INDEX = "state_5.sqlite"


def pi_folder(cwd):
    return f"--{str(cwd)[1:].replace('/', '-')}--"


def claude_folder(cwd):
    return re.sub("[^A-Za-z0-9]", "-", str(cwd))


def write_lines(file, entries, *, escaped=False):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes("".join(f"{json.dumps(e, ensure_ascii=escaped)}\n" for e in entries).encode())
    return file


def read_lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def edit_lines(file, change):
    """`change` takes the lines as bytes, and returns the new lines."""
    file.write_bytes(b"".join(change(file.read_bytes().splitlines(keepends=True))))


def _turns(session, turns):
    day = 2 if session == NEWER else 1
    for n in range(turns):
        yield n, ("user", "assistant")[n % 2], f"2026-01-0{day}T10:00:{n:02}.000Z"


def pi_session(home, cwd, session, turns=4):
    header = {"type": "session", "version": 3, "id": session, "cwd": str(cwd)}
    entries = [
        {
            "type": "message",
            "id": f"e{n}",
            "parentId": f"e{n - 1}" if n else None,
            "timestamp": time,
            "message": {"role": role, "content": [{"type": "text", "text": "hello"}]},
        }
        for n, role, time in _turns(session, turns)
    ]
    name = f"2026-01-01T10-00-00-000Z_{session}.jsonl"
    return write_lines(home / "sessions" / pi_folder(cwd) / name, [header, *entries])


def claude_session(home, cwd, session, turns=4, folder=None):
    entries = [
        {
            "parentUuid": f"e{n - 1}" if n else None,
            "isSidechain": False,
            "type": role,
            "message": {"role": role, "content": "hello"},
            "uuid": f"e{n}",
            "timestamp": time,
            "cwd": str(cwd),
            "sessionId": session,
            "version": "2.1.209",
        }
        for n, role, time in _turns(session, turns)
    ]
    file = home / "projects" / (folder or claude_folder(cwd)) / f"{session}.jsonl"
    write_lines(subagent_of(file), [{**entry, "isSidechain": True} for entry in entries[:2]])
    subagent_of(file).with_suffix(".meta.json").write_text("{}")
    return write_lines(file, entries)


def subagent_of(transcript):
    return transcript.with_suffix("") / "subagents/agent-a1b2c3d.jsonl"


def codex_session(home, cwd, session, turns=4):
    payload = {"id": session, "cwd": str(cwd), "cli_version": "0.148.0"}
    entries = [
        {
            "timestamp": time,
            "type": "response_item",
            "payload": {"type": "message", "role": role, "content": [{"text": "hello"}]},
        }
        for _, role, time in _turns(session, turns)
    ]
    file = home / f"sessions/2026/01/01/rollout-2026-01-01T10-00-00-{session}.jsonl"
    write_lines(file, [{"type": "session_meta", "payload": payload}, *entries])
    with closing(sqlite3.connect(home / INDEX)) as index, index:
        index.execute("PRAGMA synchronous=OFF")
        index.execute(
            "CREATE TABLE IF NOT EXISTS threads "
            "(id TEXT PRIMARY KEY, rollout_path TEXT, cwd TEXT, updated_at INT, archived INT)"
        )
        updated = 1_767_261_600 + 86_400 * (session == NEWER)
        row = (session, str(file), str(cwd), updated)
        index.execute("INSERT OR REPLACE INTO threads VALUES (?, ?, ?, ?, 0)", row)
    return file


WRITERS = {"pi": pi_session, "claude-code": claude_session, "codex": codex_session}


@dataclass
class Home:
    """An agent's home with two sessions of one project."""

    agent: str
    path: Path
    project: Path
    older: Path
    newer: Path

    @classmethod
    def make(cls, agent, user, project="my_app.v2"):
        path, cwd = user / HOMES[agent], user / project
        cwd.mkdir(parents=True)
        return cls(agent, path, cwd, *(WRITERS[agent](path, cwd, each) for each in (OLDER, NEWER)))


def become(monkeypatch, user):
    """Continue the test as the user with this home directory."""
    user.mkdir(parents=True, exist_ok=True)
    monkeypatch.setenv("HOME", str(user))
    return user
