"""A crash at any instant loses nothing and leaves no lock to clear."""

import os
import shutil
import sys
from itertools import count

import pytest

from manifests.system.disk import remove_tree
from syncer.stores import store
from tests.support import crashes
from tests.support.faults import Watched

_CHANGES = {"chmod", "chown", "link", "mkdir", "remove", "rename", "rmdir", "symlink", "utime"}
_CRASHED = 77


def crashes_at(point, scenario):
    """Run it in a child that dies before its `point`th store call or change to a file."""
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, _CRASHED)
        return code == _CRASHED
    steps, code = count(), 1

    def step():
        if next(steps) >= point:
            os._exit(_CRASHED)

    def audit(event, arguments):
        writes = event == "open" and (arguments[2] or 0) & (os.O_WRONLY | os.O_RDWR)
        if writes or event.removeprefix("os.") in _CHANGES:
            step()

    try:
        open_backend, pwrite = store.open_backend, os.pwrite
        store.open_backend = lambda *at: Watched(
            open_backend(*at), lambda _, __, go: step() or go()
        )
        os.pwrite = lambda *arguments: step() or pwrite(*arguments)
        sys.dont_write_bytecode = True
        sys.addaudithook(audit)
        code = scenario.call().exit_code
    finally:
        os._exit(code)


@pytest.mark.parametrize("kind", crashes.SCENARIOS)
def test_a_crash_at_each_step_in_turn(kind, tmp_path, in_process, monkeypatch):
    # A killed process loses no write, so waiting for the disk would prove nothing here.
    monkeypatch.setattr("manifests.system.disk.flush", lambda descriptor: None)
    monkeypatch.setattr("manifests.system.disk.flush_all", lambda places, filesystems: None)
    scenario = kind(tmp_path / "work", tmp_path / "work/store")
    shutil.copytree(scenario.folder, tmp_path / "start")
    for point in count():
        if not crashes_at(point, scenario):
            break
        scenario.recover()
        remove_tree(scenario.folder)
        shutil.copytree(tmp_path / "start", scenario.folder)
    assert point > 10


def test_sigkill_at_random_instants(tmp_path, s3_server, s3_url, in_process):
    kinds = [crashes.Push, crashes.Pull] * 2
    assert len(list(crashes.random_kills(tmp_path, s3_server.new_url, kinds, 8_000_000))) == 4
