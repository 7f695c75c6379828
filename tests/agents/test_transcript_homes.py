"""What the homes of Claude Code, Codex and Pi have in common."""

import shutil

import pytest

import runsync
from tests.support.runs import blocking, copy_run, warning
from tests.support.transcripts import HOMES, NEWER, WRITERS, Home, become, edit_lines, read_lines

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(params=HOMES)
def home(request, scratch_home):
    return Home.make(request.param, scratch_home)


def keep_only_settings(home):
    for child in home.path.iterdir():
        if child.name != ".runsync":
            shutil.rmtree(child) if child.is_dir() else child.unlink()
    (home.path / "AGENTS.md").write_text("Be brief.\n")


def test_a_home_with_no_session_is_stored_but_not_resumable(home, store, tmp_path):
    keep_only_settings(home)
    assert blocking(runsync.check(home.path)) == {"no-session"}
    assert runsync.push(home.path, store).snapshot == 1
    runsync.pull(store, tmp_path / "copy", accept=["no-session"])
    assert (tmp_path / "copy/AGENTS.md").is_file()


@pytest.mark.parametrize("start", ["never pushed", "pushed", "pushed elsewhere"])
def test_run_starts_afresh_until_there_is_a_session(home, store, tmp_path, monkeypatch, start):
    keep_only_settings(home)
    there = home.path
    if start != "never pushed":
        runsync.push(home.path, store)
    if start == "pushed elsewhere":
        there = become(monkeypatch, tmp_path / "other") / HOMES[home.agent]
    with runsync.run(there, store) as job:
        assert not job.resumed
        assert (there / "AGENTS.md").is_file()
        WRITERS[home.agent](there, home.project, NEWER)
    with runsync.run(there, store) as job:
        assert job.resumed


def test_a_home_that_lost_its_sessions_is_no_fresh_start_and_outlasts_a_prune(
    home, store, tmp_path
):
    runsync.push(home.path, store)
    keep_only_settings(home)
    assert not runsync.push(home.path).resumable
    with pytest.raises(runsync.NotResumableError):
        runsync.run(home.path, store).begin()
    runsync.prune(store, keep_last=1)
    pulled = runsync.pull(store, tmp_path / "copy", fallback=True)
    assert (pulled.snapshot, len(pulled.sessions)) == (1, 2)


@pytest.mark.parametrize("levels", [0, 1], ids=["its folder", "the folder above"])
def test_sessions_behind_a_link_block_the_snapshot(home, store, tmp_path, levels):
    folder = home.newer.parents[levels]
    folder.symlink_to(folder.rename(tmp_path / "disk"))
    assert "link-outside" in warning(runsync.check(home.path))
    assert "link-outside" in blocking(runsync.push(home.path, store))
    with pytest.raises(runsync.NotResumableError):
        runsync.pull(store, tmp_path / "copy")


def test_a_link_that_hides_nothing_or_is_excluded_does_not_block(home, store, tmp_path):
    beside = home.newer.parents[1]
    (beside / "--alias--").symlink_to(home.newer.parent)
    (tmp_path / "disk").mkdir()
    (beside / "--other--").symlink_to(tmp_path / "disk")
    assert runsync.push(home.path, store).resumable
    (tmp_path / "disk").rmdir()
    assert blocking(runsync.push(home.path)) == {"link-outside"}
    assert runsync.push(home.path, exclude=["--other--"]).resumable


def test_a_pull_extends_a_transcript_that_was_copied_by_hand(home, store, tmp_path):
    copy = copy_run(home.path, tmp_path / "copy", "*.sqlite")
    WRITERS[home.agent](home.path, home.project, NEWER, turns=6)
    runsync.push(home.path, store)
    assert runsync.pull(store, copy, dry_run=True).set_aside == []
    assert runsync.pull(store, copy).set_aside == []
    assert (copy / home.newer.relative_to(home.path)).read_bytes() == home.newer.read_bytes()


@pytest.mark.parametrize("home", ["claude-code"], indirect=True)
@pytest.mark.parametrize("kept", [0, 100, 300_000, 524_288])
def test_only_a_true_prefix_is_extended(home, store, tmp_path, kept):
    edit_lines(home.newer, lambda lines: [line.replace(b"hello", b"x" * 200_000) for line in lines])
    copy = copy_run(home.path, tmp_path / "copy")
    there, whole = copy / home.newer.relative_to(home.path), home.newer.read_bytes()
    runsync.push(home.path, store)
    for diverged in (whole[:kept] + b"!", whole + b"{}\n"):
        there.write_bytes(diverged)
        with pytest.raises(runsync.ConflictError):
            runsync.pull(store, copy)
        assert there.read_bytes() == diverged
    there.write_bytes(whole[:kept])
    runsync.pull(store, copy)
    assert there.read_bytes() == whole


@pytest.mark.parametrize("home", ["claude-code"], indirect=True)
def test_a_prefix_of_a_file_that_is_no_transcript_conflicts(home, store, tmp_path):
    (home.path / "notes.txt").write_text("one\ntwo\n")
    copy = copy_run(home.path, tmp_path / "copy")
    (copy / "notes.txt").write_text("one\n")
    runsync.push(home.path, store)
    with pytest.raises(runsync.ConflictError):
        runsync.pull(store, copy)


@pytest.mark.parametrize("home", ["claude-code", "pi"], indirect=True)
def test_a_line_that_a_kill_tore_only_warns_once_the_session_went_on(home):
    edit_lines(home.newer, lambda lines: [*lines[:3], lines[3][:40] + b"\n", *lines[3:]])
    result = runsync.check(home.path)
    assert result.resumable
    assert "session-inconsistent" in warning(result)
    edit_lines(home.newer, lambda lines: [*lines[:-1], lines[-1].replace(b'"role"', b"\1")])
    assert blocking(runsync.check(home.path, session=NEWER)) == {"history-damaged"}


def test_a_conflict_copy_warns(home):
    shutil.copy(home.newer, home.newer.with_suffix(".sync-conflict-20260301-ABCDEFG.jsonl"))
    assert "transcript-ignored" in warning(runsync.check(home.path))


@pytest.mark.parametrize("home", ["claude-code", "pi"], indirect=True)
def test_a_transcript_under_a_name_that_the_agent_ignores_warns(home):
    home.older.rename(f"{home.older}.sync-conflict")
    assert "transcript-ignored" in warning(runsync.check(home.path))


@pytest.mark.parametrize("home", ["claude-code", "pi"], indirect=True)
@pytest.mark.parametrize("cwd", ["C:\\Users\\dev\\app", "\\\\server\\share\\app"])
def test_a_windows_project_blocks_until_it_is_mapped(home, store, tmp_path, cwd):
    written = WRITERS[home.agent](tmp_path / "windows", cwd, NEWER)
    if home.agent == "pi":
        folder = "--" + cwd.removeprefix("\\").replace("\\", "-").replace(":", "-") + "--"
        written.parent.rename(written.parent.with_name(folder))
    assert blocking(runsync.check(tmp_path / "windows")) == {"path-missing"}
    runsync.push(tmp_path / "windows", store)
    for moves in ({cwd: str(home.project)}, {}):
        pulled = runsync.pull(store, tmp_path / "here", path_map=moves)
        assert pulled.resumable
        assert str(home.project) in pulled.resume_command
    moved = tmp_path / "here" / home.newer.relative_to(home.path)
    assert read_lines(moved)[0]["cwd"] == (str(home.project) if home.agent == "pi" else cwd)
