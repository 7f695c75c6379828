"""A crash at any instant loses nothing and leaves no lock to clear."""

import shutil
from itertools import count

import pytest

from manifests.system.disk import remove_tree
from tests.support import crashes


@pytest.mark.parametrize("kind", crashes.SCENARIOS)
def test_a_crash_at_each_step_in_turn(kind, tmp_path, in_process, monkeypatch):
    # A killed process loses no write, so waiting for the disk would prove nothing here.
    monkeypatch.setattr("manifests.system.disk.flush", lambda descriptor: None)
    monkeypatch.setattr("manifests.system.disk.flush_all", lambda places, filesystems: None)
    if kind is crashes.PatchingPull:
        monkeypatch.setattr("syncer.pull.staging.most_worth_patching", lambda entry: entry.size)
    scenario = kind(tmp_path / "work", tmp_path / "work/store")
    shutil.copytree(scenario.folder, tmp_path / "start")
    for point in count():
        if not crashes.crashes_at(point, scenario):
            break
        scenario.recover()
        remove_tree(scenario.folder)
        shutil.copytree(tmp_path / "start", scenario.folder)
    assert point > 10


def test_sigkill_at_random_instants(tmp_path, s3_server, s3_url, in_process):
    kinds = [crashes.Push, crashes.Pull] * 2
    assert len(list(crashes.random_kills(tmp_path, s3_server.new_url, kinds, 8_000_000))) == 4
