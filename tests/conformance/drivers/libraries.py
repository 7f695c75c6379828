"""What the agents written in Python share: an environment each, and a fork for every call."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from tests.conformance.driver import AgentFailed, Driver
from tests.conformance.machine import SCRATCH, Machine, kill
from tests.conformance.model import Call, Say
from tests.conformance.programs import from_conda_forge
from tests.support.tools import PROJECT

PROGRAMS = PROJECT / "tests/real_agents"
KILLED = -signal.SIGKILL
PROBE = "Where were we?"


class LibraryDriver(Driver):
    requirements: tuple[str, ...]  # The first one's version is reported.
    settings: dict  # The environment variables that switch telemetry off.

    def __init__(self):
        self._server = None

    def install(self):
        python = self.prefix / "bin/python"
        if not python.exists():  # Strix needs 3.12, which may be newer than ours.
            from_conda_forge(self.prefix, "python=3.12")
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile"]
        upgrade = ["--upgrade", "--upgrade-strategy", "eager"]
        subprocess.run([*pip, *upgrade, *self.requirements], check=True)

    def version(self):
        package = self.requirements[0].partition("[")[0].replace("-", "_")
        found = next(self.prefix.glob(f"lib/*/site-packages/{package}-*.dist-info"))
        return found.stem.removeprefix(f"{package}-")

    def python(self, machine, *argv, cwd=None, on_pause=None, expect=0, **variables):
        """Run a script, and return what it printed. It pauses itself with SIGSTOP."""
        server, own = self._started(), self._own_machine
        streams = {name: own.tmp / name for name in ("output", "errors")}
        for file in streams.values():
            file.write_text("")
        job = {
            "argv": argv,
            "environment": machine.environment(**self.settings, **variables),
            "cwd": cwd or machine.project,
        }
        print(json.dumps(job | streams, default=str), file=server.stdin, flush=True)
        while (answer := server.stdout.readline()) == "paused\n":
            on_pause()
            print(file=server.stdin, flush=True)
        output, errors = (file.read_text(errors="replace") for file in streams.values())
        if int(answer) != expect:
            raise AgentFailed(f"exit {answer}: {errors[-3000:]} {output[-300:]}")
        return output

    @property
    def _own_machine(self):
        root = SCRATCH / self.name / "fork-server"
        return Machine(root, root / "home", root / "work", root / "tmp")

    def _started(self):
        if self._server is None:
            own = self._own_machine
            own.wipe()
            self._server = own.start(
                [self.prefix / "bin/python", "-P", PROGRAMS / "fork_server.py"],
                own.environment(**self.settings),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        return self._server

    def close(self):
        if self._server:
            kill(self._server)
            self._server = None


def script(request):
    """`note A B` calls the tool `note` for each word, and `ask` calls the sub-agent `helper`."""
    verb, *words = request.prompt.split() or [""]
    plan = {
        "note": [Call("note", {"text": word}) for word in words],
        "ask": [Call("helper", {"input": "Look around."})],
    }.get(verb, [])
    return plan[request.step] if request.step < len(plan) else Say(f"Done with: {request.prompt}")


def ends_sdk_session(damage):
    """Whether the dropped row was the last item of its session, in the Agents SDK's table."""
    session = damage.lost.split(b"\t")[1]
    return damage.detail.startswith("agent_messages/") and all(
        row.split(b"\t")[1] != session for row in damage.later
    )


def folder_and_words(command, default_folder):
    """A printed command, which may begin with `cd FOLDER &&`."""
    words = shlex.split(command)
    return (Path(words[1]), words[3:]) if words[0] == "cd" else (default_folder, words)
