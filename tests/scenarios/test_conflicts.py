"""Nobody's work is overwritten or rolled back unasked."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import runsync
from tests.support import cli
from tests.support.runs import add_history, copy_run, crash_after, items, packs, small_run, tree
from tests.support.writer import writing

ONE_MORE = "INSERT INTO items (body) VALUES (1)"


@pytest.fixture
def other(pushed, store):
    runsync.pull(store, pushed.parent / "other")
    return pushed.parent / "other"


def race(url, folder, racers):
    """Returns each racer's directory, and its result or conflict."""
    runsync.push(small_run(folder / "first"), url)
    directories = [folder / f"racer{number}" for number in range(racers)]
    for number, directory in enumerate(directories):
        runsync.pull(url, directory)
        add_history(directory, number + 1)

    def push(directory):
        try:
            return runsync.push(directory)
        except runsync.ConflictError as conflict:
            return conflict

    with ThreadPoolExecutor(racers) as pool:
        return dict(zip(directories, pool.map(push, directories), strict=True))


def assert_exactly_one_wins(url, folder):
    outcomes = race(url, folder, 8)
    (winner,) = [directory for directory, outcome in outcomes.items() if outcome.exit_code == 0]
    assert len(runsync.log(url).snapshots) == 2
    runsync.pull(url, folder / "after")
    assert tree(folder / "after") == tree(winner)


def test_of_many_racing_pushes_exactly_one_wins(any_url, tmp_path, in_process):
    assert_exactly_one_wins(any_url, tmp_path)


def test_the_second_of_two_changed_directories_exits_3(pushed, other, store):
    add_history(pushed, 1)
    add_history(other, 2)
    cli.runsync("push", pushed)
    before = tree(other)
    assert "--force" in cli.runsync("push", other, code=3).stderr
    assert cli.runsync_json("status", other, code=3)["state"] == "diverged"
    cli.runsync("pull", store, other, code=3)
    assert tree(other) == before

    assert runsync.push(other, force=True).snapshot == 3
    for snapshot, expected in ((2, 21), (3, 22)):
        runsync.pull(store, pushed.parent / f"at{snapshot}", at=snapshot)
        assert items(pushed.parent / f"at{snapshot}") == expected


def test_a_directory_that_is_merely_behind_says_so(pushed, other):
    add_history(pushed)
    assert runsync.status(pushed).state == "ahead"
    runsync.push(pushed)
    result = runsync.push(other)
    assert (result.outcome, result.exit_code) == ("behind", 0)
    assert runsync.status(other).state == "behind"


def test_an_unrelated_run_cannot_push_over_another(pushed, store, tmp_path):
    with pytest.raises(runsync.ConflictError, match="does not descend"):
        runsync.push(small_run(tmp_path / "stranger", 3), store)


def test_an_identical_copy_without_state_is_no_conflict(pushed, store, tmp_path):
    twin = copy_run(pushed, tmp_path / "twin", ".runsync")
    assert runsync.push(twin, store).outcome == "unchanged"
    add_history(twin)
    assert runsync.push(twin).snapshot == 2


def test_a_copied_directory_keeps_its_position_but_must_name_its_url(pushed, store, tmp_path):
    copy = copy_run(pushed, tmp_path / "copy")
    add_history(copy)
    with pytest.raises(runsync.UsageError, match="no default URL"):
        runsync.push(copy)
    assert runsync.push(copy, store).snapshot == 2


def test_a_pushed_wal_leaves_with_the_old_database(run, store):
    crash_after(run / "session.db", ONE_MORE)
    runsync.push(run, store)
    runsync.pull(store, run.parent / "other")
    add_history(run.parent / "other", 30)
    runsync.push(run.parent / "other")
    assert (run / "session.db-wal").exists()
    runsync.pull(store, run)
    assert [path.name for path in run.glob("session.db*")] == ["session.db"]
    assert items(run) == 51


def test_a_wal_with_unpushed_commits_is_a_conflict(pushed, other, store):
    add_history(pushed)
    runsync.push(pushed)
    crash_after(other / "session.db", ONE_MORE)
    before = tree(other)
    with pytest.raises(runsync.ConflictError):
        runsync.pull(store, other)
    assert tree(other) == before
    result = runsync.pull(store, other, force=True)
    assert (items(other), items(Path(result.set_aside_in))) == (25, 21)


def test_a_stale_wal_without_its_database_never_meets_the_new_one(pushed, other, store):
    crash_after(other / "session.db", "DELETE FROM items")
    (other / "session.db").unlink()
    result = runsync.pull(store, other)
    assert items(other) == 20
    assert "session.db-wal" in result.set_aside


@pytest.mark.parametrize("path", ["notes/plan.md", "notes/new.md"])
def test_local_changes_stop_a_pull_until_forced(pushed, other, store, path):
    add_history(pushed)
    runsync.push(pushed)
    (other / path).write_text("mine")
    with pytest.raises(runsync.ConflictError) as conflict:
        runsync.pull(store, other)
    assert [found.path for found in conflict.value.findings] == [path]
    result = runsync.pull(store, other, force=True)
    assert Path(result.set_aside_in, path).read_text() == "mine"
    assert tree(other) == tree(pushed)


def test_missing_files_are_restored_and_dropped_ones_removed(pushed, other, store):
    (pushed / "events.jsonl").unlink()
    runsync.push(pushed)
    shutil.rmtree(other / "notes")
    runsync.pull(store, other)
    assert tree(other) == tree(pushed)


def test_a_pull_into_somebody_elses_directory_is_a_conflict(pushed, store, tmp_path):
    (tmp_path / "documents").mkdir()
    (tmp_path / "documents/thesis.tex").write_text("years")
    with pytest.raises(runsync.ConflictError):
        runsync.pull(store, tmp_path / "documents")
    assert [path.name for path in (tmp_path / "documents").iterdir()] == ["thesis.tex"]


def test_not_even_force_pulls_under_a_live_agent(other, store):
    with writing(other) as writer:
        done = cli.runsync("pull", store, other, "--force", code=3)
    assert f"pid {writer.process.pid}" in done.stderr


def test_a_store_that_was_rolled_back_is_a_conflict(pushed, store):
    add_history(pushed)
    runsync.push(pushed)
    min((store / "log").iterdir()).unlink()
    for operation in (lambda: runsync.pull(store, pushed), lambda: runsync.push(pushed)):
        with pytest.raises(runsync.ConflictError, match="no longer holds"):
            operation()
    result = runsync.pull(store, pushed, force=True)
    assert (items(pushed), items(Path(result.set_aside_in))) == (20, 25)


def test_an_older_snapshot_can_be_pulled_but_not_pushed_over_the_newest(pushed, store):
    add_history(pushed)
    runsync.push(pushed)
    runsync.pull(store, pushed, at=1)
    assert runsync.check(pushed).resumable
    add_history(pushed, 1)
    with pytest.raises(runsync.ConflictError):
        runsync.push(pushed)


def test_going_back_spares_files_that_the_store_has_lost(pushed, store):
    before = set(packs(store))
    (pushed / "only-copy").write_text("precious")
    runsync.push(pushed)
    (set(packs(store)) - before).pop().unlink()
    with pytest.raises(runsync.ConflictError):
        runsync.pull(store, pushed, at=1)
    assert (pushed / "only-copy").exists()


def test_a_pull_keeps_the_excludes_given_here(pushed, other, store):
    (other / "secret.env").write_text("KEY=1")
    runsync.manifest(other, exclude=["secret.env"])
    add_history(pushed)
    runsync.push(pushed)
    runsync.pull(store, other)
    assert runsync.push(other).outcome == "unchanged"


def test_a_pull_leaves_newly_excluded_files_alone(pushed, other, store):
    runsync.push(pushed, exclude=["notes/", "*.jsonl"])
    (other / "notes/plan.md").write_text("mine")
    assert runsync.pull(store, other).removed == 0
    assert (other / "events.jsonl").exists()
