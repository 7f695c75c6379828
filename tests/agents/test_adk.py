"""Google ADK's rules, on databases and artifacts that the real program wrote."""

import json
import shutil

import pytest

import runsync
from tests.support.runs import blocking, copy_run, execute, tree, unpack, warning

pytestmark = pytest.mark.usefixtures("in_process")

SESSIONS = ".adk/artifacts/apps/notes/users/test_user/sessions"
NOTE = f"{SESSIONS}/alpha1/artifacts/note.txt"
HOSTED = ("K_SERVICE", "KUBERNETES_SERVICE_HOST")


@pytest.fixture(autouse=True)
def _not_hosted(monkeypatch):
    for name in (*HOSTED, "ADK_DISABLE_LOCAL_STORAGE", "ADK_FORCE_LOCAL_STORAGE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def agent(tmp_path):
    return unpack("adk-crashed", tmp_path) / "agents/notes"


@pytest.fixture
def app(tmp_path):
    """An application's own folder, with a database in the SQLAlchemy schema."""
    return unpack("adk-sqlalchemy", tmp_path / "app")


def change(agent, script):
    execute(agent / ".adk/session.db", script)


def codes(result):
    return {found.code for found in result.findings}


def test_sessions_facts_and_command(agent):
    result = runsync.check(agent)
    assert [(s.id, s.items, s.verdict) for s in result.sessions] == [
        (name, 4, "resumable") for name in ("beta1", "alpha2", "alpha1")
    ]
    assert result.facts == {"sessions": 3, "events": 12, "app": ["notes"]}
    assert [f.session for f in result.findings if f.code == "tool-call-unanswered"] == ["beta1"]
    assert result.resume_command == f"adk run --session_id=beta1 {agent} Continue."


@pytest.mark.parametrize("part", [".", ".adk", ".."])
def test_a_copy_without_the_database_is_recognised_and_blocked(agent, part):
    run = (agent / part).resolve()
    assert (runsync.check(run).agent, runsync.check(run).verdict) == ("adk", "resumable")
    (agent / ".adk/session.db").unlink()
    assert blocking(runsync.check(run)) == {"database-missing"}


def test_one_of_several_agents_without_its_database_blocks(agent):
    copy_run(agent, agent.with_name("second"), "*.db")
    assert blocking(runsync.check(agent.parent)) == {"database-missing"}


def test_the_settings_folder_is_no_run(tmp_path):
    (tmp_path / ".adk").mkdir()
    (tmp_path / ".adk/config.json").write_text("{}")
    assert runsync.check(tmp_path / ".adk").agent == "generic"


def test_no_session_blocks(agent):
    change(agent, "DELETE FROM events; DELETE FROM sessions")
    assert blocking(runsync.check(agent)) == {"no-session"}


@pytest.mark.parametrize(
    ("script", "code"),
    [
        *((f"DELETE FROM events WHERE rowid = {n}", "history-damaged") for n in (1, 2, 3, 4)),
        ("DELETE FROM events WHERE session_id = 'alpha1'", "history-missing"),
        ("DELETE FROM sessions WHERE id = 'alpha1'", "history-missing"),
        ("UPDATE events SET event_data = '{' WHERE rowid = 4", "history-damaged"),
        ("UPDATE sessions SET state = '[]' WHERE id = 'alpha1'", "history-damaged"),
        ("UPDATE sessions SET state = '{}' WHERE id = 'alpha1'", "history-damaged"),
    ],
)
def test_damage_blocks_only_its_session(agent, script, code):
    change(agent, script)
    assert blocking(runsync.check(agent, session="alpha1")) == {code}
    assert runsync.check(agent, session="alpha2").resumable


@pytest.mark.parametrize("table", ["app_states", "user_states"])
def test_lost_shared_state_blocks(agent, table):
    change(agent, f"DELETE FROM {table}")
    assert blocking(runsync.check(agent)) == {"history-damaged"}


def test_a_session_that_an_older_release_dated_by_the_clock_passes(agent):
    change(agent, "UPDATE events SET event_data = json_remove(event_data, '$.node_info')")
    change(agent, "UPDATE sessions SET update_time = update_time + 5")
    assert runsync.check(agent, session="alpha1").resumable


def test_deleting_a_session_or_an_artifact_only_warns(agent):
    assert runsync.manifest(agent).resumable
    change(agent, "PRAGMA foreign_keys=ON; DELETE FROM sessions WHERE id = 'beta1'")
    shutil.rmtree(agent / NOTE)
    result = runsync.check(agent, session="alpha1")
    assert result.resumable
    assert {"session-gone", "file-missing"} <= warning(result)


@pytest.mark.parametrize(
    "lost", [".adk/artifacts", f"{SESSIONS}/alpha1", f"{NOTE}/versions/0/note.txt"]
)
def test_missing_artifacts_block(agent, lost):
    (agent / lost).rename(agent.parent / "aside")
    assert blocking(runsync.check(agent, session="alpha1")) == {"file-missing"}


def test_a_binary_artifact_needs_its_metadata(agent):
    version = agent / NOTE / "versions/0"
    (version / "note.txt").write_bytes(b"\x89PNG")
    (version / "metadata.json").write_text('{"mimeType": "image/png"}')
    assert runsync.check(agent, session="alpha1").resumable
    (version / "metadata.json").unlink()
    assert blocking(runsync.check(agent, session="alpha1")) == {"history-damaged"}


def test_a_changed_artifact_shows_against_a_manifest(agent):
    assert runsync.manifest(agent).resumable
    (agent / NOTE / "versions/0/note.txt").write_text("note")
    assert blocking(runsync.check(agent, session="alpha1")) == {"history-rolled-back"}
    assert runsync.check(agent).resumable


@pytest.mark.parametrize(("session", "expected"), [("alpha1", {"index-stale"}), ("beta1", set())])
def test_a_later_artifact_shows_an_older_database_unless_killed(agent, session, expected):
    versions = agent / SESSIONS / session / "artifacts/note.txt/versions"
    copy_run(versions / "0", versions / "1")
    (versions / "1/metadata.json").write_text(json.dumps({"createTime": 2e9}))
    assert blocking(runsync.check(agent, session=session)) == expected


def test_sessions_with_one_id_are_told_apart(agent):
    change(agent, "INSERT INTO sessions VALUES ('notes', 'ann', 'alpha1', '{}', 1, 1)")
    names = [session.id for session in runsync.check(agent).sessions]
    assert names == ["beta1", "alpha2", "alpha1@notes/test_user", "alpha1@notes/ann"]
    assert runsync.check(agent, session=names[3]).resume_command == f"adk web {agent.parent}"


def test_a_renamed_folder_blocks_unless_the_code_names_the_app(agent, store, tmp_path):
    runsync.push(agent, store)
    assert runsync.pull(store, tmp_path / "elsewhere/notes").resumable
    there = tmp_path / "other"
    assert blocking(runsync.pull(store, there)) == {"transcript-misplaced"}
    with (there / "agent.py").open("a") as code:
        code.write('app = App(name="notes", root_agent=root_agent)\n')
    assert runsync.check(there).resumable


@pytest.mark.parametrize("variable", HOSTED)
def test_a_hosted_environment_blocks_until_storage_is_forced(agent, monkeypatch, variable):
    monkeypatch.setenv(variable, "x")
    assert blocking(runsync.check(agent)) == {"storage-off"}
    (agent / ".env").write_text("ADK_FORCE_LOCAL_STORAGE=1\n")
    assert runsync.check(agent).resumable
    monkeypatch.setenv("ADK_DISABLE_LOCAL_STORAGE", "true")
    assert blocking(runsync.check(agent)) == {"storage-off"}


def test_events_from_the_future_warn(agent):
    change(agent, "UPDATE events SET timestamp = timestamp + 1e9")
    assert "session-inconsistent" in warning(runsync.check(agent))


def test_every_dotenv_stays_behind_but_an_example_does_not(agent, store, tmp_path):
    for name in (".env", "notes/.env", "notes/.env.example"):
        (agent.parent / name).write_text("GOOGLE_API_KEY=x\n")
    runsync.push(agent.parent, store)
    runsync.pull(store, tmp_path / "copy")
    assert [file.name for file in (tmp_path / "copy").rglob(".env*")] == [".env.example"]


def test_the_sqlalchemy_schema_is_known_by_its_tables(app):
    (app / "sessions.db").rename(app / "state.sqlite")
    result = runsync.check(app)
    assert (result.agent, result.verdict, result.resume_command) == ("adk", "resumable", None)
    assert "file-missing" in warning(result)  # its artifacts may be in any service
    (app / "agent.py").touch()
    uri = f"--session_service_uri=sqlite+aiosqlite:///{app}/state.sqlite"
    assert uri in runsync.check(app).resume_command
    assert runsync.manifest(app).resumable
    (app / "state.sqlite").unlink()
    assert blocking(runsync.check(app)) == {"database-missing"}


def test_the_first_push_leaves_out_the_login_beside_the_tables(app, store, tmp_path):
    (app / ".env").write_text("GOOGLE_API_KEY=x\n")
    runsync.push(app, store)
    runsync.pull(store, tmp_path / "copy")
    assert list(tree(tmp_path / "copy")) == ["sessions.db"]


NEWER = "UPDATE adk_internal_metadata SET value = '2';"


@pytest.mark.parametrize(
    ("script", "verdict", "code"),
    [
        ("DELETE FROM events WHERE rowid = 4", "not-resumable", "history-damaged"),
        ("DELETE FROM adk_internal_metadata", "not-resumable", "schema-mismatch"),
        ("DROP TABLE events", "not-resumable", "schema-mismatch"),
        ("ALTER TABLE events ADD COLUMN labels", "resumable", "schema-newer"),
        (NEWER, "resumable", "schema-newer"),
        (f"{NEWER} ALTER TABLE events RENAME TO turns", "unchecked", "session-unchecked"),
        ("ALTER TABLE events RENAME event_data TO actions", "unchecked", "session-unchecked"),
    ],
)
def test_damaged_newer_and_older_schemas(app, script, verdict, code):
    execute(app / "sessions.db", script)
    result = runsync.check(app)
    assert (result.agent, result.verdict) == ("adk", verdict)
    assert code in codes(result)


def test_a_backup_beside_the_database_is_not_judged_in_its_place(agent, store):
    runsync.push(agent, store)
    backup = shutil.copy(agent / ".adk/session.db", agent / ".adk/session.db.bak")
    result = runsync.check(agent, session="beta1")
    assert result.resume_command == f"adk run --session_id=beta1 {agent} Continue."
    runsync.push(agent)
    backup.rename(backup.with_suffix(".old"))
    assert runsync.check(agent).resumable
    change(agent, "UPDATE events SET event_data = '{x' WHERE session_id = 'beta1'")
    assert blocking(runsync.check(agent))
