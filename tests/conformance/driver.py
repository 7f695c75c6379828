"""What the harness needs from each agent. A module in `drivers/` lists its own in `DRIVERS`."""

import importlib
import pkgutil
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tests.conformance.machine import CACHE


class AgentFailed(Exception):
    """The agent refused to resume, crashed, or never asked the model anything."""


@dataclass(frozen=True)
class Traceless:
    """A kind of loss after which the files are ones that the agent could have written itself.

    It never excuses an agent that fails, since what the agent notices, runsync can notice too.
    """

    what: str
    reason: str
    kinds: tuple[str, ...]
    path: str  # A glob, matched from the machine's root; `*` crosses folders.
    when: Callable = lambda damage, session: True  # `session` is a label from `Driver.make`.
    # The files could also be the agent's later work, so only `verify` can tell, by the bytes.
    needs_verify: bool = False

    def covers(self, damage, session):
        return (
            damage.kind in self.kinds
            and fnmatchcase(damage.path, self.path)
            and self.when(damage, session)
        )


class Driver:
    name: str  # As in `make conformance AGENTS=name`.
    agent: str  # What runsync calls it.
    wires: tuple  # The modules of `wires/` that its mock model speaks.
    runs = ("main",)
    traceless: tuple[Traceless, ...] = ()
    # Globs, each for many files of one kind, such as git objects. A seeded sample is damaged.
    alike: tuple[str, ...] = ()
    # Tables that hold a transcript. Their rows are dropped one by one, like a file's lines.
    transcript_tables: tuple[str, ...] = ()
    # Runs that runsync cannot read, such as encrypted ones. Their verdict may be `unchecked`.
    unreadable_runs: tuple[str, ...] = ()

    @property
    def prefix(self):
        return CACHE / self.name

    def install(self):
        """Put the newest release in `self.prefix`. Nothing else may use the network."""
        raise NotImplementedError

    def version(self):
        """The installed version, read without running the agent."""
        raise NotImplementedError

    def directory(self, machine, run):
        """The folder that a user gives to runsync."""
        raise NotImplementedError

    def damageable(self, machine, run):
        """The folders whose files are damaged; more than one if the run has attached roots."""
        return [self.directory(machine, run)]

    def make(self, machine, model, run, keep_older):
        """Have the agent write a sound run, and return its sessions as {label: id}.

        An id is given to `--session`, unless it is None. Call `keep_older()` part of the way
        through: the files of that moment are later put beside the newer ones.
        """
        raise NotImplementedError

    def start(self, machine, model, run):
        """Have the agent write one more session, and return its id. For `harness/trips.py`."""
        raise NotImplementedError

    def resume(self, machine, model, run, session, command=None):
        """Resume the session with that id, and return its history as a list of strings.

        That is usually `model.history()`, without what varies between two resumes of the same
        files. The harness replaces the machine's paths. After a pull, `command` is the text that
        runsync printed, if any: run that, or its non-interactive form. Raises AgentFailed.
        """
        raise NotImplementedError

    def after_import(self, machine, history):
        """The history that is expected once an import has rewritten its paths for `machine`."""
        return history

    def sessions_to_try(self, damage, sessions):
        """The labels worth resuming after this damage. The others are not tried or counted."""
        return list(sessions)

    def furnish(self, old, new, run):
        """Give the new machine what its user brings without runsync, before the pull."""
        if self.directory(old, run) != old.project:
            inside = self.directory(old, run)
            shutil.copytree(
                old.project,
                new.project,
                symlinks=True,
                dirs_exist_ok=True,
                ignore=lambda folder, names: [n for n in names if f"{folder}/{n}" == str(inside)],
            )

    def close(self):
        """End any process that was kept between resumes."""


def all_drivers():
    package = importlib.import_module("tests.conformance.drivers")
    modules = (
        importlib.import_module(f"{package.__name__}.{module.name}")
        for module in pkgutil.iter_modules(package.__path__)
    )
    return {driver.name: driver for module in modules for driver in getattr(module, "DRIVERS", ())}
