"""Strix's rules, on runs that Strix wrote."""

import json
import os
import shutil

import pytest

import runsync
from tests.support.runs import (
    blocking,
    edit_json,
    execute,
    flip_bit,
    query,
    strix_run,
    warning,
)

DATABASE, WAL, GRAPH = ".state/agents.db", ".state/agents.db-wal", ".state/agents.json"
ROOT, YOUNGEST = "2265b1f5", "0492c4f5"
STORES = ["notes", "todos", "coverage", "threat_models", "test_objects"]


def remove(*paths):
    return lambda run: [(run / path).unlink() for path in paths]


def write(path, data):
    return lambda run: (run / path).write_bytes(data)


def cut(path, size):
    return lambda run: os.truncate(run / path, size((run / path).stat().st_size))


def sql(script):
    return lambda run: execute(run / DATABASE, script)


def edit(path, change):
    return lambda run: edit_json(run / path, change)


def then(*steps):
    return lambda run: [step(run) for step in steps]


def old_wal_beside_newer_database(run):
    old = (run / WAL).read_bytes()
    execute(
        run / DATABASE,
        "INSERT INTO agent_messages (session_id, message_data) "
        "SELECT session_id, message_data FROM agent_messages",
    )
    (run / WAL).write_bytes(old)


def another_runs_wal(run):
    other = strix_run(run.parents[1] / "other")
    execute(run / DATABASE, "DELETE FROM agent_messages WHERE id > 2; VACUUM")
    shutil.copy(other / WAL, run / WAL)


def forget_youngest(graph):
    for key in ("statuses", "parent_of", "names"):
        del graph[key][YOUNGEST]


fold_wal = sql("SELECT count(*) FROM agent_messages")
DAMAGE = {
    "one-byte database": (write(DATABASE, b"x"), "database-empty"),
    "tables dropped": (sql("DROP TABLE agent_messages"), "history-missing"),
    "wal left behind": (remove(WAL, f"{DATABASE}-shm"), "history-missing"),
    "wal left behind, shm kept": (remove(WAL), "wal-missing"),
    "wal halved": (cut(WAL, lambda size: size // 2), "wal-damaged"),
    "bit flipped in wal": (
        then(remove(f"{DATABASE}-shm"), lambda run: flip_bit(run / WAL)),
        "wal-damaged",
    ),
    "old wal": (old_wal_beside_newer_database, "wal-stale"),
    "another run's wal": (another_runs_wal, "database-corrupt"),
    "last 100 bytes cut": (then(fold_wal, cut(DATABASE, lambda n: n - 100)), "database-corrupt"),
    "database halved": (then(fold_wal, cut(DATABASE, lambda n: n // 2)), "database-corrupt"),
    "garbage database": (write(DATABASE, b"garbage" * 999), "database-corrupt"),
    "row that is not JSON": (
        sql("UPDATE agent_messages SET message_data = '{' WHERE id = 5"),
        "history-damaged",
    ),
    "agent with no rows": (
        sql(f"DELETE FROM agent_messages WHERE session_id = '{YOUNGEST}'"),
        "history-missing",
    ),
    "older agents.json": (edit(GRAPH, forget_youngest), "index-stale"),
    "findings index missing": (remove("vulnerabilities.json"), "report-unlisted"),
    "findings index cut": (cut("vulnerabilities.json", lambda n: n // 2), "json-invalid"),
    "run.json missing": (remove("run.json"), "file-missing"),
    "run.json cut": (cut("run.json", lambda n: n // 2), "json-invalid"),
    "run.json without a target": (write("run.json", b'{"status": "running"}'), "json-invalid"),
    "hidden folder skipped": (lambda run: shutil.rmtree(run / ".state"), "file-missing"),
    "agents.json cut": (cut(GRAPH, lambda n: n // 2), "json-invalid"),
    "no root agent": (edit(GRAPH, lambda g: g["parent_of"].update({ROOT: "x"})), "json-invalid"),
    "notes not UTF-8": (write(".state/notes.json", b'{"a": "\xe9"}'), "json-invalid"),
    **{
        f"{name} cut": (cut(f".state/{name}.json", lambda n: n - 2), "json-invalid")
        for name in STORES
    },
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_blocks_without_any_manifest(strix, name):
    damage, code = DAMAGE[name]
    damage(strix)
    result = runsync.check(strix)
    assert (result.agent, result.exit_code) == ("strix", 1)
    assert code in blocking(result)


def test_damage_that_only_a_manifest_shows(tmp_path):
    run = strix_run(tmp_path, "completed")
    runsync.manifest(run)
    flip_bit(run / DATABASE, (run / DATABASE).read_bytes().index(b"step ") + 1)
    assert blocking(runsync.verify(run)) == {"file-changed"}
    (run / ".state/notes.json").unlink()
    assert blocking(runsync.check(run)) == {"file-missing"}


@pytest.mark.parametrize(
    ("harm", "warnings"),
    [
        (remove(f"{DATABASE}-shm", "strix.log", "findings.sarif", "vulnerabilities.csv"), set()),
        (write(f"{DATABASE}-shm", b"garbage" * 5000), set()),
        (write(".state/.agents.json.x1.tmp", b"{"), set()),
        (remove("vulnerabilities/vuln-0001.md"), {"report-missing"}),
        (edit("run.json", lambda record: record.pop("llm_usage")), {"usage-missing"}),
    ],
)
def test_what_strix_survives_does_not_block(strix, harm, warnings):
    harm(strix)
    result = runsync.check(strix)
    assert result.resumable
    assert warning(result) == {"completeness-unchecked", *warnings}


@pytest.mark.parametrize(("which", "items"), [("interrupted", 33), ("completed", 34)])
def test_healthy_runs_and_their_facts(tmp_path, which, items):
    result = runsync.check(strix_run(tmp_path, which))
    assert result.resumable
    assert result.finished == (which == "completed")
    expected = {"status": which, "items": items, "agents": 3, "cost": 0.15, "version": "1.8.0"}
    assert result.facts.items() >= expected.items()
    assert result.facts["target"] == ["https://app.example.com"]
    assert "EXAMPLE-NOT-A-SECRET" not in result.model_dump_json()


def test_a_just_created_agent_is_not_a_lost_one(strix):
    def spawn(graph):
        graph["statuses"]["0badf00d"] = "running"
        graph["parent_of"]["0badf00d"] = ROOT

    edit_json(strix / GRAPH, spawn)
    result = runsync.check(strix)
    assert result.resumable
    assert "history-not-started" in warning(result)


def test_compaction_is_not_a_rollback(strix):
    runsync.manifest(strix)
    execute(
        strix / DATABASE,
        f"DELETE FROM agent_messages WHERE session_id = '{ROOT}';"
        f"INSERT INTO agent_messages (session_id, message_data) VALUES ('{ROOT}', '{{}}')",
    )
    assert runsync.check(strix).findings == []


def test_a_token_in_a_target_is_never_shown(strix):
    url = "https://bot:hunter2@git.example.com/a.git?access_token=hunter2"
    edit_json(strix / "run.json", lambda record: record["targets_info"][0].update(original=url))
    result = runsync.check(strix, expect={"target": url})
    assert result.resumable
    assert "hunter2" not in result.model_dump_json()


def test_expectations_compare_targets_by_content(strix):
    assert runsync.check(strix, expect={"target": "https://app.example.com/"}).resumable
    for expect in ({"target": "https://other.example.com"}, {"version": "1.0.0"}, {"nope": "1"}):
        assert blocking(runsync.check(strix, expect=expect)) == {"expectation-unmet"}


@pytest.mark.parametrize("pattern", ["*.db", ".state", "*.json", ".*"])
def test_an_exclude_that_would_drop_what_resume_needs_is_refused(strix, store, pattern):
    with pytest.raises(runsync.UsageError, match="which a resume needs"):
        runsync.push(strix, store, exclude=[pattern])


@pytest.mark.parametrize("path", ["run.json", GRAPH, "vulnerabilities.json", ".state/todos.json"])
@pytest.mark.parametrize("junk", [None, 7, "text", [[]], {"a": []}])
def test_wrong_types_anywhere_give_a_verdict(strix, path, junk):
    document = json.loads((strix / path).read_text())
    keys = range(len(document)) if isinstance(document, list) else list(document)
    for key in keys:
        document[key] = junk
    (strix / path).write_text(json.dumps(document))
    assert runsync.check(strix).verdict in ("resumable", "not-resumable")


def with_outside_paths(run, clone, source):
    def add(record):
        record["targets_info"] += [
            {
                "type": "repository",
                "details": {"cloned_repo_path": str(clone)},
                "original": "r.git",
            },
            {"type": "local_code", "details": {"target_path": str(source)}, "original": "src"},
        ]
        record["local_sources"] = [{"source_path": str(clone)}, {"source_path": str(source)}]

    edit_json(run / "run.json", add)


def test_the_clone_travels_and_local_targets_are_repointed(strix, store, tmp_path, scratch_home):
    clone, source = tmp_path / "old-tmp/strix_repos" / strix.name / "repo", tmp_path / "src"
    (clone / ".git").mkdir(parents=True)
    (clone / "app.py").write_text("print()")
    source.mkdir()
    with_outside_paths(strix, clone, source)
    assert runsync.push(strix, store).resumable
    shutil.rmtree(tmp_path / "old-tmp")
    source.rename(tmp_path / "moved")
    assert blocking(runsync.check(strix)) == {"path-missing"}

    there = tmp_path / "b/strix_runs" / strix.name
    unmapped = runsync.pull(store, there)
    assert (unmapped.exit_code, blocking(unmapped)) == (1, {"path-missing"})
    assert query(there / DATABASE, "SELECT count(*) FROM agent_messages") == [(33,)]

    assert runsync.pull(store, there, path_map={str(source): tmp_path / "moved"}).resumable
    new_clone = scratch_home / "tmp/strix_repos" / strix.name / "repo"
    record = json.loads((there / "run.json").read_text())
    assert record["targets_info"][1]["details"]["cloned_repo_path"] == str(new_clone)
    assert record["local_sources"][1]["source_path"] == str(tmp_path / "moved")
    assert (new_clone / "app.py").read_text() == "print()"
    assert runsync.verify(there).findings == []
    assert runsync.push(there).outcome == "unchanged"
    assert runsync.pull(store, there).resumable  # the map is needed once


@pytest.mark.parametrize(
    ("change", "severity"),
    [
        ({"workspace_mount": "/nowhere/at/all"}, "blocks"),
        ({"workspace_files": [{"source_path": "/nowhere/at/all"}]}, "warns"),
    ],
)
def test_outside_paths_are_judged_here_and_not_in_the_store(strix, store, change, severity):
    edit_json(strix / "run.json", lambda record: record.update(change))
    assert runsync.push(strix, store).resumable
    assert [(f.code, f.severity) for f in runsync.check(strix).findings] == [
        ("path-missing", severity)
    ]


def test_another_installed_version_warns(strix, tmp_path, monkeypatch):
    (tmp_path / "env/lib/python3.12/site-packages/strix_agent-1.9.0.dist-info").mkdir(parents=True)
    (tmp_path / "env/bin").mkdir()
    (tmp_path / "env/bin/strix").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "env/bin"))
    assert "version-differs" in warning(runsync.check(strix))
