"""Situations in which people who move such data were let down by other tools."""

import errno
import os
import pickle
import random
import tempfile
from pathlib import Path

import pytest

import runsync
from manifests.system.disk import remove_tree
from tests.support import cli
from tests.support.runs import add_history, blocking, crash_after, items, small_run, tree

USER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as two users")


@pytest.fixture
def shared(monkeypatch, in_process):
    """A folder that a second user can reach; pytest's own are private."""
    folder = Path(tempfile.mkdtemp(dir="/tmp")).resolve()
    folder.chmod(0o777)
    (folder / "home").mkdir()
    (folder / "home").chmod(0o777)
    for name in ("HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(folder / "home"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    # Python itself may lie where only root can read, so import everything first.
    import platformdirs  # noqa: F401

    warm = small_run(folder / "warm")
    for place in (folder / "warm-copy", warm):
        runsync.push(warm, folder / "warm-store")
        runsync.pull(folder / "warm-store", place)
    runsync.check(warm)
    import ctypes  # noqa: F401

    yield folder
    remove_tree(folder)


def as_user(job):
    """The job's answer, from a process without root's rights."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            if os.geteuid() == 0:
                os.setgroups([])
                os.setgid(USER)
                os.setuid(USER)
            os.write(writing, pickle.dumps(job()))
        except Exception as error:
            os.write(writing, pickle.dumps(error))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pickle.load(pipe)
    os.waitpid(pid, 0)
    if isinstance(answer, Exception):
        raise answer
    return answer


def make_read_only(folder):
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o555 if path.is_dir() else 0o444)


def test_a_read_only_source_and_store_work_without_root(shared):
    run, store = small_run(shared / "run"), shared / "store"
    crash_after(run / "session.db", "INSERT INTO items (body) VALUES (1)")
    make_read_only(run)
    before = tree(run)
    assert as_user(lambda: runsync.push(run, store)).resumable
    assert as_user(lambda: runsync.push(run)).outcome == "unchanged"
    assert (tree(run), (run / ".runsync").exists()) == (before, False)
    make_read_only(store)
    assert as_user(lambda: runsync.pull(store, shared / "copy")).resumable
    assert items(shared / "copy") == 21


def test_read_only_folders_are_updated_without_root(shared):
    def job():
        run, store, copy = small_run(shared / "run"), shared / "store", shared / "copy"
        for text in ("first", "second"):
            (run / "notes").chmod(0o755)
            (run / "notes/plan.md").unlink()
            (run / "notes/plan.md").write_text(text)
            make_read_only(run / "notes")
            runsync.push(run, store)
            runsync.pull(store, copy)
        return tree(copy) == tree(run)

    assert as_user(job)


def test_an_unreadable_file_blocks(shared):
    def job():
        run = small_run(shared / "run")
        (run / "notes/plan.md").chmod(0)
        return blocking(runsync.check(run)), blocking(runsync.push(run, shared / "store"))

    assert as_user(job) == ({"file-unreadable"}, {"file-unreadable"})


@as_root
def test_after_roots_cron_job_the_user_can_still_push_and_resume(shared):
    run, store = shared / "run", shared / "mine/store"
    as_user(lambda: (small_run(run), store.parent.mkdir()))
    runsync.push(run, store)
    runsync.pull(store, store.parent / "copy")

    def carry_on():
        for place in (run, store.parent / "copy"):
            runsync.pull(store, place)
            add_history(place)
            result = runsync.push(place)
        return result.snapshot

    assert as_user(carry_on) == 3


def test_a_hot_journal_leaves_with_the_old_database(run, store):
    crash_after(
        run / "session.db",
        "PRAGMA journal_mode=DELETE; PRAGMA cache_size=1; BEGIN; "
        "UPDATE items SET body = randomblob(20000)",
    )
    runsync.push(run, store)
    runsync.pull(store, run.parent / "other")
    add_history(run.parent / "other")
    runsync.push(run.parent / "other")
    assert (run / "session.db-journal").stat().st_size
    runsync.pull(store, run)
    assert ([path.name for path in run.glob("session.db*")], items(run)) == (["session.db"], 25)


def test_the_run_may_be_a_link_or_the_working_directory(run, store, tmp_path):
    (tmp_path / "link").symlink_to(run)
    runsync.push(tmp_path / "link", store)
    (tmp_path / "mount").mkdir()
    (tmp_path / "mount/lost+found").mkdir()
    inode = (tmp_path / "mount").stat().st_ino
    cli.runsync("pull", store, ".", cwd=tmp_path / "mount")
    assert (tmp_path / "mount").stat().st_ino == inode  # a mount point cannot be renamed over
    add_history(tmp_path / "mount")
    cli.runsync("push", ".", cwd=tmp_path / "mount")
    runsync.pull(store, tmp_path / "link")
    assert ((tmp_path / "link").is_symlink(), items(run)) == (True, 25)


@pytest.mark.parametrize(
    ("names", "folds"),
    [(("A", "a"), (True, False)), (("\u00e9", "e\u0301"), (False, True))],
    ids=["case", "form"],
)
def test_names_that_would_fold_are_refused(run, store, in_process, monkeypatch, names, folds):
    for name in names:
        (run / name).write_text(name)
    if (run / names[0]).samefile(run / names[1]):
        pytest.skip("this filesystem folds them already")
    runsync.push(run, store)
    monkeypatch.setattr("syncer.pull.placement._folding_of", lambda folder: folds)
    before = set(run.parent.iterdir())
    with pytest.raises(runsync.UsageError, match="would be one file"):
        runsync.pull(store, run.parent / "copy")
    assert set(run.parent.iterdir()) == before


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_leaves_the_old_run_whole(pushed, store, in_process, monkeypatch):
    copy = pushed.parent / "copy"
    runsync.pull(store, copy)
    (pushed / "big").write_bytes(random.randbytes(2_000_000))
    runsync.push(pushed)
    before, pwrite = tree(copy), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *call: (full_disk if call[2] else pwrite)(*call))
    with pytest.raises(runsync.UnavailableError, match="No space") as error:
        runsync.pull(store, copy)
    assert "Free some space" in error.value.remedy
    assert tree(copy) == before
    assert max(path.stat().st_size for path in copy.rglob("*")) < 100_000


def test_a_full_temp_folder_is_no_verdict(run, in_process, monkeypatch, scratch_home):
    crash_after(run / "session.db", "INSERT INTO items (body) VALUES (1)")
    monkeypatch.setattr("manifests.sqlite.draft.read_fully", full_disk)
    with pytest.raises(runsync.UnavailableError, match="No space"):
        runsync.check(run)
    assert list((scratch_home / "tmp").iterdir()) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_exclude_file_works_however_it_was_saved(run, tmp_path, encoding):
    (run / "笔记").write_text("x")
    patterns = tmp_path / "patterns"
    patterns.write_bytes("*.jsonl  \r\n# why\r\n\r\n笔记".encode(encoding))
    left_out = cli.runsync_json("manifest", run, "--exclude-from", patterns)["left_out"]
    assert [left["path"] for left in left_out] == ["events.jsonl", "笔记"]


@pytest.mark.parametrize("folder_mode", [0o555, 0o755], ids=["all", "only its files"])
def test_a_run_that_was_made_read_only_after_a_push_is_pushed_again(shared, folder_mode):
    def job():
        run, store = small_run(shared / "run"), shared / "store"
        runsync.push(run, store)
        add_history(run)
        for path in (run, *run.rglob("*")):
            path.chmod(folder_mode if path.is_dir() else 0o444)
        return [runsync.push(run).outcome for _ in range(2)]

    assert as_user(job) == ["pushed", "unchanged"]
