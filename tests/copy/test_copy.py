"""A copy has the source's history, and follows it."""

import random
import shutil

import pytest

import runsync
from tests.support.copies import (
    NEW,
    assert_holds,
    calls_made,
    listed,
    new_password,
    numbers,
    only,
    push_versions,
    without_create_only_writes,
)
from tests.support.runs import (
    add_history,
    blocking,
    execute,
    flip_bit,
    packs,
    small_run,
    tree,
    warning,
)


def copy(source, dest, **options):
    return only(runsync.copy(source, dest, **options))


def test_a_copy_has_the_history_and_then_takes_only_what_is_new(run, store, any_url):
    dest = any_url + "-copy"
    versions = push_versions(run, store, 3, 300_000)
    planned = copy(store, dest, dry_run=True)
    with pytest.raises(runsync.NotFoundError):
        runsync.log(dest)
    first = copy(store, dest)
    assert (first.outcome, first.copied, first.snapshot) == ("copied", [1, 2, 3], 3)
    assert (planned.copied, planned.bytes_sent) == (first.copied, first.bytes_sent)
    again = copy(store, dest)
    assert (again.outcome, again.bytes_sent, again.findings) == ("unchanged", 0, [])
    versions |= push_versions(run, store, 2)
    later = copy(store, dest)
    assert (later.copied, later.bytes_sent < 50_000) == ([4, 5], True)
    assert listed(dest) == listed(store)
    assert_holds(dest, versions)


@pytest.mark.parametrize("create_only", [True, False])
def test_each_side_has_its_own_retention(run, store, dest, tmp_path, monkeypatch, create_only):
    if not create_only:
        without_create_only_writes(monkeypatch)
    versions = push_versions(run, store, 4)
    runsync.prune(store, keep_last=2)
    assert copy(store, dest).copied == [3, 4]
    assert len(list((dest / "log").iterdir())) == 3
    for _ in range(3):  # each prune of the copy uses up a number that the source uses too
        runsync.prune(dest, keep_last=1)
        versions |= push_versions(run, store, 3)
        assert len(copy(store, dest).copied) == 3
    runsync.pull(store, behind := tmp_path / "behind")
    versions |= push_versions(run, store, 3)
    runsync.prune(store, keep_last=2)
    assert copy(store, dest).copied == [15, 16]
    assert numbers(dest) == [16, 15, 13, 12, 11, 10]
    assert_holds(dest, {number: versions[number] for number in numbers(dest)})
    assert runsync.status(behind, dest).state == "behind"
    assert runsync.pull(dest, behind).snapshot == 16


def test_a_directory_goes_on_pushing_to_the_copy(run, store, dest, monkeypatch):
    (run / "large").write_bytes(random.randbytes(3_000_000))
    versions = push_versions(run, store, 2)
    copy(store, dest)
    assert runsync.status(run, dest).state == "up-to-date"
    copied, calls = {str(pack) for pack in packs(dest)}, calls_made(monkeypatch)
    versions |= push_versions(run, dest, 2)
    assert [key for method, key in calls if method == "read_back" and key in copied] == []
    assert sum(pack.stat().st_size for pack in packs(dest)) < 3_100_000

    before = tree(dest)
    ahead = copy(store, dest)
    assert (ahead.outcome, ahead.exit_code, ahead.snapshot, tree(dest)) == ("ahead", 0, 4, before)
    back = copy(dest, store)
    assert (back.copied, back.bytes_sent < 50_000) == ([3, 4], True)
    assert_holds(store, versions)


@pytest.mark.parametrize(("shared", "ours", "theirs"), [(0, 1, 1), (1, 3, 1), (1, 1, 3)])
def test_a_different_history_is_left_alone(run, store, dest, tmp_path, shared, ours, theirs):
    other = tmp_path / "other"
    if push_versions(run, store, shared):
        copy(store, dest)
        runsync.pull(dest, other)
    else:
        small_run(other)
    push_versions(run, store, ours)
    push_versions(other, dest, theirs)
    before = tree(dest)
    for dry_run in (True, False):
        with pytest.raises(runsync.ConflictError, match="different history"):
            runsync.copy(store, dest, dry_run=dry_run)
    assert tree(dest) == before


def test_a_forced_push_stays_one_in_a_renumbered_copy(run, store, dest, tmp_path):
    push_versions(run, store, 2)
    copy(store, dest)
    runsync.prune(dest, keep_last=1)
    runsync.pull(store, rival := tmp_path / "rival")
    push_versions(run, store, 1)
    copy(store, dest)
    runsync.pull(dest, follower := tmp_path / "follower")
    push_versions(rival, store, 1, force=True)
    copy(store, dest)
    runsync.pull(store, control := tmp_path / "control", at=3)
    assert runsync.pull(dest, follower).set_aside == runsync.pull(store, control).set_aside != []


@pytest.mark.parametrize("create_only", [True, False])
def test_both_sides_of_a_fork_are_copied(run, store, dest, tmp_path, monkeypatch, create_only):
    with monkeypatch.context() as patch:
        without_create_only_writes(patch)
        push_versions(run, store, 1)
        shutil.copytree(store, apart := tmp_path / "apart")
        runsync.pull(apart, other := tmp_path / "other")
        push_versions(run, store, 1)
        push_versions(other, apart, 1)
        shutil.copytree(apart, store, dirs_exist_ok=True)
        with pytest.raises(runsync.ConflictError, match="forked"):
            runsync.copy(store, dest)
        versions = push_versions(run, store, 1, force=True)
    if not create_only:
        without_create_only_writes(monkeypatch)
    copy(store, dest)
    assert (listed(dest), numbers(dest)) == (listed(store), [3, 2, 2, 1])
    assert_holds(dest, versions)
    assert all(runsync.verify(dest, at=id_).resumable for _, id_, _ in listed(dest))


def test_damage_in_the_source_is_reported_and_copied_once_it_is_mended(run, store, dest):
    versions = push_versions(run, store, 1, 200_000)
    versions |= push_versions(run, store, 1, 400_000)
    versions |= push_versions(run, store, 1, 100_000)
    flip_bit(pack := packs(store)[0])
    result = copy(store, dest)
    assert (result.exit_code, blocking(result)) == (1, {"stored-bytes-damaged"})
    assert 2 in result.damaged_snapshots
    assert sorted([*numbers(dest), *result.damaged_snapshots]) == [1, 2, 3]
    assert not (dest / "packs" / pack.name).exists()
    assert_holds(dest, {number: versions[number] for number in numbers(dest)})

    runsync.scrub(store)
    versions |= push_versions(run, store, 1)
    assert copy(store, dest).exit_code == (1 if 3 in result.damaged_snapshots else 0)
    known = copy(store, dest)
    assert (known.exit_code, warning(known)) == (0, {"stored-bytes-damaged"})
    flip_bit(pack)
    runsync.scrub(store)
    assert copy(store, dest).copied == result.damaged_snapshots
    assert listed(dest) == listed(store)
    assert_holds(dest, versions)


def test_a_damaged_record_is_reported(run, store, dest):
    push_versions(run, store, 3)
    flip_bit(sorted((store / "log").iterdir())[1])
    result = copy(store, dest)
    assert (blocking(result), numbers(dest)) == ({"record-damaged"}, [3, 1])


def test_a_copy_with_nothing_to_send_notices_a_lost_pack(pushed, store, dest):
    copy(store, dest)
    packs(dest)[0].unlink()
    result = copy(store, dest)
    assert (result.exit_code, "--repair-from" in result.findings[0].remedy) == (1, True)


def test_a_prefix_is_copied_run_by_run(tmp_path, store, dest):
    for name in ("a", "b", "deep/c"):
        runsync.push(small_run(tmp_path / "runs" / name), store / name)
    runsync.push(small_run(tmp_path / "stranger"), dest / "b")
    result = runsync.copy(store, dest)
    assert [(run.name, run.exit_code) for run in result.runs] == [("a", 0), ("b", 3), ("deep/c", 0)]
    assert result.exit_code == 3
    assert listed(dest / "deep/c") == listed(store / "deep/c")


def test_a_destination_must_be_apart_and_free(pushed, store, dest, tmp_path):
    (tmp_path / "link").symlink_to(store)
    runsync.copy(store, dest)
    before = tree(tmp_path)
    for target, cause in [
        (store, "both"),
        (tmp_path / "link", "both"),
        (store / "inner", "inside"),
        (tmp_path, "inside"),
        (dest / "inner", "inside the stored run"),
        (pushed, "already holds other things"),
    ]:
        with pytest.raises(runsync.UsageError, match=cause):
            runsync.copy(store, target)
    with pytest.raises(runsync.NotFoundError):
        runsync.copy(tmp_path / "nothing", tmp_path / "new")
    assert tree(tmp_path) == before


def test_a_long_history_goes_in_batches(run, store, dest, monkeypatch):
    monkeypatch.setattr("syncer.copy.plan.BATCH", 3)
    versions = push_versions(run, store, 7)
    stages = set()
    assert copy(store, dest, dry_run=True).copied == list(versions)
    assert copy(store, dest, progress=lambda p: stages.add(p.stage)).copied == list(versions)
    assert "Copying" in stages
    assert_holds(dest, versions)


@pytest.mark.parametrize("rekeyed", [False, True])
def test_small_changes_to_a_database_are_small_copies(run, store, dest, monkeypatch, rekeyed):
    options = {"new_password_file": new_password(run.parent)} if rekeyed else {}
    add_history(run, 2000, 1000)
    push_versions(run, store, 1)
    copy(store, dest, **options)
    execute(run / "session.db", "UPDATE items SET body = randomblob(1000) WHERE id % 400 = 0")
    versions = push_versions(run, store, 2)
    old, calls = {str(pack) for pack in packs(dest)}, calls_made(monkeypatch)
    assert copy(store, dest, **options).bytes_sent < 600_000
    assert [key for method, key in calls if method == "read_back" and key in old] == []
    assert_holds(dest, versions, NEW if rekeyed else None)
