"""Run Python scripts in forked children, so that their slow imports are paid for once.

Each line of stdin is a job, as JSON: `argv`, `environment`, `cwd`, and files for `output` and
`errors`. The answer is a line with the exit code. A script that stops itself with SIGSTOP is
reported as `paused`, and goes on at the next line of stdin.
"""

import importlib
import json
import os
import runpy
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

SECONDS_PER_JOB = 300


def run(job, imports):
    signal.alarm(SECONDS_PER_JOB)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(job["output"], os.O_WRONLY), 1)
    os.dup2(os.open(job["errors"], os.O_WRONLY), 2)
    os.environ.clear()
    os.environ.update(job["environment"])
    os.chdir(job["cwd"])
    tempfile.tempdir = None
    sys.argv, code = job["argv"], 0
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        code = int(bool(stop.code))
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    imports.write_text(" ".join(installed_modules()))
    return code


def installed_modules():
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        if file.startswith((sys.prefix, sys.base_prefix)) and not name.endswith("__main__"):
            yield name


def serve(imports):
    while line := sys.stdin.readline():
        imports.write_text("")
        if (child := os.fork()) == 0:
            os._exit(run(json.loads(line), imports))
        while os.WIFSTOPPED(status := os.waitpid(child, os.WUNTRACED)[1]):
            print("paused", flush=True)
            sys.stdin.readline()
            os.kill(child, signal.SIGCONT)
        for name in imports.read_text().split():
            with suppress(ImportError):  # Some modules are made at run time; the child does that.
                importlib.import_module(name)
        print(os.waitstatus_to_exitcode(status), flush=True)


if __name__ == "__main__":
    serve(Path(tempfile.gettempdir(), "imports"))
