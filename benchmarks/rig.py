"""A MinIO server, the simulated network link in front of it, and whole-process measurement."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tests.support import servers, tools
from tests.support.cli import wait_until

HERE = Path(__file__).parent
RUNSYNC = str(Path(sys.executable).with_name("runsync"))

# A child's peak memory starts at its parent's, so a tiny parent does the measuring.
_LAUNCHER = """
import ctypes, os, sys, time
if sys.platform == "linux":
    ctypes.CDLL(None).prctl(36, 1)  # adopt the command's helpers, to count their memory too
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
started = time.perf_counter()
pid = os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(pid, 0)
if sys.argv[1] == "sync":
    os.sync()
seconds, peak = time.perf_counter() - started, usage.ru_maxrss
try:
    while True:
        peak += os.wait3(0)[2].ru_maxrss
except ChildProcessError:
    print(seconds, peak * (1 if sys.platform == "darwin" else 1024))
sys.exit(status != 0)
"""


class Sample(NamedTuple):
    seconds: float
    peak_mb: float
    sent_mb: float  # counted by the link; 0 on loopback
    received_mb: float


@dataclass
class Rig:
    folder: Path
    server: servers.Server
    link_port: int

    def endpoint(self, network):
        return f"http://127.0.0.1:{self.link_port if network == 'link' else self.server.port}"

    def environment(self, network):
        return {
            **servers.AWS_ENVIRONMENT,
            "AWS_ENDPOINT_URL": self.endpoint(network),
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder / "home"),
            "TMPDIR": str(self.folder / "home"),
        }

    def measure(self, command, network="loopback", *, then_sync=False, **environment):
        os.sync()
        before = self.relayed()
        launcher = [sys.executable, "-S", "-c", _LAUNCHER, "sync" * then_sync]
        seconds, peak = subprocess.check_output(
            [*launcher, *command], env={**self.environment(network), **environment}
        ).split()
        after = self.relayed()
        sent, received = ((after[way] - before[way]) / 1e6 for way in ("up", "down"))
        return Sample(float(seconds), int(peak) / 1e6, sent, received)

    def relayed(self):
        with (
            suppress(ConnectionRefusedError),
            socket.create_connection(("127.0.0.1", self.link_port + 1)) as counter,
        ):
            return json.loads(counter.recv(200))
        return None

    def fresh_run(self, shape):
        """A new copy of a workload, which is generated once."""
        template, run = self.folder / shape, self.folder / "work/run"
        if not template.exists():
            workloads("make", shape, template)
        self.clear()
        return Path(shutil.copytree(template, run))

    def clear(self):
        """Delete the working copies and whatever was stored."""
        bucket = self.folder / "minio/data" / servers.BUCKET
        for place in (self.folder / "work", self.folder / "home/.cache", *bucket.iterdir()):
            shutil.rmtree(place, ignore_errors=True)


def workloads(*arguments):
    subprocess.run([sys.executable, HERE / "workloads.py", *arguments], check=True)


def program(name):
    found = tools.find(name) if name in tools.PACKAGES else shutil.which(name)
    return found or sys.exit(f"The benchmarks need {name} on PATH.")


def _free_pair_of_ports():
    """The link takes one port, and the next for its counter."""
    while True:
        port = servers.free_port()
        with suppress(OSError), socket.socket() as neighbour:
            neighbour.bind(("127.0.0.1", port + 1))
            return port


@contextmanager
def rig_in(folder):
    program("minio")
    (folder / "home").mkdir(parents=True, exist_ok=True)
    with servers.minio(folder / "minio") as server:
        rig = Rig(folder, server, _free_pair_of_ports())
        link = [sys.executable, HERE / "link.py", str(rig.link_port), str(server.port)]
        with servers.running(link, folder / "link"):
            wait_until(rig.relayed)
            yield rig
