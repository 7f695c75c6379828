"""Agents' databases with parts that this machine's SQLite cannot read."""

from importlib import import_module

import pytest

import runsync
from tests.support.runs import execute
from tests.support.transcripts import INDEX, become

pytestmark = pytest.mark.usefixtures("in_process")

# No SQLite knows this syntax, so the tests do not depend on the installed one.
NEW_SYNTAX = "lower(id NEWFANGLED BY id)"
WRITTEN = {"opencode": "session_v2", "codex": "threads"}
OWN_TOKENIZER = """
CREATE VIRTUAL TABLE search USING fts5(text, tokenize='ascii');
INSERT INTO search VALUES ('a');
PRAGMA writable_schema=ON;
UPDATE sqlite_master SET sql = replace(sql, 'ascii', 'own') WHERE name = 'search';
"""


@pytest.fixture
def sample(agent, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    user = become(monkeypatch, tmp_path / "ann")
    return import_module(f"tests.agents.samples.{agent}").make(user)


def push_with(statement, agent, sample, store):
    database = sample.run / INDEX if agent == "codex" else sample.history
    execute(
        database,
        f"CREATE TABLE other (id); {statement}; PRAGMA writable_schema=ON;"
        f"UPDATE sqlite_master SET sql = replace(sql, 'lower(id)', '{NEW_SYNTAX}')"
        " WHERE name = 'newer'",
    )
    with database.open("r+b") as file:
        file.seek(96)
        file.write((3_999_000).to_bytes(4))
    assert runsync.push(sample.run, store).resumable
    return database.name


def trigger_on(table):
    return f"CREATE TRIGGER newer AFTER UPDATE ON {table} BEGIN SELECT lower(id) FROM other; END"


@pytest.mark.parametrize("agent", WRITTEN)
@pytest.mark.parametrize(
    "statement",
    [
        "CREATE VIEW newer AS SELECT lower(id) FROM other",
        "CREATE INDEX newer ON other (lower(id))",
        trigger_on("other"),
    ],
    ids=["view", "index", "trigger"],
)
def test_a_pull_edits_around_what_it_cannot_read(agent, sample, store, tmp_path, statement):
    name = push_with(statement, agent, sample, store)
    (app := tmp_path / "app").mkdir()
    pulled = runsync.pull(store, there := tmp_path / "there", path_map={sample.outside[0]: app})
    assert pulled.resumable
    assert runsync.verify(there).resumable
    assert str(app).encode() in (there / name).read_bytes()
    assert NEW_SYNTAX.encode() in (there / name).read_bytes()


@pytest.mark.parametrize("agent", WRITTEN)
@pytest.mark.parametrize("kind", ["index", "trigger"])
def test_a_pull_refuses_an_edit_that_would_miss_it(agent, sample, store, tmp_path, kind):
    index = f"CREATE INDEX newer ON {WRITTEN[agent]} (lower(id))"
    push_with(index if kind == "index" else trigger_on(WRITTEN[agent]), agent, sample, store)
    with pytest.raises(runsync.UnavailableError, match=f"cannot read its {kind} newer"):
        runsync.pull(store, tmp_path / "there", path_map={sample.outside[0]: tmp_path})
    assert not (tmp_path / "there").exists()


@pytest.mark.parametrize("agent", ["opencode", "crush", "adk"])
def test_a_search_table_with_its_own_tokenizer_at_most_warns(sample):
    execute(sample.history, OWN_TOKENIZER)
    assert runsync.check(sample.run).resumable
