"""What a checkpoint in mid-run may take over from the one before it, and the last may not."""

import os
import time

import pytest

import runsync
from manifests.capture import reading
from manifests.contract import check_budget
from manifests.model.manifest import CHUNK_SIZE
from manifests.sqlite import health, locks
from tests.support.runs import blocking, execute, items, query
from tests.support.wal_writer import grow, wal_writer

INSERT = "INSERT INTO items (body) VALUES (randomblob(9000))"


@pytest.fixture
def checks(in_process, monkeypatch):
    """Each run of SQLite's check. Every database counts as large, and the budget as spent."""
    ran, check = [], health._answer

    def noting(connection, path, pragma):
        ran.append(pragma)
        return check(connection, path, pragma)

    monkeypatch.setattr(health, "_answer", noting)
    monkeypatch.setattr(check_budget, "_ALWAYS_CHECKED", 0)
    monkeypatch.setattr(check_budget, "_SHARE_OF_TIME", 1e-12)
    return ran


def settle():
    time.sleep(0.03)  # past the clock tick in which a write could hide


def damage(run):
    """Change the count of free pages, which only SQLite's check compares with the rest."""
    with (run / "session.db").open("r+b") as file:
        os.pwrite(file.fileno(), b"\0\0\0\1", 36)


def test_only_the_first_and_last_checkpoints_are_sure_to_be_checked(run, store, checks):
    with runsync.run(run, store, every=None, attach=True) as job:
        for _ in range(3):
            execute(run / "session.db", INSERT)
            settle()
            assert job.checkpoint().outcome == "pushed"
        assert len(checks) == 1
    assert len(checks) == 2


def test_a_check_comes_round_again_once_its_share_allows(run, store, checks, monkeypatch):
    monkeypatch.setattr(check_budget, "_SHARE_OF_TIME", 1)
    with runsync.run(run, store, every=None, attach=True) as job:
        for _ in range(3):
            execute(run / "session.db", INSERT)
            settle()
            job.checkpoint()
        assert len(checks) == 3


def test_damage_that_a_checkpoint_missed_fails_the_last_one(run, store, checks):
    def damage_in_mid_run():
        with runsync.run(run, store, every=None, attach=True) as job:
            job.checkpoint()
            damage(run)
            settle()
            assert (job.checkpoint().outcome, len(checks)) == ("pushed", 1)

    with pytest.raises(runsync.NotResumableError) as raised:
        damage_in_mid_run()
    assert blocking(raised.value) == {"database-corrupt"}


@pytest.mark.skipif(not locks.CAN_HOLD, reason="needs open file description locks")
def test_chunks_are_hashed_again_only_if_they_may_have_changed(run, store, in_process, monkeypatch):
    hashed, blake3 = [], reading.blake3

    def noting(data=b"", **options):
        hashed.extend([data] * (len(data) == CHUNK_SIZE))
        return blake3(data, **options)

    monkeypatch.setattr(reading, "blake3", noting)
    edit = "UPDATE items SET body = randomblob(10000) WHERE id = {}".format
    turns = [[], [edit(100)], [edit(200), "PRAGMA wal_checkpoint(PASSIVE)"], [edit(300)]]
    counts, expected = [], {}
    with wal_writer(run / "session.db") as tell:
        tell(grow(4), "PRAGMA wal_checkpoint(TRUNCATE)")
        with runsync.run(run, store, every=None, attach=True) as job:
            for turn in turns:
                tell(INSERT, *turn)
                settle()
                hashed.clear()
                snapshot = job.checkpoint().snapshot
                counts.append(len(hashed))
                expected[snapshot] = tell("SELECT hex(body) FROM items WHERE id % 100 = 0")
            hashed.clear()
    assert [count >= 15 for count in (*counts, len(hashed))] == [True, False, True, False, True]
    for snapshot, bodies in expected.items():
        runsync.pull(store, copy := store.with_name(f"copy{snapshot}"), at=snapshot)
        assert items(copy) == 420 + snapshot
        found = query(copy / "session.db", "SELECT hex(body) FROM items WHERE id % 100 = 0")
        assert str(found) == bodies


def test_a_prune_keeps_the_last_checkpoint_that_was_checked(run, store, checks):
    def damage_in_mid_run():
        with runsync.run(run, store, every=None, attach=True) as job:
            job.checkpoint()
            damage(run)
            for _ in range(2):
                execute(run / "session.db", "UPDATE items SET body = randomblob(200)")
                settle()
                job.checkpoint()
            assert runsync.prune(store, keep_last=1).runs[0].result.kept == [3, 1]

    with pytest.raises(runsync.NotResumableError):
        damage_in_mid_run()
    assert runsync.pull(store, run.with_name("copy"), fallback=True).snapshot == 1


def test_cleanup_keeps_one_snapshot_if_only_the_end_checked_it(run, store, checks):
    with runsync.run(run, store, every=None, attach=True, cleanup=True) as job:
        for _ in range(2):
            execute(run / "session.db", INSERT)
            settle()
            job.checkpoint()
    assert runsync.prune(store, keep_last=9).runs[0].result.kept == [2]


def test_thinning_never_leaves_only_unchecked_snapshots(run, store, checks, monkeypatch):
    monkeypatch.setattr("runsync._api.run.thinning._FEWEST_CHECKPOINTS", 2)

    def damage_in_mid_run():
        with runsync.run(run, store, every=None, attach=True, keep_last=1) as job:
            job.checkpoint()
            damage(run)
            for _ in range(2):
                execute(run / "session.db", "UPDATE items SET body = randomblob(200)")
                settle()
                assert job.checkpoint().outcome == "pushed"

    with pytest.raises(runsync.NotResumableError):
        damage_in_mid_run()
    assert runsync.pull(store, run.with_name("copy"), fallback=True).snapshot == 1
