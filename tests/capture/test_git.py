"""Git repositories in a run, changed by the real git at chosen steps of a capture."""

import itertools
import os
import shutil
import subprocess

import pytest

import runsync
from manifests.capture import git as taking
from manifests.capture.reading import Reader
from syncer.pull import install
from tests.support import tools
from tests.support.runs import blocking

pytestmark = pytest.mark.usefixtures("in_process")

_numbers = itertools.count()
# Each prunes what the refs of a moment before pointed to.
REWRITE = "commit -q --amend -m again; reflog expire --expire=now --all; gc -q --prune=now"
WORK = ["", "pack-refs --all", "repack -adq --write-midx", REWRITE]


@pytest.fixture(autouse=True)
def own_git(monkeypatch):
    tools.need(shutil.which("git") is not None, "git")
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "Ann")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "ann@example.com")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setattr(taking, "_PAUSE_SECONDS", 0)


def git(folder, commands):
    script = " && ".join(f"git {each}" for each in commands.split("; ") if each)
    done = subprocess.run(
        ["sh", "-c", script], cwd=folder, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def commit(work, then=""):
    (work / "count").write_text(str(next(_numbers)))
    git(work, f"add count; commit -qm next; {then}")


def repository(work, options=""):
    work.mkdir(parents=True)
    git(work, f"init -q --template= -b main {options}")
    commit(work, "branch old")
    return work


def on_reading(monkeypatch, part, act, times=1):
    """Call `act` just before a capture reads a file whose path has `part` in it."""
    read, left = Reader.read_file, iter(range(times))

    def read_file(self, path, *more, **options):
        if part in path and next(left, None) is not None:
            act()
        return read(self, path, *more, **options)

    monkeypatch.setattr(Reader, "read_file", read_file)


def assert_whole(copy):
    git(copy, "fsck --full; rev-parse --verify main; rev-parse --verify old")


@pytest.mark.parametrize("then", WORK)
@pytest.mark.parametrize("part", ["count", "HEAD", "refs/heads/", "objects/"])
def test_it_is_whole_whenever_git_works(run, store, tmp_path, monkeypatch, part, then):
    work = repository(run / "work")
    on_reading(monkeypatch, part, lambda: commit(work, then))
    assert runsync.push(run, store).resumable
    runsync.pull(store, tmp_path / "copy")
    assert_whole(tmp_path / "copy/work")


@pytest.mark.parametrize("place", ["", "a/b/bare.git", "work/.git/modules/lib"])
def test_bare_repositories_and_submodules_are_too(run, store, tmp_path, monkeypatch, place):
    if place.startswith("work"):
        repository(run / "work")
    work = repository(tmp_path / "outside")
    shutil.copytree(work / ".git", run / place, dirs_exist_ok=True)
    shutil.rmtree(work / ".git")
    (work / ".git").write_text(f"gitdir: {run / place}\n")
    on_reading(monkeypatch, f"{place}/HEAD".lstrip("/"), lambda: commit(work, REWRITE))
    assert runsync.push(run, store).resumable
    runsync.pull(store, tmp_path / "copy")
    assert_whole(tmp_path / "copy" / place)


def test_a_worktree_is_taken_with_its_repository(run, store, tmp_path, monkeypatch):
    work = repository(run / "work")
    git(work, "worktree add -q ../side old; worktree add -q ../gone")
    on_reading(monkeypatch, "work/.git/HEAD", lambda: git(work, "worktree remove ../gone"))
    on_reading(monkeypatch, "worktrees/side/HEAD", lambda: commit(run / "side"))
    assert runsync.push(run, store).resumable
    runsync.pull(store, tmp_path / "copy")
    assert_whole(tmp_path / "copy/work")
    assert os.listdir(tmp_path / "copy/work/.git/worktrees") == ["side"]


def test_locks_stay_behind_but_a_users_lock_file_travels(run, store, tmp_path):
    work = repository(run / "work")
    locks = ["index.lock", "HEAD.lock", "refs/heads/main.lock", "gc.pid", "objects/pack/tmp_pack_x"]
    for name in (*locks, "Cargo.lock", "../Cargo.lock"):
        (work / ".git" / name).write_text("1")
    runsync.push(run, store)
    runsync.pull(store, tmp_path / "copy")
    copy = tmp_path / "copy/work"
    assert [name for name in locks if (copy / ".git" / name).exists()] == []
    assert (copy / "Cargo.lock").exists()
    assert (copy / ".git/Cargo.lock").exists()
    commit(copy)
    assert runsync.push(run).outcome == "unchanged"


def test_the_commit_graph_of_an_unfinished_gc_stays_behind(run, store, tmp_path):
    work = repository(run / "work")
    commit(work, "gc -q; commit -q --amend -m again; reflog expire --expire=now --all; repack -adq")
    (work / ".git/gc.pid").write_text("1 here")  # the gc has yet to rewrite the graph
    runsync.push(run, store)
    runsync.pull(store, tmp_path / "copy")
    assert_whole(tmp_path / "copy/work")


def test_one_that_never_holds_still_is_not_resumable(run, store, monkeypatch):
    work = repository(run / "work")
    monkeypatch.setattr(taking, "_ROUNDS", 1)
    on_reading(monkeypatch, ".git/index", lambda: commit(work), times=100)
    assert blocking(runsync.push(run, store)) == {"repository-moving"}


def test_it_is_whole_after_each_step_of_a_pull(run, store, tmp_path, monkeypatch):
    work = repository(run / "work")
    runsync.push(run, store)
    runsync.pull(store, tmp_path / "copy")
    commit(work, "repack -adq")
    runsync.push(run)
    move, moved = install._move, []

    def move_and_check(source, target):
        move(source, target)
        moved.append(target.name)
        assert_whole(tmp_path / "copy/work")

    monkeypatch.setattr(install, "_move", move_and_check)
    runsync.pull(store, tmp_path / "copy")
    assert "main" in moved
    assert git(tmp_path / "copy/work", "rev-parse main") == git(work, "rev-parse main")


@pytest.mark.parametrize(
    ("pattern", "warns"),
    [
        *((each, True) for each in ("objects/", "*.pack", "packed-refs")),
        *((each, False) for each in (".git", "**/.git/*", "logs/", "*.bitmap")),
    ],
)
def test_an_exclude_that_breaks_a_stored_repository_warns(tmp_path, store, pattern, warns):
    (work := tmp_path / "run/work").mkdir(parents=True)
    (work / "file").write_text("text")
    git(work, "init -q; add .; commit -qm first; repack -adbq; pack-refs --all")
    pushed = runsync.push(work.parent, store, exclude=pattern)
    named = [found.path for found in pushed.findings if found.code == "repository-incomplete"]
    assert (pushed.resumable, named) == (True, ["work/.git"] * warns)
