"""A real SQLite writer: 100 commits a second, frequent checkpoints, and an index after each.

    writer.py RUN MODE [URL]

It prints each commit's number once SQLite has acknowledged it. MODE is `wal`, `reconnect`
(a connection per commit, as Strix has) or `rollback`. With a URL it also pushes, from this
process, for each line on stdin. It stops at the end of stdin.
"""

import json
import os
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

_printing = threading.Lock()


def say(line):
    with _printing:
        print(line, flush=True)


def connect(run, mode):
    database = sqlite3.connect(run / "session.db", isolation_level=None)
    database.execute(f"PRAGMA journal_mode={'DELETE' if mode == 'rollback' else 'WAL'}")
    database.execute("PRAGMA wal_autocheckpoint=8")
    database.execute(
        "CREATE TABLE IF NOT EXISTS items (id INTEGER PRIMARY KEY AUTOINCREMENT, body)"
    )
    return database


def serve_stdin(run, url, done):
    try:
        for _ in sys.stdin:
            import runsync

            say(f"pushed {runsync.push(run, url).snapshot}")
    finally:
        done.set()


def write(run, mode, url=None):
    done = threading.Event()
    threading.Thread(target=serve_stdin, args=(run, url, done), daemon=True).start()
    database = connect(run, mode)
    while not done.is_set():
        row = database.execute("INSERT INTO items (body) VALUES (?)", (os.urandom(3000),)).lastrowid
        (run / "index.tmp").write_text(json.dumps({"items": row}))
        os.replace(run / "index.tmp", run / "index.json")
        say(row)
        if mode == "reconnect":
            database.close()
        time.sleep(0.008)
        if mode == "reconnect":
            database = connect(run, mode)
    database.close()


class Writer:
    def __init__(self, process):
        self.process, self.acknowledged, self.pushes = process, 0, []
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        for line in self.process.stdout:
            if line.startswith("pushed"):
                self.pushes.append(line.split()[1])
            else:
                self.acknowledged = int(line)

    def ask_to_push(self):
        self.process.stdin.write("push\n")
        self.process.stdin.flush()


@contextmanager
def writing(run, mode="wal", *url):
    """Fails if the writer met any error."""
    from tests.support.cli import wait_until

    run.mkdir(parents=True, exist_ok=True)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen(
        [sys.executable, "-P", __file__, run, mode, *url], text=True, **pipes
    )
    try:
        writer = Writer(process)
        wait_until(lambda: writer.acknowledged > 5 or process.poll() is not None)
        yield writer
        process.stdin.close()
        assert (process.wait(60), process.stderr.read()) == (0, "")
    finally:
        process.kill()
        process.wait()


if __name__ == "__main__":
    write(Path(sys.argv[1]), *sys.argv[2:])
