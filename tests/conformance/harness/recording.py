"""A sound run, and what the real agent did with each damaged copy. None of it needs runsync."""

import difflib
import json
import shutil
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tests.conformance import damage as damaging
from tests.conformance.driver import CACHE, AgentFailed, Driver
from tests.conformance.harness import tree
from tests.conformance.machine import Machine
from tests.conformance.model import Model

RESULTS = CACHE / "results"


@dataclass(frozen=True)
class Outcome:
    state: str  # whole, forgets or fails
    note: str = ""

    @classmethod
    def of_failure(cls, failure, machine):
        return cls("fails", machine.without_paths(" ".join(str(failure).split()))[-300:])

    @property
    def whole(self):
        return self.state == "whole"


@dataclass(frozen=True)
class Recording:
    driver: Driver
    run: str
    folder: Path

    @classmethod
    def cached(cls, driver):
        folder = RESULTS / driver.name / driver.version()
        return [cls(driver, run, folder / run) for run in driver.runs]

    @property
    def exists(self):
        return (self.folder / "run.json").exists()

    @cached_property
    def about(self):
        """The `version`, the `sessions` as {label: id}, and their `histories` by label."""
        return json.loads((self.folder / "run.json").read_text())

    @property
    def sessions(self):
        return self.about["sessions"]

    @cached_property
    def trees(self):
        """The older states of the machine, and last the sound run."""
        return tree.load(self.folder / "files.tar.xz")

    @property
    def machine(self):
        return Machine.first(self.driver.name)

    @property
    def directory(self):
        return self.driver.directory(self.machine, self.run)

    @cached_property
    def damages(self):
        folders = self.driver.damageable(self.machine, self.run)
        return damaging.generate(
            self.trees[-1],
            self.trees[:-1],
            [folder.relative_to(self.machine.root) for folder in folders],
            alike=self.driver.alike,
            transcript_tables=self.driver.transcript_tables,
        )

    def cases(self):
        """Each damage, with the labels of the sessions to resume after it."""
        return [(each, self.driver.sessions_to_try(each, self.sessions)) for each in self.damages]

    def untried(self):
        known = self.outcomes()
        pairs = ((damage, label) for damage, labels in self.cases() for label in labels)
        return [(damage, label) for damage, label in pairs if (damage.id, label) not in known]

    def lay_out(self, damage=damaging.SOUND):
        tree.write(damage.applied_to(self.trees[-1]), self.machine.root)

    def outcomes(self):
        """{(damage id, session label): Outcome}, for the cases tried so far."""
        file = self.folder / "outcomes.jsonl"
        lines = file.read_text().splitlines() if file.exists() else []
        return {(id, label): Outcome(*rest) for id, label, *rest in map(json.loads, lines)}

    def add(self, damage, label, outcome):
        with (self.folder / "outcomes.jsonl").open("a") as file:
            file.write(json.dumps([damage.id, label, outcome.state, outcome.note]) + "\n")

    def resume(self, label, machine=None, command=None):
        """Really resume what is on the machine now, and compare with the sound run."""
        machine, session = machine or self.machine, self.sessions[label]
        try:
            history = history_of(self.driver, machine, self.run, session, command)
        except AgentFailed as failure:
            return Outcome.of_failure(failure, machine)
        expected = self.about["histories"][label]
        if history == expected:
            return Outcome("whole")
        return Outcome("forgets", difference(expected, history))


def history_of(driver, machine, run, session, command=None):
    with Model(driver.wires) as model:
        try:
            history = driver.resume(machine, model, run, session, command)
        finally:
            if model.rejected:
                raise AgentFailed(f"the model refused the request: {model.rejected[0]}")
    # A moved history still speaks of the other machine's paths.
    first, second = Machine.first(driver.name), Machine.second(driver.name)
    return [first.without_paths(second.without_paths(entry)) for entry in history]


def difference(expected, history):
    lines = list(difflib.unified_diff(expected, history, n=0, lineterm=""))[2:]
    changed = [ascii(line[:110]) for line in lines if not line.startswith("@@")]
    return f"{len(history)} entries for {len(expected)}: {' '.join(changed[:4])}"


def make(recording):
    """Have the agent write the sound run. The outcomes of any earlier one are discarded."""
    driver, machine, trees = recording.driver, recording.machine, []
    machine.wipe()
    with Model(driver.wires) as model:
        sessions = driver.make(
            machine, model, recording.run, lambda: trees.append(tree.read(machine.root))
        )
    if model.rejected:
        raise AgentFailed(f"the model refused the sound run: {model.rejected[0]}")
    trees.append(tree.read(machine.root))

    def sound_history(session):
        tree.write(trees[-1], machine.root)
        return history_of(driver, machine, recording.run, session)

    histories = {label: sound_history(session) for label, session in sessions.items()}
    for label, session in sessions.items():
        if (again := sound_history(session)) != histories[label]:
            changed = difference(histories[label], again)
            raise AgentFailed(f"two resumes of the sound session {label} differ: {changed}")
    shutil.rmtree(recording.folder, ignore_errors=True)
    recording.folder.mkdir(parents=True)
    tree.save(trees, recording.folder / "files.tar.xz")
    about = {"version": driver.version(), "sessions": sessions, "histories": histories}
    (recording.folder / "run.json").write_text(json.dumps(about, indent=1) + "\n")


def try_cases(recording, deadline):
    """Resume each case that has no outcome yet, and return how many are left at the deadline."""
    waiting = recording.untried()
    print(f"{recording.driver.name} {recording.run}: {len(waiting)} cases to try", flush=True)
    for done, (damage, label) in enumerate(waiting):
        if time.monotonic() > deadline:
            return len(waiting) - done
        recording.lay_out(damage)
        recording.add(damage, label, recording.resume(label))
    return 0
