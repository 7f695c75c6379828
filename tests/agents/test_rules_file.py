"""A user's own rules, on the worked example."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import runsync
from tests.support import cli
from tests.support.runs import blocking, copy_run, execute, tree, warning

pytestmark = pytest.mark.usefixtures("in_process")

EXAMPLE = Path(__file__).parents[2] / "examples/own-agent"
RULES = (EXAMPLE / "rules.toml").read_text()
STEPS = "state/steps.db"


def work(run, steps=1):
    command = [sys.executable, "-S", EXAMPLE / "agent.py", run, str(steps)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def own(tmp_path):
    work(tmp_path / "own", 3)
    return tmp_path / "own"


@pytest.fixture
def rules(tmp_path):
    return Path(shutil.copy(EXAMPLE / "rules.toml", tmp_path))


@pytest.fixture
def move_home(tmp_path, monkeypatch):
    def move():
        (tmp_path / "home2").mkdir()
        monkeypatch.setenv("HOME", str(tmp_path / "home2"))
        return tmp_path / "home2"

    return move


def with_query(sql):
    return f"[[sql]]\ndatabase = '{STEPS}'\nquery = '''{sql}'''\n"


def test_the_example_goes_on_under_another_home(own, rules, store, tmp_path, move_home):
    cli.runsync("push", own, store, "--agent", "rules.toml", cwd=tmp_path)
    move_home()
    there = tmp_path / "it's there"
    pulled = runsync.pull(store, there, agent=rules)
    assert (pulled.agent, pulled.findings) == ("rules.toml", [])
    assert not (there / "api-key").exists()
    resume = pulled.resume_command.replace("&& python", f"&& {sys.executable}")
    assert subprocess.check_output(resume, shell=True, text=True) == "Count from 1.\nstep 4\n"
    assert runsync.push(there).findings == []
    assert runsync.verify(store, agent=rules).resumable
    assert runsync.verify(store).verdict == "unchecked"


def append(file, text):
    file.write_text(file.read_text() + text)


DAMAGE = {
    "required file": (lambda run: (run / "task.json").unlink(), "file-missing"),
    "attached file": (lambda run: shutil.rmtree(Path.home() / ".own-agent"), "file-missing"),
    "json": (lambda run: append(run / "task.json", "}"), "json-invalid"),
    "json line": (lambda run: append(run / "events.jsonl", "{\n"), "json-invalid"),
    "database": (lambda run: (run / STEPS).unlink(), "database-missing"),
    "row": (lambda run: execute(run / STEPS, "DELETE FROM steps WHERE number = 2"), "rule-broken"),
    "table": (lambda run: execute(run / STEPS, "ALTER TABLE steps RENAME TO s"), "rule-broken"),
    "log cut": (lambda run: (run / "events.jsonl").write_text("{}\n"), "history-rolled-back"),
    "log rewritten": (
        lambda run: (run / "events.jsonl").write_text("{}\n" * 99),
        "history-rolled-back",
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_remembered_rules_find_damage(own, rules, name):
    damage, code = DAMAGE[name]
    assert runsync.manifest(own, agent=rules).resumable
    damage(own)
    assert blocking(runsync.check(own)) == {code}


def test_a_log_may_grow_even_by_half_a_line(own, rules):
    runsync.manifest(own, agent=rules)
    append(own / "events.jsonl", '{"step": 4}\r\n{"st')
    result = runsync.check(own)
    assert (result.resumable, warning(result)) == (True, {"transcript-torn"})


def test_a_log_is_compared_with_a_manifest_that_other_rules_made(own, rules):
    runsync.manifest(own)
    (own / "events.jsonl").write_text("")
    assert blocking(runsync.check(own, agent=rules)) == {"history-rolled-back"}


@pytest.mark.parametrize(
    ("pattern", "is_there"),
    [
        ("./state/", True),
        ("**/*.db", True),
        ("state/**", True),
        ("st?te/s*", True),
        ("*.db", False),
        ("task.json/**", False),
        ("[st]tate", False),
        ("link", False),
    ],
)
def test_patterns_match_whole_paths(own, rules, pattern, is_there):
    (own / "link").symlink_to("task.json")
    rules.write_text(f"required = ['{pattern}']")
    assert runsync.check(own, agent=rules).resumable == is_there


@pytest.mark.parametrize("pattern", ["state", "*.jsonl"])
def test_what_the_rules_name_cannot_be_excluded(own, rules, pattern):
    with pytest.raises(runsync.UsageError, match="which a resume needs"):
        runsync.manifest(own, agent=rules, exclude=[pattern])


def test_a_required_login_is_asked_of_each_machine(own, rules, store, tmp_path):
    rules.write_text("required = ['api-key']\nlogins = ['api-key']")
    assert runsync.push(own, store, agent=rules).resumable
    assert runsync.check(own).resumable
    assert blocking(runsync.pull(store, tmp_path / "there", agent=rules)) == {"path-missing"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_how_an_editor_saved_the_file_changes_nothing(own, rules, encoding):
    text = RULES.replace('"steps are missing"', '"""\n手順が\nない"""')
    execute(own / STEPS, "DELETE FROM steps WHERE number = 1")
    rules.write_text(text, encoding="utf-8")
    expected = runsync.check(own, agent=rules)
    assert expected.findings[0].message == "手順が\nない (sql[1])"
    rules.write_bytes(text.replace("\n", " \t\r\n").encode(encoding))
    assert runsync.check(own, agent=rules) == expected


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("requried = []", "requried is not a known key"),
        ("required = 'a'", "required must be a list"),
        ("json = ['a', 7]", "json[2] must be a string"),
        ("append_only = ['../a']", "append_only[1] must be a relative"),
        ("logins = ['/a']", "logins[1] must be a relative"),
        ("required = ['x://a']", "required[1] names the root 'x'"),
        ("resume = ['a', '{dir}']", "resume[2] has {dir}"),
        ("[sql]\nquery = 'SELECT 1'", "sql must be written as [[sql]]"),
        ("[[sql]]\nquery = 'SELECT 1'", "sql[1].database is missing"),
        (with_query("SELECT 1") + "mesage = ''", "sql[1].mesage is not a known key"),
        (with_query("SELECT 1") + "json = []", "sql[1].json must come before"),
        (with_query("SELECT FROM"), "sql[1].query is not valid SQL"),
        (with_query("SELECT ?"), "sql[1].query is not valid SQL"),
        (with_query("SELECT 1, 2"), "sql[1].query must select one column"),
        (with_query("DELETE FROM steps"), "sql[1].query must be a SELECT"),
        (with_query("ATTACH 'made.db' AS m"), "sql[1].query must be a SELECT"),
        (with_query("VACUUM INTO 'made.db'"), "sql[1].query must be a SELECT"),
        (with_query("SELECT * FROM steps; DROP TABLE steps"), "sql[1].query must be a single"),
        (with_query("WITH a AS (SELECT 1) DELETE FROM steps"), "sql[1].query must only read"),
        ("[roots.Big]", "roots.Big must be named"),
        ("[roots.a]\nlocation = 'here'", "roots.a.location must be absolute"),
        ("[roots.a]\nlocation = '~/a'", "roots.a.files must list"),
        ("[roots.a]\nlocation = '/'\nfiles = ['a']", "roots.a.location overlaps the run"),
        ("required = [", "not valid TOML"),
    ],
)
def test_a_mistake_names_its_key_and_changes_nothing(tmp_path, rules, monkeypatch, text, named):
    (tmp_path / "own/state").mkdir(parents=True)
    execute(tmp_path / "own" / STEPS, "CREATE TABLE steps (number)")
    rules.write_text(text)
    monkeypatch.chdir(tmp_path)
    before = tree(tmp_path)
    with pytest.raises(runsync.UsageError) as error:
        runsync.check("own", agent=rules)
    assert named in error.value.message
    assert tree(tmp_path) == before


def test_queries_hold_only_if_every_row_is_true(own, rules):
    holding = [
        "-- a; comment\nSELECT number > 0 FROM steps; /* more */",
        "SELECT count(*) = 2 FROM json_each('[1, \";\"]')",
        "SELECT user_version = 0 FROM pragma_user_version",
    ]
    broken = ["SELECT number > 1 FROM steps", "SELECT 1 WHERE 0", "SELECT NULL", "SELECT 'yes' "]
    rules.write_text("".join(map(with_query, holding + broken)))
    found = [f.message for f in runsync.check(own, agent=rules).findings if f.code == "rule-broken"]
    assert found == [f"the query does not hold (sql[{number}])" for number in (4, 5, 6, 7)]


def test_a_file_outside_the_run_may_be_edited_or_lost(own, rules):
    runsync.manifest(own, agent=rules)
    rules.write_text("required = ['more']")
    assert blocking(runsync.manifest(own)) == {"file-missing"}
    rules.unlink()
    assert blocking(runsync.check(own)) == {"file-missing"}
    with pytest.raises(runsync.UsageError, match="cannot be read"):
        runsync.check(own, agent=rules)


def test_without_the_rules_a_pull_or_a_copy_is_unchecked(own, store, tmp_path):
    (own / "rules.toml").write_text("required = ['task.json']\nlogins = ['api-key']")
    runsync.push(own, store, agent=own / "rules.toml")
    assert runsync.pull(store, tmp_path / "there").verdict == "unchecked"
    assert runsync.check(tmp_path / "there").verdict == "unchecked"
    assert runsync.check(tmp_path / "there", agent=own / "rules.toml").resumable
    copied = runsync.manifest(copy_run(own, tmp_path / "copy"))
    assert copied.verdict == "unchecked"
    assert [left.path for left in copied.left_out] == ["api-key"]


def test_rules_that_a_pull_replaced_are_never_read(own, rules, store, tmp_path):
    inside = Path(shutil.copy(rules, own))
    runsync.push(own, store, agent=inside)
    runsync.pull(store, other := tmp_path / "other", agent=rules)
    (other / "rules.toml").write_text("resume = ['other-program']")
    runsync.push(other)
    for result in (runsync.pull(store, own), runsync.check(own)):
        assert "python agent.py" in result.resume_command
        assert warning(result) == {"rules-unavailable"}
    with pytest.raises(runsync.UsageError, match="may have come from a store"):
        runsync.pull(store, own, agent=inside)
    inside.write_text("resume = ['edited-here']")
    assert runsync.check(own, agent=inside).resume_command.endswith("edited-here")


def test_this_machines_rules_say_where_a_root_is_and_what_may_go_there(own, rules, store, tmp_path):
    runsync.push(own, store, agent=rules)
    there, root = tmp_path / "there", tmp_path / "root"
    with pytest.raises(runsync.UsageError, match="not on this machine"):
        runsync.pull(store, there)
    moved = RULES.replace("~/.own-agent", str(root))
    rules.write_text(moved.replace('["notes.md"]', '["*.txt"]'))
    with pytest.raises(runsync.NotResumableError, match="md is not one of"):
        runsync.pull(store, there, agent=rules)
    assert [there.exists(), root.exists()] == [False, False]
    rules.write_text(moved)
    root.mkdir()
    (root / "private.md").write_text("mine")
    assert runsync.pull(store, there, agent=rules).resumable
    assert sorted(file.name for file in root.iterdir()) == ["notes.md", "private.md"]
    assert runsync.push(there).outcome == "unchanged"


def test_a_named_agent_stays_chosen_until_another_is(strix, store, rules):
    assert runsync.push(strix, store, agent="generic").agent == "generic"
    assert runsync.push(strix).agent == "generic"
    runsync.manifest(strix, agent=rules)
    assert runsync.check(strix).agent == "rules.toml"
    runsync.manifest(strix, agent="strix")
    assert runsync.check(strix).agent == "strix"


def test_a_pull_extends_an_append_only_file(own, rules, store):
    runsync.push(own, store, agent=rules)
    whole = (own / "events.jsonl").read_bytes()
    (own / "events.jsonl").write_bytes(whole[:10])
    runsync.pull(store, own)
    assert (own / "events.jsonl").read_bytes() == whole


@pytest.mark.parametrize(
    ("text", "is_known"),
    [('logins = ["key"]\nresume = ["agent"]', False), ('required = ["session.db"]', True)],
)
def test_only_rules_that_can_block_earn_the_headline(run, store, tmp_path, text, is_known):
    (file := tmp_path / "own.toml").write_text(text)
    assert runsync.push(run, store, agent=file).known_agent == is_known
    assert runsync.log(store).snapshots[0].known_agent == is_known
    assert runsync.verify(store).known_agent == is_known
