"""What is pushed comes back exactly, and little is sent twice."""

import os
import random
import socket

import pytest

import runsync
from tests.support.runs import add_history, flip_bit, packs, tree

ODD_NAMES = [
    "with space",
    "#?%[]*\\",
    "new\nline",
    "-leading-dash",
    "\x1b[31mescape",
    "日本語 é",
    '},{"path":',
    "pi:",
    "x-wal",
]


def add_oddities(run):
    for name in ODD_NAMES:
        (run / name).write_text(name)
    if os.uname().sysname == "Linux":
        (run / os.fsdecode(b"not-utf8-\xff\xfe")).write_text("bytes")
        (run / "odd-target").symlink_to(os.fsdecode(b"\xff"))
        deep = run.joinpath(*["d" * 200] * 15)
        deep.mkdir(parents=True)
        (deep / "far").write_text("far")
    (run / "colon:").mkdir()
    (run / "colon:/inside").write_text("x")
    (run / "empty/nested").mkdir(parents=True)
    (run / "zero").touch()
    (run / "dangling").symlink_to("/no/such/place")
    (run / "loop").symlink_to("loop")
    (run / "to-folder").symlink_to("notes")
    (run / "script").write_text("#!/bin/sh")
    (run / "script").chmod(0o751)
    os.link(run / "script", run / "hard-link")
    os.utime(run / "zero", ns=(0, -86_400_000_000_123))
    (run / "objects").mkdir()
    (run / "objects/blob").write_bytes(random.randbytes(700_000))
    (run / "objects/blob").chmod(0o444)
    (run / "objects").chmod(0o555)


@pytest.mark.parametrize("exists", [False, True], ids=["new directory", "existing directory"])
def test_everything_comes_back_exactly(run, any_url, exists):
    add_oddities(run)
    copy = run.parent / "copy"
    if exists:
        copy.mkdir()
    assert runsync.push(run, any_url).resumable
    assert runsync.verify(any_url).resumable
    assert runsync.pull(f"{any_url}/", copy).resumable
    assert tree(copy) == tree(run)
    assert runsync.verify(copy).findings == []
    assert runsync.status(copy).state == "up-to-date"


def test_an_update_changes_kinds_and_read_only_folders(run, store):
    add_oddities(run)
    copy = run.parent / "copy"
    runsync.push(run, store)
    runsync.pull(store, copy)
    (run / "objects").chmod(0o755)
    (run / "objects/blob").rename(run / "objects/renamed")
    (run / "objects").chmod(0o500)
    (run / "to-folder").unlink()
    (run / "to-folder").mkdir()
    (run / "to-folder/plan.md").write_text("now a folder")
    (run / "zero").unlink()
    (run / "zero").symlink_to("script")
    (run / "empty/nested").rmdir()
    (run / "empty").rmdir()
    (run / "empty").write_text("now a file")
    (run / "with space").chmod(0o600)
    runsync.push(run)
    assert runsync.pull(store, copy).bytes_received < 50_000
    assert tree(copy) == tree(run)


def test_holes_stay_holes_and_setuid_is_dropped(run, store):
    with (run / "sparse").open("wb") as file:
        file.seek(40_000_000)
        file.write(b"middle")
        file.truncate(2**26)
    (run / "sparse").chmod(0o6755)
    runsync.push(run, store)
    runsync.pull(store, run.parent / "copy")
    restored = run.parent / "copy/sparse"
    assert restored.read_bytes() == (run / "sparse").read_bytes()
    assert restored.stat().st_blocks * 512 < 1_000_000
    assert restored.stat().st_mode & 0o7777 == 0o755
    assert runsync.push(run.parent / "copy").outcome == "unchanged"


def test_sockets_and_fifos_are_listed_as_left_out(run, store, monkeypatch):
    os.mkfifo(run / "fifo")
    monkeypatch.chdir(run)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
        result = runsync.push(".", store)
    assert result.exit_code == 0
    assert [(left.path, left.reason) for left in result.left_out] == [
        ("fifo", "special"),
        ("socket", "special"),
    ]


def test_one_percent_more_history_sends_about_that_much(run, store):
    add_history(run, 10_000, size=3000)
    first = runsync.push(run, store)
    runsync.pull(store, run.parent / "copy")
    add_history(run, 100, size=3000)
    second = runsync.push(run)
    assert first.bytes_sent > 30_000_000
    assert second.bytes_sent < first.bytes_sent * 0.05
    assert runsync.pull(store, run.parent / "copy").bytes_received < first.bytes_sent * 0.05
    assert tree(run.parent / "copy") == tree(run)


def test_an_unchanged_run_makes_no_snapshot(pushed, store):
    before = tree(store)
    os.utime(pushed / "index.json")
    result = runsync.push(pushed)
    assert (result.outcome, result.snapshot, result.bytes_sent) == ("unchanged", 1, 0)
    assert tree(store) == before


def test_a_change_that_hides_from_size_and_mtime_is_pushed(pushed, store):
    runsync.push(pushed)
    flip_bit(pushed / "notes/plan.md", keep_times=True)
    assert runsync.push(pushed).snapshot == 2


def test_many_small_pushes_leave_few_packs_to_pull(pushed, store):
    for number in range(70):
        (pushed / f"note-{number}").write_bytes(random.randbytes(500))
        runsync.push(pushed)
    for pack in sorted(packs(store), key=os.path.getmtime)[:-26]:
        pack.unlink()
    runsync.pull(store, pushed.parent / "copy")
    assert tree(pushed.parent / "copy") == tree(pushed)
    assert [s.number for s in runsync.log(store).snapshots] == list(range(71, 0, -1))


def test_excludes_are_remembered_and_left_alone_by_a_pull(run, store):
    (run / "cache").mkdir()
    (run / "cache/big").write_text("a")
    runsync.push(run, store, exclude=["cache/"])
    copy = run.parent / "copy"
    runsync.pull(store, copy)
    assert not (copy / "cache").exists()
    add_history(copy)
    runsync.push(copy)
    runsync.pull(store, run)
    assert (run / "cache/big").read_text() == "a"
    assert runsync.push(run).outcome == "unchanged"
    assert runsync.push(run, reset_excludes=True).left_out == []


def test_dry_runs_change_nothing(run, store):
    result = runsync.push(run, store, dry_run=True)
    assert (result.outcome, result.snapshot) == ("pushed", None)
    assert result.bytes_sent > 4000
    runsync.manifest(run, dry_run=True)
    assert not store.exists()
    assert not (run / ".runsync").exists()
    runsync.push(run, store)
    assert runsync.pull(store, run.parent / "copy", dry_run=True).written == 4
    assert sorted(path.name for path in run.parent.iterdir()) == ["run", "store"]
