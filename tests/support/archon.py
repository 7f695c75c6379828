"""Archon homes: small ones written to its format, and one that the real Archon wrote."""

import hashlib
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.runs import unpack
from tests.support.transcripts import HOMES, NEWER, WRITERS

RUN = "aaaaaaaa-0000-4000-8000-000000000000"

TABLES = {
    "workflow_runs": "id, workflow_name, status, conversation_id, codebase_id, parent_run_id, "
    "working_path, output_root, metadata, last_activity_at",
    "workflow_events": "id, workflow_run_id, event_order, event_type, step_name, data, created_at",
    "workflow_run_node_sessions": "workflow_run_id, node_id, provider, provider_session_id",
    "workflow_node_sessions": "workflow_name, node_id, scope_key, provider, provider_session_id, "
    "last_run_id",
    "sessions": "conversation_id, ai_assistant_type, assistant_session_id, active",
    "codebases": "id, default_cwd",
    "conversations": "id, cwd, codebase_id",
    "isolation_environments": "status, working_path, provider, branch_name",
    "schema_version": "app_version",
}
WORKFLOW = """\
name: demo
provider: {provider}
nodes:
  - id: plan
  - id: gate
    depends_on: [plan]
  - id: build
    depends_on: [gate]
    context: {{ resume: plan }}
"""


def real_home(folder):
    """A user's home directory that was made at /home/dev. The archive is kept outside git."""
    if not (fixtures := os.environ.get("RUNSYNC_TEST_FIXTURES")):
        pytest.skip("needs RUNSYNC_TEST_FIXTURES, a folder with archon-home.tar.gz")
    return unpack(Path(fixtures, "archon-home.tar.gz"), folder)


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode())
    return file


class Home:
    """`user/.archon`, for the repository `user/project`."""

    def __init__(self, user):
        self.user, self.path, self.repository = user, user / ".archon", user / "project"
        self.database, self.workspace = self.path / "archon.db", self.path / "workspaces/acme/app"
        self.workspace.mkdir(parents=True)
        (self.workspace / "source").symlink_to(self.repository)
        (self.repository / ".git/objects").mkdir(parents=True)
        self.sql(*(f"CREATE TABLE @{table} ({columns})" for table, columns in TABLES.items()))
        self.insert("schema_version", "dev")
        self.insert("codebases", "app", self.repository)

    def sql(self, *statements):
        """`@` stands for the prefix of Archon's tables."""
        script = ";".join(("PRAGMA synchronous=OFF", *statements))
        with closing(sqlite3.connect(self.database)) as database:
            database.executescript(script.replace("@", "remote_agent_"))

    def insert(self, table, *row):
        values = [json.dumps(v) if isinstance(v, dict) else v for v in row]
        values = [str(v) if isinstance(v, Path) else v for v in values]
        with closing(sqlite3.connect(self.database)) as database, database:
            database.execute("PRAGMA synchronous=OFF")
            slots = ", ".join("?" * len(row))
            database.execute(f"INSERT INTO remote_agent_{table} VALUES ({slots})", values)

    def worktree(self, run=RUN):
        return self.workspace / f"worktrees/archon/task-{run[:4]}"

    def admin(self, run=RUN):
        return self.repository / f".git/worktrees/task-{run[:4]}"

    def artifacts(self, run=RUN):
        return self.workspace / "artifacts/runs" / run

    def add_run(self, run=RUN, *, provider="pi", session=NEWER, parent=None, day=2, text=WORKFLOW):
        """Add a run that failed at `gate`. Returns `plan`'s transcript, which `build` resumes."""
        worktree = self._add_worktree(run)
        metadata = {"workflow_source": self._capture(run, text.format(provider=provider))}
        known = (run, "demo", "failed", run, "app", parent)
        self.insert("workflow_runs", *known, worktree, self.workspace, metadata, f"2026-01-0{day}")
        self.insert("conversations", run, worktree, "app")
        self.insert("workflow_run_node_sessions", run, "plan", provider, session)
        write(self.artifacts(run) / "report.md", "plan accepted\n")
        spill = write(self.artifacts(run) / ".archon/node-output-spills/plan.nodeoutput", "x" * 99)
        output = {"node_output_original_bytes": 99, "node_output_spill_path": str(spill)}
        self.add_event(1, "node_started", "plan", {"provider": provider}, run)
        self.add_event(2, "node_completed", "plan", {"node_output": "x", **output}, run)
        self.add_event(3, "node_failed", "gate", {}, run)
        return self.add_transcript(provider, session, run)

    def add_event(self, order, kind, node, data, run=RUN):
        self.insert("workflow_events", f"{run}{order}", run, order, kind, node, data, "2026-01-01")

    def add_transcript(self, provider, session, run=RUN):
        agent = "claude-code" if provider == "claude" else provider
        if agent not in WRITERS:
            return None
        return WRITERS[agent](self.user / HOMES[agent], self.worktree(run), session)

    def _add_worktree(self, run):
        worktree, admin, branch = self.worktree(run), self.admin(run), f"archon/task-{run[:4]}"
        write(worktree / "PLAN.md", "uncommitted\n")
        write(worktree / ".git", f"gitdir: {admin}\n")
        write(admin / "gitdir", f"{worktree}/.git\n")
        write(admin / "HEAD", f"ref: refs/heads/{branch}\n")
        write(admin / "commondir", "../..\n")
        write(self.repository / ".git/refs/heads" / branch, "0" * 40 + "\n")
        self.insert("isolation_environments", "active", worktree, "worktree", branch)
        return worktree

    def _capture(self, run, text):
        root, name = self.artifacts(run) / "workflow-source", "project/.archon/workflows/demo.yaml"
        content = hashlib.sha256(write(root / name, text).read_bytes()).hexdigest()
        digest = hashlib.sha256(f"{name}\0{content}\n".encode()).hexdigest()
        manifest = {"version": 1, "engine_version": "dev", "digest": digest}
        write(root / "manifest.json", json.dumps(manifest, indent=2))
        return {"root": str(root), "origin": str(self.repository), "digest": digest}
