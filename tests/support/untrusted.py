"""Run commands on untrusted input, and check what must hold for any input."""

import json
import subprocess
import sys

from runsync._cli.main import run
from tests.support.runs import tree

MEMORY_CAP = 2**30

# RLIMIT_DATA counts what is allocated, where RLIMIT_AS would count each thread's reserved arena.
_CAPPED = f"""
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_CAP}, {MEMORY_CAP}))
from runsync._cli.main import run
for arguments in json.load(sys.stdin):
    code = run(arguments)
    print(f"\\nexit {{code}}\\0", flush=True)
"""


def assert_clean(output):
    assert "Traceback" not in output, output
    assert "fault of its own" not in output, output
    assert output.replace("\n", "").isprintable(), repr(output)


class Machine:
    """Runs the command in this process. `outside` and the home must never change."""

    def __init__(self, tmp_path, home, capsys):
        self.home, self._capsys = home, capsys
        self.store, self.target = tmp_path / "store", tmp_path / "work" / "target"
        self.outside = tmp_path / "work" / "outside"
        self.outside.mkdir(parents=True)
        self.victim = self.outside / "victim"
        self.victim.write_bytes(b"mine\n")
        self.victim.chmod(0o600)

    def runsync(self, *arguments, code):
        """`code` is the exit code, or a set of those that are right."""
        before = self._surroundings()
        found = run([str(argument) for argument in arguments])
        output = "".join(self._capsys.readouterr())
        assert_clean(output)
        assert found in (code if isinstance(code, set) else {code}), output
        assert self._surroundings() == before
        return output

    def pull(self, *more, code):
        return self.runsync("pull", self.store, self.target, *more, code=code)

    def _surroundings(self):
        beside = {path.name for path in self.outside.parent.iterdir()} - {self.target.name}
        home = {p: found for p, found in tree(self.home).items() if p != "tmp"}
        return beside, tree(self.outside), self.outside.stat().st_mode, home


def under_memory_cap(commands):
    """The exit code and output of each command, all run in one capped child."""
    done = subprocess.run(
        [sys.executable, "-c", _CAPPED],
        input=json.dumps(commands, default=str),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-2000:]
    answers = [part.rpartition("\nexit ") for part in done.stdout.split("\0")[:-1]]
    for output, _, _ in answers:
        assert_clean(output)
    return [(int(code), output) for output, _, code in answers]
