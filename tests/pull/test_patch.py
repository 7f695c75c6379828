"""A pull onto an older copy of a database commits only the pages that differ."""

import os
import random
import shutil

import pytest

import runsync
from manifests.capture.reading import Reader
from manifests.contract.agent import Agent
from manifests.system.scan import stat_of
from syncer.pull import install, patch, stages
from tests.support.cli import wait_until
from tests.support.runs import add_history, execute, flip_bit, items, query, small_run, tree

pytestmark = pytest.mark.usefixtures("in_process")

CHANGES = {
    "grown": "INSERT INTO items (body) VALUES (randomblob(90000))",
    "grown by zeros": "INSERT INTO items (body) VALUES (zeroblob(900000))",
    "edited": "UPDATE items SET body = randomblob(4000) WHERE id % 50 = 0",
    "shrunk": "DELETE FROM items WHERE id > 100; VACUUM",
    "other pages": "PRAGMA journal_mode=DELETE; PRAGMA page_size=1024; VACUUM; "
    "PRAGMA journal_mode=WAL",
    "other journal": "PRAGMA journal_mode=DELETE; UPDATE items SET body = 1 WHERE id = 1",
}


class Copies:
    def __init__(self, folder):
        self.source, self.target = small_run(folder / "source"), folder / "target"
        self.database = self.target / "session.db"
        add_history(self.source, rows=200, size=4000)
        os.utime(self.source / "session.db", (1e9, 1e9))
        runsync.push(self.source, folder / "store")
        runsync.pull(folder / "store", self.target)
        self.url, self.inode = folder / "store", self.database.stat().st_ino
        self.old = items(self.target)

    def move_on(self, script=CHANGES["grown"]):
        execute(self.source / "session.db", script)
        os.utime(self.source / "session.db", (1.1e9, 1.1e9))  # a pull trusts no recent mtime
        runsync.push(self.source)

    def pull(self, **options):
        assert runsync.pull(self.url, self.target, **options).resumable
        assert runsync.verify(self.target).findings == []

    def was_patched(self):
        return self.database.stat().st_ino == self.inode


@pytest.fixture
def copies(tmp_path, monkeypatch):
    monkeypatch.setattr(patch, "_SMALLEST", 0)
    monkeypatch.setattr(patch, "_LARGEST_SHARE", 1)
    monkeypatch.setattr("syncer.repository.local_chunks._HINT_WORTH_LOADING", 0)
    return Copies(tmp_path)


@pytest.mark.parametrize("change", CHANGES)
def test_the_result_is_the_pushed_file(copies, change):
    copies.move_on(CHANGES[change])
    copies.pull()
    assert tree(copies.target) == tree(copies.source)
    assert copies.was_patched() != change.startswith("other")
    assert copies.database.stat().st_nlink == 1
    assert copies.database.stat().st_mtime == 1.1e9


def test_what_a_pull_wrote_is_not_hashed_again_unless_it_changed(copies, monkeypatch):
    copies.move_on()
    with monkeypatch.context() as patched:
        patched.delattr(Reader, "read_stable")
        patched.setattr(Agent, "is_index", lambda self, path: False)
        runsync.pull(copies.url, copies.target)
    flip_bit(copies.database, keep_times=True)
    copies.move_on()
    with pytest.raises(runsync.ConflictError):
        runsync.pull(copies.url, copies.target)


def test_rot_that_stat_does_not_show_is_repaired(copies, monkeypatch):
    copies.move_on()
    flip_bit(copies.database, keep_times=True)
    wait_until(lambda: not stat_of(copies.database).is_fresh())  # a fresh file is always hashed
    monkeypatch.setattr(
        "manifests.directory.stat_cache.StatCache.lookup",
        lambda cache, path, _: cache.entries[path] if path in cache.keys else None,
    )
    copies.pull()
    assert tree(copies.target) == tree(copies.source)


def test_a_salvaged_database_with_a_damaged_header_can_be_replaced(copies):
    before = copies.database.read_bytes()
    (copies.source / "session.db").write_bytes(before[:16] + bytes(2) + before[18:])  # page size
    runsync.push(copies.source)
    runsync.pull(copies.url, copies.target, salvage=True)
    copies.pull(at=1)
    assert copies.database.read_bytes() == before


def test_a_backup_made_of_hard_links_keeps_its_content(copies, tmp_path):
    backup = shutil.copytree(copies.target, tmp_path / "backup", copy_function=os.link)
    copies.move_on()
    copies.pull()
    assert (items(backup), items(copies.target)) == (copies.old, copies.old + 1)


def test_a_local_change_is_set_aside_whole(copies):
    add_history(copies.target, rows=7)
    copies.move_on()
    copies.pull(force=True)
    (kept,) = copies.target.glob(".runsync/replaced/*/session.db")
    assert items(kept.parent) == copies.old + 7


def test_the_rules_see_the_new_database_and_edit_only_a_copy(copies, monkeypatch):
    def adapt(_, edits):
        (seen,) = edits.view.database("session.db").execute("SELECT count(*) FROM items").fetchone()
        assert b"".join(edits.view.blocks("session.db")) == pushed
        with edits.database("session.db") as database:
            database.execute("INSERT INTO items (body) VALUES (1)")
        counts.extend([seen, items(copies.target)])

    copies.move_on()
    counts, pushed = [], (copies.source / "session.db").read_bytes()
    monkeypatch.setattr(Agent, "adapt", adapt)
    copies.pull()
    assert [*counts, items(copies.target)] == [copies.old + 1, copies.old, copies.old + 2]


def test_a_damaged_snapshot_leaves_the_old_database(copies, monkeypatch):
    before = tree(copies.target)
    with (copies.source / "session.db").open("r+b") as file:
        file.seek(100 * 4096)
        file.write(b"\xff" * 3 * 4096)
    with monkeypatch.context() as patched:
        patched.setattr("manifests.sqlite.health._check", lambda *_: None)
        assert runsync.push(copies.source).resumable
    with pytest.raises(runsync.NotResumableError):
        runsync.pull(copies.url, copies.target)
    assert tree(copies.target) == before


@pytest.mark.parametrize("before", [(stages, "judge"), (patch.Patch, "install")])
def test_an_agent_that_wrote_meanwhile_keeps_its_work(copies, monkeypatch, before):
    step = getattr(*before)

    def write_first(*arguments):
        execute(copies.database, "DELETE FROM items WHERE id <= 3")
        return step(*arguments)

    copies.move_on()
    monkeypatch.setattr(*before, write_first)
    with pytest.raises(runsync.ConflictError, match="changed during the pull"):
        runsync.pull(copies.url, copies.target)
    assert items(copies.target) == copies.old - 3
    assert query(copies.database, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("before", [(patch, "_checkpointed"), (install, "apply_metadata")])
def test_a_commit_right_after_the_patch_is_a_local_change(copies, monkeypatch, before):
    step = getattr(*before)

    def write_first(*arguments):
        execute(copies.database, "PRAGMA user_version = 7; PRAGMA wal_checkpoint")  # the same size
        return step(*arguments)

    copies.move_on()
    with monkeypatch.context() as patched:
        patched.setattr(*before, write_first)
        runsync.pull(copies.url, copies.target)
    assert copies.was_patched()
    assert runsync.push(copies.target).outcome == "pushed"


def test_the_next_pull_leaves_no_log_of_an_interrupted_patch(copies, monkeypatch):
    def stop(_):
        raise KeyboardInterrupt

    copies.move_on()
    with monkeypatch.context() as patched:
        patched.setattr(patch, "_checkpointed", stop)
        with pytest.raises(KeyboardInterrupt):
            runsync.pull(copies.url, copies.target)
    copies.pull()
    assert tree(copies.target) == tree(copies.source)


@pytest.mark.parametrize("seed", range(3))
def test_a_kill_in_mid_checkpoint_leaves_the_new_database(copies, monkeypatch, seed):
    def write_some_pages(file):
        rng, new = random.Random(seed), (copies.source / "session.db").read_bytes()
        with file.open("r+b") as torn:
            for offset in (at for at in range(0, len(new), 4096) if rng.random() < 0.5):
                os.pwrite(torn.fileno(), new[offset : offset + 4096], offset)
        raise KeyboardInterrupt

    copies.move_on(f"{CHANGES['edited']}; {CHANGES['grown']}")
    monkeypatch.setattr(patch, "_checkpointed", write_some_pages)
    with pytest.raises(KeyboardInterrupt):
        runsync.pull(copies.url, copies.target)
    rows = query(copies.source / "session.db", "SELECT * FROM items")
    assert query(copies.database, "SELECT * FROM items") == rows
    assert not runsync.check(copies.target).resumable
    copies.pull()
    assert query(copies.database, "SELECT * FROM items") == rows
