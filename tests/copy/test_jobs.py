"""A copy knows what the source knows of its jobs."""

import pytest

import runsync
from tests.support.copies import NEW, new_password, only


def begin(directory, store):
    job = runsync.run(directory, store, every=None, jobs=1)
    job.begin()
    return job


def work(job, text):
    job.directory.mkdir(exist_ok=True)
    (job.directory / "progress").write_text(text)
    job.checkpoint()


def seen(url, store=None):
    (run,) = runsync.ls(url, store=store).runs
    snapshots = runsync.log(url, store=store).snapshots
    return run.result.state, [(s.number, s.id, s.aside) for s in snapshots]


@pytest.mark.parametrize("rekeyed", [False, True])
def test_work_stored_aside_and_the_jobs_state_are_copied(tmp_path, store, dest, rekeyed):
    key, file = (NEW, new_password(tmp_path)) if rekeyed else (None, None)

    def follow():
        result = only(runsync.copy(store, dest, new_password_file=file))
        (state, snapshots), (wanted, originals) = seen(dest, key), seen(store)
        assert (state, snapshots) == (wanted, [s for s in originals if s[0] not in pruned])
        assert only(runsync.copy(store, dest, new_password_file=file)).outcome == "unchanged"
        return result.outcome, state

    old, pruned = begin(tmp_path / "old", store), []
    work(old, "one")
    work(old, "two")
    assert follow() == ("copied", "running")
    pruned += only(runsync.prune(dest, keep_last=1, store=key)).dropped
    new = begin(tmp_path / "new", store)
    work(old, "overtaken")
    follow()
    assert runsync.cat(dest, "progress", at=3, store=key).content == b"overtaken"
    assert runsync.cat(dest, "progress", store=key).content == b"two"
    old.finish(succeeded=True)
    work(new, "three")
    follow()
    new.finish(succeeded=True)
    assert follow() == ("copied", "finished")

    with runsync.run(tmp_path / "next", dest, every=None, store=key) as job:
        work(job, "on the copy")
    assert job.result.exit_code == 0
    assert only(runsync.copy(store, dest, new_password_file=file)).outcome == "ahead"


def test_a_first_copy_may_begin_and_end_with_work_stored_aside(tmp_path, store, dest):
    old = begin(tmp_path / "old", store)
    work(old, "one")
    new = begin(tmp_path / "new", store)
    work(old, "early")
    work(new, "two")
    work(old, "late")
    runsync.prune(store, keep_last=1)
    runsync.copy(store, dest)
    assert seen(dest) == seen(store)
    assert only(runsync.scrub(dest)).findings == []
    for job in (old, new):
        job.finish(succeeded=True)
