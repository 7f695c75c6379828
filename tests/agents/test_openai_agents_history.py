"""What the items of an OpenAI Agents SDK session show about lost history."""

import json

import pytest

import runsync
from tests.conformance.harness.replay import RECORDED
from tests.support.runs import blocking, execute, unpack, warning

pytestmark = pytest.mark.usefixtures("in_process")

ASK = {"role": "user", "content": "list the files"}
THINK = {"type": "reasoning", "id": "rs_1", "summary": []}
CALL = {"type": "function_call", "call_id": "c1", "name": "ls", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "c1", "output": "a b"}
REPLY = {"type": "message", "role": "assistant", "content": []}
GONE = None  # a row that was written and then deleted


@pytest.fixture
def database(tmp_path):
    return unpack("openai-agents", tmp_path) / "openai-agents/sessions.db"


@pytest.fixture
def forked(tmp_path):
    """Branch `main` has the items 1 to 8. `fork` has 1 to 4 and 9 to 12, in index rows 9 to 16."""
    folder = unpack(RECORDED / "openai-agents/advanced/files.tar.xz", tmp_path)
    return max(folder.glob("*/work/app/advanced.db"))


def set_history(database, items):
    """Give alice these items, in rows from 101 on."""
    rows = [f"({n}, 'alice', '{json.dumps(item)}')" for n, item in enumerate(items, 101) if item]
    insert = f"INSERT INTO agent_messages (id, session_id, message_data) VALUES {', '.join(rows)}"
    execute(database, f"DELETE FROM agent_messages WHERE session_id = 'alice'; {insert}")


def codes(database, session="alice"):
    result = runsync.check(database.parent, session=session)
    return blocking(result), warning(result) - {"completeness-unchecked"}


@pytest.mark.parametrize(
    ("items", "blocks", "warns"),
    [
        ([ASK, THINK, CALL, OUTPUT, REPLY], [], []),
        ([ASK, CALL, OUTPUT, CALL, OUTPUT, GONE, GONE, ASK, REPLY], [], []),
        ([ASK, CALL, GONE, OUTPUT, REPLY], [], []),
        ([ASK, CALL | {"async": True}, GONE, REPLY], [], []),
        ([OUTPUT, REPLY], ["history-damaged"], []),
        ([ASK, CALL, GONE, REPLY], ["history-damaged"], []),
        ([ASK, CALL], [], ["tool-call-unanswered"]),
        ([ASK, CALL, REPLY], [], ["tool-call-unanswered"]),
        ([ASK, CALL, GONE, GONE, ASK, GONE, REPLY], [], ["tool-call-unanswered"]),
        ([ASK, REPLY, REPLY], [], []),
        ([ASK, REPLY, GONE, REPLY], [], ["session-inconsistent"]),
        ([ASK, THINK], [], ["session-inconsistent"]),
        ([ASK, THINK, ASK, REPLY], [], ["session-inconsistent"]),
        ([ASK, {"type": "hologram"}], [], ["schema-newer"]),
    ],
)
def test_half_a_pair_blocks_if_the_resume_would_fail_or_forget(database, items, blocks, warns):
    set_history(database, items)
    assert codes(database) == (set(blocks), set(warns))


@pytest.mark.parametrize(
    ("rows", "blocks", "warns"),
    [
        ("103", ["history-rolled-back"], ["session-inconsistent"]),
        ("103, 104", [], []),
        ("101, 102", [], ["session-inconsistent"]),
    ],
    ids=["middle", "popped", "trimmed"],
)
def test_rows_lost_since_a_manifest(database, rows, blocks, warns):
    set_history(database, [ASK, REPLY, ASK, REPLY])
    runsync.manifest(database.parent)
    execute(
        database,
        f"DELETE FROM agent_messages WHERE id IN ({rows});"
        "INSERT INTO agent_messages (session_id, message_data) VALUES ('alice', '{}')",
    )
    assert codes(database) == (set(blocks), set(warns))


def test_an_encrypted_session_is_unchecked_until_accepted(tmp_path):
    run = unpack("openai-agents-encrypted", tmp_path) / "openai-agents-encrypted"
    assert runsync.check(run).verdict == "unchecked"
    assert runsync.check(run, accept=["session-unchecked"]).resumable


def test_a_store_that_never_had_a_session(database):
    tables = ("agent_messages", "agent_sessions", "sqlite_sequence")
    execute(database, "".join(f"DELETE FROM {table};" for table in tables))
    assert codes(database, None) == ({"no-session"}, set())


@pytest.mark.parametrize(
    "rows",
    [
        "agent_messages WHERE id = 4",
        "message_structure",
        "branch_reservations",
        *(f"message_structure WHERE id = {row}" for row in (1, 4, 8, 10, 11)),
    ],
)
def test_a_branch_that_lost_rows_blocks(forked, rows):
    execute(forked, f"DELETE FROM {rows}")
    assert codes(forked, None)[0] == {"history-damaged"}


@pytest.mark.parametrize(
    ("index_rows", "items"),
    [("8 AND 8", "8 AND 8"), ("1 AND 8", "5 AND 8"), ("9 AND 16", "9 AND 12")],
)
def test_popping_and_deleting_branches_loses_nothing(forked, index_rows, items):
    runsync.manifest(forked.parent)
    execute(
        forked,
        f"DELETE FROM message_structure WHERE id BETWEEN {index_rows};"
        f"DELETE FROM agent_messages WHERE id BETWEEN {items}",
    )
    assert codes(forked, None) == (set(), set())


def test_stray_index_rows_of_an_older_sdk_only_warn(forked):
    execute(forked, "DROP TABLE branch_reservations; DELETE FROM agent_messages WHERE id = 12")
    assert codes(forked, None) == (set(), {"session-inconsistent"})
