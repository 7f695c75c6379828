"""A scratch machine for a real agent: a home, a project and no network but loopback."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.tools import TOOLS

# Agents write absolute paths into their files, so a recorded run always returns to one place.
SCRATCH = Path("/tmp/runsync-conformance")
_ISOLATED = "RUNSYNC_CONFORMANCE_ISOLATED"
# Agents log where they are installed, so they see that folder under a neutral name too.
_REAL_CACHE, _MOUNTED_CACHE = TOOLS / "conformance", SCRATCH / "tools"
CACHE = _MOUNTED_CACHE if _ISOLATED in os.environ else _REAL_CACHE


def isolated(command):
    """`command` in namespaces of its own: only loopback, a private SCRATCH, and no survivors."""
    SCRATCH.mkdir(exist_ok=True)
    _REAL_CACHE.mkdir(parents=True, exist_ok=True)
    user = ["--map-root-user"] if os.geteuid() else []
    spaces = ["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    # The shell stays as process 1, where it reaps the orphans of killed agents.
    script = (
        f"ip link set lo up && mount -t tmpfs none {SCRATCH} && mkdir {_MOUNTED_CACHE} && "
        f'mount --bind "$0" {_MOUNTED_CACHE} && {_ISOLATED}=1 "$@"; exit $?'
    )
    return ["unshare", *user, *spaces, "sh", "-c", script, *map(str, [_REAL_CACHE, *command])]


def is_isolated():
    return _ISOLATED in os.environ


def as_seen_outside(path):
    return _REAL_CACHE / path.relative_to(CACHE) if path.is_relative_to(CACHE) else path


@dataclass(frozen=True)
class Finished:
    code: int
    output: str  # Both streams.
    killed: bool


@dataclass(frozen=True)
class Machine:
    root: Path
    home: Path
    project: Path
    tmp: Path

    @classmethod
    def first(cls, name):
        root = SCRATCH / name / "first"
        return cls(root, root / "home", root / "work/app", root / "tmp")

    @classmethod
    def second(cls, name):
        root = SCRATCH / name / "second"
        return cls(root, root / "users/other", root / "srv/code/service", root / "temp")

    def wipe(self):
        if self.root.exists():
            shutil.rmtree(self.root)
        for folder in (self.home, self.project, self.tmp):
            folder.mkdir(parents=True)

    def environment(self, *programs, **more):
        """Built from nothing. `programs` are folders to put first on PATH."""
        path = os.pathsep.join([*map(str, programs), str(self.home / ".local/bin"), os.defpath])
        basics = {"HOME": self.home, "TMPDIR": self.tmp, "PATH": path, "LANG": "C.UTF-8"}
        return {name: str(value) for name, value in (basics | {"DO_NOT_TRACK": 1} | more).items()}

    def start(self, command, environment, *, cwd=None, **options):
        """Start an agent in a process group of its own; `options` are those of Popen."""
        if not is_isolated():
            sys.exit("Real agents run only without a network. Use `python -m tests.conformance`.")
        cwd = cwd or self.project
        return subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env={"PWD": str(cwd)} | environment,
            start_new_session=True,
            **options,
        )

    def run(self, command, environment, *, cwd=None, kill_when=lambda: False, seconds=180):
        """Run an agent to its end, or kill it as soon as `kill_when()` holds."""
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = self.start(command, environment, cwd=cwd, **streams)
            deadline = time.monotonic() + seconds
            while process.poll() is None and time.monotonic() < deadline and not kill_when():
                time.sleep(0.02)
            killed = process.poll() is None
            kill(process)
            output.seek(0)
            return Finished(process.returncode, output.read(), killed)

    def without_paths(self, text):
        for name in ("project", "home", "tmp"):
            text = text.replace(str(getattr(self, name)), f"<{name}>")
        return text


def kill(process):
    """SIGKILL a process from `Machine.start`, and whatever is left of its group."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
