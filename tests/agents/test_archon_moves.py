"""An Archon home pushed by one user and pulled by another."""

import os
import shutil
import subprocess
import time

import pytest

import runsync
from tests.support.archon import RUN, Home, real_home, write
from tests.support.codex import CodexHome, id_of
from tests.support.runs import blocking, copy_run, query, tree, warning
from tests.support.transcripts import (
    INDEX,
    NEWER,
    OLDER,
    become,
    claude_folder,
    codex_session,
    edit_lines,
    pi_folder,
    pi_session,
    subagent_of,
)

pytestmark = pytest.mark.usefixtures("in_process")

DEMO = "e35e911a-6ade-44b2-8aef-9f824022e50d"
WORKTREE = ".archon/workspaces/acme/app/worktrees/archon/task-aaaa"


@pytest.fixture
def home(tmp_path, monkeypatch):
    return Home(become(monkeypatch, tmp_path / "old"))


@pytest.fixture
def move(home, store, tmp_path, monkeypatch):
    """Push, and go on as a user who has the repository at `project`, and no old home in reach."""

    def move(project="project", **options):
        assert runsync.push(home.path, store, **options).resumable
        user = become(monkeypatch, tmp_path / "new user")
        if project:
            copy_run(home.repository, user / project)
        home.user.rename(tmp_path / "away")
        return user

    return move


def rows_as_text(database):
    tables = query(database, "SELECT name FROM sqlite_master WHERE type = 'table'")
    return str([query(database, f"SELECT * FROM {table}") for (table,) in tables])


def test_everything_that_names_the_old_home_is_adapted(home, store, move):
    transcript = home.add_run()
    content = transcript.read_bytes()
    pi_session(home.user / ".pi/agent", home.worktree(), OLDER)  # which no row names
    user = move()
    pulled = runsync.pull(store, there := user / ".archon")
    assert pulled.resumable
    assert pulled.resume_command == f"cd '{user / WORKTREE}' && archon workflow resume {RUN}"
    assert str(home.user) not in rows_as_text(there / "archon.db")
    assert (there / "workspaces/acme/app/source").readlink() == user / "project"
    admin = user / "project/.git/worktrees/task-aaaa"
    assert (user / WORKTREE / ".git").read_text() == f"gitdir: {admin}\n"
    assert (admin / "gitdir").read_text() == f"{user / WORKTREE}/.git\n"
    folder = user / ".pi/agent/sessions" / pi_folder(user / WORKTREE)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == {transcript.name: content}
    assert runsync.verify(there).resumable
    assert runsync.push(there).snapshot == 1  # adapting is no change


def test_sessions_join_those_that_are_there_where_the_provider_is_told_to_look(
    home, store, move, monkeypatch
):
    name = home.add_run().name
    user = move()
    monkeypatch.setenv("PI_CODING_AGENT_DIR", str(user / "pi"))
    theirs = pi_session(user / "pi", user / WORKTREE, OLDER)
    assert runsync.pull(store, user / ".archon").resumable
    assert sorted(os.listdir(theirs.parent)) == [theirs.name, name]


def test_old_claude_sessions_arrive_young_with_their_sub_agents(home, store, move):
    os.utime(home.add_run(provider="claude"), (time.time() - 60 * 86_400,) * 2)
    user = move()
    assert runsync.pull(store, user / ".archon").resumable
    transcript = user / ".claude/projects" / claude_folder(user / WORKTREE) / f"{NEWER}.jsonl"
    assert transcript.stat().st_mtime > time.time() - 86_400
    assert subagent_of(transcript).with_suffix(".meta.json").exists()


def test_a_kept_codex_session_travels(home, store, move):
    home.add_run()
    home.insert("workflow_node_sessions", "demo", "gate", RUN, "codex", OLDER, RUN)
    rollout = home.add_transcript("codex", OLDER).relative_to(home.user)
    user = move()
    assert runsync.pull(store, user / ".archon").resumable
    assert (user / rollout).is_file()


def test_a_codex_thread_travels_with_its_segments_and_bases(home, store, move):
    home.add_run()
    codex = CodexHome(home.user)
    base, unrelated = codex.thread("one"), codex.thread("other")
    fork = codex.fork(base, "two")
    segment = codex.revert(fork)
    home.insert("workflow_node_sessions", "demo", "gate", RUN, "codex", id_of(fork), RUN)
    whole = base.read_bytes()
    base.unlink()
    assert "transcript-missing" in warning(runsync.check(home.path))
    base.write_bytes(whole)
    files = [each.relative_to(home.user) for each in (base, fork, segment, unrelated)]
    user = move()
    pulled = runsync.pull(store, user / ".archon")
    assert [found for found in pulled.findings if "codex" in found.message] == []
    assert [(user / file).is_file() for file in files] == [True, True, True, False]


def test_a_runs_own_codex_home_is_repointed(home, store, move):
    home.add_run()
    home.insert("workflow_node_sessions", "demo", "gate", RUN, "codex", OLDER, RUN)
    rollout = codex_session(home.artifacts() / "codex-home", home.worktree(), OLDER)
    there = move() / ".archon"
    assert "transcript-missing" not in warning(runsync.pull(store, there))
    moved = there / rollout.relative_to(home.path)
    assert query(moved.parents[4] / INDEX, "SELECT rollout_path FROM threads") == [(str(moved),)]


def test_a_repository_that_archon_cloned_travels_in_the_home(home, store, move):
    (source := home.workspace / "source").unlink()
    home.repository = home.repository.rename(source)
    home.sql(f"UPDATE @codebases SET default_cwd = '{source}'")
    home.add_run()
    user = move(None)
    assert runsync.pull(store, user / ".archon").resumable
    link = user / home.admin().relative_to(home.user) / "gitdir"
    assert link.read_text() == f"{user / WORKTREE}/.git\n"
    assert runsync.verify(user / ".archon").resumable


def test_a_missing_repository_is_named_and_its_remedy_works(home, store, move):
    home.add_run()
    user = move("code/app")
    found = runsync.pull(store, user / ".archon").findings[0]
    assert (found.code, found.severity) == ("path-missing", "blocks")
    assert f"{user}/project=NEW" in found.remedy
    moves = {f"{user}/project": f"{user}/code/app"}
    assert runsync.pull(store, user / ".archon", path_map=moves).resumable
    assert runsync.check(user / ".archon").resumable
    assert runsync.pull(store, user / ".archon").resumable  # the map is needed once


def test_a_repository_that_was_copied_before_the_last_commit_blocks(home, store, move):
    home.add_run()
    branch = ".git/refs/heads/archon/task-aaaa"
    (home.repository / branch).write_text("1" * 40)
    user = move()
    (user / "project" / branch).write_text("0" * 40)
    assert blocking(runsync.pull(store, user / ".archon")) == {"worktree-broken"}
    runsync.push(user / ".archon")
    assert "lacks its commit 1111" in runsync.check(user / ".archon").findings[0].message
    (user / "project/.git/objects/pack").mkdir()
    (user / "project/.git/objects/pack/pack-1.idx").write_bytes(bytes(1032) + b"\x11" * 20)
    (user / "project" / branch).write_text("2" * 40)
    assert runsync.check(user / ".archon").resumable


def test_a_worktree_that_is_still_in_use_keeps_its_repository(home, store, tmp_path):
    home.add_run()
    runsync.push(home.path, store)
    before = tree(home.repository)
    assert blocking(runsync.pull(store, tmp_path / "second")) == {"worktree-broken"}
    assert tree(home.repository) == before
    assert runsync.check(home.path).resumable


def test_a_home_that_was_not_adapted_blocks(home, store, move):
    home.add_run()
    user = move()
    assert "run-moved" in blocking(runsync.pull(store, user / ".archon", as_is=True))
    assert "run-moved" in blocking(runsync.check(user / ".archon"))


def test_work_done_there_comes_back(home, store, move, tmp_path, monkeypatch):
    transcript = home.add_run()
    user = move()
    runsync.pull(store, user / ".archon")
    pi_session(user / ".pi/agent", user / WORKTREE, NEWER, turns=6)
    assert runsync.push(user / ".archon").snapshot == 2
    become(monkeypatch, (tmp_path / "away").rename(home.user))
    shutil.rmtree(user)
    assert runsync.pull(store, home.path).resumable
    assert len(transcript.read_bytes().splitlines()) == 7


@pytest.mark.parametrize("are_included", [False, True])
def test_logins_travel_only_when_asked_to(home, store, move, are_included):
    home.add_run()
    codex_home = (home.artifacts() / "codex-home").relative_to(home.path)
    logins = [".env", "credential-key", codex_home / "auth.json"]
    for name in (*logins, codex_home / "history.jsonl"):
        write(home.path / name, "ours\n")
    there = move(include_logins=are_included) / ".archon"
    assert runsync.pull(store, there).resumable
    assert [(there / name).exists() for name in logins] == [are_included] * 3
    assert (there / codex_home / "history.jsonl").exists()


@pytest.mark.parametrize("pattern", ["archon.db", "workflow-source/", "worktrees/"])
def test_what_a_resume_needs_cannot_be_excluded(home, store, pattern):
    home.add_run()
    with pytest.raises(runsync.UsageError):
        runsync.push(home.path, store, exclude=[pattern])


@pytest.fixture
def real(tmp_path, monkeypatch):
    return real_home(become(monkeypatch, tmp_path / "old"))


def test_the_real_home_is_judged_where_it_was_unpacked_only_with_a_map(real):
    result = runsync.check(real / ".archon")
    assert "run-moved" in blocking(result)
    assert any(f"--map /home/dev={real}" in found.remedy for found in result.findings)
    mapped = runsync.check(real / ".archon", path_map={"/home/dev": str(real)})
    assert [session.verdict for session in mapped.sessions] == ["resumable"] * 3
    assert "run-moved" in warning(mapped)


def test_the_real_home_passes_under_another_until_its_pi_file_is_hurt(
    real, store, tmp_path, monkeypatch
):
    assert runsync.push(real / ".archon", store, path_map={"/home/dev": str(real)}).resumable
    user = become(monkeypatch, tmp_path / "new")
    copy_run(real / "project", user / "project")
    shutil.rmtree(real)
    there = user / ".archon"
    assert runsync.pull(store, there, session=DEMO).resumable
    result = runsync.check(there)
    assert [(s.status, s.verdict) for s in result.sessions] == [("failed", "resumable")] * 3
    worktree = there / "workspaces/acme/project/worktrees/archon/task-demo"
    assert subprocess.check_output(["git", "-C", worktree, "status", "-s"]) == b"?? PLAN.md\n"
    (transcript,) = (user / ".pi/agent/sessions" / pi_folder(worktree)).iterdir()
    for damage in (lambda: edit_lines(transcript, lambda lines: lines[:1]), transcript.unlink):
        damage()
        found = runsync.check(there, session=DEMO).findings[0]
        assert (found.severity, found.session) == ("blocks", DEMO)
        assert "node plan" in found.message


def test_a_pull_extends_a_providers_transcript(home, store):
    transcript = home.add_run()
    runsync.push(home.path, store)
    whole = transcript.read_bytes()
    edit_lines(transcript, lambda lines: lines[:2])
    runsync.pull(store, home.path)
    assert transcript.read_bytes() == whole
