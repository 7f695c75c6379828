"""Pushes, pulls, prunes, scrubs and crashes, interleaved at single store calls."""

import os
import random
import shutil
import tempfile
import threading
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import runsync
from manifests.base.progress import Meter
from manifests.directory.run import Run, RunOptions
from runsync._api.arguments import open_remote as open_log
from syncer.maintain.prune import prune
from syncer.maintain.retention import Policy
from syncer.maintain.scrub import scrub
from syncer.pull.pull import PullRequest, pull
from syncer.push.plan import PushRequest
from syncer.push.push import push
from syncer.stores.base import CreateUnsupportedError
from tests.support.faults import Watched
from tests.support.runs import tree

ACTORS = st.integers(0, 2)
OPERATIONS = {
    "push": lambda run, log: push(run, log, PushRequest()),
    "forced push": lambda run, log: push(run, log, PushRequest(force=True)),
    "pull": lambda run, log: pull(run, log, PullRequest(force=True)),
    "prune": lambda run, log: prune(log, Policy(last=1), timedelta(0), dry_run=False),
    "scrub": lambda run, log: scrub(log, 100, 1, Meter(), dry_run=False),
}


class Crash(BaseException):
    pass


class Operation:
    """Runs on a thread, and makes each store call only when it is let."""

    def __init__(self, name, directory, url, exclusive):
        self.name, self.outcome, self._exclusive = name, None, exclusive
        self._turn = threading.Condition()
        self._waiting = self._allowed = self._made = 0
        self._crashed = False
        log = open_log(url, None)
        log.store._backend = Watched(log.store.backend, self._call)
        run = Run(directory, RunOptions(jobs=1), Meter())
        threading.Thread(target=self._run, args=(run, log), daemon=True).start()

    def _run(self, run, log):
        try:
            outcome = OPERATIONS[self.name](run, log)
        except BaseException as error:
            outcome = error
        with self._turn:
            self.outcome, self._crashed = outcome, True
            self._turn.notify_all()

    def _call(self, method, args, proceed):
        if method == "create" and not self._exclusive:
            raise CreateUnsupportedError
        with self._turn:
            self._waiting += 1
            self._turn.notify_all()
            self._turn.wait_for(lambda: self._crashed or self._allowed > self._made)
            self._waiting -= 1
            if self._crashed:
                raise Crash
            try:
                return proceed()
            finally:
                self._made += 1
                self._turn.notify_all()

    def step(self):
        with self._turn:
            assert self._turn.wait_for(lambda: self._waiting or self._crashed, 60)
            self._allowed += 1
            self._turn.notify_all()
            assert self._turn.wait_for(lambda: self._made == self._allowed or self._crashed, 60)

    def crash(self):
        with self._turn:
            self._crashed = True
            self._turn.notify_all()
            assert self._turn.wait_for(lambda: self.outcome is not None, 60)


class Histories(RuleBasedStateMachine):
    """Each version of the run names itself in a file, and the model remembers its tree."""

    def __init__(self, exclusive):
        super().__init__()
        self.exclusive, self.url = exclusive, f"memory://{os.urandom(6).hex()}"
        self.folder = Path(tempfile.mkdtemp()).resolve()
        self.versions, self.busy, self.checked = {}, {}, None
        self.edit(0)
        self.start(0, "push", 1000)

    def edit(self, actor):
        directory, version = self.folder / str(actor), str(len(self.versions))
        directory.mkdir(exist_ok=True)
        (directory / "version").write_text(version)
        (directory / random.choice("abc")).write_bytes(random.randbytes(3000))
        self.versions[version] = tree(directory, times=False)

    def assert_is_a_version(self, directory):
        assert tree(directory, times=False) == self.versions[(directory / "version").read_text()]

    @rule(actor=ACTORS, name=st.sampled_from(list(OPERATIONS)), calls=st.integers(0, 14))
    def start(self, actor, name, calls):
        if actor not in self.busy:
            if "push" in name:
                self.edit(actor)
            self.busy[actor] = Operation(name, self.folder / str(actor), self.url, self.exclusive)
        self.advance(actor, calls)

    @rule(actor=ACTORS, calls=st.sampled_from([1, 2, 3, 5, 1000]))
    def advance(self, actor, calls):
        for _ in range(calls if actor in self.busy else 0):
            self.busy[actor].step()
            self.every_resumable_snapshot_restores()
            if self.busy[actor].outcome is not None:
                return self.retire(actor)
        return None

    @rule(actor=ACTORS)
    def crash(self, actor):
        if actor in self.busy:
            self.busy[actor].crash()
            self.retire(actor)

    def retire(self, actor):
        operation = self.busy.pop(actor)
        if isinstance(operation.outcome, Crash | runsync.ConflictError):
            return
        if isinstance(operation.outcome, BaseException):
            raise operation.outcome
        assert operation.outcome.exit_code == 0
        if operation.name == "pull":
            self.assert_is_a_version(self.folder / str(actor))

    def every_resumable_snapshot_restores(self):
        store = open_log(self.url, None).store
        records, packs = store.objects("log"), {pack.name for pack in store.objects("packs")}
        # More packs alone can harm nothing.
        is_same = self.checked and self.checked[0] == records and self.checked[1] <= packs
        self.checked = records, packs
        if is_same or not records:
            return
        snapshots = runsync.log(self.url).snapshots
        assert snapshots
        for snapshot in snapshots:
            assert snapshot.verdict == "resumable"
            runsync.pull(self.url, self.folder / "restored", at=snapshot.id)
            self.assert_is_a_version(self.folder / "restored")
            shutil.rmtree(self.folder / "restored")

    def teardown(self):
        for actor in list(self.busy):
            self.advance(actor, 1000)
        shutil.rmtree(self.folder)


@pytest.mark.parametrize("exclusive", [True, False], ids=["create-only", "unconditional"])
def test_every_snapshot_listed_as_resumable_restores_exactly(in_process, monkeypatch, exclusive):
    # Tiny packs, so that pushes upload several and repack often.
    monkeypatch.setattr("syncer.repository.pack_writer.SMALLEST_FULL_PACK", 2000)
    monkeypatch.setattr("syncer.push.repack._MOST_TINY_PACKS", 3)
    examples = int(os.environ.get("RUNSYNC_TEST_HISTORIES", 12))
    run_state_machine_as_test(
        lambda: Histories(exclusive),
        settings=settings(max_examples=examples, stateful_step_count=30, phases=[Phase.generate]),
    )
