"""Commands to be stopped at any point, and what must hold afterwards."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import runsync
from manifests.system.disk import remove_tree
from syncer.stores import store
from tests.support import cli
from tests.support.faults import Watched
from tests.support.runs import (
    add_history,
    crash_after,
    items,
    query,
    small_run,
    tree,
)

_CHANGES = {"chmod", "chown", "link", "mkdir", "remove", "rename", "rmdir", "symlink", "utime"}
_CRASHED = 77
_TEMPORARY_FILES = (
    "*.runsync-tmp",
    "runsync-scratch-*",
    ".runsync-pull-*",
    "staging",
    "journal.json",
)


def content(run):
    """What the agent would find: rows for the database, bytes for the rest."""
    found = {p: v for p, v in tree(run, times=False).items() if not p.startswith("session.db")}
    return found, (run / "session.db").exists() and items(run)


class Scenario:
    """`source` has pushed an old version to `url`, and holds a new one."""

    def __init__(self, folder, url, size=2000):
        self.folder, self.url, self.size = folder, str(url), size
        self.source, self.target = small_run(folder / "source"), folder / "target"
        self.change()
        self.old, self.new, self.worked = content(self.source), None, None
        self.prepare()

    def change(self):
        add_history(self.source)
        (self.source / "big").write_bytes(random.randbytes(self.size))

    def move_on(self):
        self.change()
        (self.source / "notes").rename(self.source / "moved")
        self.new = content(self.source)

    def stored(self):
        result = runsync.pull(self.url, self.folder / "restored")
        found = content(self.folder / "restored")
        remove_tree(self.folder / "restored")
        assert result.resumable
        return found

    def check_target(self, *versions):
        if "pull-unfinished" not in {found.code for found in runsync.check(self.target).findings}:
            assert content(self.target) in versions

    def recover(self):
        """Check that the same command finishes the job and cleans up after the crash."""
        self.check_interrupted()
        assert self.call().exit_code == 0
        self.check_finished()
        places = (self.folder, Path(tempfile.gettempdir()))
        assert [p for at in places for name in _TEMPORARY_FILES for p in at.rglob(name)] == []


class FirstPush(Scenario):
    def prepare(self):
        self.new = self.old

    def arguments(self):
        return ["push", self.source, self.url]

    def call(self):
        return runsync.push(self.source, self.url)

    def check_interrupted(self):
        assert content(self.source) == self.new
        with suppress(runsync.NotFoundError):
            assert self.stored() == self.new

    def check_finished(self):
        assert self.stored() == self.new
        assert runsync.status(self.source).state == "up-to-date"


class Push(FirstPush):
    def prepare(self):
        runsync.push(self.source, self.url)
        crash_after(self.source / "session.db", "INSERT INTO items (body) VALUES (1)")
        (self.source / "big").write_bytes(random.randbytes(self.size))
        self.new = content(self.source)

    def check_interrupted(self):
        assert content(self.source) == self.new
        assert self.stored() in (self.old, self.new)


class FreshPull(Scenario):
    def prepare(self):
        runsync.push(self.source, self.url)
        self.new = self.old

    def arguments(self):
        return ["pull", self.url, self.target]

    def call(self):
        return runsync.pull(self.url, self.target)

    def check_interrupted(self):
        assert not self.target.exists() or content(self.target) == self.new

    def check_finished(self):
        assert content(self.target) == self.new
        assert runsync.verify(self.target).findings == []


class Pull(FreshPull):
    """A pull onto an older copy whose database has a WAL."""

    def prepare(self):
        runsync.push(self.source, self.url)
        runsync.pull(self.url, self.target)
        crash_after(self.target / "session.db", "INSERT INTO items (body) VALUES (1)")
        self.leave_target()
        self.old = content(self.target)
        self.move_on()
        runsync.push(self.source, force=True)

    def leave_target(self):
        runsync.push(self.target)

    def check_interrupted(self):
        self.check_target(self.old, self.new)


class PatchingPull(Pull):
    """A pull that commits the changed pages to the older database, in place."""

    def prepare(self):
        add_history(self.source, rows=17, size=self.size // 2)
        runsync.push(self.source, self.url)
        runsync.pull(self.url, self.target)
        self.old = content(self.target)
        self.move_on()
        runsync.push(self.source)

    def check_interrupted(self):
        super().check_interrupted()
        # An agent does not ask whether the pull was finished.
        assert query(self.target / "session.db", "PRAGMA integrity_check") == [("ok",)]
        assert items(self.target) in (self.old[1], self.new[1])


class ForcedPull(Pull):
    """A forced pull over a commit that exists only in the local WAL."""

    def leave_target(self):
        pass

    def arguments(self):
        return [*super().arguments(), "--force"]

    def call(self):
        return runsync.pull(self.url, self.target, force=True)

    def check_finished(self):
        super().check_finished()
        (kept,) = self.target.glob(".runsync/replaced/*/session.db")
        assert items(kept.parent) == self.old[1]


class Prune(Scenario):
    def prepare(self):
        for _ in range(2):
            runsync.push(self.source, self.url)
            (self.source / "events.jsonl").write_text(f"{random.random()}\n")
            (self.source / "notes/plan.md").write_text(f"{random.random()}\n")
            self.change()
        runsync.push(self.source)
        self.new = content(self.source)

    def arguments(self):
        return ["prune", self.url, "--keep-last", "1"]

    def call(self):
        return runsync.prune(self.url, keep_last=1)

    def check_interrupted(self):
        assert self.stored() == self.new
        assert runsync.scrub(self.url).runs[0].result.findings == []

    def check_finished(self):
        self.check_interrupted()
        removal, scrub = runsync.rm(self.url, dry_run=True), runsync.scrub(self.url).runs[0].result
        assert (scrub.snapshots, scrub.packs) == (1, removal.packs)


class Run(Scenario):
    """Pulls onto an older copy, works, pushes and prunes."""

    def prepare(self):
        runsync.push(self.source, self.url)
        runsync.pull(self.url, self.target)
        self.move_on()
        runsync.push(self.source)
        self.new = content(self.source)
        (self.source / "done").touch()
        self.worked = content(self.source)

    def arguments(self):
        agent = ["touch", self.target / "done"]
        return ["run", self.target, self.url, "--keep-last", "1", "--", *agent]

    def call(self):
        with runsync.run(self.target, self.url, every=None, keep_last=1) as job:
            (self.target / "done").touch()
        return job.result

    def check_interrupted(self):
        assert self.stored() in (self.new, self.worked)
        self.check_target(self.old, self.new, self.worked)

    def check_finished(self):
        assert self.stored() == content(self.target) == self.worked


class FirstCopy(Scenario):
    """The source's first snapshot is pruned, so the copy's log begins with a gap."""

    options, store_options = {}, None
    # A copy keeps no local state, so to die before one of these is to die before the next write.
    calls_passed_over = ("read", "read_back", "objects", "children", "stat")

    def prepare(self):
        self.origin = self.folder / "origin"
        self.push_to_origin(4)
        runsync.prune(self.origin, keep_last=3)

    def push_to_origin(self, versions):
        for _ in range(versions):
            self.change()
            runsync.push(self.source, self.origin)

    def arguments(self):
        return ["copy", self.origin, self.url]

    def call(self):
        return runsync.copy(self.origin, self.url, **self.options)

    def check_interrupted(self):
        with suppress(runsync.NotFoundError):
            (scrub,) = runsync.scrub(self.url, dry_run=True, store=self.store_options).runs
            assert scrub.result.findings == []

    def check_finished(self):
        self.check_interrupted()
        copied = runsync.log(self.url, store=self.store_options).snapshots
        assert [s.id for s in copied] == [s.id for s in runsync.log(self.origin).snapshots]


class RekeyedCopy(FirstCopy):
    """A later copy under a new key, to a destination whose own prune has used up a number."""

    store_options = runsync.StoreOptions(password="a new one")

    def prepare(self):
        self.origin = self.folder / "origin"
        self.options = {"new_password_file": self.folder / "pw"}
        (self.folder / "pw").write_text(self.store_options.password)
        self.push_to_origin(2)
        self.call()
        runsync.prune(self.url, keep_last=1, store=self.store_options)
        self.push_to_origin(3)
        runsync.prune(self.origin, keep_last=4)

    def arguments(self):
        return [*super().arguments(), "--new-password-file", self.folder / "pw"]


SCENARIOS = [FirstPush, Push, FreshPull, Pull, PatchingPull, ForcedPull, Prune, Run]
SCENARIOS += [FirstCopy, RekeyedCopy]


def crashes_at(point, scenario, only_below=None):
    """Run it in a child that dies before its `point`th store call or change to a file.

    With `only_below`, only the changes in that folder count, and the opening of a database there.
    """
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, _CRASHED)
        return code == _CRASHED
    steps, code = count(), 1

    def step():
        if next(steps) >= point:
            os._exit(_CRASHED)

    def before_call(method, _, proceed):
        if method not in getattr(scenario, "calls_passed_over", ()):
            step()
        return proceed()

    def audit(event, arguments):
        writes = event == "open" and (arguments[2] or 0) & (os.O_WRONLY | os.O_RDWR)
        changes = writes or event.removeprefix("os.") in _CHANGES
        if only_below is None:
            if changes:
                step()
        elif (changes or event == "sqlite3.connect") and str(only_below) in repr(arguments[:2]):
            step()

    try:
        open_backend, pwrite = store.open_backend, os.pwrite
        if only_below is None:
            store.open_backend = lambda *at: Watched(open_backend(*at), before_call)
            os.pwrite = lambda *arguments: step() or pwrite(*arguments)
        sys.dont_write_bytecode = True
        sys.addaudithook(audit)
        code = scenario.call().exit_code
    finally:
        os._exit(code)


def kill_after(scenario, seconds):
    """SIGKILL the real command and its children. Returns False if it had finished by then."""
    command = cli.command_line(*scenario.arguments())
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(command, start_new_session=True, **quiet) as process:
        with suppress(subprocess.TimeoutExpired):
            assert process.wait(seconds) == 0
            return False
        os.killpg(process.pid, signal.SIGKILL)
    return True


def random_kills(folder, new_url, kinds, size):
    """Kill each kind of scenario at a random instant, and yield it once it has recovered."""
    durations = {}
    for number, kind in enumerate(kinds):
        killed = False
        while not killed:
            scenario = kind(folder / str(number), new_url(), size)
            started = time.monotonic()
            # The first part of any command is Python starting up.
            instant = durations[kind] * random.uniform(0.4, 1) if kind in durations else None
            if killed := kill_after(scenario, instant):
                scenario.recover()
                yield scenario
            else:
                durations[kind] = time.monotonic() - started
            remove_tree(scenario.folder)
