"""`sessions` on this machine and in a folder."""

import os
import shutil
import stat
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

import runsync
from manifests.base.wrapping import columns_of
from manifests.sessions import describe
from manifests.sessions.ids import matching, short_ids
from manifests.system.text_search import may_hold
from tests.support import archon, cli, crush
from tests.support.runs import strix_run, tree
from tests.support.transcripts import NEWER, OLDER, Home, claude_session, edit_lines

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def home(scratch_home, monkeypatch):
    monkeypatch.chdir(scratch_home)
    return Home.make("claude-code", scratch_home)


@pytest.fixture
def judged(monkeypatch):
    """How many sessions each judgement saw."""
    counts, judge = [], describe.judge

    def counting(*arguments):
        manifest = judge(*arguments)
        counts.append(len(manifest.header.sessions))
        return manifest

    monkeypatch.setattr(describe, "judge", counting)
    return counts


def ids(*source, **filters):
    return [session.id for session in runsync.sessions(*source, **filters).sessions]


def say(transcript, text):
    transcript.write_bytes(transcript.read_bytes().replace(b"hello", text.encode(), 1))


def add_sessions(home, number):
    """Each is newer than the last by its entries, and older by its file's time."""
    made = [f"{n:08x}-0000-4000-8000-{n:012x}" for n in range(number)]
    for n, session in enumerate(made):
        file = claude_session(home.path, home.project, session)
        file.write_text(file.read_text().replace("2026-01-01T10:00", f"2026-02-01T10:{n:02}"))
        os.utime(file, (2 * 10**9 - n,) * 2)
    return made


def test_every_home_is_found_and_none_is_written(home, scratch_home, monkeypatch):
    run, workflows = strix_run(scratch_home), archon.Home(scratch_home)
    workflows.add_run(provider="claude", session=OLDER.replace("1", "3"))
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(home.path.rename(scratch_home / "moved")))
    homes = (scratch_home / "moved", run, workflows.path)
    before = list(map(tree, homes))
    found = {session.id: session for session in runsync.sessions().sessions}
    assert list(map(tree, homes)) == before
    assert (found[NEWER].agent, found[NEWER].project) == ("claude-code", str(home.project))
    assert (found[run.name].agent, found[run.name].project) == ("strix", str(scratch_home))
    assert found[run.name].verdict == runsync.check(run).verdict
    assert found[archon.RUN].project == str(workflows.repository)
    assert found[archon.RUN].updated is not None
    assert ids(agent="strix", grep="APP.Example.com") == [run.name]
    assert ids(agent=["strix", "archon"], grep="no such words") == []


def test_filters(home, scratch_home):
    say(home.older, "the Login Bug")
    other = OLDER.replace("1", "3")
    claude_session(home.path, scratch_home / "my_app.v2-copy", other)
    assert ids(grep="login bug") == [OLDER]
    assert ids(grep="parentUuid") == []
    assert ids(project=home.project) == ids(project="my_app.v2") == [NEWER, OLDER]
    assert ids(since=datetime(2026, 1, 2, tzinfo=UTC)) == [NEWER]
    assert ids(since="1s") == ids(agent="pi") == []
    for wrong in ({"agent": "claud"}, {"grep": " "}, {"since": "soon"}, {"at": 1}):
        with pytest.raises(runsync.UsageError):
            runsync.sessions(**wrong)


def test_a_folder_is_a_home_a_project_or_holds_runs(home, tmp_path):
    claude_session(home.path, tmp_path / "elsewhere", OLDER.replace("1", "3"))
    assert len(ids(home.path)) == 3
    assert ids(home.project) == ids(home.newer.parent) == [NEWER, OLDER]
    run, project = strix_run(tmp_path / "copies"), crush.project(tmp_path / "copies", "clean")
    assert set(ids(project)) == {crush.NEWER, crush.OLDER}
    assert set(ids(tmp_path / "copies")) == {run.name, crush.NEWER, crush.OLDER}
    with pytest.raises(runsync.NotFoundError):
        runsync.sessions(tmp_path / "missing")


def test_only_a_changed_session_is_read_again(home, scratch_home, judged, monkeypatch):
    add_sessions(home, 6)
    first = runsync.sessions()
    assert runsync.sessions() == first
    assert judged == [8]
    edit_lines(home.older, lambda lines: [lines[0], b"{damaged\n", *lines[2:]])
    verdicts = {session.id: session.verdict for session in runsync.sessions().sessions}
    assert (verdicts[OLDER], verdicts[NEWER]) == ("not-resumable", "resumable")
    assert judged == [8, 1]

    (cache,) = scratch_home.rglob("runsync/sessions/*")
    assert stat.S_IMODE(cache.stat().st_mode) == 0o600
    cache.write_bytes(cache.read_bytes()[:-9])
    assert len(ids()) == 8
    monkeypatch.setattr("runsync._api.sessions.__version__", "99")
    assert len(ids()) == 8
    assert judged == [8, 1, 8, 8]
    shutil.rmtree(cache.parent)
    cache.parent.write_text("in the way")
    assert len(ids()) == 8


def test_history_lost_since_a_push_shows(home, store):
    runsync.push(home.path, store)
    assert {session.verdict for session in runsync.sessions().sessions} == {"resumable"}
    edit_lines(home.newer, lambda lines: lines[:-2])
    assert runsync.sessions().sessions[0].verdict == "not-resumable"
    runsync.push(home.path, store, accept=["history-rolled-back"])
    assert runsync.sessions().sessions[0].verdict == "resumable"


def test_the_newest_are_not_told_by_their_files_times(home):
    made = add_sessions(home, 8)
    result = runsync.sessions(limit=3)
    assert ([session.id for session in result.sessions], result.total) == (made[:-4:-1], 10)


def test_an_unreadable_home_does_not_hide_the_others(home, scratch_home):
    workflows = archon.Home(scratch_home)
    workflows.database.write_bytes(b"not a database" * 100)
    result = runsync.sessions()
    assert [session.id for session in result.sessions] == [NEWER, OLDER]
    assert [each.place for each in result.unread] == [str(workflows.path)]
    assert result.exit_code == 1


def test_the_table_fits_80_columns(home):
    made = add_sessions(home, 21)
    say(home.newer.with_stem(made[-1]), "\\u001b[31m" + "登录错误 " * 20)
    shown = cli.runsync("sessions", env={"COLUMNS": "80"}).stdout
    heads, *rows, footer = shown.splitlines()
    assert heads.split() == ["id", "agent", "age", "project", "title", "size", "verdict"]
    assert (len(rows), footer) == (20, "... and 3 older (--all shows them)")
    assert rows[0].startswith(f"{made[-1][-8:]} claude-code ")
    assert max(map(columns_of, rows)) <= 80
    assert "\x1b" not in shown
    listed = cli.runsync_json("sessions")["sessions"]
    assert len(listed) == 23
    assert {"id", "agent", "project", "title", "verdict"} <= listed[0].keys()


@given(st.sets(st.text("a-", min_size=7, max_size=16), max_size=12))
def test_a_short_id_names_one_session(among):
    for whole, short in short_ids(among, among).items():
        assert whole.endswith(short)
        assert matching(among, short) == [whole]


@given(st.lists(st.sampled_from([b"I", b"i", b"x", b"\0", b"\xc4\xb0", b"\xff"])).map(b"".join))
def test_the_quick_search_misses_nothing(data):
    assert may_hold(data, b"ix") == (b"ix" in data.lower() or b"\xff" in data)
