"""Codex on this machine: its project, settings, second index, own files and daemon."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

import runsync
from manifests.agents.codex.rules import Codex
from tests.support.codex import CodexHome, id_of, row_of
from tests.support.runs import blocking, warning
from tests.support.transcripts import become

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def home(scratch_home, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))  # hide any Codex that is installed here
    return CodexHome(scratch_home)


def test_the_command_enters_the_project_and_unarchives(home):
    rollout = home.thread("one")
    enter, resume = f"cd {home.project} &&", f"codex resume {id_of(rollout)}"
    assert runsync.check(home.path).resume_command == f"{enter} {resume}"
    home.archive(rollout)
    unarchive = f"codex unarchive {id_of(rollout)} &&"
    assert runsync.check(home.path).resume_command == f"{enter} {unarchive} {resume}"


def test_a_missing_project_warns(home):
    rollout = home.thread("one")
    home.project.rmdir()
    result = runsync.check(home.path)
    assert "path-missing" in warning(result)
    assert result.resume_command == f"codex resume {id_of(rollout)}"


@pytest.mark.parametrize("name", ["app", "mapped"])
def test_a_thread_follows_its_project(home, store, tmp_path, monkeypatch, name):
    rollout = home.thread("one")
    runsync.push(home.path, store)
    there = become(monkeypatch, tmp_path / "bob") / ".codex"
    project = home.project.rename(there.with_name(name))
    moves = {home.project: project} if name == "mapped" else {}
    results = [runsync.pull(store, there, path_map=moves), runsync.pull(store, there)]
    for result in (*results, runsync.check(there)):
        assert result.resume_command == f"cd {project} && codex resume {id_of(rollout)}"
        assert not result.findings
    assert row_of(there / home.index.name, rollout)[1] == str(project)


@pytest.mark.parametrize(
    ("settings", "blocks"),
    [
        ('[model_providers.gateway]\nname = "g"\n', set()),
        ('\ufeffmodel_providers = {\r\n  gateway = {name = "g"},\r\n}\r\n', set()),
        ('model = "any"\n', {"provider-missing"}),
        ("[model_providers.gate", {"settings-invalid"}),
    ],
)
def test_the_threads_provider_must_be_configured(home, store, settings, blocks):
    other, _ = home.thread("one"), home.thread("two", model_provider="gateway")
    assert "provider-missing" in warning(runsync.check(home.path))
    (home.path / "config.toml").write_text(settings)
    assert blocking(runsync.check(home.path)) == blocks
    assert blocking(runsync.check(home.path, session=id_of(other))) == blocks - {"provider-missing"}
    assert runsync.push(home.path, store, exclude=["config.toml"]).resumable
    assert blocking(runsync.check(home.path)) == blocks


def test_each_index_is_repointed_and_the_one_in_use_is_checked(home, store, tmp_path, monkeypatch):
    first = home.thread("one")
    (home.path / "sqlite").mkdir()
    home.index = shutil.copy(home.index, home.path / "sqlite" / home.index.name)
    segment = home.revert(first, "two")
    assert runsync.push(home.path, store).resumable
    assert blocking(runsync.check(home.path)) == {"transcript-misplaced"}
    there = tmp_path / "there"
    monkeypatch.setenv("CODEX_SQLITE_HOME", str(there / "sqlite"))
    assert runsync.pull(store, there).resumable
    for index, rollout in (("state_5.sqlite", first), ("sqlite/state_5.sqlite", segment)):
        assert row_of(there / index, rollout)[0] == str(there / rollout.relative_to(home.path))
    monkeypatch.delenv("CODEX_SQLITE_HOME")
    (there / "config.toml").write_text(f'sqlite_home = "{there}/sqlite"')
    assert runsync.check(there).resumable


OWN_FILES = ("packages/standalone/codex", "app-server-daemon/log", "installation_id")


def write_own_files(folder, text):
    for name in OWN_FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_each_machine_keeps_its_own_programs_and_id(home, store, tmp_path):
    home.thread("one")
    write_own_files(home.path, "ours")
    write_own_files(there := tmp_path / "there", "theirs")
    pushed = runsync.push(home.path, store)
    assert {left.path for left in pushed.left_out} == {os.path.dirname(f) or f for f in OWN_FILES}
    assert runsync.pull(store, there).resumable
    assert {(there / name).read_text() for name in OWN_FILES} == {"theirs"}
    (there / "installation_id").write_bytes(b"\xff")
    assert blocking(runsync.check(there)) == {"settings-invalid"}


def test_a_snapshot_that_holds_them_still_pulls_and_verifies(home, store, tmp_path, monkeypatch):
    rollout = home.thread("one")
    write_own_files(home.path, "ours")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(Codex, "is_machine_file", None)
        runsync.push(home.path, store)
    assert runsync.verify(home.path).resumable
    assert runsync.status(home.path).changes == []
    there = tmp_path / "there"
    assert runsync.pull(store, there).resumable
    assert (there / OWN_FILES[0]).read_text() == "ours"
    home.say(rollout, "two")
    runsync.push(home.path)
    assert runsync.pull(store, there).resumable


@contextmanager
def holding(*files):
    code = "import sys; held = [open(f, 'ab') for f in sys.argv[1:]]; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, *files], **pipes) as process:
        process.stdout.readline()
        try:
            yield
        finally:
            process.kill()


def test_an_idle_daemon_is_not_live_but_stops_a_pull(home, store):
    rollout = home.thread("one")
    runsync.push(home.path, store)
    home.say(rollout, "two")
    with holding(home.index):
        assert not runsync.check(home.path).live
        assert not runsync.status(home.path).live
        with pytest.raises(runsync.ConflictError, match="in use"):
            runsync.pull(store, home.path, force=True)
    with holding(home.index, rollout):
        assert runsync.check(home.path).live
