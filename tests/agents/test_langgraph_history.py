"""The earlier rows that a LangGraph thread needs, on a store that LangGraph wrote.

`plain` has an ordinary channel. `chat` has a delta channel with no snapshot, `long` has one whose
last snapshot is row 30, and `nested` is paused in a subgraph that has one.
"""

import msgpack
import pytest

import runsync
from tests.support.runs import blocking, execute, query, unpack, warning

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def database(tmp_path):
    return unpack("langgraph-delta", tmp_path) / "langgraph-delta/checkpoints.sqlite"


def blocked(database):
    return {s.id for s in runsync.check(database.parent).sessions if s.verdict != "resumable"}


def prune(database, older):
    execute(database, f"DELETE FROM writes WHERE {older}; DELETE FROM checkpoints WHERE {older}")


def change_latest(database, **fields):
    ((stored,),) = query(database, "SELECT checkpoint FROM checkpoints WHERE rowid = 8")
    changed = msgpack.packb(msgpack.unpackb(stored) | fields).hex()
    execute(database, f"UPDATE checkpoints SET checkpoint = x'{changed}' WHERE rowid = 8")
    return runsync.check(database.parent, session="plain")


def test_keeping_only_the_latest_checkpoints_breaks_only_delta_channels(database):
    assert blocked(database) == set()
    latest = "SELECT max(checkpoint_id) FROM checkpoints GROUP BY thread_id, checkpoint_ns"
    prune(database, f"checkpoint_id NOT IN ({latest})")
    assert blocked(database) == {"chat", "long", "nested"}


def test_rows_before_the_last_snapshot_can_go(database):
    runsync.manifest(database.parent)
    prune(
        database,
        "checkpoint_id IN (SELECT checkpoint_id FROM checkpoints WHERE rowid BETWEEN 17 AND 29)",
    )
    assert runsync.check(database.parent, session="long").findings == []


@pytest.mark.parametrize(
    ("script", "threads"),
    [
        ("DELETE FROM writes", {"chat", "long", "nested"}),
        ("DROP TABLE writes", {"chat", "long", "nested"}),
        ("DELETE FROM writes WHERE rowid = 13", {"chat"}),
        ("DELETE FROM writes WHERE rowid = 38", {"long"}),
        ("DELETE FROM writes WHERE channel LIKE 'branch:%'", set()),
        ("UPDATE writes SET value = x'92' WHERE rowid IN (3, 13)", {"chat"}),
        ("UPDATE checkpoints SET checkpoint = x'92' WHERE rowid IN (2, 30)", {"long"}),
        ("DELETE FROM checkpoints WHERE rowid = 34", {"nested"}),
        ("DELETE FROM checkpoints WHERE rowid = 38", set()),  # the subgraph redoes a step
        ("DELETE FROM checkpoints WHERE rowid >= 34", {"nested"}),
    ],
)
def test_a_lost_row_blocks_the_threads_that_need_it(database, script, threads):
    execute(database, script)
    assert blocked(database) == threads


def test_a_loop_of_parents_ends(database):
    execute(database, "UPDATE checkpoints SET parent_checkpoint_id = checkpoint_id WHERE rowid = 9")
    assert blocked(database) == set()


def test_a_finished_subgraphs_rows_can_be_pruned(database):
    execute(
        database,
        "INSERT INTO checkpoints SELECT thread_id, '', 'f' || checkpoint_id, checkpoint_id, type, "
        "checkpoint, metadata FROM checkpoints WHERE rowid = 34;"
        "DELETE FROM checkpoints WHERE rowid = 36",
    )
    assert blocked(database) == set()


def test_one_of_a_steps_parallel_writes_is_missed_against_a_manifest(database):
    execute(
        database,
        "CREATE TEMP TABLE twin AS SELECT * FROM writes WHERE rowid = 13;"
        "UPDATE twin SET task_id = 'twin'; INSERT INTO writes SELECT * FROM twin",
    )
    runsync.manifest(database.parent)
    execute(database, "DELETE FROM writes WHERE task_id = 'twin'")
    assert blocking(runsync.check(database.parent, session="chat")) == {"history-rolled-back"}


def test_damage_inside_a_stored_object_blocks(database):
    result = change_latest(database, channel_values={"log": msgpack.ExtType(5, b"\x94\xa1")})
    assert blocking(result) == {"history-damaged"}


def test_a_newer_format_only_warns_unless_it_hides_the_state(database):
    execute(database, "ALTER TABLE writes ADD COLUMN more")
    result = change_latest(database, v=5)
    assert result.resumable
    assert [found.code for found in result.findings].count("schema-newer") == 2
    result = change_latest(database, channel_values={"log": msgpack.ExtType(8, b"\x01")})
    assert result.verdict == "unchecked"


def test_a_store_with_no_thread_has_no_session(database):
    execute(database, "DELETE FROM checkpoints; DELETE FROM writes")
    result = runsync.check(database.parent)
    assert (blocking(result), warning(result)) == ({"no-session"}, {"completeness-unchecked"})
