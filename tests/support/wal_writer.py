"""A WAL database's writer in another process, which does as it is told or writes at random.

Each random commit also stores a digest of the rows, so that any copy can be checked by itself.
"""

import hashlib
import os
import random
import select
import sqlite3
import subprocess
import sys
import time
from contextlib import contextmanager

UPHEAVALS = [
    "PRAGMA wal_checkpoint(PASSIVE)",
    "PRAGMA wal_checkpoint(FULL)",
    "PRAGMA wal_checkpoint(RESTART)",
    "PRAGMA wal_checkpoint(TRUNCATE)",
    "VACUUM",
]


def grow(megabytes):
    rows = f"WITH n(i) AS (VALUES (1) UNION SELECT i + 1 FROM n WHERE i < {megabytes * 100})"
    return f"{rows} INSERT INTO items (body) SELECT randomblob(10000) FROM n"


def rows_digest(database):
    rows = database.execute("SELECT body FROM items")
    return sum(int.from_bytes(hashlib.sha1(body).digest()[:4]) for (body,) in rows)


def is_self_consistent(database):
    stated = database.execute("SELECT digest FROM summary").fetchone()[0]
    is_sound = database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    return is_sound and stated == rows_digest(database)


def _connect(file):
    database = sqlite3.connect(file, isolation_level=None, timeout=0)
    database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=OFF")
    return database


def _commit_at_random(database, rng):
    database.execute("BEGIN IMMEDIATE")
    (digest,) = database.execute("SELECT digest FROM summary").fetchone()
    (count,) = database.execute("SELECT count(*) FROM items").fetchone()
    doomed = "SELECT id, body FROM items LIMIT ? OFFSET ?"
    choice = [rng.randrange(2 + count // 20), rng.randrange(count + 1)]
    for row, body in database.execute(doomed, choice).fetchall():
        database.execute("DELETE FROM items WHERE id = ?", [row])
        digest -= int.from_bytes(hashlib.sha1(body).digest()[:4])
    for body in (rng.randbytes(rng.randrange(20000)) for _ in range(rng.randrange(1, 10))):
        database.execute("INSERT INTO items (body) VALUES (?)", [body])
        digest += int.from_bytes(hashlib.sha1(body).digest()[:4])
    database.execute("UPDATE summary SET digest = ?, commits = commits + 1", [digest])
    database.execute("ROLLBACK" if rng.random() < 0.1 else "COMMIT")


def _write_at_random(file, database, seed, reconnects):
    rng = random.Random(seed)
    while not select.select([sys.stdin], [], [], rng.choice([0, 0, 0.002]))[0]:
        limit, spill = rng.choice([-1, 0]), rng.choice([2, 2000])
        database.executescript(f"PRAGMA journal_size_limit={limit}; PRAGMA cache_size={spill}")
        database.execute("PRAGMA busy_timeout=2000")
        _commit_at_random(database, rng)
        if rng.random() < 0.3:
            database.execute("PRAGMA busy_timeout=3")
            database.executescript(rng.choice(UPHEAVALS))
        if reconnects and rng.random() < 0.5:
            database.close()
            time.sleep(rng.choice([0, 0.005, 0.05]))
            database = sqlite3.connect(file, isolation_level=None)
            database.execute("PRAGMA synchronous=OFF")
    return database


def _serve(file):
    database = _connect(file)
    for line in sys.stdin:
        answer = ""
        match line.split():
            case ["close"]:
                database.close()
            case ["open"]:
                database = _connect(file)
            case ["pages"]:
                answer = hashlib.sha256(database.serialize()).hexdigest()
            case ["random", seed, how]:
                summary = "summary AS SELECT ? AS digest, 0 AS commits"
                database.execute(f"CREATE TABLE {summary}", [rows_digest(database)])
                print(flush=True)
                database = _write_at_random(file, database, seed, how == "reconnect")
                continue
            case _:
                for statement in line.split(";"):
                    answer = database.execute(statement).fetchall()
        print(answer, flush=True)
    database.close()


@contextmanager
def wal_writer(file):
    """Yields a function that takes SQL, `open`, `close`, `pages` or `random SEED HOW`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-SP", __file__, os.fspath(file)], **pipes) as process:

        def tell(*lines):
            for line in lines:
                print(line, file=process.stdin, flush=True)
                answer = process.stdout.readline()
                assert answer, f"the writer failed at: {line}"
            return answer.strip()

        tell("SELECT count(*) FROM sqlite_master")
        yield tell
    assert process.returncode == 0


if __name__ == "__main__":
    _serve(sys.argv[1])
