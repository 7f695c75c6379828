"""A folder is never more sound than a run inside it, and no rules mean no promise."""

import pytest

import runsync
from tests.support import cli
from tests.support.runs import blocking, execute, strix_run, unpack, warning
from tests.support.transcripts import NEWER, OLDER, codex_session

pytestmark = pytest.mark.usefixtures("in_process")

DATABASE = ".state/agents.db"


def test_an_unknown_agent_is_intact_and_never_called_resumable(run, store):
    for command in (["check", run], ["push", run, store], ["ls", store], ["log", store]):
        said = cli.runsync(*command).output
        assert "intact" in said
        assert "resumable" not in said.lower()
    result = runsync.check(run)
    assert (result.verdict, result.exit_code, result.known_agent) == ("resumable", 0, False)
    assert not runsync.log(store).snapshots[0].known_agent


def test_rules_of_any_origin_make_the_promise(strix, run, tmp_path):
    (rules := tmp_path / "mine.toml").write_text('required = ["index.json"]\n')
    assert runsync.check(strix).known_agent
    assert runsync.check(run, agent=rules).known_agent


def test_a_broken_run_blocks_the_folder_at_any_depth(tmp_path):
    strix = strix_run(tmp_path / "top/a/b/c")
    sound = runsync.check(tmp_path / "top")
    assert (sound.verdict, sound.known_agent) == ("resumable", False)
    assert "nested-run" in warning(sound)
    (strix / DATABASE).unlink()
    found = runsync.check(tmp_path / "top").findings[0]
    assert (found.code, tmp_path / "top" / found.path) == ("database-missing", strix / DATABASE)


def test_the_inner_runs_own_manifest_and_waivers_count(strix):
    runsync.manifest(strix)
    execute(strix / DATABASE, "UPDATE sqlite_sequence SET seq = seq - 1")
    assert "history-rolled-back" in blocking(runsync.check(strix.parent))
    assert runsync.manifest(strix, accept=["history-rolled-back"]).resumable
    assert runsync.check(strix.parent).resumable


def test_a_known_agents_folder_is_no_exception(tmp_path):
    project = next(unpack("crush-clean", tmp_path / "code").iterdir())
    assert "nested-run" not in warning(runsync.check(project))
    (strix_run(project) / DATABASE).unlink()
    result = runsync.check(project)
    assert (result.agent, "database-missing" in blocking(result)) == ("crush", True)
    assert runsync.manifest(project, exclude=["strix_runs"]).resumable


def test_another_librarys_store_is_judged_too(tmp_path):
    top = tmp_path / "top"
    unpack("openai-agents", top)
    (checkpoints,) = unpack("langgraph", top).rglob("*.sqlite")
    assert runsync.check(top).resumable
    execute(checkpoints, "UPDATE checkpoints SET checkpoint = substr(checkpoint, 1, 9)")
    assert "history-damaged" in blocking(runsync.check(top))


def test_generic_rules_still_override_the_detected_agent(tmp_path):
    project = next(unpack("crush-clean", tmp_path / "code").iterdir())
    execute(project / ".crush/crush.db", "UPDATE messages SET parts = '{'")
    assert not runsync.check(project).resumable
    assert runsync.check(project, agent="generic").resumable


def stored_paths(folder, store):
    runsync.push(folder, store)
    return {file.path for file in runsync.ls(store, files=True).runs[0].result.entries}


def test_a_run_inside_a_nested_run_counts_too(tmp_path):
    project = next(unpack("crush-clean", tmp_path / "code").iterdir())
    (strix_run(project / "scans") / DATABASE).unlink()
    assert "database-missing" in blocking(runsync.check(tmp_path / "code"))


def test_a_home_inside_a_home_of_the_same_agent_is_a_run_of_its_own(tmp_path, store):
    codex_session(home := tmp_path / ".codex", tmp_path, NEWER)
    inner = codex_session(home / "old/.codex", tmp_path, OLDER)
    (home / "old/.codex/auth.json").write_text("{}")
    assert "old/.codex/auth.json" not in stored_paths(home, store)
    assert runsync.check(home).resumable
    inner.write_text("garbage\n")
    assert not runsync.check(home).resumable


def test_two_libraries_in_one_folder_are_both_judged(tmp_path):
    app = unpack("openai-agents", tmp_path) / "openai-agents"
    (checkpoints,) = unpack("langgraph", tmp_path).rglob("*.sqlite")
    execute(checkpoints, "UPDATE checkpoints SET checkpoint = substr(checkpoint, 1, 9)")
    checkpoints.rename(app / checkpoints.name)
    assert "history-damaged" in blocking(runsync.check(app))
    assert runsync.check(app, agent="openai-agents").resumable


def test_a_newer_sibling_does_not_hide_a_broken_store(tmp_path):
    old, new = (unpack("openai-agents", tmp_path / "top" / n) / "openai-agents" for n in "ab")
    execute(new / "sessions.db", "UPDATE agent_messages SET created_at = '2099-01-01 00:00:00'")
    assert warning(runsync.check(tmp_path / "top")) == {"completeness-unchecked"}
    execute(old / "sessions.db", "UPDATE agent_messages SET message_data = '{'")
    assert not runsync.check(tmp_path / "top").resumable


@pytest.mark.parametrize(
    "paths",
    [
        ["home/.gemini/tmp/p/.project_root"],
        ["docs/penetration_test_report.md", "docs/2026-01-01T10.jsonl"],
        ["train/checkpoint-500.json", "train/metrics.jsonl"],
    ],
)
def test_an_ordinary_project_is_not_blocked(run, paths):
    for path in paths:
        (run / path).parent.mkdir(parents=True, exist_ok=True)
        (run / path).touch()
    assert runsync.check(run).resumable


@pytest.mark.parametrize(
    "login",
    [
        ".gemini/oauth_creds.json",
        ".codex/auth.json",
        ".pi/agent/auth.json",
        "opencode/auth.json",
        ".archon/.env",
        ".claude/.credentials.json",
    ],
)
def test_a_home_with_no_session_is_known_anywhere(run, store, login):
    (home := (run / login).parent).mkdir(parents=True)
    for file in (run / login, home / "notes.txt", run / ".claude.json"):
        file.write_text("{}")
    assert not runsync.check(home).resumable
    assert not {login, ".claude.json"} & stored_paths(run, store)


def test_a_login_that_was_stored_as_generic_is_named_once(tmp_path, store):
    (home := tmp_path / "home").mkdir()
    (home / "auth.json").write_text("{}")
    runsync.push(home, store)
    codex_session(home, tmp_path, NEWER)
    assert "login-stored" in warning(runsync.push(home))
    codex_session(home, tmp_path, OLDER)
    assert "login-stored" not in warning(runsync.push(home))
