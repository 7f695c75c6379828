"""No command fills a disk, and prune works on one that is full."""

import errno
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import runsync
from manifests.system.processes import processes_named
from manifests.system.scratch import Scratch
from tests.support.cli import command_line
from tests.support.runs import crash_after, small_run

MB = 2**20
GROW = f"INSERT INTO items (body) VALUES (randomblob({MB}))"


@pytest.fixture
def limit(monkeypatch, in_process):
    """Makes a folder a disk of 32 MB with so many bytes free."""
    real, disks = shutil.disk_usage, {}

    def usage(place):
        for folder, free in disks.items():
            if Path(place).is_relative_to(folder):
                return real(place)._replace(total=32 * MB, free=free)
        return real(place)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    return disks.__setitem__


@pytest.fixture
def container(tmp_path):
    """A tmpfs of 3 MB at `tmp_path/disk`, which only a command behind the given words sees."""
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("needs Linux's mount namespaces")
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=3m small "$0" && echo && read _'
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["unshare", "-m", "sh", "-c", script, disk], **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs the right to mount a tmpfs")
        yield ["nsenter", f"-t{holder.pid}", "-m"], disk, Path(f"/proc/{holder.pid}/root{disk}")


def test_copies_move_to_the_temp_folder_before_they_take_half_the_disk(run, scratch_home, limit):
    limit(run, 10 * MB)
    with Scratch(run) as scratch:
        first, second = scratch.new_file(4 * MB), scratch.new_file(4 * MB)
        assert (first.parents[1], second.parents[1]) == (run, scratch_home / "tmp")
    assert (first.parent.exists(), second.parent.exists()) == (False, False)


@pytest.mark.parametrize("command", ["push", "check", "manifest", "status", "verify"])
def test_a_copy_that_would_fill_every_disk_is_refused(pushed, scratch_home, limit, command):
    crash_after(pushed / "session.db", GROW)
    limit(pushed, 3 * MB)
    limit(scratch_home, 3 * MB)
    with pytest.raises(runsync.UnavailableError, match="A temporary copy needs"):
        getattr(runsync, command)(pushed)


def test_a_store_and_a_pull_leave_room_too(run, store, tmp_path, limit):
    (run / "output").write_bytes(random.randbytes(MB))
    limit(store, 3 * MB // 2)
    with pytest.raises(runsync.UnavailableError, match="The next pack needs"):
        runsync.push(run, store)
    limit(store, 3 * MB)
    assert runsync.push(run, store).resumable
    (other := tmp_path / "other").mkdir()
    limit(other, 3 * MB // 2)
    with pytest.raises(runsync.UnavailableError, match="The pull needs"):
        runsync.pull(store, other / "copy")
    assert os.listdir(other) == []


def test_prune_frees_a_full_disk_and_can_do_so_again(run, store, container, in_process):
    enter, disk, from_outside = container
    for _ in range(7):
        (run / "output").write_bytes(random.randbytes(MB // 4))
        runsync.push(run, store)
    shutil.copytree(store, from_outside / "store")
    for keep in (2, 1):
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            (from_outside / f"filler{keep}").write_bytes(bytes(3 * MB))
        prune = command_line("prune", disk / "store", f"--keep-last={keep}")
        subprocess.run([*enter, *prune], check=True)
        (with_room,) = runsync.prune(store, keep_last=keep).runs
        assert with_room.result.packs_deleted
        assert set(os.listdir(from_outside / "store/packs")) == set(os.listdir(store / "packs"))
    shutil.copytree(from_outside / "store", pruned := store.with_name("pruned"))
    assert runsync.verify(pruned).resumable


def test_the_same_path_in_another_container_is_not_the_run(container, in_process):
    enter, disk, from_outside = container
    small_run(disk / "run")
    (from_outside / "run").mkdir()
    code = "import sys; log = open(sys.argv[1], 'a'); print(flush=True); sys.stdin.read()"
    for words, is_seen in ((enter, False), ([], True)):
        words = [*words, sys.executable, "-c", code, disk / "run/events.jsonl"]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            assert runsync.check(disk / "run").live == is_seen
            name = Path(f"/proc/{writer.pid}/comm").read_text().strip()
            assert (writer.pid in processes_named(name, sharing=disk / "run")) == is_seen
