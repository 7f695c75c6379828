"""--or-fresh starts anew only if nothing sound is left, and what it replaced is never pruned."""

import pytest

import runsync
from tests.support import crush
from tests.support.runs import add_history, items, small_run
from tests.support.transcripts import NEWER, OLDER, claude_session

pytestmark = pytest.mark.usefixtures("in_process")


def wreck(file):
    data = file.read_bytes()
    file.write_bytes(data[:100] + b"\xa5" * (len(data) - 100))


def job(directory, store, **choices):
    return runsync.run(directory, store, every=None, **{"or_fresh": True, **choices})


@pytest.fixture
def old_crush(tmp_path, monkeypatch):
    crush.pretend_installed(tmp_path, monkeypatch, "0.46.1")


@pytest.mark.parametrize("choice", [{}, {"or_fresh": False, "fallback": True}])
def test_a_run_that_only_this_machine_cannot_resume_stays(tmp_path, store, old_crush, choice):
    project = crush.project(tmp_path / "laptop", "crashed")
    assert runsync.push(project, store).resumable
    (project / "notes.txt").write_text("not pushed yet")
    for directory in (project, tmp_path / "worker/project"):
        with pytest.raises(runsync.NotResumableError), job(directory, store, **choice):
            pytest.fail("the agent was started")
    assert (project / "notes.txt").exists()
    assert len(runsync.log(store).snapshots) == 1


def test_a_sound_snapshot_under_a_bad_one_is_resumed(pushed, store, tmp_path):
    rows = items(pushed)
    wreck(pushed / "session.db")
    assert not runsync.push(pushed).resumable
    with job(tmp_path / "worker", store) as started:
        assert (started.resumed, items(started.directory)) == (True, rows)


def test_cleanup_spares_the_run_that_a_fresh_start_replaced(run, store, tmp_path):
    wreck(run / "session.db")
    runsync.push(run, store)
    with job(tmp_path / "worker", store, cleanup=True, keep_last=1) as started:
        assert not started.resumed
        small_run(started.directory)
        started.checkpoint()
        add_history(started.directory)
    assert [snapshot.number for snapshot in runsync.log(store).snapshots] == [3, 1]


def test_a_fresh_start_in_a_home_leaves_its_settings_and_login(tmp_path, store):
    home = tmp_path / "user/.claude"
    broken = claude_session(home, tmp_path, OLDER)
    broken.write_bytes(b"garbage\n" + broken.read_bytes())
    for name in ("settings.json", ".credentials.json"):
        (home / name).write_text("{}")
    with job(home, store) as started:
        assert not started.resumed
        assert {path.name for path in home.iterdir()} == {
            ".runsync",
            "settings.json",
            ".credentials.json",
        }
        claude_session(home, tmp_path, NEWER)
    assert list(home.glob(f".runsync/replaced/*/projects/*/{broken.name}"))


@pytest.mark.parametrize("choice", [{}, {"or_fresh": False, "fallback": True}])
def test_only_a_damaged_session_that_was_never_pushed_is_set_aside(tmp_path, store, choice):
    home = tmp_path / "user/.claude"
    claude_session(home, tmp_path, OLDER)
    runsync.push(home, store)
    (home / "notes.txt").write_text("not pushed yet")
    broken = claude_session(home, tmp_path, NEWER)
    broken.write_bytes(b"garbage\n" + broken.read_bytes())
    with job(home, store, **choice) as started:
        assert (started.resumed, runsync.check(home).resumable) == (True, True)
    assert (home / "notes.txt").exists()
    assert list(home.glob(f".runsync/replaced/*/projects/*/{broken.name}"))
    assert [each.verdict for each in runsync.log(store).snapshots] == ["resumable"] * 2


def test_a_pull_does_not_excuse_a_damaged_session_that_only_this_home_has(tmp_path, store):
    laptop, desktop = (tmp_path / name / ".claude" for name in ("laptop", "desktop"))
    claude_session(laptop, tmp_path, OLDER)
    runsync.push(laptop, store)
    broken = claude_session(desktop, tmp_path, NEWER)
    broken.write_bytes(b"garbage\n" + broken.read_bytes())
    with pytest.raises(runsync.NotResumableError), job(desktop, store, or_fresh=False):
        pytest.fail("the agent was started")
    with job(desktop, store) as started:
        assert (started.resumed, runsync.check(desktop).resumable) == (True, True)
