"""What this machine's filesystems do to a verdict."""

import os

import pytest

import runsync
from tests.support.runs import warning


def test_a_network_filesystem_warns(run, store, in_process, monkeypatch):
    monkeypatch.setattr("manifests.system.machine.filesystem_of", lambda directory, mounts: "nfs4")
    if not os.path.exists("/proc/self/mounts"):
        pytest.skip("only Linux tells")
    assert warning(runsync.push(run, store)) == {"network-filesystem"}
