"""What it costs to save one turn of a live session database, beside litestream."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from blake3 import blake3

from benchmarks.rig import HERE, RUNSYNC, program
from benchmarks.transfers import medians
from tests.support.cli import wait_until

SIZES = {"checkpoints/50": 50, "checkpoints/500": 500}
FIGURES = {  # each one's title, and its digits after the point
    "written_mb": ("MB written locally", 2),
    "cpu_seconds": ("CPU seconds", 3),
    "sent_kb": ("kB sent", 0),
    "received_kb": ("kB received", 0),
    "requests": ("Requests", 1),
}
_TURNS, _LONG_HISTORY = 50, 1000
_TRIES, _FETCHED_AT_MOST_KB = 3, 250
_LITESTREAM_PAUSE = 1.2  # a little over its interval, so that it saves each turn separately

_FOLLOWER = """
import sys, runsync
with runsync.run(sys.argv[1], sys.argv[2], every=None, attach=True) as job:
    for _ in sys.stdin:
        checkpoint = job.checkpoint()
        print("ok" if checkpoint.saved else repr(checkpoint), flush=True)
"""


def targets(cell):
    return {
        "written_mb": 5,
        "cpu_seconds": 0.05 + 2 * cell["hash_seconds"],
        "sent_kb": 2 * cell["litestream"]["sent_kb"],
    }


def measure_cell(rig, cell, *, with_peer):
    results = {}
    for name, follow in {"runsync": _runsync, "litestream": _litestream}.items():
        if name == "runsync" or with_peer:
            for _ in range(_TRIES):
                run = _fresh_chat(rig, SIZES[cell])
                results[name] = _per_turn(rig, run, follow, rig.server.new_url(), _TURNS)
                # Now and then litestream fetches its first upload, to send it again compacted.
                if name == "runsync" or results[name]["received_kb"] < _FETCHED_AT_MOST_KB:
                    break
            print(f"{cell:17} {name:10}", json.dumps(results[name]), flush=True)
    results["hash_seconds"] = round(min(_hash_seconds(run / "chat.db") for _ in range(5)), 3)
    print(f"{cell:17} one read and hash: {results['hash_seconds']} s")
    return results


def checkpoint_history(rig, rounds):
    run, url, twin_url = _fresh_chat(rig, 50), rig.server.new_url(), rig.server.new_url()
    turn = _per_turn(rig, run, _runsync, url, _LONG_HISTORY)
    shutil.rmtree(run / ".runsync")
    rig.measure([RUNSYNC, "push", run, twin_url])

    def pull(source):
        shutil.rmtree(copy := run.with_name("copy"), ignore_errors=True)
        return rig.measure([RUNSYNC, "pull", source, copy], "link", then_sync=True)

    old, new = map(medians, zip(*[(pull(url), pull(twin_url)) for _ in range(rounds)], strict=True))
    yield "Sent per turn, mean of 1,000 checkpoints, link", turn["sent_kb"], "kB", None
    yield "Requests per turn of those", turn["requests"], "requests", None
    yield "Fresh pull after those 1,000, link", old.seconds, "s", 1.5 * new.seconds
    yield "Received by that fresh pull", old.received_mb, "MB", 1.5 * new.received_mb


def _fresh_chat(rig, size):
    template = rig.folder / f"chat-{size}"
    if not template.exists():
        subprocess.run([sys.executable, HERE / "chat.py", "make", template, str(size)], check=True)
    rig.clear()
    return Path(shutil.copytree(template, rig.folder / "work/run"))


def _per_turn(rig, run, follow, url, turns):
    """The mean cost of a turn. `follow` yields its process, and a function that awaits a save."""
    restored = run.with_name("restored") / "chat.db"
    with _prompted([sys.executable, HERE / "chat.py", "write", run]) as (_, add_turn):
        add_turn()
        with follow(rig, run, url, restored) as (process, save):
            before = _counters(rig, process.pid)
            for _ in range(turns):
                add_turn()
                save()
            after = _counters(rig, process.pid)
    if _rows_hash(restored) != _rows_hash(run / "chat.db"):
        raise SystemExit(f"The rows in {restored} are not those that were written")
    return {figure: round((after[figure] - before[figure]) / turns, 4) for figure in FIGURES}


@contextmanager
def _runsync(rig, run, url, restored):
    command = [sys.executable, "-c", _FOLLOWER, run, url]
    with _prompted(command, rig.environment("link")) as (process, checkpoint):
        checkpoint()
        yield process, checkpoint
    rig.measure([RUNSYNC, "pull", url, restored.parent])


@contextmanager
def _litestream(rig, run, url, restored):
    replica = {"url": url, "endpoint": rig.endpoint("link"), "force-path-style": True}
    database = {"path": str(run / "chat.db"), "replica": {**replica, "region": "us-east-1"}}
    configuration = run.with_name("litestream.yml")
    configuration.write_text(json.dumps({"logging": {"level": "error"}, "dbs": [database]}))

    def command(verb, *words):
        return [program("litestream"), verb, "-config", configuration, *words]

    def is_quiet():
        before = rig.relayed()["up"]
        time.sleep(5)
        return started + 1e6 < before and rig.relayed()["up"] < before + 1e4

    started = rig.relayed()["up"]
    with subprocess.Popen(command("replicate"), env=rig.environment("link")) as process:
        try:
            wait_until(is_quiet, 600)
            # Leave out the compaction of the first upload too. One is due every 30 s.
            time.sleep(30)
            wait_until(is_quiet, 600)
            yield process, lambda: time.sleep(_LITESTREAM_PAUSE)
        finally:
            process.terminate()
    restored.parent.mkdir()
    rig.measure(command("restore", "-o", restored, run / "chat.db"))


@contextmanager
def _prompted(command, environment=None):
    """Yields a process that answers each line with "ok", and a function that sends it one."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:

        def prompt():
            print(file=process.stdin, flush=True)
            if (answer := process.stdout.readline()) != "ok\n":
                raise SystemExit(f"A turn failed: {answer}")

        yield process, prompt


def _counters(rig, pid):
    link, used = rig.relayed(), _usage(Path("/proc", str(pid)))
    sizes = {"sent_kb": link["up"] / 1e3, "received_kb": link["down"] / 1e3}
    return {**used, **sizes, "requests": link["requests"]}


def _usage(process):
    """Of a process and its descendants. Linux adds those that have ended to their parent's."""
    ticks = (process / "stat").read_text().rpartition(")")[2].split()[11:15]
    io = dict(line.split(": ") for line in (process / "io").read_text().splitlines())
    used = Counter(
        cpu_seconds=sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"),
        written_mb=int(io["wchar"]) / 1e6,
    )
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if f"\nPPid:\t{process.name}\n" in status.read_text():
                used.update(_usage(status.parent))
    return used


def _hash_seconds(file):
    started, hasher = time.process_time(), blake3()
    with file.open("rb", buffering=0) as opened:
        while block := opened.read(2**20):
            hasher.update(block)
    return time.process_time() - started


def _rows_hash(file):
    hasher = blake3()
    with closing(sqlite3.connect(file)) as database:
        for table in ("sessions", "messages"):
            for row in database.execute(f"SELECT * FROM {table} ORDER BY rowid"):
                hasher.update(repr(row).encode())
    return hasher.digest()
