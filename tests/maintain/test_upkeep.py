"""prune and scrub, here and on a Dask cluster."""

import os
import random
import signal
import threading
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

import runsync
from syncer.maintain.retention import Policy, to_keep
from tests.support import cli
from tests.support.faults import intercept
from tests.support.runs import add_history, copy_run, flip_bit, packs, small_run, tree
from tests.support.transcripts import Home, edit_lines, pi_session


def push_versions(run, url, versions, size=1_100_000):
    for _ in range(versions):
        (run / "big").write_bytes(random.randbytes(size))
        runsync.push(run, url)


def numbers(url):
    return [snapshot.number for snapshot in runsync.log(url).snapshots]


def only(result):
    (run,) = result.runs
    return run.result


def test_prune_frees_the_space(run, any_url):
    push_versions(run, any_url, 4)
    planned = only(runsync.prune(any_url, keep_last=2, dry_run=True))
    assert numbers(any_url) == [4, 3, 2, 1]
    pruned = only(runsync.prune(any_url, keep_last=2))
    assert (pruned.kept, pruned.dropped) == ([4, 3], [2, 1])
    assert pruned.bytes_freed == planned.bytes_freed > 2_000_000
    assert only(runsync.prune(any_url, keep_last=2)).bytes_freed == 0
    assert runsync.verify(any_url, at=3).resumable
    with pytest.raises(runsync.NotFoundError):
        runsync.verify(any_url, at=2)
    push_versions(run, any_url, 1)
    assert numbers(any_url) == [5, 4, 3]


def test_mostly_dead_packs_are_resent_so_that_prune_can_free_them(run, store):
    for number in range(40):
        (run / f"part-{number}").write_bytes(random.randbytes(200_000))
    runsync.push(run, store)
    for number in range(40):
        if number % 5:
            (run / f"part-{number}").unlink()
    runsync.push(run)
    runsync.prune(store, keep_last=1)
    assert sum(pack.stat().st_size for pack in packs(store)) < 2_700_000
    assert runsync.verify(store).resumable


def test_prune_needs_a_policy(pushed, store):
    assert "no policy" in cli.runsync("prune", store, code=2).stderr


def test_the_last_resumable_snapshot_outlives_any_policy(pushed, store):
    (pushed / "session.db").unlink()
    push_versions(pushed, store, 3, 10)
    runsync.prune(store, keep_within=0.001)
    assert numbers(store) == [4, 1]
    assert runsync.pull(store, pushed.parent / "copy", fallback=True).resumable


def test_an_empty_mount_point_costs_no_snapshot(pushed, store, tmp_path):
    (tmp_path / "mount").mkdir()
    cli.runsync("push", tmp_path / "mount", store, code=1)
    assert list((tmp_path / "mount").iterdir()) == []
    runsync.prune(store, keep_last=1)
    assert runsync.verify(store).resumable


def test_packs_of_a_push_under_way_get_a_grace_period(pushed, store):
    orphan, foreign = store / "packs" / ("a" * 32), store / "packs/README"
    orphan.write_bytes(b"x")
    foreign.write_bytes(b"x")
    runsync.prune(store, keep_last=1)
    assert orphan.exists()
    for file in (orphan, foreign):
        os.utime(file, (0, 0))
    runsync.prune(store, keep_last=1)
    assert (orphan.exists(), foreign.exists()) == (False, True)


@pytest.mark.parametrize("what", ["record", "manifest", "pack"])
def test_anything_unreadable_stops_the_prune_until_it_is_scrubbed_and_healed(run, store, what):
    push_versions(run, store, 3)
    newest = sorted(packs(store), key=os.path.getmtime)[-2:]
    if what == "record":
        flip_bit(max((store / "log").iterdir()))
    else:
        (min if what == "manifest" else max)(newest, key=os.path.getsize).unlink()
    before = tree(store)
    with pytest.raises(runsync.NotResumableError, match="Nothing was pruned"):
        runsync.prune(store, keep_last=1)
    assert tree(store) == before
    assert runsync.scrub(store).exit_code == 1
    runsync.push(run)
    assert len(only(runsync.prune(store, keep_last=1)).kept) == 1
    assert only(runsync.scrub(store)).findings == []


NOW = datetime(2026, 3, 4, 12, 30, tzinfo=UTC)


@pytest.mark.parametrize(
    ("policy", "hours_kept"),
    [
        (Policy(last=2), {0, 1, 2}),
        (Policy(within=timedelta(hours=2)), {0, 1, 2}),
        (Policy(hourly=4), {0, 1, 2, 3}),
        (Policy(daily=3), {0, 1, 14, 37}),
        (Policy(weekly=2), {0, 1, 61}),
        (Policy(monthly=2), {0, 1, 85}),
    ],
)
def test_retention_prefers_resumable_snapshots(policy, hours_kept):
    hourly = [
        SimpleNamespace(is_checked=True, lacking=(), record=n, created=NOW - timedelta(hours=n))
        for n in range(900)
    ]
    assert (
        to_keep(hourly, lambda snapshot: snapshot.record not in (0, 13), policy, NOW) == hours_kept
    )


def test_a_flipped_byte_is_scrubbed_shown_and_healed(run, store, in_process, monkeypatch):
    # Rot changes no tag, so a listing cannot show it.
    monkeypatch.setattr("syncer.stores.disk._tag", lambda status: "same")
    push_versions(run, store, 2)
    flip_bit(max(packs(store)[:2], key=os.path.getmtime))
    assert runsync.push(run).outcome == "unchanged"

    scrubbed = only(runsync.scrub(store))
    assert (scrubbed.exit_code, scrubbed.damaged_snapshots) == (1, [2])
    assert "big" in {found.path for found in scrubbed.findings}
    assert "DAMAGED" in cli.runsync("ls", store, "-q", code=1).stdout
    assert runsync.pull(store, run.parent / "copy", fallback=True).snapshot == 1

    assert runsync.push(run).outcome == "healed"
    assert runsync.scrub(store).exit_code == 0
    verdicts = [snapshot.verdict for snapshot in runsync.log(store).snapshots]
    assert verdicts == ["resumable", "not-resumable", "resumable"]
    assert runsync.verify(store).resumable


def test_a_sample_reads_a_share_but_misses_no_absent_pack(run, store):
    push_versions(run, store, 5)
    before = tree(store)
    sampled = only(runsync.scrub(store, sample=20))
    assert (sampled.packs, sampled.packs_read, tree(store)) == (10, 2, before)
    packs(store)[0].unlink()
    assert runsync.scrub(store, sample=0.1).exit_code == 1


@pytest.mark.parametrize("operation", ["scrub", "verify", "pull"])
def test_a_prune_in_between_is_not_damage(run, store, in_process, monkeypatch, operation):
    push_versions(run, store, 1)
    once = threading.Lock()

    def overtake(method, args, proceed):
        if method == "read" and "/packs/" in args[0] and once.acquire(blocking=False):
            for name in ("big", "events.jsonl", "notes/plan.md"):
                (run / name).write_text("new")
            add_history(run)
            runsync.push(run)
            assert only(runsync.prune(store, keep_last=1)).packs_deleted
        return proceed()

    intercept(monkeypatch, overtake)
    arguments = [store, run.parent / "copy"] if operation == "pull" else [store]
    assert getattr(runsync, operation)(*arguments).exit_code == 0


def test_a_store_copied_by_another_tool_works_there(pushed, store, tmp_path):
    moved = copy_run(store, tmp_path / "moved")
    assert runsync.verify(moved).resumable
    assert runsync.push(pushed, moved).outcome == "unchanged"
    add_history(pushed)
    assert runsync.push(pushed).snapshot == 2
    runsync.pull(moved, tmp_path / "copy")
    assert tree(tmp_path / "copy") == tree(pushed)


def test_dask_survives_a_killed_worker_and_uses_its_own_password(tmp_path, store):
    from distributed import LocalCluster

    secret = runsync.StoreOptions(password="only the workers know")
    for version in range(2):
        for name in "abcdef":
            if not version:
                small_run(tmp_path / "root" / name)
            (tmp_path / "root" / name / "big").write_bytes(random.randbytes(1_100_000))
        runsync.backup(tmp_path / "root", store, encrypt=True, store=secret)
    flip_bit(packs(store / "c")[0])
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        env={"RUNSYNC_PASSWORD": secret.password},
    ) as cluster:
        killed = []

        def kill_a_busy_worker(progress):
            if progress.done and not killed:
                busy = cli.wait_until(
                    lambda: [w for w in list(cluster.scheduler.workers.values()) if w.processing]
                )
                killed.append(cluster.workers[busy[0].name].pid)
                os.kill(killed[0], signal.SIGKILL)

        on_cluster = {"scheduler": cluster.scheduler_address}
        slow = runsync.StoreOptions(password="not this", limit_rate=5_000_000)
        scrubbed = runsync.scrub(store, store=slow, progress=kill_a_busy_worker, **on_cluster)
        pruned = runsync.prune(store, keep_last=1, **on_cluster)
    assert killed
    assert {run.name for run in scrubbed.runs if run.result.damaged_packs} == {"c"}
    assert [run.result.dropped for run in pruned.runs if run.name != "c"] == [[1]] * 5


def test_dask_does_not_wait_for_ever_when_all_workers_are_gone(pushed, store, monkeypatch):
    from distributed import LocalCluster

    from syncer.many import cluster as clusters

    monkeypatch.setattr(clusters, "_SECONDS_WITHOUT_WORKERS", 0.5)
    monkeypatch.setattr("distributed.Client.wait_for_workers", lambda *_, **__: None)
    with LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        (run,) = runsync.scrub(store, scheduler=cluster.scheduler_address).runs
    assert (run.exit_code, "all its workers" in run.error.message) == (4, True)


def test_the_last_sound_copy_of_a_damaged_session_stays(scratch_home, store):
    home = Home.make("pi", scratch_home)
    for notes in "12":
        (home.path / "notes").write_text(notes)
        runsync.push(home.path, store)
    edit_lines(home.older, lambda lines: [*lines[:2], b"garbled\n", *lines[3:]])
    never_sound = pi_session(home.path, home.project, "00000000-0000-4000-8000-000000000000")
    edit_lines(never_sound, lambda lines: lines[1:])
    os.utime(never_sound, (0, 0))
    for notes in "34":
        (home.path / "notes").write_text(notes)
        assert runsync.push(home.path).resumable
    runsync.prune(store, keep_last=1)
    assert [snapshot.number for snapshot in runsync.log(store).snapshots] == [4, 2]
