"""A process that stands for an agent waiting at its prompt."""

import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def idle_process(program, cwd):
    """`program` is a path that does not exist yet. The process gets its name."""
    program.symlink_to(sys.executable)
    words = [program, "-c", "print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(words, cwd=cwd, **pipes) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()
            program.unlink()
