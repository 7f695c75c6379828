"""Small changes cost few bytes, and limits hold. Times belong to the benchmarks."""

import os
import random
import subprocess

import pytest

import runsync
from syncer.stores import store as stores
from tests.support import cli
from tests.support.faults import intercept


@pytest.fixture
def many_files(run):
    """Their manifest outweighs them, and fills a pack."""
    for number in range(6000):
        (run / "notes" / random.randbytes(120).hex()).write_text(str(number))
    return run


def test_one_changed_file_moves_little_of_a_large_manifest(many_files, store, tmp_path):
    first = runsync.push(many_files, store).bytes_sent
    assert first > 2**20
    runsync.pull(store, tmp_path / "copy")
    (many_files / "notes/plan.md").write_text("2. go on\n")
    assert runsync.push(many_files).bytes_sent < first / 4
    assert runsync.pull(store, tmp_path / "copy").bytes_received < first / 4
    assert runsync.pull(store, tmp_path / "copy").bytes_received < first / 20
    assert runsync.verify(tmp_path / "copy").resumable


def test_a_download_waits_for_its_rate_before_each_request(run, store, in_process, monkeypatch):
    (run / "big").write_bytes(random.randbytes(6_000_000))
    runsync.push(run, store)
    granted, asked = [], []
    monkeypatch.setattr(stores.RateLimit, "take", lambda _, size: granted.append(size))

    def watch(method, args, proceed):
        if method == "read" and "/packs/" in args[0]:
            asked.append(args[2])
            assert sum(asked) <= sum(granted)
        return proceed()

    intercept(monkeypatch, watch)
    runsync.pull(store, run.parent / "copy", store=runsync.StoreOptions(limit_rate=500_000))
    assert max(asked) < 1_000_000 < sum(asked)


def test_a_broken_s3_library_is_named(s3_url, tmp_path):
    (tmp_path / "aiobotocore.py").write_text("raise ImportError('versions clash')")
    done = subprocess.run(
        cli.command_line("ls", s3_url),
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
    )
    assert (done.returncode, b"versions clash" in done.stderr) == (4, True)
