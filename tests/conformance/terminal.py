"""An interactive agent on a pseudo-terminal."""

import fcntl
import os
import pty
import re
import select
import struct
import termios
import time
from contextlib import contextmanager

from tests.conformance.driver import AgentFailed
from tests.conformance.machine import kill
from tests.conformance.programs import RESUME_SECONDS, plain

ENTER = "\r"


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self._descriptor, self._output = process, descriptor, b""

    @property
    def text(self):
        """What was drawn since the last keys."""
        return " ".join(plain(self._output.decode(errors="replace")).split())

    def type(self, keys, *, until=None):
        """Press keys, and wait for a pattern to be drawn."""
        self._output = b""
        os.write(self._descriptor, keys.encode())
        if until:
            self.wait_for(until)

    def wait_for(self, pattern):
        self.wait(lambda: re.search(pattern, self.text))

    def wait(self, condition):
        deadline = time.monotonic() + RESUME_SECONDS
        while not condition():
            if select.select([self._descriptor], [], [], 0.03)[0]:
                self._output += os.read(self._descriptor, 1 << 16)
            elif self.process.poll() is not None and not condition():
                raise AgentFailed(f"{self.text} (exit {self.process.returncode})")
            if time.monotonic() > deadline:
                raise AgentFailed(f"{self.text} (did not go on)")

    def pause(self, seconds):
        end = time.monotonic() + seconds
        self.wait(lambda: time.monotonic() > end)


@contextmanager
def opened(machine, command, environment, *, cwd=None):
    """Start an agent on a terminal of its own, and kill it afterwards."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 160, 0, 0))
    process = machine.start(
        command,
        environment | {"TERM": "xterm-256color"},
        cwd=cwd,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
    )
    try:
        yield Terminal(process, ours)
    finally:
        kill(process)
        os.close(ours)
        os.close(theirs)
