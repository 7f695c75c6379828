"""A capture holds no long lock on a database, and a busy one stops it only if it is needed."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

import runsync
from manifests.capture import collect
from manifests.sqlite import draft, take
from tests.support.runs import execute, query, warning

pytestmark = pytest.mark.usefixtures("in_process")

TABLE = "CREATE TABLE t (n); INSERT INTO t VALUES (0), (zeroblob(2000000)), (0);"
STEP = "UPDATE t SET n = n + 1 WHERE rowid != 2"
CHECKPOINTS = """
CREATE TABLE checkpoints (thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, type,
                          checkpoint, metadata);
CREATE TABLE writes (thread_id, checkpoint_ns, checkpoint_id, task_id, idx, channel, type, value);
"""
COPY = {"leeway": take.Leeway(unlocked=False)}  # or an idle database would be read in place
SERVE = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=0)
database.execute("PRAGMA synchronous=OFF")
for line in sys.stdin:
    try:
        print(database.execute(line).fetchall() and "", flush=True)
    except sqlite3.OperationalError:
        print("locked", flush=True)
"""


@contextmanager
def writer(database, schema=TABLE):
    """Runs each statement in another process, which never waits for a lock."""
    database.parent.mkdir(parents=True, exist_ok=True)
    execute(database, schema)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVE, database], **pipes) as process:

        def succeeds(statement):
            print(statement, file=process.stdin, flush=True)
            return process.stdout.readline().strip() != "locked"

        yield succeeds


@pytest.fixture
def at_each_block(monkeypatch):
    """Sets what happens before each block of a large database is copied."""
    read = draft.read_fully

    def install(action):
        def read_after_action(descriptor, size, offset):
            if os.fstat(descriptor).st_size > 2**20:
                action()
            return read(descriptor, size, offset)

        monkeypatch.setattr(draft, "read_fully", read_after_action)
        monkeypatch.setattr(collect, "pin", lambda *given, **how: take.pin(*given, **how | COPY))

    monkeypatch.setattr(take, "_LOCK_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(collect, "_BRIEF_PATIENCE_SECONDS", 0.05)
    return install


@pytest.mark.parametrize("command", ["push", "check", "manifest", "status"])
def test_a_large_database_is_copied_without_a_lock(
    pushed, store, at_each_block, monkeypatch, command
):
    monkeypatch.setattr(take, "_LARGEST_LOCKED", 2**20)
    commits = []
    with writer(pushed / "state.db") as succeeds:
        at_each_block(lambda: len(commits) < 12 and commits.append(succeeds(STEP)))
        getattr(runsync, command)(pushed)
    assert commits == [True] * 12
    if command == "push":
        runsync.pull(store, copy := pushed.with_name("copy"))
        assert query(copy / "state.db", "SELECT n FROM t WHERE rowid != 2") == [(12,), (12,)]


def test_a_writer_that_never_pauses_is_held_for_one_comparison(
    run, store, at_each_block, monkeypatch
):
    monkeypatch.setattr(take, "_LONGEST_LOCK_SECONDS", 60)
    commits = []
    with writer(run / "state.db") as succeeds:
        at_each_block(lambda: commits.append(succeeds(STEP)))
        assert runsync.push(run, store).resumable
    assert commits.count(False) == 8  # its blocks
    runsync.pull(store, copy := run.with_name("copy"))
    first, last = query(copy / "state.db", "SELECT n FROM t WHERE rowid != 2")
    assert first == last > (0,)


def test_a_lock_is_given_up_at_its_deadline(run, store, at_each_block, monkeypatch):
    monkeypatch.setattr(take, "_LONGEST_LOCK_SECONDS", 0)
    monkeypatch.setattr(collect, "PATIENCE_SECONDS", 0.05)
    commits = []
    with writer(run / "state.db") as succeeds:
        at_each_block(lambda: commits.append(succeeds(STEP)))
        with pytest.raises(runsync.UnavailableError, match=r"state\.db kept changing"):
            runsync.push(run, store)
    assert set(commits) == {True}
    assert not list(store.glob("log/*"))


@pytest.mark.parametrize("mode", ["DELETE", "WAL"])
def test_a_busy_cache_is_left_out_with_its_log(run, store, at_each_block, mode):
    with writer(run / "browser/profile/cache.db") as succeeds:
        for statement in ("PRAGMA locking_mode=EXCLUSIVE", f"PRAGMA journal_mode={mode}", STEP):
            assert succeeds(statement)
        at_each_block(lambda: succeeds(STEP))
        result = runsync.push(run, store)
        assert (result.resumable, "database-busy" in warning(result)) == (True, True)
        runsync.pull(store, copy := run.with_name("copy"))
        assert (os.listdir(copy / "browser/profile"), (copy / "session.db").exists()) == ([], True)
        with pytest.raises(runsync.ConflictError, match="in use"):
            runsync.pull(store, run, force=True)


def test_a_pull_keeps_the_database_that_a_push_left_out_as_busy(run, store, at_each_block):
    with writer(run / "browser/profile/cache.db", TABLE) as succeeds:
        runsync.push(run, store)
        runsync.pull(store, copy := run.with_name("copy"))
        for statement in ("PRAGMA locking_mode=EXCLUSIVE", STEP):
            assert succeeds(statement)
        at_each_block(lambda: succeeds(STEP))
        assert "database-busy" in warning(runsync.push(run))
        assert runsync.pull(store, copy).removed == 0
    assert (copy / "browser/profile/cache.db").exists()


def test_a_job_names_a_busy_database_and_keeps_its_last_copy(run, store, at_each_block, caplog):
    job = runsync.run(run, store, every=None, attach=True, keep_last=1)
    with writer(run / "browser/profile/cache.db", TABLE) as succeeds, job:
        assert job.checkpoint().snapshot == 1
        assert succeeds("PRAGMA locking_mode=EXCLUSIVE")
        at_each_block(lambda: succeeds(STEP))
        for step in "123":
            assert succeeds(STEP)
            (run / "progress").write_text(step)
            assert job.checkpoint().saved
    assert caplog.text.count("Checkpoint incomplete: browser/profile/cache.db") == 1
    assert [snapshot.number for snapshot in runsync.log(store).snapshots] == [4, 1]


def test_a_busy_database_whose_tables_hold_sessions_stops_the_push(run, store, at_each_block):
    with writer(run / "deep/down/graph.db", TABLE + CHECKPOINTS) as succeeds:
        succeeds("PRAGMA locking_mode=EXCLUSIVE")
        succeeds(STEP)
        at_each_block(lambda: succeeds(STEP))
        with pytest.raises(runsync.UnavailableError, match=r"graph\.db kept changing"):
            runsync.push(run, store)


@pytest.mark.parametrize(("mode", "verdict"), [("DELETE", "resumable"), ("MEMORY", "unchecked")])
def test_half_a_transaction_is_never_resumable(run, store, at_each_block, mode, verdict):
    rows = "CREATE TABLE t (n); INSERT INTO t VALUES " + ",".join(["(zeroblob(3000))"] * 50)
    with writer(run / "state.db", rows) as succeeds:
        for statement in (f"PRAGMA journal_mode={mode}", "PRAGMA cache_size=2", "BEGIN"):
            succeeds(statement)
        succeeds("UPDATE t SET n = randomblob(3000)")
        assert runsync.push(run, store).verdict == verdict
    if verdict == "resumable":
        runsync.pull(store, copy := run.with_name("copy"))
        assert query(copy / "state.db", "SELECT DISTINCT n FROM t") == [(bytes(3000),)]
