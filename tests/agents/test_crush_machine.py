"""What Crush needs of the machine, and the real Crush on a pulled project."""

import fcntl
import json
import os
import subprocess
import sys

import pytest

import runsync
from tests.support import cli, tools
from tests.support.crush import (
    BETA,
    DATABASE,
    NEWER,
    WAL,
    connected,
    obey_modes,
    pretend_installed,
    project,
)
from tests.support.runs import REAL_AGENTS, blocking, execute, warning


@pytest.fixture
def install(tmp_path, monkeypatch):
    return lambda version: pretend_installed(tmp_path, monkeypatch, version)


@pytest.fixture
def crashed(tmp_path, install):
    install(None)
    return project(tmp_path / "a", "crashed")


def test_what_this_user_cannot_write_blocks(crashed):
    for path in (DATABASE, WAL, ".crush"):
        (crashed / path).chmod(0o555)
    found = cli.runsync_json("check", crashed, code=1, preexec_fn=obey_modes)["findings"]
    assert {f["path"] for f in found if f["code"] == "not-writable"} == {DATABASE, WAL, ".crush"}
    (crashed / ".crush").chmod(0o755)


def test_a_write_lock_that_is_kept_blocks(crashed):
    with connected(crashed / DATABASE, "BEGIN IMMEDIATE"):
        assert blocking(runsync.check(crashed)) == {"run-locked"}


def test_a_working_crush_blocks_nothing_though_it_is_nearly_always_writing(crashed, store, install):
    install("0.46.1")
    work = "BEGIN IMMEDIATE; UPDATE sessions SET cost = cost + 1; SELECT pause(); COMMIT"
    with connected(crashed / DATABASE, work, repeat=True):
        result = runsync.check(crashed)
        assert (result.resumable, result.live) == (True, True)
        assert runsync.push(crashed, store).resumable


def test_the_servers_lock_counts_only_while_held_and_tells_the_version(crashed, install):
    install("0.90.0")
    (lock := crashed / ".crush/crush.lock").write_text('{"pid": 1, "version": "v0.80.1"}')
    result = runsync.check(crashed, expect={"version": "0.80.1"})
    assert result.resumable
    assert "version-differs" in warning(result)
    with lock.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert blocking(runsync.check(crashed)) == {"run-locked"}
    lock.write_bytes(b"\xff{")
    assert runsync.check(crashed).resumable


def test_an_unanswered_call_blocks_only_where_crush_cannot_mend_it(
    crashed, store, tmp_path, install
):
    install("0.56.0")
    assert runsync.push(crashed, store).resumable
    pulled = runsync.pull(store, there := tmp_path / "there")
    assert [(f.code, f.session) for f in pulled.findings if f.severity == "blocks"] == [
        ("tool-call-unanswered", BETA)
    ]
    assert runsync.check(there, session=pulled.sessions[1].id).resumable
    install("0.57.0")
    assert runsync.check(there).resumable


def test_a_part_that_the_installed_crush_lacks_blocks(tmp_path, install):
    clean = project(tmp_path, "clean")
    parts = '[{"type":"shell_command","data":{}}]'
    execute(clean / DATABASE, f"UPDATE messages SET parts = '{parts}' WHERE session_id = '{NEWER}'")
    install("0.77.0")
    assert blocking(runsync.check(clean)) == {"session-not-resumable"}
    install("0.78.0")
    assert runsync.check(clean).resumable


@pytest.mark.parametrize("below", ["", ".crush"])
def test_files_copied_without_their_times_warn(crashed, below):
    os.utime(crashed / "beta1.txt", (2e9, 2e9))
    result = runsync.check(crashed / below)
    assert result.resumable
    assert "file-newer-than-read" in warning(result)


def test_real_crush_resumes_a_pulled_crash_with_its_full_history(tmp_path, store, monkeypatch):
    crush = tools.need(tools.find("crush"), "Crush")
    monkeypatch.setenv("PATH", os.path.dirname(crush), prepend=os.pathsep)
    assert runsync.push(project(tmp_path / "a", "crashed"), store).resumable
    there = tmp_path / "b/another place"
    # The mock model, unlike a strict API, takes a call without its result.
    assert runsync.pull(store, there, accept=["tool-call-unanswered"]).resumable
    driver = [sys.executable, REAL_AGENTS / "make_crush_run.py"]
    done = subprocess.run(
        [*driver, "resume", there, "--title", "beta1", "--wait", "60"], capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    sent = json.loads(done.stdout)
    assert sent["prompts"] == ["job beta1 delegate stall", "resume-probe"]
    replies = [role for role in sent["roles"] if role != "user"]
    assert replies == ["assistant", "tool"] * 4 + ["assistant"]
    after = runsync.push(there)
    assert after.resumable
    assert (after.sessions[0].id, after.sessions[0].items) == (BETA, 12)
