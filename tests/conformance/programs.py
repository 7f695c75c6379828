"""What the drivers of command-line agents share: installing, running and talking to them."""

import json
import re
import subprocess
from contextlib import contextmanager

from tests.conformance.driver import CACHE, AgentFailed, Driver
from tests.conformance.machine import kill

PROBE = "resume-probe"
NODE = CACHE / "node"
RESUME_SECONDS = 120
# The pause lets the agent record the call before it is killed.
STALLING_COMMAND = "sleep 1; : > .stalled; sleep 20"


def from_conda_forge(prefix, package):
    command = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", package]
    subprocess.run(command, check=True)


class NpmDriver(Driver):
    package: str

    def install(self):
        if not (NODE / "bin/node").exists():
            from_conda_forge(NODE, "nodejs=24")
        words = ["--prefix", self.prefix, "--no-audit", "--no-fund", f"{self.package}@latest"]
        with_node = ["sh", "-c", 'PATH="$0:$PATH" npm install "$@"', NODE / "bin"]
        subprocess.run([*with_node, *words], check=True)

    def version(self):
        about = self.prefix / "node_modules" / self.package / "package.json"
        return json.loads(about.read_text())["version"]

    def environment(self, machine, **more):
        programs = self.prefix / "node_modules/.bin", NODE / "bin"
        return machine.environment(*programs, NODE_COMPILE_CACHE=self.prefix / "compiled", **more)


def job(request):
    """The name in a prompt such as `job alpha delegate`, or None."""
    found = re.search(r"\bjob (\w+)", request.prompt)
    return found and found[1]


def succeed(machine, command, environment, **options):
    """Run an agent to its end and return what it printed."""
    finished = machine.run(command, environment, **options)
    if finished.code:
        how = "did not end" if finished.killed else f"exit {finished.code}"
        raise AgentFailed(f"{plain(finished.output)} ({how})")
    return finished.output


def run_pasted(machine, command, environment, *, printed):
    """Run a shell command. One that runsync printed must work from outside the project too."""
    cwd = machine.home if printed else machine.project
    return succeed(machine, ["bash", "-c", command], environment, cwd=cwd, seconds=RESUME_SECONDS)


def kill_in_tool_call(machine, command, environment):
    """Run an agent whose model calls for STALLING_COMMAND, and kill it there."""
    marker = machine.project / ".stalled"
    finished = machine.run(command, environment, kill_when=marker.exists)
    if not marker.exists():
        raise AgentFailed(f"the tool never ran: {plain(finished.output)}")
    marker.unlink()


def plain(output):
    """A program's output without escape sequences."""
    return re.sub(r"\x1b(\[[0-?]*[ -/]*[@-~]|[\]P_][^\x07\x1b]*(\x07|\x1b\\)?)", " ", output)


class JsonLines:
    """An agent that takes and gives one JSON object per line."""

    def __init__(self, process):
        self._process = process

    def send(self, message):
        print(json.dumps(message), file=self._process.stdin, flush=True)

    def until(self, key, value):
        for message in map(json.loads, self._process.stdout):
            if message.get(key) == value:
                return message
        raise AgentFailed(f"the agent ended before it sent {key} {value}")


@contextmanager
def json_lines(machine, command, environment):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = machine.start(command, environment, text=True, **streams)
    try:
        yield JsonLines(process)
        process.communicate(timeout=RESUME_SECONDS)
    finally:
        kill(process)
