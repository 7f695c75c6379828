"""Runs to test with, and ways to inspect them that use none of runsync's code."""

import json
import os
import random
import shutil
import sqlite3
import stat
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
REAL_AGENTS = Path(__file__).parents[1] / "real_agents"


def unpack(archive, folder):
    """`archive` is a fixture's name, or a path."""
    path = archive if isinstance(archive, Path) else FIXTURES / f"{archive}.tar.gz"
    with tarfile.open(path) as tar:
        members = tar.getmembers()
        for member in members:
            member.uid, member.gid, member.uname, member.gname = os.getuid(), os.getgid(), "", ""
        trusted = {"filter": "fully_trusted"} if hasattr(tarfile, "data_filter") else {}
        tar.extractall(folder, members, **trusted)
    return Path(folder)


def strix_run(folder, which="interrupted"):
    return next((unpack(f"strix-{which}", folder) / "strix_runs").iterdir())


def small_run(folder, rows=20):
    """A run of no known agent: a database, an index, a log and a note."""
    (folder / "notes").mkdir(parents=True)
    (folder / "notes" / "plan.md").write_text("1. look around\n")
    (folder / "events.jsonl").write_text('{"event": "start"}\n')
    add_history(folder, rows)
    return folder


def add_history(run, rows=5, size=200):
    with closing(sqlite3.connect(run / "session.db")) as database, database:
        database.execute("PRAGMA journal_mode=WAL")
        database.execute("PRAGMA synchronous=OFF")
        database.execute(
            "CREATE TABLE IF NOT EXISTS items (id INTEGER PRIMARY KEY AUTOINCREMENT, body)"
        )
        bodies = [(random.randbytes(size),) for _ in range(rows)]
        database.executemany("INSERT INTO items (body) VALUES (?)", bodies)
        (total,) = database.execute("SELECT count(*) FROM items").fetchone()
    (run / "index.json").write_text(json.dumps({"items": total}))
    return total


def execute(database, script):
    with closing(sqlite3.connect(database)) as connection:
        # SQLite's own cannot be seeded, and the bytes decide how a snapshot lies in its packs.
        connection.create_function("randomblob", 1, random.randbytes)
        connection.executescript(script)


def crash_after(database, script):
    """Run SQL in a process that dies without closing, so its sidecars stay."""
    code = "import os, sqlite3, sys; c = sqlite3.connect(sys.argv[1]); "
    code += "c.executescript(sys.argv[2]); os._exit(0)"
    subprocess.run([sys.executable, "-S", "-c", code, database, script], check=True)


def query(database, sql):
    """Query a copy of the database and its sidecars, to see what the agent would see."""
    with tempfile.TemporaryDirectory() as scratch:
        for end in ("", "-wal", "-journal"):
            if os.path.exists(f"{database}{end}"):
                shutil.copyfile(f"{database}{end}", f"{scratch}/copy{end}")
        with closing(sqlite3.connect(f"{scratch}/copy")) as connection:
            return connection.execute(sql).fetchall()


def items(run):
    return query(run / "session.db", "SELECT count(*) FROM items")[0][0]


def tree(folder, *, times=True):
    """Describe every path in the directory, except `.runsync`, for comparison."""
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != ".runsync"]
        for path in (Path(parent, name) for name in (*folders, *files)):
            status = path.lstat()
            content = None
            if stat.S_ISLNK(status.st_mode):
                content = os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                content = path.read_bytes()
            when = status.st_mtime_ns if times else None
            found[str(path.relative_to(folder))] = (status.st_mode, when, content)
    return found


def copy_run(source, target, *ignored):
    return Path(
        shutil.copytree(source, target, symlinks=True, ignore=shutil.ignore_patterns(*ignored))
    )


def flip_bit(file, offset=None, *, keep_times=False):
    status, data = file.stat(), bytearray(file.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    file.write_bytes(data)
    if keep_times:
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def edit_json(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


def packs(store):
    """A local store's packs, largest first."""
    return sorted((store / "packs").iterdir(), key=lambda pack: -pack.stat().st_size)


def blocking(outcome):
    """The codes that block, from a result or an error."""
    return {found.code for found in outcome.findings if found.severity == "blocks"}


def warning(outcome):
    return {found.code for found in outcome.findings if found.severity == "warns"}
