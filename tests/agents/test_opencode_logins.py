"""Logins in database rows: they reach no store, and a pull leaves this machine's in place."""

import os

import pytest
import zstandard

import runsync
from manifests.contract import check_budget
from manifests.sqlite import locks
from manifests.system import scratch
from tests.support.crush import connected
from tests.support.opencode import DATA, home, log_in
from tests.support.runs import blocking, crash_after, execute, flip_bit, query, warning
from tests.support.transcripts import become
from tests.support.wal_writer import wal_writer

pytestmark = pytest.mark.usefixtures("in_process")

KEY, OTHER_KEY = "sk-of-the-first-machine", "sk-of-the-second-machine"
KEEP_OLD_BYTES = "PRAGMA secure_delete=OFF;"
HISTORY = "SELECT * FROM session_message ORDER BY id"


@pytest.fixture
def ann(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return home(become(monkeypatch, tmp_path / "ann"), 2)


def stored_bytes(store):
    """Everything in a store, decompressed."""
    found = b""
    for data in (file.read_bytes() for file in store.rglob("*") if file.is_file()):
        found += data
        while data.startswith(zstandard.FRAME_HEADER):
            frame = zstandard.ZstdDecompressor().decompressobj()
            found, data = found + frame.decompress(data), frame.unused_data
    return found


def keys(database):
    return [
        key for (key,) in query(database, "SELECT json_extract(value, '$.key') FROM credential")
    ]


def rename(made, title):
    execute(made.database, f"UPDATE session_v2 SET title = '{title}'")


def assert_all_agree(data, store, **options):
    assert runsync.verify(data).resumable
    assert runsync.status(data, store).changes == []
    assert runsync.push(data, store, **options).outcome == "unchanged"


@pytest.mark.parametrize("write", [execute, crash_after])
@pytest.mark.parametrize(
    "script",
    [
        log_in(KEY),
        log_in(KEY * 2000),
        log_in(KEY) + "DELETE FROM credential WHERE id = 'cred_1';",
        log_in(KEY * 2000) + log_in("") + "INSERT INTO kv VALUES ('a', zeroblob(5000), 1, 1);",
        f"INSERT INTO account VALUES ('a', 'e', 'u', '{KEY}', '{KEY}', 1, 1, 1);",
        f"INSERT INTO control_account VALUES ('e', 'u', '{KEY}', '{KEY}', 1, 1, 1, 1);",
    ],
    ids=["key", "long key", "logged out", "pages reused", "account", "control account"],
)
def test_no_stored_byte_has_the_key(ann, store, tmp_path, write, script):
    write(ann.database, KEEP_OLD_BYTES + script)
    assert any(KEY.encode() in file.read_bytes() for file in ann.data.glob("opencode.db*"))
    assert runsync.push(ann.data, store).resumable
    assert b"Job beta1" in stored_bytes(store)
    assert KEY.encode() not in stored_bytes(store)
    runsync.pull(store, tmp_path / "copy", as_is=True)
    assert query(tmp_path / "copy/opencode.db", HISTORY) == query(ann.database, HISTORY)


def test_a_running_agent_and_a_backup_of_its_database_give_no_key_either(ann, store):
    execute(ann.database, log_in(KEY))
    (ann.data / "opencode.db.bak").write_bytes(ann.database.read_bytes())
    with connected(ann.database, log_in(KEY, "cred_2")):
        pushed = runsync.push(ann.data, store)
    assert pushed.live
    assert "opencode.db#credential" in [left.path for left in pushed.left_out]
    assert KEY.encode() not in stored_bytes(store)
    assert keys(ann.database) == [KEY, KEY]


@pytest.mark.parametrize("name", ["backup/opencode.db", "a/b/opencode-dev (1).db.bak"])
def test_a_copy_of_the_database_in_a_subfolder_gives_no_key(ann, store, name):
    execute(ann.database, log_in(KEY))
    (ann.data / name).parent.mkdir(parents=True)
    (ann.data / name).write_bytes(ann.database.read_bytes())
    assert runsync.push(ann.data, store).resumable
    assert KEY.encode() not in stored_bytes(store)


def test_a_new_table_of_credentials_stays_behind_and_survives_a_pull(ann, store, tmp_path):
    log_in_anew = "INSERT INTO provider_token VALUES (1, '{}');".format
    execute(ann.database, "CREATE TABLE provider_token (id, access_token);" + log_in_anew(KEY))
    assert "opencode.db#provider_token" in [x.path for x in runsync.push(ann.data, store).left_out]
    runsync.pull(store, copy := tmp_path / "copy")
    execute(copy / "opencode.db", log_in_anew(OTHER_KEY))
    rename(ann, "later")
    runsync.push(ann.data, store)
    runsync.pull(store, copy)
    assert query(copy / "opencode.db", "SELECT access_token FROM provider_token") == [(OTHER_KEY,)]
    assert KEY.encode() not in stored_bytes(store)


def test_a_credential_column_beside_other_data_warns_and_empties_nothing(ann, store, tmp_path):
    execute(ann.database, "ALTER TABLE project ADD COLUMN api_key")
    assert "schema-newer" in warning(runsync.push(ann.data, store))
    runsync.pull(store, tmp_path / "copy")
    assert query(tmp_path / "copy/opencode.db", "SELECT count(*) FROM project") == [(1,)]


def test_a_share_secret_of_1_x_stays_behind(tmp_path, store):
    made = home(tmp_path, 1)
    execute(made.database, f"INSERT INTO session_share VALUES ('s', 'i', '{KEY}', 'u', 1, 1)")
    assert runsync.push(made.data, store).resumable
    assert KEY.encode() not in stored_bytes(store)


@pytest.mark.parametrize("damage", ["header", "cut", "wal", "gone"])
def test_a_database_too_damaged_to_clean_is_withheld(ann, store, tmp_path, damage):
    (execute if damage in ("header", "cut") else crash_after)(ann.database, log_in(KEY))
    match damage:
        case "header":
            flip_bit(ann.database, 3)
        case "cut":
            ann.database.write_bytes(ann.database.read_bytes()[:-5000])
        case "wal":
            flip_bit(ann.data / "opencode.db-wal")
        case "gone":
            ann.database.unlink()
    pushed = runsync.push(ann.data, store)
    assert not pushed.resumable
    assert "database-withheld" in warning(pushed)
    assert KEY.encode() not in stored_bytes(store)
    assert runsync.status(ann.data, store).changes == []
    runsync.push(ann.data, store, include_logins=True)
    assert KEY.encode() in stored_bytes(store)


def test_logging_in_and_out_is_no_change(ann, store):
    runsync.push(ann.data, store)
    for script in (log_in(KEY * 2000), log_in(OTHER_KEY), "DELETE FROM credential"):
        execute(ann.database, script)
        assert_all_agree(ann.data, store)
        assert runsync.diff(ann.data, store).changes == []


def test_a_small_change_uploads_little(ann, store):
    filler = "INSERT INTO kv SELECT id, randomblob(60000), 1, 1 FROM migration;"
    execute(ann.database, filler + log_in(KEY))
    first = runsync.push(ann.data, store)
    execute(ann.database, "INSERT INTO event_sequence VALUES (hex(randomblob(3000)), 0, NULL)")
    assert 0 < runsync.push(ann.data, store).bytes_sent < first.bytes_sent / 5


def test_include_logins_keeps_them_for_that_push_only(ann, store, tmp_path):
    execute(ann.database, log_in(KEY))
    assert runsync.push(ann.data, store, include_logins=True).left_out == []
    assert_all_agree(ann.data, store, include_logins=True)
    runsync.pull(store, copy := tmp_path / "copy")
    assert keys(copy / "opencode.db") == [KEY]
    assert_all_agree(copy, store, include_logins=True)
    runsync.push(ann.data, other := tmp_path / "other")
    assert KEY.encode() not in stored_bytes(other)


def test_a_manifest_from_the_generic_rules_still_verifies(ann):
    execute(ann.database, log_in(KEY))
    runsync.manifest(ann.data, agent="generic")
    assert runsync.verify(ann.data, agent="opencode").resumable


def test_a_lost_wal_is_noticed_by_a_push(ann, store):
    runsync.push(ann.data, store)
    for sidecar in ann.data.glob("opencode.db-*"):
        sidecar.unlink()
    assert "wal-missing" in blocking(runsync.push(ann.data, store))


@pytest.mark.parametrize("as_is", [False, True])
def test_both_machines_stay_logged_in_as_the_run_goes_back_and_forth(ann, store, tmp_path, as_is):
    execute(ann.database, log_in(KEY))
    runsync.push(ann.data, store)
    bob = home(tmp_path / "bob", 2)  # has logged in, and has no session yet
    crash_after(bob.database, "PRAGMA foreign_keys=ON; DELETE FROM project;" + log_in(OTHER_KEY))
    for made, text in ((ann, "ann's"), (bob, "bob's")):
        (made.data / "log").mkdir(exist_ok=True)
        (made.data / "log/opencode.log").write_text(text)
    runsync.push(ann.data, store)

    pulled = runsync.pull(store, bob.data, as_is=as_is, path_map={ann.project: bob.project})
    assert pulled.resumable
    assert keys(bob.database) == [OTHER_KEY]
    assert_all_agree(bob.data, store)
    rename(bob, "from bob")
    runsync.push(bob.data, store)

    execute(ann.database, log_in(KEY * 500))  # a refreshed token
    assert runsync.pull(store, ann.data).set_aside == []
    assert query(ann.database, "SELECT DISTINCT title FROM session_v2") == [("from bob",)]
    assert keys(ann.database) == [KEY * 500]
    assert_all_agree(ann.data, store)
    assert b"-machine" not in stored_bytes(store)


def test_sessions_that_were_never_pushed_are_a_conflict_and_force_keeps_the_login(
    ann, store, tmp_path
):
    runsync.push(ann.data, store)
    bob = home(tmp_path / "bob", 1)
    execute(bob.database, log_in(OTHER_KEY))
    with pytest.raises(runsync.ConflictError):
        runsync.pull(store, tmp_path / "bob" / DATA)
    assert "opencode.db" in runsync.pull(store, bob.data, force=True).set_aside
    assert keys(bob.database) == [OTHER_KEY]


@pytest.mark.parametrize("force", [False, True], ids=["replaced", "set aside"])
def test_a_pull_that_dies_with_no_database_in_place_keeps_the_login(
    ann, store, tmp_path, monkeypatch, force
):
    runsync.push(ann.data, store)
    runsync.pull(store, copy := tmp_path / "copy")
    database, replace = copy / "opencode.db", os.replace
    crash_after(database, log_in(OTHER_KEY) + "UPDATE session_v2 SET title = 'mine';" * force)
    rename(ann, "later")
    runsync.push(ann.data, store)

    def die_at_database(source, target):
        if target == database:
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", die_at_database)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                runsync.pull(store, copy, force=force)
            assert not database.exists()
    assert runsync.pull(store, copy).resumable
    assert keys(database) == [OTHER_KEY]
    assert not (copy / ".runsync/logins").exists()


def test_a_pull_that_would_log_the_machine_out_is_refused(ann, store, tmp_path):
    runsync.push(ann.data, store)
    runsync.pull(store, copy := tmp_path / "copy")
    execute(copy / "opencode.db", log_in(OTHER_KEY))
    execute(ann.database, "DROP TABLE credential")
    runsync.push(ann.data, store)
    with pytest.raises(runsync.ConflictError, match="no table credential"):
        runsync.pull(store, copy)
    assert keys(copy / "opencode.db") == [OTHER_KEY]


def test_the_generic_rules_store_no_login_row_and_log_no_machine_out(ann, store, tmp_path):
    execute(ann.database, log_in(KEY))
    runsync.push(ann.data, store, agent="generic")
    assert KEY.encode() not in stored_bytes(store)
    runsync.pull(store, copy := tmp_path / "copy")
    assert_all_agree(copy, store, agent="generic")
    execute(copy / "opencode.db", log_in(OTHER_KEY))
    rename(ann, "from ann")
    runsync.push(ann.data, store)
    runsync.pull(store, copy)
    assert keys(copy / "opencode.db") == [OTHER_KEY]


@pytest.fixture
def no_room(monkeypatch):
    """Call it to have every later copy refused."""

    def refuse(*_):
        raise runsync.UnavailableError("no room", "")

    return lambda: monkeypatch.setattr(scratch, "require_room", refuse)


@pytest.mark.skipif(not locks.CAN_HOLD, reason="needs open file description locks")
def test_without_room_for_a_copy_the_same_bytes_are_stored_with_a_warning(ann, store, no_room):
    with wal_writer(ann.database) as tell:
        tell(KEEP_OLD_BYTES + log_in(KEY * 2000))
        assert "database-unchecked" not in warning(runsync.push(ann.data, store))
        no_room()
        assert runsync.push(ann.data, store).outcome == "unchanged"
        tell("UPDATE session_v2 SET title = 'new'")
        result = runsync.push(ann.data, store)
    assert (result.resumable, "database-unchecked" in warning(result)) == (True, True)
    assert KEY.encode() not in stored_bytes(store)


@pytest.mark.skipif(not locks.CAN_HOLD, reason="needs open file description locks")
def test_a_checkpoint_in_mid_run_makes_no_copy(ann, store, monkeypatch):
    monkeypatch.setattr(check_budget, "_ALWAYS_CHECKED", 0)
    monkeypatch.setattr(check_budget, "_SHARE_OF_TIME", 1e-12)
    with (
        wal_writer(ann.database) as tell,
        runsync.run(ann.data, store, every=None, attach=True) as job,
        monkeypatch.context() as in_mid_run,
    ):
        job.checkpoint()
        in_mid_run.delattr(scratch.Scratch, "new_file")
        tell(log_in(KEY) + "UPDATE session_v2 SET title = 'new'")
        assert job.checkpoint().outcome == "pushed"
    assert runsync.verify(store).resumable
    assert KEY.encode() not in stored_bytes(store)
