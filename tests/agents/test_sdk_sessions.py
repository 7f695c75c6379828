"""The OpenAI Agents SDK's and LangGraph's stores, as those libraries wrote them."""

import pytest

import runsync
from tests.support.crush import connected
from tests.support.runs import blocking, execute, query, strix_run, unpack, warning

pytestmark = pytest.mark.usefixtures("in_process")

FILES = {"openai-agents": "sessions.db", "langgraph": "checkpoints.sqlite"}
SESSIONS = {"openai-agents": [("bob", 4), ("alice", 10)], "langgraph": [("paused", 3), ("done", 5)]}
LATEST = "checkpoint_id = (SELECT max(checkpoint_id) FROM checkpoints)"


def database_of(agent, folder):
    return unpack(agent, folder) / agent / FILES[agent]


@pytest.fixture(params=FILES)
def agent(request):
    return request.param


@pytest.fixture
def database(agent, tmp_path):
    return database_of(agent, tmp_path)


def drop_sidecars(database):
    for end in ("-wal", "-shm"):
        database.with_name(database.name + end).unlink()


def test_a_killed_writers_sessions_arrive_whole(agent, database, store, tmp_path):
    assert runsync.push(database.parent, store).findings == []
    for result in (runsync.verify(store), runsync.pull(store, tmp_path / "there")):
        assert (result.agent, result.findings) == (agent, [])
        assert [(s.id, s.items) for s in result.sessions] == SESSIONS[agent]
    assert blocking(runsync.verify(store, session="carol")) == {"session-missing"}


def test_an_open_store_is_healthy(database):
    with connected(database, "SELECT * FROM sqlite_master"):
        result = runsync.check(database.parent)
    assert (result.live, result.resumable) == (True, True)


@pytest.mark.parametrize("depth", ["", "data/state"])
@pytest.mark.parametrize("loss", ["wal", "file", "content", "tables"])
def test_silent_losses_show_against_the_manifest(agent, database, depth, loss):
    run = database.parent
    (run / depth).mkdir(parents=True, exist_ok=True)
    for file in list(run.glob(f"{database.name}*")):
        file.rename(run / depth / file.name)
    (run / "app.py").write_text("pass")
    assert runsync.manifest(run).agent == agent
    drop_sidecars(database := run / depth / database.name)
    if loss == "content":
        database.write_bytes(b"")
    elif loss != "wal":
        database.unlink()
    if loss == "tables":
        execute(database, "CREATE TABLE other (a); INSERT INTO other VALUES (1)")
    result = runsync.check(run)
    assert result.agent == agent
    assert ("wal-missing" if loss == "wal" else "database-missing") in blocking(result)


def test_a_lost_session_that_is_asked_for_blocks_without_a_manifest(agent, database):
    drop_sidecars(database)
    result = runsync.check(database.parent, session=SESSIONS[agent][0][0])
    assert blocking(result) == {"session-missing"}


def test_a_named_agent_needs_its_database(agent, run):
    assert blocking(runsync.check(run, agent=agent)) == {"database-missing"}


@pytest.mark.parametrize(
    ("agent", "script", "code"),
    [
        ("openai-agents", "UPDATE agent_messages SET message_data = '{'", "history-damaged"),
        (
            "openai-agents",
            "UPDATE agent_messages SET message_data = char(65279) || message_data",
            "history-damaged",
        ),
        ("openai-agents", "DROP TABLE agent_messages", "history-missing"),
        ("openai-agents", "ALTER TABLE agent_messages DROP message_data", "history-missing"),
        ("openai-agents", "DELETE FROM agent_messages", "history-missing"),
        (
            "openai-agents",
            "DELETE FROM agent_messages; DELETE FROM agent_sessions",
            "database-empty",
        ),
        ("langgraph", "DROP TABLE checkpoints", "history-missing"),
        ("langgraph", "DELETE FROM checkpoints", "history-missing"),
        ("langgraph", "ALTER TABLE checkpoints DROP metadata", "schema-mismatch"),
        (
            "langgraph",
            "UPDATE checkpoints SET checkpoint_id = rowid, type = NULL",
            "history-damaged",
        ),
        *(
            ("langgraph", f"UPDATE {change} WHERE {LATEST}", "history-damaged")
            for change in (
                "checkpoints SET checkpoint = substr(checkpoint, 1, 200)",
                "checkpoints SET checkpoint = NULL",
                "checkpoints SET checkpoint = 7",
                "checkpoints SET checkpoint = x'01'",
                "checkpoints SET metadata = '{'",
                "writes SET value = x'92'",
            )
        ),
    ],
)
def test_damage_blocks_without_any_manifest(agent, database, script, code):
    execute(database, script)
    result = runsync.check(database.parent)
    assert (result.agent, blocking(result)) == (agent, {code})


@pytest.mark.parametrize(
    ("agent", "script", "warnings"),
    [
        ("openai-agents", "DELETE FROM agent_messages WHERE id > 12", set()),
        (
            "openai-agents",
            "PRAGMA foreign_keys=ON; DELETE FROM agent_sessions WHERE session_id = 'bob'",
            {"session-gone"},
        ),
        ("openai-agents", 'UPDATE agent_messages SET message_data = \'{"a":\r\n"世界"} \'', set()),
        (
            "openai-agents",
            "ALTER TABLE agent_messages RENAME TO log; ALTER TABLE agent_sessions RENAME TO chats",
            set(),
        ),
        (
            "openai-agents",
            "CREATE TABLE message_structure (id, session_id, message_id);"
            "ALTER TABLE agent_messages ADD COLUMN more",
            set(),
        ),
        ("langgraph", "DELETE FROM writes", {"session-inconsistent"}),
        ("langgraph", "DROP TABLE writes", {"session-inconsistent"}),
        ("langgraph", "ALTER TABLE writes DROP task_path", set()),
        (
            "langgraph",
            f"DELETE FROM checkpoints WHERE thread_id = 'paused' AND NOT {LATEST}",
            set(),
        ),
        (
            "langgraph",
            "DELETE FROM checkpoints WHERE thread_id = 'paused';"
            "DELETE FROM writes WHERE thread_id = 'paused'",
            {"session-gone"},
        ),
    ],
)
def test_what_the_library_does_or_survives_is_no_rollback(agent, database, script, warnings):
    runsync.manifest(database.parent)
    execute(database, script)
    result = runsync.check(database.parent)
    assert (result.resumable, warning(result)) == (True, warnings)


def test_a_thread_that_went_backwards_blocks(tmp_path):
    database = database_of("langgraph", tmp_path)
    assert [s.status for s in runsync.manifest(database.parent).sessions] == ["paused", ""]
    execute(database, f"DELETE FROM checkpoints WHERE {LATEST}")
    assert blocking(runsync.check(database.parent)) == {"history-rolled-back"}


def test_an_encrypted_thread_is_unchecked(tmp_path):
    database = database_of("langgraph", tmp_path)
    execute(database, f"UPDATE checkpoints SET type = 'msgpack+aes' WHERE {LATEST}")
    assert runsync.check(database.parent).verdict == "unchecked"
    assert runsync.check(database.parent, session="done").resumable


def test_sessions_of_one_name_in_two_databases_are_told_apart(tmp_path):
    first, second = (database_of("openai-agents", tmp_path / "run" / name) for name in "ab")
    execute(second, "UPDATE agent_messages SET message_data = '' WHERE session_id = 'alice'")
    assert query(first, "SELECT count(*) FROM agent_messages") == [(14,)]
    assert runsync.check(tmp_path / "run", session="alice@a").resumable
    assert blocking(runsync.check(tmp_path / "run", session="alice@b")) == {"history-damaged"}


def test_a_folder_of_strix_runs_is_not_taken_for_the_sdks(tmp_path):
    assert runsync.check(strix_run(tmp_path).parent).agent == "generic"
