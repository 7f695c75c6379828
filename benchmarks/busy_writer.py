"""Count how many of each tool's copies are usable when the run is being written."""

import json
import os
import shutil
import sqlite3
import subprocess
from collections import Counter
from contextlib import suppress

from benchmarks.contenders import CONTENDERS
from tests.support.runs import items, query
from tests.support.servers import BUCKET
from tests.support.writer import writing

COPIES = 20


def busy_writer(rig, _rounds):
    for name, contender in CONTENDERS.items():
        rig.clear()
        tool = contender(rig.endpoint("link"), f"{BUCKET}/{os.urandom(4).hex()}")
        outcomes = Counter(_copies(rig, tool))
        yield f"{name}: good copies of {COPIES} under a busy writer", outcomes["good"], "", None
        yield f"{name}: bad ones that it called a success", outcomes["silent"], "", None


def _copies(rig, tool):
    def attempt(command):
        environment = {**rig.environment("link"), **tool.environment}
        return subprocess.run(command, env=environment, capture_output=True).returncode

    run, copy = rig.folder / "work/run", rig.folder / "work/copy"
    if preparation := tool.prepare():
        attempt(preparation)
    with writing(run) as writer:
        for _ in range(COPIES):
            acknowledged = writer.acknowledged
            failed = attempt(tool.push(run))
            shutil.rmtree(copy, ignore_errors=True)
            failed |= attempt(tool.pull(copy))
            yield "good" if _is_good(copy, acknowledged) else "refused" if failed else "silent"


def _is_good(copy, acknowledged):
    with suppress(sqlite3.Error, OSError, ValueError):
        indexed = json.loads((copy / "index.json").read_text())["items"]
        sound = query(copy / "session.db", "PRAGMA integrity_check") == [("ok",)]
        return sound and items(copy) >= max(acknowledged, indexed)
    return False
