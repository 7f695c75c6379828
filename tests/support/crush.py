"""Crush's fixtures, and the conditions that it may meet on a machine."""

import ctypes
import os
import subprocess
import sys
from contextlib import contextmanager

from tests.support.runs import unpack

DATABASE, WAL, SHM = ".crush/crush.db", ".crush/crush.db-wal", ".crush/crush.db-shm"
# In the crashed fixture, newest first. BETA is only in the WAL, and was killed in a tool call.
BETA = "698fa757-f709-4737-a704-8d2abb344702"
ALPHA2 = "49985f3d-f1b3-46ac-beb0-66cb8b03c728"
ALPHA1 = "d3089a22-e72d-4f2b-9da3-f2a0363d5ace"
# The sessions in the clean fixture.
NEWER, OLDER = "b5fc67b1-b07f-4ec5-9829-511ea170ea30", "c24572b4-a2fa-485d-bcae-57b1af2e1235"

_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE = 24, 1


def project(folder, which):
    return unpack(f"crush-{which}", folder) / "project"


def pretend_installed(folder, monkeypatch, version):
    """Make PATH hold a `crush` that reports this version, or none."""
    (folder / "bin").mkdir(exist_ok=True)
    (program := folder / "bin/crush").unlink(missing_ok=True)
    if version:
        program.write_text(f"#!/bin/sh\necho crush version v{version}\n")
        program.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder / "bin"))


def obey_modes():
    """A preexec_fn that drops root's ability to ignore file permissions."""
    if os.geteuid() == 0 and ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, 0, 0, 0):
        raise PermissionError("cannot drop CAP_DAC_OVERRIDE")


@contextmanager
def connected(database, script, *, repeat=False):
    """Another process that has run `script`, or keeps doing so, and stays connected."""
    code = (
        "import select, sqlite3, sys, time\n"
        "c = sqlite3.connect(sys.argv[1], isolation_level=None)\n"
        "c.create_function('pause', 0, lambda: time.sleep(0.03))\n"
        "c.executescript(sys.argv[2]); print(flush=True)\n"
        f"while {repeat} and not select.select([0], [], [], 0)[0]: c.executescript(sys.argv[2])\n"
        "sys.stdin.read()"
    )
    command = [sys.executable, "-S", "-c", code, database, script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield
    assert process.returncode == 0
