"""A push of a live WAL database needs no copy, and a slow one gives way to the agent."""

import shutil
import sqlite3
import threading
from contextlib import closing

import pytest

import runsync
from manifests.capture import holds
from manifests.sqlite import locks, transaction
from manifests.system.scratch import Scratch
from tests.support.cli import wait_until
from tests.support.faults import intercept
from tests.support.runs import execute, items
from tests.support.wal_writer import grow, is_self_consistent, wal_writer

pytestmark = pytest.mark.skipif(not locks.CAN_HOLD, reason="needs open file description locks")

MB = 2**20
INSERT = "INSERT INTO items (body) VALUES (randomblob(9000))"


@pytest.fixture
def scratch_sizes(in_process, monkeypatch):
    """The size of each scratch file that is asked for, but for the run's small index."""
    sizes, new_file = [], Scratch.new_file

    def noting(scratch, size=0):
        sizes.extend([size] * (size > 1000))
        return new_file(scratch, size)

    monkeypatch.setattr(Scratch, "new_file", noting)
    return sizes


@pytest.fixture
def in_mid_upload(run, in_process, monkeypatch):
    """Takes an action, for which the first upload stalls while most of the database is unread."""
    execute(run / "session.db", f"PRAGMA synchronous=OFF; {grow(16)}")
    monkeypatch.setattr("syncer.repository.pack_writer.PACKS_IN_FLIGHT", 1)
    monkeypatch.setattr(holds, "_POLL_SECONDS", 0.005)
    actions, lock = [], threading.Lock()

    def hook(_method, args, proceed):
        if args and "packs/" in str(args[0]):
            with lock:
                while actions:
                    actions.pop()()
        return proceed()

    intercept(monkeypatch, hook)
    return actions.append


def restored_items(store):
    copy = store.with_name("copy")
    assert runsync.pull(store, copy).resumable
    return items(copy)


def test_a_live_database_is_pushed_checked_and_verified_with_no_copy(run, store, scratch_sizes):
    with wal_writer(run / "session.db") as tell:
        tell(grow(2))
        assert runsync.push(run, store).live
        assert all(look(run).resumable for look in (runsync.check, runsync.verify))
        assert runsync.push(run).outcome == "unchanged"
    assert (scratch_sizes, restored_items(store)) == ([], 220)


def test_a_stalled_upload_lets_the_wal_restart(
    run, store, in_mid_upload, scratch_sizes, monkeypatch
):
    monkeypatch.setattr(holds, "WAL_GROWTH_LIMIT", MB // 2)
    with wal_writer(run / "session.db") as tell:

        def write_until_the_wal_is_empty():
            tell(grow(1))
            wait_until(lambda: tell("PRAGMA wal_checkpoint(TRUNCATE)") == "[(0, 0, 0)]", 10)

        tell(INSERT)
        in_mid_upload(write_until_the_wal_is_empty)
        result = runsync.push(run, store, jobs=1)
    assert MB // 2 < sum(scratch_sizes) < 3 * MB
    assert result.bytes_sent < 20 * MB
    assert restored_items(store) == 1721


def test_a_checkpoint_that_waits_for_readers_is_let_pass(run, store, in_mid_upload):
    answers = []
    with wal_writer(run / "session.db") as tell:
        waiting = (INSERT, "PRAGMA busy_timeout=10000", "PRAGMA wal_checkpoint(TRUNCATE)")
        in_mid_upload(lambda: answers.append(tell(*waiting)))
        assert runsync.push(run, store, jobs=1).resumable
    assert (answers, restored_items(store)) == (["[(0, 0, 0)]"], 1621)


def test_a_writer_that_reconnects_costs_no_copy(run, store, in_mid_upload, scratch_sizes):
    with wal_writer(run / "session.db") as tell:
        tell("close")
        in_mid_upload(lambda: tell("open", INSERT, "close"))
        assert runsync.push(run, store, jobs=1).resumable
    assert sum(scratch_sizes) < MB
    assert restored_items(store) == 1621


def test_checkpoints_of_a_reconnecting_writer_cost_no_copy(run, store, scratch_sizes):
    with wal_writer(run / "session.db") as tell:
        tell(grow(2), "close")
        with runsync.run(run, store, every=None, attach=True) as job:
            for _ in range(2):
                tell("open", INSERT, "close")
                assert job.checkpoint().outcome == "pushed"
            with wal_writer(run / "session.db") as reader:  # as if it had closed during a capture
                tell("open", INSERT, "close")
                left = [
                    shutil.copy(f"{run}/session.db{e}", store.parent) for e in ("", "-wal", "-shm")
                ]
                reader("close")
            for file in left:
                shutil.copy(file, run)
            assert job.checkpoint().outcome == "pushed"
            tell("open", "close")
    assert (scratch_sizes, restored_items(store)) == ([], 223)


@pytest.mark.parametrize("how", ["stay", "reconnect"])
def test_every_checkpoint_of_a_random_writer_is_a_committed_state(run, store, how):
    with wal_writer(run / "session.db") as tell:
        tell(f"random 2 {how}")
        with runsync.run(run, store, every=None, attach=True) as job:
            snapshots = {job.checkpoint().snapshot for _ in range(4)}
    for snapshot in snapshots:
        runsync.pull(store, copy := store.with_name(f"copy{snapshot}"), at=snapshot)
        with closing(sqlite3.connect(copy / "session.db")) as database:
            assert is_self_consistent(database)


def test_a_checkpoint_leaves_a_gap_for_an_overdue_wal(run, store, in_process, monkeypatch):
    monkeypatch.setattr(transaction, "WAL_GROWTH_LIMIT", MB // 2)
    monkeypatch.setattr(transaction, "_CHECKPOINT_WAIT_SECONDS", 30)
    with (
        wal_writer(run / "session.db") as tell,
        runsync.run(run, store, every=None, attach=True) as job,
    ):
        job.checkpoint()
        tell(grow(1))
        checkpoint = threading.Thread(target=job.checkpoint)
        checkpoint.start()
        checkpoint.join(0.3)
        assert checkpoint.is_alive()
        assert tell("PRAGMA wal_checkpoint(TRUNCATE)") == "[(0, 0, 0)]"
        checkpoint.join()
    assert restored_items(store) == 120
