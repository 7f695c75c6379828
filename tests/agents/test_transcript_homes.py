"""What the homes of Claude Code, Codex and Pi have in common."""

import shutil

import pytest

import runsync
from tests.support.runs import blocking
from tests.support.transcripts import HOMES, NEWER, WRITERS, Home, become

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
