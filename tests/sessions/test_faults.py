"""`sessions`, `export` and `import` agree with `check` on evidence outside the session."""

import shutil

import pytest

import runsync
from tests.support import crush
from tests.support.runs import blocking, execute, tree, warning
from tests.support.transcripts import NEWER, OLDER, Home, become, edit_lines, subagent_of

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verdicts(home):
    return {each.id: each.verdict for each in runsync.sessions(home).sessions}


def refusal_of(function, *arguments, **options):
    with pytest.raises(runsync.NotResumableError) as refusal:
        function(*arguments, **options)
    return {found.code for found in refusal.value.findings if found.severity == "blocks"}


@pytest.mark.parametrize("agent", ["claude-code", "pi", "codex"])
def test_a_file_syncers_longer_copy_stops_only_its_session(agent, scratch_home):
    home = Home.make(agent, scratch_home)
    shutil.copy(home.newer, home.newer.with_suffix(".sync-conflict-20260101-101010-ABC.jsonl"))
    edit_lines(home.newer, lambda lines: lines[:-2])
    assert verdicts(home.path) == {NEWER: "not-resumable", OLDER: "resumable"}
    assert refusal_of(runsync.export, NEWER, "one.runsync") == {"transcript-ignored"}
    assert runsync.export(OLDER, "other.runsync").resumable


def test_a_sub_agent_that_was_lost_since_a_push_shows(scratch_home, store):
    home = Home.make("claude-code", scratch_home)
    runsync.push(home.path, store)
    subagent_of(home.newer).unlink()
    assert verdicts(home.path) == {NEWER: "not-resumable", OLDER: "resumable"}


@pytest.fixture
def grown(scratch_home, store, in_scratch):
    """The transcript of a session that went on after its export, and was then pushed."""
    home = Home.make("claude-code", scratch_home)
    whole = home.newer.read_bytes()
    edit_lines(home.newer, lambda lines: lines[:2])
    runsync.export(NEWER, "one.runsync")
    home.newer.write_bytes(whole)
    runsync.push(home.path, store)
    return home.newer


def test_an_older_export_does_not_vouch_for_a_copy_that_was_cut(grown):
    edit_lines(grown, lambda lines: lines[:-1])
    result = runsync.import_("one.runsync")
    assert (result.outcome, blocking(result)) == ("older", {"history-rolled-back"})


def test_an_earlier_copy_of_a_deleted_session_is_restored_with_a_warning(grown):
    grown.unlink()
    result = runsync.import_("one.runsync")
    assert (result.resumable, warning(result)) == (True, {"history-rolled-back"})


def test_a_snapshot_keeps_its_verdict_when_it_is_named(scratch_home, store):
    home = Home.make("claude-code", scratch_home)
    runsync.push(home.path, store)
    edit_lines(home.newer, lambda lines: lines[:-2])
    runsync.push(home.path, store)
    taking = {"source": store, "at": 2}
    assert refusal_of(runsync.export, NEWER, "one.runsync", **taking) == {"history-rolled-back"}
    assert runsync.export(NEWER, "one.runsync", accept=["history-rolled-back"], **taking).resumable
    assert runsync.export(OLDER, "other.runsync", **taking).resumable


def test_a_database_without_its_wal_is_neither_read_nor_written(tmp_path):
    runsync.export(crush.NEWER, "one.runsync", source=crush.project(tmp_path / "clean", "clean"))
    project = crush.project(tmp_path / "crashed", "crashed")
    (project / crush.WAL).unlink()
    before = tree(project)
    assert runsync.sessions(project).exit_code == 1
    assert refusal_of(runsync.export, crush.ALPHA1, "x.runsync", source=project) == {"wal-missing"}
    assert refusal_of(runsync.import_, "one.runsync", project=project) == {"wal-missing"}
    assert tree(project) == before


@pytest.mark.parametrize("keep", [slice(None, -4096), slice(100, None)], ids=["cut", "headless"])
def test_a_database_that_stops_codex_stops_an_import_but_no_export(keep, tmp_path, monkeypatch):
    home = Home.make("codex", become(monkeypatch, tmp_path / "ann"))
    execute(logs := home.path / "logs_2.sqlite", "CREATE TABLE logs AS SELECT zeroblob(20000)")
    assert set(verdicts(home.path).values()) == {"resumable"}
    logs.write_bytes(logs.read_bytes()[keep])
    assert set(verdicts(home.path).values()) == {"not-resumable"}
    assert runsync.export(NEWER, "one.runsync").resumable
    for dry_run in (True, False):
        assert blocking(runsync.import_("one.runsync", dry_run=dry_run)) == {"database-corrupt"}
