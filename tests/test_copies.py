"""Runs copied by other tools: `check` and `verify` catch what the copy lost."""

import os
import shutil

import pytest

import runsync
from tests.support import cli
from tests.support.runs import (
    add_history,
    blocking,
    copy_run,
    crash_after,
    execute,
    flip_bit,
    strix_run,
    tree,
    warning,
)

DATABASE = ".state/agents.db"


def test_a_copy_without_its_database_is_refused(strix, tmp_path):
    copy = copy_run(strix, tmp_path / "copy", "*.db")
    assert (
        f"{DATABASE}: the session database is missing" in cli.runsync("check", copy, code=1).stdout
    )


def test_a_zero_byte_database_is_refused_and_its_wal_survives(strix):
    (strix / DATABASE).write_bytes(b"")
    before = tree(strix)
    assert "zero-byte" in cli.runsync("check", strix, code=1).stdout
    assert tree(strix) == before


def test_another_runs_database_is_refused(tmp_path):
    run = strix_run(tmp_path, "completed")
    execute(run / DATABASE, "UPDATE agent_messages SET session_id = 'other' || session_id")
    assert "belongs to another run" in cli.runsync("check", run, code=1).stdout


@pytest.mark.parametrize("keep_shm", [True, False])
@pytest.mark.parametrize(
    "damage",
    [
        os.unlink,
        lambda wal: os.truncate(wal, wal.stat().st_size // 2),
        lambda wal: os.truncate(wal, wal.stat().st_size - 1),
        flip_bit,
        lambda wal: flip_bit(wal, -1),
    ],
    ids=["left behind", "halved", "one byte short", "one bit", "last bit"],
)
def test_verify_catches_wal_damage(strix, tmp_path, damage, keep_shm):
    runsync.manifest(strix)
    copy = copy_run(strix, tmp_path / "copy", *([] if keep_shm else ["*-shm"]))
    assert runsync.verify(copy).resumable
    damage(copy / f"{DATABASE}-wal")
    result = runsync.verify(copy)
    assert result.exit_code == 1
    assert DATABASE in {found.path for found in result.findings if found.code == "file-changed"}


def test_a_copy_whose_wal_was_folded_in_still_verifies(strix):
    runsync.manifest(strix)
    execute(strix / DATABASE, "SELECT count(*) FROM agent_messages")
    assert not (strix / f"{DATABASE}-wal").exists()
    assert runsync.verify(strix).findings == []


def test_verify_does_not_trust_size_and_mtime(run):
    runsync.manifest(run)
    flip_bit(run / "notes/plan.md", keep_times=True)
    assert blocking(runsync.verify(run)) == {"file-changed"}


def test_what_a_resume_does_not_need_only_warns(run):
    (run / "empty").mkdir()
    runsync.manifest(run)
    (run / "empty").rmdir()
    (run / ".DS_Store").write_text("x")
    (run / "index.json").chmod(0o600)
    result = runsync.verify(run)
    assert result.resumable
    assert warning(result) == {"file-missing", "file-added", "mode-changed"}


def test_verify_needs_an_intact_manifest(run):
    with pytest.raises(runsync.NotFoundError):
        runsync.verify(run)
    runsync.manifest(run)
    manifest = run / ".runsync/manifest.jsonl"
    lines = manifest.read_bytes().splitlines(keepends=True)
    manifest.write_bytes(b"".join(lines[:1] + lines[2:]))
    with pytest.raises(runsync.NotResumableError, match="damaged"):
        runsync.verify(run)


def test_check_says_when_completeness_is_unchecked(run):
    assert warning(runsync.check(run)) == {"completeness-unchecked"}
    assert not (run / ".runsync").exists()
    runsync.manifest(run)
    add_history(run)
    assert runsync.check(run).findings == []


def test_an_older_database_blocks_until_accepted(run, store):
    shutil.copy(run / "session.db", run.parent / "old.db")
    add_history(run)
    runsync.push(run, store)
    shutil.copy(run.parent / "old.db", run / "session.db")
    for _ in range(2):  # a push that is not resumable does not lower the bar
        assert blocking(runsync.push(run)) == {"history-rolled-back"}
    accepted = runsync.push(run, accept=["history-rolled-back"])
    assert accepted.resumable
    assert [found.accepted for found in accepted.findings] == [True]
    assert runsync.pull(store, run.parent / "b").resumable


def test_deleting_rows_and_vacuuming_are_not_rollbacks(run):
    add_history(run, 500)
    runsync.manifest(run)
    execute(run / "session.db", "DELETE FROM items WHERE id > 3; VACUUM")
    assert runsync.check(run).findings == []


def test_a_vanished_or_emptied_database_blocks_without_a_known_agent(run):
    runsync.manifest(run)
    (run / "session.db").unlink()
    assert blocking(runsync.check(run)) == {"database-missing"}
    execute(run / "session.db", "CREATE TABLE items (id)")
    assert blocking(runsync.check(run)) == {"database-empty"}


def test_an_orphaned_wal_blocks(run):
    crash_after(run / "session.db", "INSERT INTO items (body) VALUES (1)")
    (run / "session.db").unlink()
    assert blocking(runsync.check(run)) == {"wal-orphaned"}


def test_trouble_in_a_deep_database_only_warns(run):
    (run / "work/vendor").mkdir(parents=True)
    (run / "work/vendor/empty.db").touch()
    (run / "work/vendor/cut.sqlite").write_bytes((run / "session.db").read_bytes()[:5000])
    result = runsync.check(run)
    assert result.resumable
    assert warning(result) >= {"database-empty", "database-corrupt"}
