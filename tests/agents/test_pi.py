"""What is particular to Pi's home."""

import json
import sys

import pytest

import runsync
from tests.support.idle import idle_process
from tests.support.runs import blocking, copy_run, warning
from tests.support.transcripts import (
    NEWER,
    OLDER,
    Home,
    become,
    edit_lines,
    pi_session,
    read_lines,
    write_lines,
)

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def home(scratch_home):
    return Home.make("pi", scratch_home)


@pytest.mark.parametrize("top", ["agent", ".pi"])
def test_every_login_is_left_out(home, store, tmp_path, top):
    for name in ("auth.json", "mcp-auth.json", "oauth.json.migrated", "auth.json.bak"):
        (home.path / name).write_text('{"token": "dummy"}')
    runsync.push(home.path if top == "agent" else home.path.parent, store)
    runsync.pull(store, tmp_path / "copy")
    assert not list((tmp_path / "copy").rglob("*auth*"))


@pytest.mark.parametrize(
    ("login", "is_read"), [(b"", True), (b"\xef\xbb\xbf{}\r\n", True), (b'{"a', False)]
)
def test_a_login_that_stops_pi_blocks_here_but_is_no_damage(home, store, login, is_read):
    (home.path / "auth.json").write_bytes(login)
    assert blocking(runsync.check(home.path)) == (set() if is_read else {"settings-invalid"})
    assert runsync.push(home.path, store).resumable


@pytest.mark.parametrize("folder", ["sessions", "chats"])
def test_each_session_of_a_flat_folder_follows_its_own_project(
    home, store, tmp_path, monkeypatch, folder
):
    (second := tmp_path / "second").mkdir()
    home.newer.unlink()
    (flat := home.path / folder).mkdir(exist_ok=True)
    for file in (home.older, pi_session(home.path, second, NEWER)):
        file.rename(flat / file.name)
    result = runsync.check(home.path)
    assert [session.id for session in result.sessions] == [NEWER, OLDER]
    assert warning(result) == {"completeness-unchecked"}
    assert result.resume_command.startswith(f"cd {second} ")
    runsync.push(home.path, store)
    moved = second.rename(tmp_path / "moved")
    assert blocking(runsync.check(home.path)) == {"path-missing"}
    assert runsync.check(home.path, session=OLDER).resumable
    there = become(monkeypatch, tmp_path / "other") / ".pi/agent"
    for moves in ({str(second): str(moved)}, {}):
        assert runsync.pull(store, there, path_map=moves).resume_command.startswith(f"cd {moved} ")
    assert read_lines(there / folder / home.newer.name)[0]["cwd"] == str(moved)
    edit_lines(there / folder / home.newer.name, lambda lines: lines[:2] + lines[3:])
    assert "history-damaged" in blocking(runsync.check(there))


def test_a_copy_of_a_flat_home_is_recognised(home, tmp_path):
    for file in (home.older, home.newer):
        file.rename(home.path / "sessions" / file.name)
    result = runsync.check(copy_run(home.path, tmp_path / "copy"))
    assert f"PI_CODING_AGENT_DIR={tmp_path / 'copy'} pi" in result.resume_command


def test_the_project_in_the_header_counts_whatever_the_folder(home, tmp_path):
    pi_session(home.path, tmp_path / "gone", NEWER).rename(home.newer)
    assert blocking(runsync.check(home.path)) == {"path-missing"}


@pytest.mark.parametrize(
    ("folder", "is_outside"), [("~/.pi/agent/sessions", False), ("~/chats", True), (".pi", True)]
)
def test_a_session_folder_outside_the_home_warns(home, folder, is_outside):
    (home.path / "settings.json").write_text(json.dumps({"sessionDir": folder}))
    assert ("session-unchecked" in warning(runsync.check(home.path))) == is_outside


@pytest.mark.skipif(sys.platform != "linux", reason="macOS names a process after the link's target")
def test_an_open_pi_is_live_and_keeps_a_pull_off_its_transcripts(home, store, tmp_path):
    copy = copy_run(home.path, tmp_path / "copy")
    runsync.push(home.path, store)
    with idle_process(tmp_path / "pi", tmp_path):
        assert not runsync.check(home.path).live
    with idle_process(tmp_path / "pi", home.project):
        assert runsync.check(home.path).live
        assert runsync.status(home.path).live
        assert not runsync.check(copy).live
        runsync.pull(store, copy)
        (copy / "AGENTS.md").write_text("Be brief.\n")
        runsync.push(copy)
        assert runsync.pull(store, home.path).written == 1
        pi_session(copy, home.project, NEWER, turns=6)
        runsync.push(copy)
        with pytest.raises(runsync.ConflictError):
            runsync.pull(store, home.path)
    assert runsync.pull(store, home.path).written == 1


@pytest.mark.parametrize(("lost", "is_whole"), [("e1", True), ("e2", False), ("e3", False)])
def test_only_what_a_compaction_kept_must_be_chained(home, lost, is_whole):
    compaction = {"type": "compaction", "id": "c", "parentId": "e3", "firstKeptEntryId": "e2"}
    write_lines(home.newer, [e for e in (*read_lines(home.newer), compaction) if e["id"] != lost])
    assert runsync.check(home.path, session=NEWER).resumable == is_whole


@pytest.mark.parametrize(
    ("version", "old", "new", "verdict"),
    [
        (4, b"", b"", "resumable"),
        (3, b'"message", "id": "e2"', b'"note", "id": "e2"', "resumable"),
        (4, b'"message", "id"', b'"turn", "id"', "unchecked"),
        (4, b'"parentId"', b'"after"', "unchecked"),
    ],
)
def test_a_newer_format_warns_unless_it_hides_the_turns(home, version, old, new, verdict):
    data = home.newer.read_bytes().replace(b'"version": 3', b'"version": %d' % version)
    home.newer.write_bytes(data.replace(old, new))
    result = runsync.check(home.path)
    assert result.verdict == verdict
    assert ("schema-newer" in warning(result)) == (verdict == "resumable")
