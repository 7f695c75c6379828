"""Looking inside a store: ls, cat and diff."""

from datetime import UTC, datetime

import pytest

import runsync
from tests.support import cli
from tests.support.runs import add_history, edit_json, strix_run


def test_a_newer_bad_snapshot_does_not_make_a_run_fresh(pushed, store):
    (pushed / "session.db").unlink()
    runsync.push(pushed)
    info = runsync.ls(store).runs[0].result
    assert (info.details.verdict, info.snapshot) == ("not-resumable", 2)
    assert info.last_resumable_at == runsync.log(store).snapshots[1].created


def test_ls_and_cat_look_into_any_snapshot(pushed, store):
    between = datetime.now(UTC)
    (pushed / "notes/plan.md").write_bytes(b"\x00\xff second")
    runsync.push(pushed)
    first = runsync.log(store).snapshots[1]
    for at in (1, first.id[:8], between):
        assert runsync.cat(store, "notes/plan.md", at=at).content == b"1. look around\n"
    assert runsync.cat(store, "notes/plan.md").content == b"\x00\xff second"
    assert cli.runsync("cat", store, "./index.json", "--at", between.isoformat()).stdout == (
        '{"items": 20}'
    )
    assert "notes/plan.md" in cli.runsync("ls", store, "--files", "--at", "1").stdout
    for absent in ({"path": "nope"}, {"path": "index.json", "at": 3}):
        with pytest.raises(runsync.NotFoundError):
            runsync.cat(store, **absent)


def test_cat_does_not_let_a_file_drive_the_terminal(run, store):
    (run / "note").write_text("a\tb\n\x1b[2Jc\n")
    runsync.push(run, store)
    with cli.Terminal(cli.command_line("cat", store, "note")) as terminal:
        assert terminal.finish() == 0
    assert terminal.screen == b"a\tb\r\n\\x1b[2Jc\r\n"


def test_diff_takes_directories_and_snapshots_on_either_side(pushed, store):
    add_history(pushed, 5)
    (pushed / "events.jsonl").unlink()

    def summary(*sides, **options):
        changes = runsync.diff(*sides, **options).changes
        return [
            (c.path, c.change, [(t.table, t.old_rows, t.new_rows) for t in c.tables])
            for c in changes
        ]

    forward = [
        ("events.jsonl", "removed", []),
        ("index.json", "modified", []),
        ("session.db", "modified", [("items", 20, 25)]),
    ]
    assert summary(pushed) == summary(store, pushed) == forward
    assert summary(pushed, store)[0] == ("events.jsonl", "added", [])
    runsync.push(pushed)
    assert summary(store) == summary(store, at=[1, 2]) == summary(pushed, at=[1]) == forward
    assert summary(pushed, pushed) == []
    assert "items: 20 -> 25 rows" in cli.runsync("diff", store).stdout


def test_max_age_watches_a_finished_run_that_was_taken_up_again(tmp_path, store):
    runsync.push(run := strix_run(tmp_path / "a", "completed"), store)
    edit_json(run / "run.json", lambda record: record.update(status="running"))
    (run / ".state/agents.db").unlink()
    runsync.push(run)
    assert runsync.ls(store, max_age=0).exit_code == 1
