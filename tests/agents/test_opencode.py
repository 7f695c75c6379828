"""opencode's rules, on homes that 1.19.5 and 2.2.5 wrote."""

import hashlib
import json
import shutil

import pytest

import runsync
from tests.support.opencode import DATA, home, log_in
from tests.support.runs import blocking, copy_run, execute, query, warning
from tests.support.transcripts import become

pytestmark = pytest.mark.usefixtures("in_process")

NEWER_SCHEMA = "INSERT INTO migration VALUES ('20990101000000_later', 1);"


@pytest.fixture
def user(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return become(monkeypatch, tmp_path / "ann")


@pytest.fixture(params=[1, 2])
def made(request, user):
    return home(user, request.param)


def check_after(made, script, session=None):
    """In the script, OLDEST stands for the oldest session's id, which is the one checked."""
    execute(made.database, script.replace("OLDEST", f"'{made.oldest}'"))
    return runsync.check(made.data, session=session or made.oldest)


def remove(made, pattern):
    for file in made.data.glob(pattern):
        file.unlink()


def install(tmp_path, version):
    (folder := tmp_path / "bin").mkdir(exist_ok=True)
    (folder / "opencode").touch(0o755)
    (folder / "package.json").write_text(json.dumps({"name": "opencode-ai", "version": version}))


def test_a_killed_home_lists_its_sessions_newest_first(made):
    result = runsync.check(made.data, expect={"sessions": "3", "model": "mock"})
    assert (result.agent, result.verdict) == ("opencode", "resumable")
    assert [result.sessions[0].id, result.sessions[-1].id] == [made.killed, made.oldest]
    assert [each.status for each in result.sessions] == ["in a tool call", "", ""]
    assert ("session-suspended" in warning(result)) == (made.sessions == "session_v2")
    assert result.resume_command == f"cd {made.project} && opencode --session={made.killed}"


def test_another_data_folder_is_named_in_the_command(made, tmp_path):
    folder = copy_run(made.data, tmp_path / "data/opencode")
    assert f"&& XDG_DATA_HOME={folder.parent} opencode" in runsync.check(folder).resume_command
    folder = folder.rename(tmp_path / "saved")
    resume = runsync.check(folder).resume_command
    assert f"&& OPENCODE_DB={folder}/opencode.db opencode" in resume
    assert ("--standalone" in resume) == (made.sessions == "session_v2")


def test_a_copy_without_its_wal_lacks_the_killed_session(made):
    remove(made, "opencode.db-*")
    assert blocking(runsync.check(made.data, session=made.killed)) == {"session-missing"}


def test_a_copy_without_its_database_is_still_recognised(made, tmp_path):
    remove(made, "opencode.db*")
    result = runsync.check(made.data.rename(tmp_path / "saved"))
    assert (result.agent, blocking(result)) == ("opencode", {"database-missing"})


def test_a_home_with_no_session_is_stored_but_not_resumable(made, store):
    execute(made.database, "PRAGMA foreign_keys=ON; DELETE FROM project")
    pushed = runsync.push(made.data, store)
    assert (pushed.outcome, blocking(pushed)) == ("pushed", {"no-session"})


def test_homes_from_before_the_first_session_and_before_the_database(user):
    (data := user / DATA).mkdir(parents=True)
    (data / "auth.json").write_text("{}")
    assert blocking(runsync.check(data)) == {"no-session"}
    (data / "log").mkdir()
    (data / "log/opencode.log").touch()
    assert blocking(runsync.check(data)) == {"no-session"}
    (data / "storage/session/global").mkdir(parents=True)
    (data / "storage/session/global/ses_1.json").write_text("{}")
    assert runsync.check(data).verdict == "unchecked"


def first(table, condition="1"):
    return f"rowid = (SELECT min(rowid) FROM {table} WHERE session_id = OLDEST AND {condition})"


def drop(table, condition):
    return f"DELETE FROM {table} WHERE {first(table, condition)};"


DAMAGE = [
    (1, drop("part", """instr(data, '"type":"tool"')"""), "history-damaged"),
    (1, "DELETE FROM event;" + drop("message", "1"), "history-damaged"),
    (1, "DELETE FROM part; DELETE FROM message", "history-missing"),
    (1, "DELETE FROM part; DELETE FROM event", "history-missing"),
    (1, f"UPDATE part SET data = '{{' WHERE {first('part')}", "history-damaged"),
    (1, "UPDATE event_sequence SET seq = 0", "history-damaged"),
    (1, "DELETE FROM migration WHERE rowid = 20", "schema-mismatch"),
    (2, drop("session_message", "type = 'user'"), "history-damaged"),
    (2, drop("session_message", "type = 'assistant'"), "history-damaged"),
    (2, drop("session_message", """instr(data, '"finish":"stop"')"""), "history-damaged"),
    (2, "DELETE FROM session_message WHERE session_id = OLDEST", "history-missing"),
    (
        2,
        f"UPDATE session_message SET data = '' WHERE {first('session_message')}",
        "history-damaged",
    ),
    (2, "DELETE FROM event_sequence", "history-damaged"),
    (2, "DELETE FROM instruction_blob", "history-damaged"),
    (2, "INSERT INTO blob_ref VALUES (OLDEST, 'm', 'gone', 1)", "history-damaged"),
    (2, "DELETE FROM migration WHERE id LIKE '%_job'", "schema-mismatch"),
    (2, "DELETE FROM migration", "schema-mismatch"),
]


@pytest.mark.parametrize(("line", "script", "code"), DAMAGE)
def test_damaged_rows_block_without_any_manifest(user, line, script, code):
    assert blocking(check_after(home(user, line), script)) == {code}


REVERT_1 = """
CREATE TEMP TABLE undone AS SELECT id, rowid AS n FROM message
    WHERE session_id = OLDEST LIMIT 9 OFFSET 2;
INSERT INTO event SELECT id, OLDEST, 1000 + n, 'message.removed.1', json_object('messageID', id)
    FROM undone;
UPDATE event_sequence SET seq = 2000 WHERE aggregate_id = OLDEST;
PRAGMA foreign_keys=ON; DELETE FROM message WHERE id IN (SELECT id FROM undone);
"""
REVERT_2 = """
DELETE FROM session_message WHERE session_id = OLDEST AND seq > 10;
UPDATE event_sequence SET seq = seq + 2 WHERE aggregate_id = OLDEST;
"""
NEW_SESSION = """
INSERT INTO session_v2 (id, project_id, slug, directory, version, time_created, time_updated)
SELECT 'ses_new', project_id, slug, directory, version, 9e12, 9e12 FROM session_v2 LIMIT 1
"""
HARMLESS = [
    (1, REVERT_1),
    (1, "DELETE FROM event; DELETE FROM event_sequence; VACUUM"),
    (1, "UPDATE session SET parent_id = id WHERE parent_id NOT NULL"),
    (1, "DELETE FROM part WHERE session_id IN (SELECT id FROM session WHERE parent_id NOT NULL)"),
    (1, "DROP TABLE migration; CREATE TABLE __drizzle_migrations (id)"),
    (2, REVERT_2),
    (2, "PRAGMA foreign_keys=ON; DELETE FROM session_v2 WHERE parent_id NOT NULL"),
    (2, "DELETE FROM instruction_state"),
    (2, NEW_SESSION),
]


@pytest.mark.parametrize(("line", "script"), HARMLESS)
def test_what_opencode_does_or_survives_does_not_block(user, line, script):
    runsync.manifest((made := home(user, line)).data)
    result = check_after(made, script)
    assert result.resumable
    assert result.sessions[0].id == made.killed


def test_a_newer_opencode_only_warns_unless_the_history_has_moved(made):
    table = "session_message" if made.sessions == "session_v2" else "part"
    change = "type = 'hologram'" if table != "part" else """data = '{"type":"hologram"}'"""
    script = f"{NEWER_SCHEMA} UPDATE {table} SET {change} WHERE {first(table)};"
    script += f"UPDATE {made.sessions} SET version = substr(version, 1, 2) || '99.0'"
    result = check_after(made, script)
    assert result.resumable
    assert {"schema-newer", "version-newer"} <= warning(result)
    execute(made.database, f"ALTER TABLE {table} RENAME TO later")
    assert runsync.check(made.data).verdict == "unchecked"


def test_the_installed_line_must_be_able_to_read_the_session(made, tmp_path):
    install(tmp_path, "2.2.5")  # which converts a database of 1.x
    assert runsync.check(made.data).resumable
    install(tmp_path, "1.19.5")
    expected = {"agent-unfit"} if made.sessions == "session_v2" else set()
    assert blocking(runsync.check(made.data)) == expected


def test_a_pull_points_sessions_and_snapshots_to_the_mapped_project(made, store, tmp_path):
    there, project = tmp_path / "there", copy_run(made.project, tmp_path / "app")
    (snapshot,) = made.data.glob("snapshot/*/*")
    snapshot.rename(snapshot.with_name(hashlib.sha1(bytes(made.project)).hexdigest()))
    for file in (*made.data.glob("snapshot/*/*/config"), *made.data.rglob("alternates")):
        file.write_text(file.read_text().replace("/home/dev/project", str(made.project)))
    runsync.push(made.data, store)
    for path_map in ({made.project: project}, None):  # a later pull remembers the place
        assert runsync.pull(store, there, path_map=path_map).resume_command.startswith(
            f"cd {project} && "
        )
        folders = f"SELECT directory FROM {made.sessions} UNION SELECT worktree FROM project"
        assert set(query(there / "opencode.db", folders)) - {("/",)} == {(str(project),)}
        (moved,) = there.glob("snapshot/*/*")
        assert moved.name == hashlib.sha1(bytes(project)).hexdigest()
        assert (moved / "objects/info/alternates").read_text().startswith(f"{project}/.git/")
        assert runsync.status(there, store).changes == []
    shutil.rmtree(project)
    assert blocking(runsync.check(there)) == {"path-missing"}


def test_of_a_converted_session_the_copy_that_changed_last_counts(user, tmp_path):
    made, old = home(user, 2), home(tmp_path / "old", 1)
    script = f"ATTACH '{old.database}' AS old;"
    script += "".join(f"CREATE TABLE {t} AS SELECT * FROM old.{t};" for t in ("message", "part"))
    script += "CREATE TABLE session AS SELECT * FROM session_v2 WHERE id = OLDEST;"
    script += "".join(
        f"UPDATE {t} SET session_id = OLDEST WHERE session_id = '{old.killed}';"
        for t in ("message", "part")
    )
    script += """INSERT INTO kv VALUES ('migration.v1-v2', '{"phase":"completed"}', 1, 1)"""
    install(tmp_path, "2.2.5")
    result = check_after(made, script)
    assert (result.resumable, result.sessions[-1].items) == (True, 5)
    result = check_after(made, "UPDATE session SET time_updated = time_updated + 1")
    assert (blocking(result), result.sessions[-1].items) == ({"agent-unfit"}, 3)


def test_the_reply_that_a_kill_cut_off_is_missed(user):
    made = home(user, 2)
    script = "DELETE FROM session_message WHERE rowid = (SELECT max(rowid) FROM session_message)"
    assert blocking(check_after(made, script, made.killed)) == {"history-damaged"}


def rename_database(made, file):
    for old in list(made.data.glob("opencode.db*")):
        old.rename(f"{file}{old.name.removeprefix('opencode.db')}")


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_database_that_the_variable_names(user, is_elsewhere, tmp_path, store, monkeypatch):
    execute((made := home(user, 2)).database, log_in("s3cret"))
    (folder := tmp_path / "elsewhere" if is_elsewhere else made.data).mkdir(exist_ok=True)
    rename_database(made, folder / "work.db")
    monkeypatch.setenv("OPENCODE_DB", str(folder / "work.db"))
    (run,) = runsync.backup(store, agents=True).runs
    assert (run.result.agent, run.result.verdict) == ("opencode", "resumable")
    assert b"s3cret" not in runsync.cat(run.url, "work.db").content
    monkeypatch.delenv("OPENCODE_DB")
    resume = runsync.pull(run.url, tmp_path / "copy").resume_command
    assert f"OPENCODE_DB={tmp_path}/copy/work.db opencode" in resume


def test_a_channels_database_is_judged_if_the_usual_one_is_unused(made):
    execute(made.database, "PRAGMA wal_checkpoint(TRUNCATE)")
    shutil.copy(made.database, made.data / "opencode-backup.db")
    assert "session-unchecked" not in warning(runsync.check(made.data))
    shutil.copy(made.database, made.data / "opencode-beta.db")
    assert "session-unchecked" in warning(runsync.check(made.data))
    execute(made.database, f"DELETE FROM {made.sessions}")
    assert f"OPENCODE_DB={made.data}/opencode-beta.db" in runsync.check(made.data).resume_command
