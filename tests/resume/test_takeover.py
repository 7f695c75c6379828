"""Jobs that overlap on one URL, as in a rolling restart."""

import itertools
import json
import random
import threading
from contextlib import suppress

import pytest

import runsync
from syncer.stores.base import CreateUnsupportedError
from tests.support import cli
from tests.support.faults import intercept

pytestmark = pytest.mark.usefixtures("in_process")


def begin(directory, store, **options):
    job = runsync.run(directory, store, every=None, jobs=1, **options)
    job.begin()
    return job


def work(job, text):
    job.directory.mkdir(exist_ok=True)
    (job.directory / "progress").write_text(text)


def notes(store, at=None):
    return runsync.cat(store, "progress", at=at).content.decode()


def refuse_create_only(method, _args, proceed):
    if method == "create":
        raise CreateUnsupportedError
    return proceed()


@pytest.mark.parametrize("create_only", [True, False])
@pytest.mark.parametrize("is_new", [True, False], ids=["empty store", "stored run"])
@pytest.mark.parametrize("order", sorted(set(itertools.permutations("aabb"))), ids="".join)
def test_the_later_starter_wins(tmp_path, store, monkeypatch, order, is_new, create_only):
    """A letter's first turn is that job's checkpoint, and its second is the job's end."""
    if not create_only:
        intercept(monkeypatch, refuse_create_only)
    jobs = {"a": begin(tmp_path / "a", store, keep_last=1)}
    if not is_new:
        work(jobs["a"], "the start")
        jobs["a"].checkpoint()
    jobs["b"] = begin(tmp_path / "b", store, cleanup=True)
    for turn, name in enumerate(order):
        is_last = name in order[:turn]
        work(jobs[name], f"{name} {'last' if is_last else 'first'}")
        jobs[name].finish(succeeded=True) if is_last else jobs[name].checkpoint()

    assert (jobs["a"].result.exit_code, jobs["b"].result.exit_code) == (3, 0)
    assert notes(store) == "b last"
    assert notes(store, jobs["a"].result.final.stored_as) == "a last"
    assert not list(store.glob("log/start-*"))


def test_log_shows_work_that_is_stored_aside_and_pull_fetches_it(pushed, store, tmp_path):
    old, new = begin(pushed, store), begin(tmp_path / "new", store)
    assert new.start.overtakes == runsync.log(store).snapshots[0].host
    work(old, "the predecessor's last step")
    assert old.finish(succeeded=False, agent_exit_code=143).exit_code == 3

    assert [(s.number, s.aside) for s in runsync.log(store).snapshots] == [
        (1, None),
        (2, "overtaken"),
    ]
    shown = cli.runsync("log", store).stdout
    assert "2 aside" in shown
    cli.runsync("pull", store, tmp_path / "aside", "--at", shown.split()[-1])
    assert (tmp_path / "aside/progress").read_text() == "the predecessor's last step"
    assert runsync.pull(store, tmp_path / "plain").snapshot == 1
    assert runsync.scrub(store).runs[0].result.snapshots == 2


def test_a_plain_push_overtakes_a_job_but_not_from_its_own_directory(pushed, store, tmp_path):
    job = begin(pushed, store)
    work(job, "pushed by hand")
    runsync.push(pushed)
    work(job, "still the owner")
    assert job.checkpoint().outcome == "pushed"
    runsync.pull(store, tmp_path / "other")
    (tmp_path / "other/progress").write_text("by hand elsewhere")
    runsync.push(tmp_path / "other")
    for step in ("one", "two"):
        work(job, step)
        assert notes(store, job.checkpoint().stored_as) == step
    assert (job.overtaken, job.stopped) == (True, True)
    result = job.finish(succeeded=True)
    assert (result.exit_code, result.pushed, result.aside) == (3, 1, 2)
    assert notes(store) == "by hand elsewhere"


@pytest.mark.parametrize("successor_saved", [True, False])
def test_an_overtaken_job_restarts_on_its_own_disk(pushed, store, tmp_path, successor_saved):
    old, new = begin(pushed, store), begin(tmp_path / "new", store)
    work(old, "old")
    old.finish(succeeded=False)
    if successor_saved:
        work(new, "new")
    new.finish(succeeded=False)
    assert begin(pushed, store).finish(succeeded=True).exit_code == 0
    assert (
        notes(store) == (pushed / "progress").read_text() == ("new" if successor_saved else "old")
    )


def test_a_start_that_is_refused_overtakes_nobody(pushed, store, tmp_path):
    job = begin(pushed, store)
    with pytest.raises(runsync.NotResumableError):
        begin(tmp_path / "new", store, expect={"target": "another"})
    work(job, "goes on")
    assert job.finish(succeeded=True).exit_code == 0


def test_nor_does_one_whose_program_is_missing(pushed, store, tmp_path):
    job = begin(pushed, store)
    refused = cli.runsync("run", tmp_path / "new", store, "--", "./agent", code=2)
    assert "./agent cannot be started: there is no such file" in refused.stderr
    work(job, "goes on")
    assert job.finish(succeeded=True).exit_code == 0


def test_a_checkpoint_during_the_successors_pull_is_not_left_behind(pushed, store, tmp_path):
    old = begin(pushed, store)

    def save_meanwhile(_progress):
        if not (pushed / "progress").exists():
            work(old, "just in time")
            assert old.checkpoint().saved

    assert begin(tmp_path / "new", store, progress=save_meanwhile).start.snapshot == 2
    assert (tmp_path / "new/progress").read_text() == "just in time"


def test_attaching_another_directory_takes_nothing_over(pushed, store, tmp_path):
    owner, stranger = begin(pushed, store), begin(tmp_path / "other", store, attach=True)
    work(stranger, "unrelated")
    assert stranger.finish(succeeded=True).exit_code == 3
    work(owner, "mine")
    assert owner.finish(succeeded=True).exit_code == 0


def test_prune_thins_each_line_of_work_and_drops_one_only_if_told(pushed, store, tmp_path):
    old, _ = begin(pushed, store), begin(tmp_path / "new", store)
    for step in "123":
        work(old, step)
        old.checkpoint()
    assert runsync.prune(store, keep_last=1).runs[0].result.kept == [4, 1]
    assert notes(store, 4) == "3"
    assert runsync.prune(store, keep_last=1, drop_aside=True).runs[0].result.kept == [1]
    # The job's only copy in the store is gone, so its end stores that again.
    assert notes(store, old.finish(succeeded=True).final.stored_as) == "3"


def test_prune_spares_a_first_checkpoint_that_a_later_job_replaced(store, tmp_path):
    old, new = begin(tmp_path / "old", store), begin(tmp_path / "new", store)
    for job in (old, new):
        work(job, job.directory.name)
        job.finish(succeeded=True)
    runsync.prune(store, keep_last=1)
    assert (notes(store, 1), notes(store)) == ("old", "new")


def test_a_job_owns_the_copy_of_a_run_that_had_more_records(pushed, store, tmp_path):
    for _ in range(3):
        work(job := begin(pushed, store), "here")
        job.finish(succeeded=False)
    runsync.copy(store, tmp_path / "copy")
    work(job := begin(tmp_path / "there", tmp_path / "copy"), "there")
    assert job.finish(succeeded=True).exit_code == 0


def test_only_the_records_of_work_aside_need_a_newer_reader(pushed, store, tmp_path):
    old, _ = begin(pushed, store), begin(tmp_path / "new", store)
    work(old, "aside")
    old.finish(succeeded=True)
    records = [json.loads(file.read_text()) for file in sorted(store.glob("log/*"), reverse=True)]
    assert [(each["body"]["kind"], each["requires"]) for each in records] == [
        ("snapshot", []),
        ("prune", []),
        ("prune", []),
        ("aside", ["aside"]),
        ("prune", []),
    ]


class Fleet:
    """Jobs start, work and stop at random, and one may cut in just before another's commit."""

    def __init__(self, folder, seed, create_only):
        self.folder, self.store, self.random = folder, folder / "store", random.Random(seed)
        self.create_only, self.names = create_only, map(str, itertools.count())
        self.jobs, self.busy, self.reported = [], [], {}
        self.owner = None  # the latest starter, until a plain push overtakes it
        self.overtaken = set()
        self.may_cut_in = threading.Semaphore(1)

    def on_store_call(self, method, args, proceed):
        if method == "create" and not self.create_only:
            raise CreateUnsupportedError
        is_commit = method in ("create", "write") and "/log/9" in args[0]
        if is_commit and self.random.random() < 0.3 and self.may_cut_in.acquire(blocking=False):
            self.random.choice([self.checkpoint, self.checkpoint, self.stop, self.prune])()
            self.may_cut_in.release()
        return proceed()

    def start(self):
        self.owner = None
        job = begin(self.folder / next(self.names), self.store)
        self.overtaken.update(self.jobs)
        self.jobs.append(job)
        self.owner = job

    def checkpoint(self, *, is_last=False):
        if not (idle := [job for job in self.jobs if job not in self.busy]):
            return
        self.busy.append(job := self.random.choice(idle))
        work(job, text := next(self.names))
        saved = job.finish(succeeded=True).final if is_last else job.checkpoint()
        self.busy.remove(job)
        assert saved.stored_as, saved.error
        self.reported[job] = text
        if job is self.owner:
            assert saved.outcome == "pushed"
            assert self.busy or notes(self.store) == text
        elif job in self.overtaken:
            assert saved.outcome == "stopped"
        if is_last:
            self.jobs.remove(job)

    def stop(self):
        self.checkpoint(is_last=True)

    def kill(self):
        if self.jobs:
            self.jobs.remove(self.random.choice(self.jobs))

    def push(self):
        (directory := self.folder / next(self.names)).mkdir()
        (directory / "progress").write_text(directory.name)
        self.owner = None
        runsync.push(directory, self.store, force=True, jobs=1)
        assert notes(self.store) == directory.name
        self.overtaken.update(self.jobs)

    def prune(self):
        with suppress(runsync.NotFoundError, runsync.ConflictError):
            runsync.prune(self.store, keep_within="1h", keep_last=1)


@pytest.mark.parametrize("create_only", [True, False])
@pytest.mark.parametrize("seed", range(2))
def test_no_job_ever_stops_saving(tmp_path, monkeypatch, seed, create_only):
    fleet = Fleet(tmp_path, seed, create_only)
    intercept(monkeypatch, fleet.on_store_call)
    steps = [fleet.start] * 3 + [fleet.checkpoint] * 5 + [fleet.stop, fleet.kill, fleet.push]
    for step in [fleet.start, *fleet.random.choices(steps, k=20), fleet.start, fleet.checkpoint]:
        step()
    fleet.may_cut_in.acquire()

    stored = {notes(fleet.store, each.id) for each in runsync.log(fleet.store).snapshots}
    assert stored >= set(fleet.reported.values())
    aside = {notes(fleet.store, s.id) for s in runsync.log(fleet.store).snapshots if s.aside}
    last_aside = aside.intersection(fleet.reported.values())
    runsync.prune(fleet.store, keep_last=1, grace=0)
    stored = {notes(fleet.store, each.id) for each in runsync.log(fleet.store).snapshots}
    assert stored >= last_aside
    assert runsync.scrub(fleet.store).exit_code == 0
