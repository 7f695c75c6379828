"""The real command, in a process of its own."""

import json
import os
import pty
import select
import subprocess
import sys
import termios
import time

RUNSYNC = [sys.executable, "-m", "runsync"]


def command_line(*arguments):
    return [*RUNSYNC, *map(os.fspath, arguments)]


def runsync(*arguments, code=0, env=None, **options):
    """Asserts the exit code, unless `code` is None, and that there is no traceback."""
    done = subprocess.run(
        command_line(*arguments),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        **options,
    )
    done.output = done.stdout + done.stderr
    assert "Traceback" not in done.output, done.output
    assert "fault of its own" not in done.output, done.output
    assert code is None or done.returncode == code, done.output
    return done


def runsync_json(*arguments, code=0, **options):
    document = json.loads(runsync(*arguments, "--json", code=code, **options).stdout)
    assert code is None or document["exit_code"] == code
    return document


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return answer


class Terminal:
    """A command on a pty that is its controlling terminal."""

    _TAKE_TERMINAL = (
        "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
        "os.execvp(sys.argv[1], sys.argv[1:])"
    )

    def __init__(self, command, env=None, cwd=None):
        self.master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (40, 200))
        self.process = subprocess.Popen(
            [sys.executable, "-S", "-c", self._TAKE_TERMINAL, *command],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            cwd=cwd,
            env={**os.environ, "TERM": "xterm-256color", **(env or {})},
        )
        os.close(slave)
        self.screen = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            os.killpg(self.process.pid, 9)
        self.process.wait()
        os.close(self.master)

    def read(self):
        while select.select([self.master], [], [], 0.02)[0]:
            try:
                if not (data := os.read(self.master, 65536)):
                    break
            except OSError:
                break
            self.screen += data
        return self.screen

    def expect(self, text):
        wait_until(lambda: text in self.read())

    def type(self, keys):
        os.write(self.master, keys)

    def finish(self):
        wait_until(lambda: self.read() is not None and self.process.poll() is not None)
        self.read()
        return self.process.returncode
