"""Crush's rules for the bytes, on projects that Crush 0.46.1 wrote."""

import json
import os
import shutil

import pytest

import runsync
from tests.support import cli
from tests.support.crush import (
    ALPHA1,
    ALPHA2,
    BETA,
    DATABASE,
    NEWER,
    OLDER,
    SHM,
    WAL,
    pretend_installed,
    project,
)
from tests.support.runs import blocking, copy_run, execute, query, warning

pytestmark = pytest.mark.usefixtures("in_process")

LEDGER = "goose_db_version"
NEWER_SCHEMA = (
    f"INSERT INTO {LEDGER} (version_id, is_applied) VALUES (20270101000000, 1);"
    "ALTER TABLE sessions ADD COLUMN mood TEXT;"
)


@pytest.fixture(autouse=True)
def _no_crush_installed(tmp_path, monkeypatch):
    pretend_installed(tmp_path, monkeypatch, None)


@pytest.fixture
def clean(tmp_path):
    return project(tmp_path / "clean", "clean")


@pytest.fixture
def crashed(tmp_path):
    return project(tmp_path / "crashed", "crashed")


def last_row(session):
    return f"rowid = (SELECT max(rowid) FROM messages WHERE session_id = '{session}')"


def set_parts(session, parts):
    return f"UPDATE messages SET parts = '{parts}' WHERE {last_row(session)};"


def delete(session):
    return f"PRAGMA foreign_keys=ON; DELETE FROM sessions WHERE id = '{session}';"


def change(run, script):
    """Unlike a trigger, leaves the order of the sessions as it is."""
    execute(run / DATABASE, f"DROP TRIGGER IF EXISTS update_sessions_updated_at; {script}")


@pytest.mark.parametrize("below", ["", ".crush"])
def test_healthy_projects_list_their_sessions_newest_first(clean, crashed, below):
    result = runsync.check(clean / below)
    assert (result.agent, result.resumable) == ("crush", True)
    assert warning(result) == {"completeness-unchecked"}
    assert [(s.id, s.title, s.items) for s in result.sessions] == [
        (NEWER, "Job alpha2", 8),
        (OLDER, "Job alpha1", 10),
    ]
    assert result.resume_command == f"cd {clean} && crush --session={NEWER}"
    result = runsync.check(crashed / below, expect={"provider": "mock", "model": "mock"})
    assert result.resumable
    assert warning(result) == {"completeness-unchecked", "tool-call-unanswered"}
    assert [s.id for s in result.sessions] == [BETA, ALPHA2, ALPHA1]
    assert blocking(runsync.check(clean, expect={"provider": "x"})) == {"expectation-unmet"}


def test_a_data_folder_of_another_name(clean, tmp_path):
    folder = (clean / ".crush").rename(tmp_path / "my data")
    resume = runsync.check(folder, session=OLDER[:6]).resume_command
    assert resume == f"crush --session={OLDER} '--data-dir={folder}'"


@pytest.mark.parametrize("ignored", [(), ("*-shm",)])
def test_a_copy_with_its_wal_is_whole(crashed, tmp_path, ignored):
    runsync.manifest(crashed)
    assert runsync.verify(copy_run(crashed, tmp_path / "moved", *ignored)).resumable


def test_a_vacuumed_copy_is_no_rollback(crashed, tmp_path):
    runsync.manifest(crashed)
    execute(crashed / DATABASE, f"VACUUM INTO '{tmp_path}/copy'")
    (tmp_path / "copy").replace(crashed / DATABASE)
    assert runsync.check(crashed).resumable


def halve(file):
    os.truncate(file, file.stat().st_size // 2)


def old_wal_beside_newer_database(run):
    old = (run / WAL).read_bytes()
    execute(
        run / DATABASE,
        "INSERT INTO sessions (id, title, created_at, updated_at) VALUES ('new', '', 1, 2e9);"
        "INSERT INTO messages (id, session_id, role, parts, created_at, updated_at) "
        "SELECT id || '2', 'new', role, parts, 1, 1 FROM messages",
    )
    (run / WAL).write_bytes(old)


def zero_header(run):
    with (run / DATABASE).open("r+b") as file:
        file.write(bytes(100))


FILE_DAMAGE = {
    "wal left behind": ("crashed", lambda run: (run / WAL).unlink(), "wal-missing"),
    "wal cut short": ("crashed", lambda run: halve(run / WAL), "wal-damaged"),
    "old wal": ("crashed", old_wal_beside_newer_database, "wal-stale"),
    "database lost": ("clean", lambda run: (run / DATABASE).unlink(), "database-missing"),
    "zero bytes": ("clean", lambda run: (run / DATABASE).write_bytes(b""), "database-empty"),
    "truncated": ("clean", lambda run: halve(run / DATABASE), "database-corrupt"),
    "header zeroed": ("clean", zero_header, "database-corrupt"),
}


@pytest.mark.parametrize("name", FILE_DAMAGE)
def test_damaged_files_block_without_any_manifest(tmp_path, name):
    which, damage, code = FILE_DAMAGE[name]
    damage(run := project(tmp_path, which))
    result = runsync.check(run)
    assert (result.agent, blocking(result)) == ("crush", {code})


@pytest.mark.parametrize("frames", [None, 0, 10, 30, 50, 70, 90])
def test_a_wal_lost_with_its_shm_shows_against_the_manifest(crashed, frames):
    runsync.manifest(crashed)
    (crashed / SHM).unlink()
    if frames is None:
        (crashed / WAL).unlink()
    else:
        size = 32 + frames * 4120
        assert size < (crashed / WAL).stat().st_size
        os.truncate(crashed / WAL, size)
    assert blocking(runsync.check(crashed)) & {"wal-missing", "history-rolled-back"}


def test_the_manifest_remembers_crush_when_its_folder_is_gone(clean):
    runsync.manifest(clean)
    shutil.rmtree(clean / ".crush")
    assert [(f.code, f.path) for f in runsync.check(clean).findings] == [
        ("database-missing", DATABASE)
    ]


ROW_DAMAGE = {
    "session row alone deleted": (f"DELETE FROM sessions WHERE id = '{NEWER}'", "history-missing"),
    "every session deleted": (delete(NEWER) + delete(OLDER), "no-session"),
    "messages lost under their count": (
        "DROP TRIGGER update_session_message_count_on_delete;"
        f"DELETE FROM messages WHERE session_id = '{NEWER}'",
        "history-missing",
    ),
    "gap in the migrations": (f"DELETE FROM {LEDGER} WHERE id = 4", "schema-mismatch"),
    "migrations dropped": (f"DROP TABLE {LEDGER}", "schema-mismatch"),
    "migrations behind": (f"DELETE FROM {LEDGER} WHERE id > 6", "schema-mismatch"),
    "column absent": ("ALTER TABLE sessions DROP COLUMN todos", "schema-mismatch"),
    **{
        f"{table} dropped": (f"DROP TABLE {table}", "schema-mismatch")
        for table in ("sessions", "messages", "files", "read_files")
    },
    "index out of step": (
        "PRAGMA writable_schema=ON; UPDATE sqlite_master SET sql = "
        "replace(sql, '(session_id)', '(role)') WHERE name = 'idx_messages_session_id'",
        "database-corrupt",
    ),
    "text for a session's time": (
        f"UPDATE sessions SET updated_at = 'noon' WHERE id = '{OLDER}'",
        "history-damaged",
    ),
    "text for a message's time": ("UPDATE messages SET created_at = 'noon'", "history-damaged"),
}


@pytest.mark.parametrize("name", ROW_DAMAGE)
def test_damaged_rows_block_without_any_manifest(clean, name):
    script, code = ROW_DAMAGE[name]
    change(clean, script)
    assert blocking(runsync.check(clean)) == {code}


@pytest.mark.parametrize(
    ("parts", "loads"),
    [
        ('[{"type":"text","data":{"text":"hunter2"', False),
        ('[{"type":"hologram","data":{}}]', False),
        ("\ufeff[]", False),
        ("{}", False),
        ("[7]", False),
        ('[{"type":"text"}]', False),
        ('[{"type":"text","data":{"text":7}}]', False),
        ('[{"type":"text","data":{"more":NaN}}]', False),
        ("null", True),
        ('[{"Type":"text","DATA":null}]', True),
        ('[\r\n{"type":"text","data":{"text":"привет 世界","more":[1]}}\r\n] ', True),
    ],
)
def test_parts_are_judged_as_crush_decodes_them(clean, parts, loads):
    change(clean, set_parts(NEWER, parts))
    result = runsync.check(clean)
    assert blocking(result) == (set() if loads else {"history-damaged"})
    assert ("failed to get session messages" in result.findings[0].message) != loads
    assert "hunter2" not in result.model_dump_json()


SURVIVED = {
    "older schema": (
        f"DELETE FROM {LEDGER} WHERE id > 2; DROP TABLE read_files;"
        "ALTER TABLE sessions DROP COLUMN todos; ALTER TABLE sessions DROP summary_message_id;"
        "ALTER TABLE messages DROP provider; ALTER TABLE messages DROP is_summary_message",
        set(),
    ),
    "newer schema": (NEWER_SCHEMA, {"schema-newer"}),
    "count is off": ("UPDATE sessions SET message_count = 3", {"session-inconsistent"}),
    "summary dangles": ("UPDATE sessions SET summary_message_id = 'x'", {"session-inconsistent"}),
    "todos unreadable": ("UPDATE sessions SET todos = '[{'", {"session-inconsistent"}),
    "odd text": ("UPDATE sessions SET title = x'ff00'; UPDATE messages SET model = x'ff'", set()),
    "sub-agent its own parent": (
        "UPDATE sessions SET parent_session_id = id WHERE parent_session_id NOT NULL",
        set(),
    ),
}


@pytest.mark.parametrize("name", SURVIVED)
def test_what_crush_survives_does_not_block(clean, name):
    script, warnings = SURVIVED[name]
    change(clean, script)
    result = runsync.check(clean)
    assert result.resumable
    assert warning(result) == {"completeness-unchecked", *warnings}


@pytest.mark.parametrize(
    "script",
    [set_parts(NEWER, '[{"type":"hologram","data":{}}]'), "ALTER TABLE messages DROP parts"],
)
def test_what_a_newer_crush_may_have_meant_is_unchecked(clean, script):
    change(clean, NEWER_SCHEMA + script)
    assert runsync.check(clean).verdict == "unchecked"


def test_a_sub_agent_is_its_parents_warning_and_cannot_be_asked_for(clean):
    ((child,),) = query(clean / DATABASE, "SELECT id FROM sessions WHERE id LIKE '%$$%'")
    change(clean, set_parts(child, "{"))
    result = runsync.check(clean, session=OLDER)
    assert result.resumable
    assert ("session-inconsistent", OLDER) in [(f.code, f.session) for f in result.findings]
    assert blocking(runsync.check(clean, session=child)) == {"session-missing"}


def test_a_bad_older_session_blocks_only_when_it_is_asked_for(clean, store, tmp_path):
    change(clean, set_parts(OLDER, "{"))
    assert runsync.push(clean, store).resumable
    for command, target in (
        (runsync.check, clean),
        (runsync.verify, clean),
        (runsync.verify, store),
    ):
        result = command(target)
        assert result.resumable
        assert [s.verdict for s in result.sessions] == ["resumable", "not-resumable"]
        assert blocking(command(target, session=OLDER[:8])) == {"history-damaged"}
        assert blocking(command(target, session="nobody")) == {"session-missing"}
    with pytest.raises(runsync.NotResumableError) as refusal:
        runsync.pull(store, tmp_path / "there", session=OLDER)
    assert blocking(refusal.value) == {"history-damaged"}
    assert not (tmp_path / "there").exists()
    assert runsync.pull(store, tmp_path / "there", session=NEWER).resumable
    document = cli.runsync_json("check", tmp_path / "there", "--session", OLDER, code=1)
    assert [s["id"] for s in document["sessions"]] == [NEWER, OLDER]


def test_lost_messages_block_even_if_the_loss_makes_the_session_look_older(clean):
    runsync.manifest(clean)
    change(clean, f"DELETE FROM messages WHERE {last_row(NEWER)}")
    assert blocking(runsync.check(clean)) == {"history-rolled-back"}
    change(clean, f"UPDATE sessions SET updated_at = 1 WHERE id = '{NEWER}'")
    assert blocking(runsync.check(clean)) == {"history-rolled-back"}


def test_a_loss_in_an_older_session_is_not_forgotten(clean):
    runsync.manifest(clean)
    change(clean, f"DELETE FROM messages WHERE {last_row(OLDER)}")
    assert runsync.manifest(clean).resumable
    assert blocking(runsync.check(clean, session=OLDER)) == {"history-rolled-back"}


def test_a_deleted_session_warns_and_predicts_crushs_error(clean):
    runsync.manifest(clean)
    change(clean, delete(NEWER))
    result = runsync.check(clean)
    assert result.resumable
    assert [(f.code, f.session) for f in result.findings] == [("session-gone", NEWER)]
    assert "failed to get session" in result.findings[0].message
    assert blocking(runsync.check(clean, session=NEWER)) == {"session-missing"}


def test_a_summary_covers_earlier_calls_and_may_be_taken_back(crashed):
    change(
        crashed,
        "INSERT INTO messages (id, session_id, role, created_at, updated_at, is_summary_message) "
        f"VALUES ('s', '{BETA}', 'assistant', 2e9, 2e9, 1);"
        f"UPDATE sessions SET summary_message_id = 's' WHERE id = '{BETA}'",
    )
    assert runsync.manifest(crashed).findings == []
    change(crashed, "DELETE FROM messages WHERE id = 's'")
    assert runsync.check(crashed).resumable


def test_configuration_stays_behind_unless_asked_for(clean, store, tmp_path):
    configs = ["crush.json", ".crush/crush.json"]
    for name in configs:
        (clean / name).write_text(json.dumps({"providers": {"x": {"api_key": "hunter2"}}}))
    pushed = runsync.push(clean, store)
    assert {left.path for left in pushed.left_out if left.reason == "login"} == set(configs)
    runsync.pull(store, there := tmp_path / "there")
    assert not any((there / name).exists() for name in configs)
    runsync.push(clean, include_logins=True)
    runsync.pull(store, there)
    assert all((there / name).exists() for name in configs)


def test_the_database_cannot_be_excluded(clean, store):
    with pytest.raises(runsync.UsageError, match="which a resume needs"):
        runsync.push(clean, store, exclude=[".crush"])


@pytest.mark.parametrize("leftover", [None, b"", "whole"])
def test_a_pull_leaves_no_earlier_wal_and_spares_the_project(clean, crashed, store, leftover):
    runsync.push(clean, store)
    if leftover is None:
        (crashed / DATABASE).unlink()
    elif leftover == b"":
        (crashed / DATABASE).write_bytes(leftover)
    assert runsync.pull(store, crashed, force=True).resumable
    assert [(crashed / name).exists() for name in (WAL, SHM, "beta1.txt")] == [False, False, True]
    assert [s.id for s in runsync.check(crashed).sessions] == [NEWER, OLDER]
