"""A message that is lost from the middle of a Crush session, with no manifest to tell."""

import pytest

import runsync
from tests.support.crush import DATABASE, NEWER, OLDER, pretend_installed, project
from tests.support.runs import blocking, execute, query, warning

pytestmark = pytest.mark.usefixtures("in_process")

FINISHED = '[{"type":"finish","data":{"reason":"end_turn"}}]'


@pytest.fixture
def clean(tmp_path, monkeypatch):
    pretend_installed(tmp_path, monkeypatch, None)
    return project(tmp_path, "clean")


def add(name, role, session=NEWER, summary=0):
    return (
        "INSERT INTO messages (id, session_id, role, parts, created_at, updated_at, finished_at, "
        f"is_summary_message) VALUES ('{name}', '{session}', '{role}', '{FINISHED}', 2e9, 2e9, "
        f"2e9, {summary});"
    )


def check_after(run, script):
    execute(run / DATABASE, script)
    return runsync.check(run, session=NEWER)


@pytest.mark.parametrize("position", range(8))
def test_each_lost_message_blocks(clean, position):
    execute(clean / DATABASE, add("next", "user") + add("last", "assistant"))
    rows = query(clean / DATABASE, f"SELECT id FROM messages WHERE session_id = '{NEWER}'")
    result = check_after(clean, f"DELETE FROM messages WHERE id = '{rows[position][0]}'")
    assert blocking(result) == {"history-damaged"}


def test_an_emptied_session_blocks(clean):
    assert blocking(check_after(clean, "DELETE FROM messages")) == {"history-missing"}


def test_queued_prompts_and_another_sessions_deletion_are_no_loss(clean):
    script = add("other", "user", OLDER) + add("a", "user") + add("b", "user")
    script += f"PRAGMA foreign_keys=ON; DELETE FROM sessions WHERE id = '{OLDER}'"
    assert warning(result := check_after(clean, script)) == {"completeness-unchecked"}
    assert result.resumable


def test_a_summary_hides_earlier_losses_but_is_needed_itself(clean):
    script = add("s", "assistant", summary=1) + add("a", "user") + add("b", "assistant")
    script += f"UPDATE sessions SET summary_message_id = 's' WHERE id = '{NEWER}';"
    script += f"DELETE FROM messages WHERE session_id = '{NEWER}' AND role = 'tool'"
    assert check_after(clean, script).resumable
    runsync.manifest(clean)
    result = check_after(clean, "DELETE FROM messages WHERE id = 's'")
    assert blocking(result) == {"history-damaged", "history-rolled-back"}


def test_a_result_that_never_had_a_call_blocks_only_an_old_crush(clean, tmp_path, monkeypatch):
    script = "UPDATE messages SET parts = '[]' WHERE instr(parts, '\"tool_call\"')"
    assert check_after(clean, script).resumable
    pretend_installed(tmp_path, monkeypatch, "0.46.1")
    assert blocking(runsync.check(clean)) == {"tool-call-unanswered"}
