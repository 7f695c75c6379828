"""A checkpoint in mid-run parses only new rows, and concludes just what a full reading does."""

import importlib
import random
import sqlite3
from contextlib import closing, suppress

import pytest

from manifests.agents.crush import sessions as crush_sessions
from manifests.base.progress import Meter
from manifests.capture import capture as capturing
from manifests.capture.capture import CaptureRequest, capture
from manifests.directory.run import Run, RunOptions
from manifests.sqlite import blanking
from manifests.sqlite.structure import btree
from tests.support.opencode import home, log_in
from tests.support.runs import execute, query
from tests.support.wal_writer import wal_writer

# Each table of history, with its column of JSON.
HISTORIES = {
    "crush": {"messages": "parts"},
    "opencode": {"session_message": "data"},
    "opencode-1": {"message": "data", "part": "data", "event": "data"},
    "openai_agents": {"agent_messages": "message_data"},
    "strix": {"agent_messages": "message_data"},
    "adk": {"events": "event_data"},
}


@pytest.fixture
def sample(request, tmp_path, monkeypatch):
    """A run and its database, whose pages are so small that each history has many stretches."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(capturing, "_RULE_ATTEMPTS", 1)
    for module in (btree, blanking):
        monkeypatch.setattr(module, "PAGES_TOGETHER", 1)
    if request.param == "opencode-1":
        run, file, *_ = home(tmp_path, 1)
    else:
        run, file, *_ = importlib.import_module(f"tests.agents.samples.{request.param}").make(
            tmp_path
        )
    execute(file, "PRAGMA journal_mode=DELETE; PRAGMA page_size=512; VACUUM")
    return run, file, HISTORIES[request.param]


def conclusions(directory, *, mid_run):
    run = Run.existing(directory, RunOptions(), Meter())
    with capture(run, CaptureRequest(mid_run=mid_run)) as captured:
        header, entries = captured.manifest.header, captured.manifest.entries
    return header.findings, header.sessions, header.facts, header.marks, entries


def edit(file, histories, rng):
    table, column = rng.choice(sorted(histories.items()))
    rows = [row for (row,) in query(file, f"SELECT rowid FROM {table}")]
    one, other = rng.choice(rows), rng.choice(rows)
    change = rng.choice(
        [
            f"DELETE FROM {table} WHERE rowid = {one}",
            f"UPDATE {table} SET rowid = {max(rows) + 1} WHERE rowid = {one}",
            f"UPDATE {table} SET {column} = {column} || '{' ' * 900}' WHERE rowid = {one}",
            # These two keep the length, so only the row's last page changes.
            f"UPDATE {table} SET {column} = substr({column}, 1, length({column}) - 1) || '!' "
            f"WHERE rowid = {one}",
            f"UPDATE {table} SET {column} = replace({column}, 'tool', 'fool') WHERE rowid = {one}",
            f"UPDATE {table} SET {column} = (SELECT {column} FROM {table} WHERE rowid = {other}) "
            f"WHERE rowid = {one}",
        ]
    )
    with closing(sqlite3.connect(file)) as database, suppress(sqlite3.IntegrityError):
        database.executescript(f"PRAGMA synchronous=OFF; PRAGMA secure_delete=OFF; {change}")


@pytest.mark.parametrize("sample", HISTORIES, indirect=True)
def test_the_verdict_is_the_full_one_after_edits_deletions_and_damage(sample):
    (run, file, histories), rng, seen = sample, random.Random(1), []
    sound = file.read_bytes()
    for step in range(12):
        if step % 4 == 0:
            file.write_bytes(sound)
        elif step % 4 == 3:
            data = bytearray(file.read_bytes())
            data[rng.choice([at for at, byte in enumerate(data) if byte == ord("{")])] ^= 1
            file.write_bytes(data)
        else:
            edit(file, histories, rng)
        seen.append(conclusions(run, mid_run=True))
        assert seen[-1] == conclusions(run, mid_run=False)
    assert len({str(each[:4]) for each in seen}) > 2


@pytest.mark.parametrize("sample", ["crush"], indirect=True)
def test_only_the_latest_rows_are_parsed_again(sample, monkeypatch):
    run, file, _ = sample
    parsed, parse = [], crush_sessions.parse_parts
    monkeypatch.setattr(crush_sessions, "parse_parts", lambda p: parsed.append(p) or parse(p))
    conclusions(run, mid_run=True)
    assert len(parsed) == 20
    execute(file, "UPDATE messages SET parts = parts || ' ' WHERE rowid = 20")
    conclusions(run, mid_run=True)
    assert 20 < len(parsed) < 25


@pytest.mark.parametrize("sample", ["opencode"], indirect=True)
def test_a_login_that_came_and_went_in_mid_run_is_blanked(sample):
    run, file, _ = sample
    for change in (log_in("k" * 2000), "DELETE FROM credential", "PRAGMA page_size=1024; VACUUM"):
        conclusions(run, mid_run=True)
        execute(file, f"PRAGMA secure_delete=OFF; {change}")
        assert conclusions(run, mid_run=True) == conclusions(run, mid_run=False)


@pytest.mark.parametrize("sample", ["crush"], indirect=True)
def test_damage_to_the_end_of_an_old_row_is_found_in_a_live_wal(sample):
    run, file, _ = sample
    end_with = "UPDATE messages SET parts = substr(parts, 1, 5000) || '{}' WHERE rowid = 1".format
    with wal_writer(file) as tell:
        tell(f"UPDATE messages SET parts = parts || '{' ' * 5000}' WHERE rowid = 1", end_with(" "))
        tell("PRAGMA wal_checkpoint(TRUNCATE)")
        sound = conclusions(run, mid_run=True)
        tell(end_with("!"))  # the same length, so only an overflow page changes
        damaged = conclusions(run, mid_run=True)
        assert damaged == conclusions(run, mid_run=False)
    assert damaged[0] != sound[0]
