"""A layout that the rules do not know gives `unchecked`, if the unknown part holds history."""

import os
import shutil
from importlib import import_module

import pytest

import runsync
from tests.support.runs import blocking, execute, warning
from tests.support.transcripts import become

pytestmark = pytest.mark.usefixtures("in_process")

MIGRATED = "INSERT INTO migration (id, time_completed) VALUES ('20270101000000_new', 1);"


@pytest.fixture
def sample(agent, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    user = become(monkeypatch, tmp_path / "ann")
    return import_module(f"tests.agents.samples.{agent.replace('-', '_')}").make(user)


@pytest.mark.parametrize("agent", ["pi", "claude-code"])
@pytest.mark.parametrize("extension", [".jsonl.zst", ".cbor"])
def test_a_transcript_in_an_unknown_form(sample, extension):
    runsync.manifest(sample.run)
    newest = sample.history.rename(sample.history.with_suffix(extension))
    result = runsync.check(sample.run)
    assert result.verdict == "unchecked"
    assert "rules-failed" not in {found.code for found in result.findings}
    os.utime(newest, (1, 1))
    assert runsync.check(sample.run).resumable
    for other in newest.parent.glob("*.jsonl"):
        other.unlink()
    assert runsync.check(sample.run).verdict == "unchecked"


@pytest.mark.parametrize("agent", ["gemini"])
def test_transcripts_in_an_unknown_folder(sample):
    sample.history.parent.rename(sample.history.parent.with_name("sessions"))
    assert runsync.check(sample.run).verdict == "unchecked"


@pytest.mark.parametrize(
    ("agent", "script", "verdict"),
    [
        (
            "opencode",
            "CREATE TABLE session_message_v3 AS SELECT * FROM session_message",
            "unchecked",
        ),
        ("opencode", "CREATE TABLE entry AS SELECT * FROM session_message", "unchecked"),
        ("opencode", "CREATE TABLE session_message_v3 (session_id, data)", "resumable"),
        ("opencode", "CREATE TABLE pin AS SELECT session_id FROM session_message", "resumable"),
        ("adk", "ALTER TABLE events RENAME COLUMN event_data TO payload", "unchecked"),
        ("adk", "ALTER TABLE events RENAME TO events_v2", "unchecked"),
        (
            "langgraph",
            "CREATE TABLE checkpoint_blobs AS SELECT thread_id FROM checkpoints",
            "resumable",
        ),
        (
            "openai-agents",
            "CREATE TABLE agent_items AS SELECT session_id FROM agent_messages",
            "resumable",
        ),
    ],
)
def test_new_tables_and_columns(agent, sample, script, verdict):
    assert "schema-newer" not in warning(runsync.check(sample.run))
    execute(sample.history, MIGRATED * (agent == "opencode") + script)
    result = runsync.check(sample.run)
    assert result.verdict == verdict
    assert verdict == "unchecked" or "schema-newer" in warning(result)


@pytest.mark.parametrize("agent", ["pi", "claude-code", "codex", "gemini"])
@pytest.mark.parametrize(
    "ending", [".sync-conflict-20260301-ABC.jsonl", " (Conflicted copy).jsonl", ".jsonl.conflict1"]
)
def test_a_conflict_copy_blocks_only_if_it_is_longer(sample, ending):
    shutil.copy(sample.history, sample.history.with_name(sample.history.stem + ending))
    result = runsync.check(sample.run)
    assert result.resumable
    assert "transcript-ignored" in warning(result)
    sample.forget()
    assert "transcript-ignored" in blocking(runsync.check(sample.run))
