"""A database of a few MB with a live writer, which changes it on request."""

import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import runsync

ROWS = 600
WRITER = """
import random, sqlite3, sys
database = sqlite3.connect(sys.argv[1], isolation_level=None)
database.create_function("randomblob", 1, random.Random(2).randbytes)
for script in sys.stdin:
    database.executescript(script)
    print("ok", flush=True)
"""


class Chat:
    """A writer that keeps its database open, in another process. The rows are incompressible."""

    def __init__(self, run, process):
        self.run, self._process, self._random = run, process, random.Random(1)
        self.execute("PRAGMA journal_mode=WAL; PRAGMA synchronous=OFF")
        self.execute("CREATE TABLE messages (id INTEGER PRIMARY KEY, body)")
        self.add(ROWS)

    def execute(self, script):
        print(script, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "ok\n"

    def add(self, rows):
        self.execute(f"INSERT INTO messages VALUES {','.join(['(NULL, randomblob(3000))'] * rows)}")

    def edit(self, rows=1):
        for row in self._random.sample(range(1, ROWS), rows):
            self.execute(f"UPDATE messages SET body = randomblob(3000) WHERE id = {row}")


def rows_of(run):
    with closing(sqlite3.connect(run / "chat.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return hash(tuple(database.execute("SELECT * FROM messages")))


def pulled(store, **options):
    shutil.rmtree(copy := store.with_name("copy"), ignore_errors=True)
    assert runsync.pull(store, copy, **options).resumable
    return copy


@contextmanager
def live_chat(run):
    run.mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WRITER, run / "chat.db"], **pipes) as process:
        yield Chat(run, process)
