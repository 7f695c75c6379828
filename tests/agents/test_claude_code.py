"""What is particular to Claude Code's home."""

import json
import os
import time

import pytest

import runsync
from tests.support.idle import idle_process
from tests.support.runs import copy_run, warning
from tests.support.transcripts import (
    NEWER,
    OLDER,
    Home,
    become,
    claude_session,
    read_lines,
    write_lines,
)

pytestmark = pytest.mark.usefixtures("in_process")

DAY = 86_400
IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}


@pytest.fixture
def home(scratch_home, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:/usr/sbin")  # lsof, and no installed agent
    return Home.make("claude-code", scratch_home)


def text(words):
    return {"type": "text", "text": words}


def call(name):
    return {"type": "tool_use", "id": name, "name": "Bash", "input": {}}


def result(name, content="done"):
    return {"type": "tool_result", "tool_use_id": name, "content": content}


def turn(role, *blocks, reply=None, **keys):
    return {"type": role, "message": {"role": role, "content": blocks, "id": reply}, **keys}


def warnings_after(home, turns):
    """Each turn hangs below the one before it, unless it names its parent. The first is `t0`."""
    entries = read_lines(home.newer)
    for number, each in enumerate(
        [*turns, turn("user", text("on")), turn("assistant", text("ok"))]
    ):
        entries.append(
            {**entries[-1], "uuid": f"t{number}", "parentUuid": entries[-1]["uuid"]} | each
        )
    write_lines(home.newer, entries, escaped=True)
    checked = runsync.check(home.path)
    assert checked.resumable
    return warning(checked) - {"completeness-unchecked"}


REFUSED = {
    "a result with no call": [turn("user", result("a"))],
    "empty text": [turn("user", IMAGE, text(""))],
    "a blank reply": [turn("assistant", text("\n"))],
    "half a pair": [turn("assistant", call("a")), turn("user", result("a", [text("\ud83d")]))],
}
ACCEPTED = {
    "a whole pair": [turn("user", text("\U0001f600"), IMAGE)],
    "blank text in a reply": [turn("assistant", text(t), reply="m") for t in ("\n\n", "ok")],
    "parallel calls": [
        turn("assistant", call("a"), reply="m"),
        turn("assistant", call("b"), reply="m"),
        turn("user", result("b")),
        turn("user", result("a"), parentUuid="t0"),
    ],
    "an abandoned branch": [
        turn("user", result("a"), text("")),
        turn("assistant", call("b")),
        turn("user", text("again"), parentUuid="e3"),
    ],
    "before a compaction": [
        turn("user", result("a")),
        {"type": "system", "subtype": "compact_boundary", "message": None, "parentUuid": None},
    ],
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_history_that_the_api_refuses_warns(home, fault):
    assert warnings_after(home, REFUSED[fault]) == {"history-rejected"}


def test_a_call_with_no_result_warns(home):
    assert warnings_after(home, [turn("assistant", call("a"))]) == {"tool-call-unanswered"}


@pytest.mark.parametrize("history", ACCEPTED)
def test_a_history_that_the_api_takes_does_not(home, history):
    assert warnings_after(home, ACCEPTED[history]) == set()


def test_a_newer_release_warns_unless_it_hides_the_turns(home):
    newer = turn("observer", text("hm"), version="2.9.0")
    assert warnings_after(home, [newer]) == {"schema-newer", "version-newer"}
    write_lines(home.newer, [{**entry, "type": "turn"} for entry in read_lines(home.newer)])
    assert runsync.check(home.path).verdict == "unchecked"


def test_a_mirror_of_an_ssh_session_is_carried_and_not_offered(home, store, tmp_path):
    home.newer.unlink()
    mirror = claude_session(home.path, "/srv/on-the-host", NEWER, folder=f"ssh-{NEWER}")
    runsync.push(home.path, store)
    pulled = runsync.pull(store, tmp_path / "copy")
    assert (pulled.findings, OLDER in pulled.resume_command) == ([], True)
    assert (tmp_path / "copy" / mirror.relative_to(home.path)).is_file()
    assert runsync.check(home.path, session=NEWER).resumable


@pytest.mark.parametrize("set_in", ["the snapshot", "the destination", "the project", None])
def test_a_pull_outlasts_a_short_cleanup_period(home, store, tmp_path, monkeypatch, set_in):
    there = tmp_path / "other/.claude"
    folders = {
        "the snapshot": home.path,
        "the destination": there,
        "the project": home.project / ".claude",
    }
    if set_in:
        folders[set_in].mkdir(parents=True, exist_ok=True)
        (folders[set_in] / "settings.json").write_text('{"cleanupPeriodDays": 3}')
    os.utime(home.newer, (time.time() - 5 * DAY,) * 2)
    runsync.push(home.path, store)
    become(monkeypatch, there.parent)
    runsync.pull(store, there)
    age = time.time() - (there / home.newer.relative_to(home.path)).stat().st_mtime
    assert (age < DAY) == bool(set_in)


def test_a_running_session_is_live_and_the_note_of_a_crashed_one_is_not(home, tmp_path):
    with idle_process(tmp_path / "agent", home.project) as process:
        note = {"pid": process.pid, "sessionId": NEWER, "cwd": str(home.project)}
        (home.path / "sessions").mkdir()
        (home.path / f"sessions/{process.pid}.json").write_text(json.dumps(note))
        assert runsync.check(home.path).live
        assert not runsync.check(copy_run(home.path, tmp_path / "copy")).live
    assert not runsync.check(home.path).live
