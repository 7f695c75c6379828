"""What this machine's filesystems and identity do to a command."""

import json
import os
import shutil
import sys

import pytest

import runsync
from manifests.system.watch import Watch
from tests.support.cli import wait_until
from tests.support.runs import crash_after, warning


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc/self/mounts")
def test_a_network_filesystem_warns(run, store, in_process, monkeypatch):
    monkeypatch.setattr("manifests.system.machine.filesystem_of", lambda directory, mounts: "nfs4")
    assert warning(runsync.push(run, store)) == {"network-filesystem"}


@pytest.mark.parametrize(
    ("changes", "is_remembered"),
    [
        ("host", True),
        ("machine", True),
        ("copy", True),
        ("host copy", False),  # another container from the same image
        ("machine copy", False),  # another Mac with the same name
        ("host machine", False),  # a shared folder
        ("old", True),
        ("old host", False),
    ],
)
def test_settings_apply_only_where_they_were_saved(
    run, store, in_process, monkeypatch, changes, is_remembered
):
    runsync.push(run, store)
    if "old" in changes:
        saved = json.loads((file := run / ".runsync/local/settings.json").read_text())
        file.write_text(json.dumps({key: saved[key] for key in ("host", "directory", "url")}))
    if "host" in changes:
        monkeypatch.setattr("manifests.directory.state.host_name", lambda: "another")
    if "machine" in changes:
        monkeypatch.setattr("manifests.system.machine._system_id", lambda: b"another")
    if "copy" in changes:
        shutil.copytree(run.rename(run.with_name("original")), run)
    if is_remembered:
        assert runsync.push(run).url == str(store)
    else:
        with pytest.raises(runsync.UsageError):
            runsync.push(run)


def test_a_wal_that_was_only_given_its_owner_again_has_not_changed(run):
    crash_after(run / "session.db", "INSERT INTO items (body) VALUES (1)")
    wait_until(lambda: Watch().fingerprint(run))
    before = Watch().fingerprint(run)
    for end in ("-wal", "-shm"):
        os.chown(run / f"session.db{end}", os.geteuid(), -1)
    assert Watch().fingerprint(run) == before
    crash_after(run / "session.db", "INSERT INTO items (body) VALUES (2)")
    assert Watch().fingerprint(run) != before
