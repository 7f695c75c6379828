"""Runs copied by other tools: `check` and `verify` catch what the copy lost."""

import os
import shutil
import time

import pytest

import runsync
from manifests.agents import table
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
    unpack,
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


@pytest.mark.parametrize(
    "damage", [lambda wal: flip_bit(wal, 17), lambda wal: os.truncate(wal, 10)], ids=["salt", "cut"]
)
def test_a_wal_with_a_damaged_header_blocks_without_a_manifest(run, damage):
    crash_after(run / "session.db", "INSERT INTO items (body) VALUES (1)")
    (run / "session.db-shm").unlink()
    damage(run / "session.db-wal")
    assert blocking(runsync.check(run)) == {"wal-damaged"}


def test_a_lone_shm_tells_of_a_lost_wal_and_a_pull_clears_it(run, store):
    time.sleep(0.05)  # so that the stat cache takes the database
    runsync.push(run, store)
    twin = copy_run(run, run.parent / "twin")
    for body, judged in (("1", warning), ("zeroblob(90000)", blocking)):
        crash_after(twin / "session.db", f"INSERT INTO items (body) VALUES ({body})")
        shutil.copy(twin / "session.db-shm", run)
        assert "wal-missing" in judged(runsync.push(run, dry_run=True))
    assert runsync.pull(store, run).findings == runsync.check(run).findings == []


def test_a_database_behind_a_link_resumes_here_but_in_no_copy(run, store):
    (run / "session.db").rename(run.parent / "elsewhere.db")
    (run / "session.db").symlink_to("../elsewhere.db")
    assert "link-outside" in warning(runsync.check(run))
    assert blocking(runsync.push(run, store)) == {"link-outside"}
    (run.parent / "elsewhere.db").rename(run / "real.db")
    (run / "session.db").unlink()
    (run / "session.db").symlink_to("real.db")
    assert runsync.push(run).resumable


def test_a_database_without_its_header_is_unchecked(run):
    flip_bit(run / "session.db", 0)
    assert runsync.check(run).verdict == "unchecked"


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("session.db-journal", os.mkdir),
        ("session.db-journal", lambda path: path.write_text("Dear diary")),
        ("session.db-shm", lambda path: path.symlink_to("index.json")),
    ],
)
def test_what_only_has_a_sidecars_name_is_kept(run, store, name, make):
    make(run / name)
    assert runsync.push(run, store).verdict == "unchecked"
    runsync.pull(store, run.parent / "copy")
    assert tree(run.parent / "copy") == tree(run)


@pytest.fixture
def rolled_back(run, store):
    """A loss that only the store's history shows, in its newest snapshot."""
    shutil.copy(run / "session.db", run.parent / "old.db")
    add_history(run)
    runsync.push(run, store)
    shutil.copy(run.parent / "old.db", run / "session.db")
    assert not runsync.push(run).resumable
    return run


def test_a_salvaged_loss_is_remembered_until_accepted(rolled_back, store, tmp_path):
    copy = tmp_path / "copy"
    runsync.pull(store, copy, salvage=True)
    for command in (runsync.check, runsync.verify, runsync.push):
        assert blocking(command(copy)) == {"run-salvaged"}
    assert runsync.push(copy, accept=["run-salvaged"]).resumable
    assert runsync.check(copy).findings == []


def test_a_loss_accepted_by_a_pull_reaches_the_store(rolled_back, store, tmp_path):
    runsync.pull(store, tmp_path / "copy", accept=["history-rolled-back"])
    assert runsync.push(tmp_path / "copy").outcome == "pushed"
    assert runsync.verify(store).resumable


def test_losing_the_state_does_not_clear_a_loss(rolled_back, store):
    shutil.rmtree(rolled_back / ".runsync")
    with pytest.raises(runsync.ConflictError):
        runsync.push(rolled_back, store)
    assert blocking(runsync.push(rolled_back, store, force=True)) == {"history-rolled-back"}
    assert blocking(runsync.push(rolled_back)) == {"history-rolled-back"}


def test_rules_that_the_pusher_lacked_are_run_by_the_puller(tmp_path, store, in_process):
    agent = unpack("adk-crashed", tmp_path) / "agents/notes"
    runsync.push(agent, store)
    (agent / "more").write_text("work")
    with pytest.MonkeyPatch.context() as older_release:
        older_release.setattr(table, "AGENTS", tuple(set(table.AGENTS) - {"adk"}))
        assert runsync.push(agent).verdict == "unchecked"
    assert runsync.pull(store, tmp_path / "copy/notes").resumable
