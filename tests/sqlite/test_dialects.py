"""What a SQLite cannot read is not corrupt. An old and a new one fail on different cases."""

import json
import os
import resource
import shutil
import struct
import subprocess
import sys

import pytest

import runsync
from tests.support import cli, tools
from tests.support.runs import crash_after, execute, query, unpack

FUTURE = 3_099_000
VIEW = "'view', 'v', 'v', 0, 'CREATE VIEW v AS SELECT 1 QUALIFY EVERY ROW'"
SEARCH = """
    CREATE VIRTUAL TABLE search USING fts5(text, tokenize = 'ascii');
    INSERT INTO search VALUES ('list the files');
    PRAGMA writable_schema=ON;
    UPDATE sqlite_master SET sql = replace(sql, 'ascii', 'own_words') WHERE name = 'search'
"""
BY_ROLE = "CREATE INDEX by_role ON agent_messages (json_extract(message_data, '$.role'))"
CHECK = """
import json, sys, runsync, runsync._process.isolation as isolation
isolation.declare_own_process()
results = [runsync.check(run) for run in sys.argv[1:]]
print(json.dumps([[each.verdict, len(each.sessions)] for each in results]))
"""


def edit_schema(statement):
    return f"PRAGMA writable_schema=ON; {statement}"


ADD_VIEW = edit_schema(f"INSERT INTO sqlite_master VALUES ({VIEW})")
NEW_TABLE = "CREATE TABLE extra (a); " + edit_schema(
    "UPDATE sqlite_master SET sql = sql || ' SHARDED' WHERE name = 'extra'"
)
GARBLE = edit_schema(f"INSERT INTO sqlite_master VALUES ({VIEW} || x'01ff')")
# The SQL, the version that the header names as its writer, and the verdict.
CASES = {
    "an index on a JSON field": (BY_ROLE, None, "resumable"),
    "a tokenizer from an extension": (SEARCH, None, "resumable"),
    "a view from a newer SQLite": (ADD_VIEW, FUTURE, "resumable"),
    "a bad view from no newer SQLite": (ADD_VIEW, 3_008_000, "unchecked"),
    "a table from a newer SQLite": (NEW_TABLE, FUTURE, "unchecked"),
    "a garbled schema": (GARBLE, FUTURE, "not-resumable"),
}


def sdk_store(folder):
    return unpack("openai-agents", folder) / "openai-agents/sessions.db"


def set_writer(database, version):
    with database.open("r+b") as file:
        os.pwrite(file.fileno(), struct.pack(">I", version), 96)


@pytest.mark.parametrize("sqlite", ["this Python's", "conda-forge's newest"])
def test_each_sqlite_gives_the_same_verdicts(sqlite, tmp_path, request):
    python = sys.executable if "this" in sqlite else request.getfixturevalue("agents_python")
    runs = []
    for name, (script, writer, _) in CASES.items():
        execute(database := sdk_store(tmp_path / name), script)
        if writer:
            set_writer(database, writer)
        runs.append(database.parent)
    environment = {**os.environ, "PYTHONPATH": str(tools.PROJECT)}
    answers = json.loads(subprocess.check_output([python, "-c", CHECK, *runs], env=environment))
    assert dict(zip(CASES, (verdict for verdict, _ in answers), strict=True)) == {
        name: case[2] for name, case in CASES.items()
    }
    assert all(sessions for verdict, sessions in answers if verdict != "not-resumable")


def test_a_newer_schema_does_not_hide_damage(tmp_path, in_process):
    execute(database := sdk_store(tmp_path), ADD_VIEW)
    set_writer(database, FUTURE)
    data = bytearray(database.read_bytes())
    data[4096:-4096] = b"\xee" * (len(data) - 8192)
    database.write_bytes(data)
    assert runsync.check(database.parent).verdict == "not-resumable"


def test_a_crashed_database_with_such_a_schema_is_recovered(tmp_path, store, in_process):
    database = sdk_store(tmp_path)
    crash_after(database, f"PRAGMA journal_mode=WAL; {BY_ROLE}; {ADD_VIEW}")
    assert runsync.push(database.parent, store).verdict == "unchecked"
    runsync.pull(store, tmp_path / "there")
    assert b"QUALIFY" in (tmp_path / "there/sessions.db").read_bytes()


def test_an_index_on_a_json_field_travels(tmp_path, store, in_process):
    execute(database := sdk_store(tmp_path), BY_ROLE)
    assert runsync.push(database.parent, store).resumable
    assert runsync.pull(store, tmp_path / "there").resumable
    count = "SELECT count(*) FROM agent_messages"
    assert query(tmp_path / "there/sessions.db", count) == query(database, count)


def test_a_limit_on_open_files_changes_no_verdict(tmp_path):
    database = sdk_store(tmp_path)
    for number in range(99):
        shutil.copy(database, database.with_name(f"user{number}.db"))
    execute(database, "UPDATE agent_messages SET created_at = '2099-01-01 00:00:00'")
    few = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))}
    cli.runsync("push", database.parent, tmp_path / "store", **few)
    cli.runsync("pull", tmp_path / "store", tmp_path / "there", **few)
    execute(database, "UPDATE agent_messages SET message_data = substr(message_data, 1, 9)")
    cli.runsync("check", database.parent, code=1, **few)
