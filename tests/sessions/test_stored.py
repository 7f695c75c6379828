"""`backup --agents`, and finding a session in what it stored."""

import json
from pathlib import Path

import pytest

import runsync
from manifests.base.progress import Meter
from manifests.sessions.homes import AgentHome
from manifests.system.machine import host_name
from runsync._api.session_sources import session_source
from syncer.sessions.locate import locate
from syncer.sessions.stored_homes import run_name
from tests.support import cli, gemini
from tests.support.runs import packs, strix_run
from tests.support.transcripts import (
    NEWER,
    OLDER,
    Home,
    become,
    claude_session,
    edit_lines,
    subagent_of,
)

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def home(scratch_home, monkeypatch):
    monkeypatch.chdir(scratch_home)
    return Home.make("claude-code", scratch_home)


def located(wanted, source=None, at=None):
    return locate(wanted, session_source(source, None), at, Meter())


def test_a_deleted_session_is_found_in_an_older_snapshot(home, scratch_home, store):
    run = strix_run(scratch_home)
    (scratch_home / ".codex").mkdir()
    home.older.write_bytes(history := home.older.read_bytes().replace(b"hello", b"login bug"))
    first = cli.runsync_json("backup", "--agents", store)["runs"]
    assert [each["result"]["agent"] for each in first] == ["claude-code", "strix"]
    home.older.unlink()
    subagent_of(home.older).unlink()
    second = runsync.backup(store, agents=True)
    assert [each.name for each in second.runs] == [each["name"] for each in first]

    listed = {s.id: (s.snapshot, s.deleted) for s in runsync.sessions(store).sessions}
    assert listed == {NEWER: (2, False), OLDER: (1, True), run.name: (1, False)}
    assert [s.id for s in runsync.sessions(store, grep="Login Bug").sessions] == [OLDER]
    assert [s.id for s in runsync.sessions(second.runs[0].url, at=2).sessions] == [NEWER]
    assert len(runsync.sessions(store, project=home.project).sessions) == 2
    with located(OLDER[-8:], store) as found:
        assert (found.session, found.home.origin, found.snapshot) == (OLDER, home.path, 1)
        assert (found.home.path / home.older.relative_to(home.path)).read_bytes() == history
    assert not found.home.path.exists()
    with pytest.raises(runsync.UsageError, match="as a whole"), located(run.name, store):
        pass

    for pack in packs(Path(second.runs[1].url)):
        pack.unlink()
    result = runsync.sessions(store)
    assert (len(result.sessions), [e.place for e in result.unread]) == (2, [second.runs[1].url])


def test_a_deleted_rollout_is_found_although_codex_still_indexes_it(scratch_home, store):
    codex = Home.make("codex", scratch_home)
    runsync.backup(store, agents=True)
    codex.older.unlink()
    runsync.backup(store, agents=True)
    listed = {s.id: (s.snapshot, s.deleted) for s in runsync.sessions(store, grep="hello").sessions}
    assert listed == {NEWER: (2, False), OLDER: (1, True)}
    verdicts = {s.id: s.verdict for s in runsync.sessions(store, at=2).sessions}
    assert verdicts == {NEWER: "resumable", OLDER: "not-resumable"}
    runsync.export(OLDER, file := scratch_home / "lost.runsync", source=store)
    restored = runsync.import_(file)
    assert (restored.outcome, restored.session, restored.verdict) == ("added", OLDER, "resumable")


def test_a_copy_that_lost_history_is_not_taken_unasked(home, store):
    runsync.backup(store, agents=True)
    edit_lines(home.newer, lambda lines: lines[:-2])
    runsync.backup(store, agents=True)
    with pytest.raises(runsync.NotResumableError) as refusal, located(NEWER, store):
        pass
    assert refusal.value.remedy.endswith("--at 1")
    with located(NEWER, store, at=1) as found:
        assert found.snapshot == 1


def test_a_stored_link_leads_nowhere(home, store, tmp_path):
    (tmp_path / "private").write_text("secret")
    (home.path / "link").symlink_to(tmp_path / "private")
    runsync.push(home.path, store)
    with located(NEWER, store) as found:
        assert (found.home.path / "link").is_symlink()
        assert not (found.home.path / "link").exists()


def test_an_encrypted_backup_asks_for_its_password(home, store):
    options = runsync.StoreOptions(password="long enough to pass")
    runsync.backup(store, agents=True, encrypt=True, store=options)
    assert len(runsync.sessions(store, store=options).sessions) == 2
    with pytest.raises(runsync.PasswordRequiredError):
        runsync.sessions(store)


def test_an_id_is_any_unique_start_or_end(home):
    twin = OLDER[:-1] + "f"
    claude_session(home.path, home.project, twin)
    for wanted, session in (("222", NEWER), ("11f", twin), (OLDER, OLDER)):
        with located(wanted) as found:
            assert (found.agent, found.session) == ("claude-code", session)
    with pytest.raises(runsync.UsageError) as refusal, located("1111"):
        pass
    assert OLDER in refusal.value.message
    assert twin in refusal.value.message
    with pytest.raises(runsync.NotFoundError), located("4222"):
        pass


def test_run_names_are_plain_and_distinct():
    user = Path("/home/ana")
    paths = (user / "a/app/.crush", user / "b/app/.crush", user / "é ?#/.crush", user / ".crush")
    names = [run_name(AgentHome("crush", path), "Ana's Mac.local", user) for path in paths]
    assert len(set(names)) == len(paths)
    assert [name[:-9] for name in names] == ["ana-s-mac/crush-app"] * 2 + ["ana-s-mac/crush"] * 2


def test_wrong_arguments_are_named(store, tmp_path):
    for places, agents in (((store,), False), ((tmp_path, store), True), ((), True)):
        with pytest.raises(runsync.UsageError, match="ROOT"):
            runsync.backup(*places, agents=agents)
    with pytest.raises(runsync.NotFoundError, match="No agent"):
        runsync.backup(store, agents=True)


def test_the_copy_that_was_used_last_is_taken_not_the_one_imported_last(
    store, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    laptop = gemini.make_home(become(monkeypatch, tmp_path / "laptop"))
    whole = (file := gemini.transcript(laptop)).read_bytes()
    edit_lines(file, lambda lines: lines[:-4])
    runsync.export(gemini.KILLED, "earlier.runsync")
    file.write_bytes(whole)
    runsync.backup(store, agents=True)
    runsync.import_("earlier.runsync", project=become(monkeypatch, tmp_path / "server"))
    runsync.backup(store, agents=True)
    done = cli.runsync("export", gemini.KILLED, "one.runsync", "--from", store, "--json")
    assert json.loads(done.stdout)["source"].endswith(
        run_name(AgentHome("gemini", laptop), host_name(), laptop.parent)
    )
    assert "Another copy differs" in done.stderr
