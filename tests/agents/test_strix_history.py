"""What Strix's histories and stores show about each other, and about an earlier manifest."""

import json

import pytest

import runsync
from tests.support.runs import blocking, edit_json, execute, strix_run, warning

pytestmark = pytest.mark.usefixtures("in_process")

DATABASE, GRAPH, ROOT = ".state/agents.db", ".state/agents.json", "2265b1f5"
ROOTS_ROWS = f"SELECT id FROM agent_messages WHERE session_id = '{ROOT}' ORDER BY id"


def call_tools(run, *tools, success=True):
    for number, tool in enumerate(tools):
        call = {"type": "function_call", "call_id": f"c{number}", "name": tool}
        output = {"type": "function_call_output", "output": json.dumps({"success": success})}
        rows = ", ".join(f"('{ROOT}', '{json.dumps(item)}')" for item in (call, call | output))
        execute(
            run / DATABASE, f"INSERT INTO agent_messages (session_id, message_data) VALUES {rows}"
        )


@pytest.mark.parametrize("item", [0, 1, 2, 12], ids=["task", "call", "output", "last output"])
def test_a_lost_item_blocks_without_a_manifest(strix, item):
    execute(
        strix / DATABASE, f"DELETE FROM agent_messages WHERE id = ({ROOTS_ROWS} LIMIT {item}, 1)"
    )
    assert blocking(runsync.check(strix)) == {"history-damaged"}


@pytest.mark.parametrize("start", [3, 11], ids=["middle", "end"])
def test_a_lost_pair_blocks_against_a_manifest(strix, start):
    runsync.manifest(strix)
    execute(
        strix / DATABASE, f"DELETE FROM agent_messages WHERE id IN ({ROOTS_ROWS} LIMIT {start}, 2)"
    )
    assert blocking(runsync.check(strix)) == {"history-rolled-back"}


@pytest.mark.parametrize(
    ("tools", "success", "codes"),
    [
        (["create_note", "think"], True, {"file-missing"}),
        (["create_note", "think"], False, set()),
        (["create_note"], True, set()),  # a capture may have read the stores just before this call
    ],
)
def test_a_store_that_an_agent_wrote_to_must_be_there(strix, tools, success, codes):
    call_tools(strix, *tools, success=success)
    (strix / ".state/notes.json").unlink()
    assert blocking(runsync.check(strix)) == codes


def test_coverage_must_have_what_the_agents_recorded(strix):
    call_tools(strix, *["record_coverage"] * 3, "think")
    assert runsync.check(strix).resumable
    edit_json(strix / ".state/coverage.json", dict.popitem)
    assert blocking(runsync.check(strix)) == {"index-stale"}


@pytest.mark.parametrize(
    ("path", "shrink", "agents_can"),
    [
        (".state/notes.json", dict.popitem, True),
        (".state/todos.json", lambda todos: todos[ROOT].popitem(), True),
        (GRAPH, lambda graph: graph["mailboxes"].clear(), True),
        (".state/test_objects.json", dict.popitem, False),
    ],
)
def test_only_an_agent_that_has_worked_can_have_removed_an_entry(strix, path, shrink, agents_can):
    runsync.manifest(strix)
    edit_json(strix / path, shrink)
    assert blocking(runsync.check(strix)) == {"history-rolled-back"}
    call_tools(strix, "think")
    assert runsync.check(strix).resumable == agents_can


def never_begin(run):
    execute(run / DATABASE, "DELETE FROM agent_messages")
    (run / GRAPH).write_text(json.dumps({"parent_of": {"0badf00d": None}}))


def test_a_run_that_never_began_has_no_session(strix):
    never_begin(strix)
    assert blocking(runsync.check(strix)) == {"no-session"}


def test_a_newer_strix_only_warns(strix):
    (strix / ".state/plans.json").write_text("{}")
    edit_json(
        strix / "findings.sarif", lambda s: s["runs"][0]["tool"]["driver"].update(version="9.0.0")
    )
    result = runsync.check(strix)
    assert result.resumable
    assert warning(result) >= {"schema-newer", "version-newer"}


def test_run_starts_a_new_scan_in_place_of_one_that_never_began(strix, store):
    never_begin(strix)
    runsync.push(strix, store)
    with runsync.run(strix.with_name("*"), store) as job:
        assert not job.resumed
        assert not strix.exists()
        strix_run(strix.parents[1], "completed")
    assert runsync.verify(store).facts["status"] == "completed"
