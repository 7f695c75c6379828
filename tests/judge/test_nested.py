"""A folder is never more sound than a run inside it, and no rules mean no promise."""

import pytest

import runsync
from tests.support import cli
from tests.support.runs import blocking, execute, strix_run, unpack, warning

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
