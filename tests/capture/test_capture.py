"""Databases in every state are captured whole, and the source is left alone."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from blake3 import blake3

import runsync
from tests.support.cli import wait_until
from tests.support.runs import blocking, crash_after, execute, items, query, tree, warning
from tests.support.writer import writing

SPILLED_TRANSACTION = """
PRAGMA journal_mode=DELETE; PRAGMA cache_size=2; BEGIN;
UPDATE items SET body = randomblob(9000); INSERT INTO items (body) SELECT body FROM items;
"""


def assert_holds(copy, acknowledged):
    assert query(copy / "session.db", "PRAGMA integrity_check") == [("ok",)]
    assert items(copy) >= acknowledged
    assert json.loads((copy / "index.json").read_text())["items"] <= items(copy)


@pytest.mark.parametrize("mode", ["wal", "reconnect", "rollback"])
def test_twenty_pushes_under_a_busy_writer_all_restore(tmp_path, store, mode):
    pushes = []
    with writing(tmp_path / "run", mode) as writer:
        for _ in range(20):
            acknowledged = writer.acknowledged
            result = runsync.push(tmp_path / "run", store)
            assert result.resumable
            pushes.append((result.snapshot, acknowledged))
    for snapshot, acknowledged in pushes:
        assert runsync.pull(store, tmp_path / f"copy{snapshot}", at=snapshot).resumable
        assert_holds(tmp_path / f"copy{snapshot}", acknowledged)


def test_a_writer_that_pushes_from_its_own_process_keeps_its_locks(tmp_path, store):
    run = tmp_path / "run"
    with writing(run, "wal", store) as writer:
        for number in range(20):
            acknowledged = writer.acknowledged
            writer.ask_to_push()
            wait_until(lambda n=number: len(writer.pushes) > n)
            # Had the writer lost its locks, this would delete its WAL from under it.
            execute(run / "session.db", "SELECT count(*) FROM items")
            assert (run / "session.db-wal").exists()
            runsync.pull(store, tmp_path / "copy")
            assert_holds(tmp_path / "copy", acknowledged)
    assert items(run) >= writer.acknowledged


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("SELECT 1", 20),
        ("PRAGMA journal_mode=DELETE", 20),
        ("INSERT INTO items (body) SELECT body FROM items", 40),
        (SPILLED_TRANSACTION, 20),
    ],
    ids=["closed wal", "closed rollback", "crashed wal", "hot journal"],
)
def test_committed_content_arrives_and_the_source_is_untouched(run, store, script, expected):
    crash_after(run / "session.db", script)
    before = tree(run)
    for look in (runsync.check, runsync.manifest, runsync.verify):
        assert look(run).resumable
    assert runsync.push(run, store).resumable
    assert tree(run) == before
    copy = run.parent / "copy"
    runsync.pull(store, copy)
    assert items(copy) == expected
    assert [path.name for path in copy.glob("session.db*")] == ["session.db"]
    assert query(copy / "session.db", "SELECT max(length(body)) FROM items") == [(200,)]


def test_every_route_gives_the_same_content_hash(run, store):
    with closing(sqlite3.connect(run / "session.db", isolation_level=None)) as agent:
        agent.execute("INSERT INTO items (body) VALUES (1)")
        assert runsync.push(run, store).live
    assert runsync.push(run).outcome == "unchanged"


def test_an_uncommitted_transaction_is_not_captured(run, store):
    with closing(sqlite3.connect(run / "session.db")) as agent:
        agent.execute("PRAGMA cache_size=2")
        agent.execute("INSERT INTO items (body) SELECT randomblob(9000) FROM items")
        runsync.push(run, store)
    runsync.pull(store, run.parent / "copy")
    assert items(run.parent / "copy") == 20


def test_an_idle_exclusive_lock_does_not_stop_a_push(run, store):
    with closing(sqlite3.connect(run / "session.db", isolation_level=None)) as agent:
        agent.execute("PRAGMA locking_mode=EXCLUSIVE")
        agent.execute("INSERT INTO items (body) VALUES (1)")
        assert runsync.push(run, store).resumable
    runsync.pull(store, run.parent / "copy")
    assert items(run.parent / "copy") == 21


def test_a_database_is_known_by_its_header_whatever_its_name(run, store):
    odd = run / "a#b?c%41 .bin"
    crash_after(odd, "PRAGMA journal_mode=WAL; CREATE TABLE t (x); INSERT INTO t VALUES (7)")
    runsync.push(run, store)
    runsync.pull(store, run.parent / "copy")
    assert not (run.parent / "copy" / f"{odd.name}-wal").exists()
    assert query(run.parent / "copy" / odd.name, "SELECT x FROM t") == [(7,)]


def test_a_database_beyond_recovery_is_kept_raw(run, store):
    crash_after(run / "session.db", "CREATE TABLE more (x)")
    with (run / "session.db").open("r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 8192)
    assert blocking(runsync.push(run, store)) == {"database-corrupt"}
    assert runsync.pull(store, run.parent / "copy", salvage=True).exit_code == 1
    assert tree(run.parent / "copy") == tree(run)


def test_what_cannot_be_checked_is_unchecked(run):
    with closing(sqlite3.connect(run / "session.db")) as database, database:
        database.create_collation("own", lambda a, b: 0)
        database.execute("CREATE TABLE t (x TEXT COLLATE own PRIMARY KEY)")
        database.execute("INSERT INTO t VALUES ('a')")
    result = runsync.check(run, deep=True)
    assert (result.verdict, result.exit_code) == ("unchecked", 4)
    assert runsync.check(run, deep=True, accept=["database-unchecked"]).resumable


def test_an_encrypted_database_is_unchecked_and_kept_with_its_wal(run, store):
    crash_after(run / "session.db", "CREATE TABLE more (x)")
    (run / "session.db").write_bytes(bytes(range(256)) * 32)
    assert runsync.push(run, store).verdict == "unchecked"
    assert runsync.pull(store, run.parent / "copy").exit_code == 4
    assert tree(run.parent / "copy") == tree(run)


def test_hashes_are_plain_blake3(run):
    (run / "big.bin").write_bytes(bytes(range(251)) * 50_000)
    runsync.manifest(run)
    lines = (run / ".runsync/manifest.jsonl").read_text().splitlines()[1:-1]
    hashes = {entry["path"]: entry.get("blake3") for entry in map(json.loads, lines)}
    for name in ("big.bin", "session.db", "index.json"):
        assert hashes[name] == blake3((run / name).read_bytes()).hexdigest()


def test_a_log_that_grows_throughout_is_stored_as_whole_lines(run, store):
    code = (
        "import sys\nlog = open(sys.argv[1], 'ab', buffering=0)\n"
        "for _ in range(3_000_000): log.write(b'{\"half\": '); log.write(b'\"line\"}\\n')"
    )
    with subprocess.Popen([sys.executable, "-c", code, run / "events.jsonl"]) as appender:
        try:
            wait_until(lambda: (run / "events.jsonl").stat().st_size > 300_000)
            results = [runsync.push(run, store) for _ in range(5)]
        finally:
            appender.kill()
    for result in results:
        assert result.findings == []
        runsync.pull(store, run.parent / "copy", at=result.snapshot)
        stored = (run.parent / "copy/events.jsonl").read_bytes()
        assert stored.endswith(b"\n")
        assert (run / "events.jsonl").read_bytes().startswith(stored)


def test_a_torn_line_at_rest_is_kept(run, store):
    (run / "events.jsonl").write_text('{"a": 1}\n{"b"')
    runsync.push(run, store)
    runsync.pull(store, run.parent / "copy")
    assert tree(run.parent / "copy") == tree(run)


def test_check_says_who_is_working_in_a_run(tmp_path):
    with writing(tmp_path / "run") as writer:
        result = runsync.check(tmp_path / "run")
    assert result.resumable
    assert result.live
    assert "run-live" in warning(result)
    assert f"pid {writer.process.pid}" in result.model_dump_json()
