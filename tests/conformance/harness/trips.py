"""Export each session, import it into a home that is in use, resume it, and bring it back."""

from contextlib import contextmanager
from dataclasses import dataclass

import runsync
from tests.conformance.driver import AgentFailed
from tests.conformance.harness import tree
from tests.conformance.harness.recording import Outcome, difference, history_of
from tests.conformance.harness.verdicts import Said, ask
from tests.conformance.machine import Machine
from tests.conformance.model import Model
from tests.conformance.programs import PROBE


@dataclass(frozen=True)
class Leg:
    label: str
    name: str  # there, back, or bystander for the session that the used home already had.
    said: Said | None
    outcome: Outcome


def trip(recording):
    """A Leg for each real resume. The last session goes first: a fork before its base."""
    driver, old, new = recording.driver, recording.machine, Machine.second(recording.driver.name)
    labels = list(reversed(recording.sessions))
    recording.lay_out()
    new.wipe()
    driver.furnish(old, new, recording.run)
    exported = {label: _export(recording, label, old) for label in labels}
    with _out_of_reach(old):
        bystander, before = _use(recording, new)
        for label in labels:
            yield _arrive(recording, label, exported[label], new, "there")
        after = _resumed(recording, new, bystander, None, lambda found: found == before, before)
        yield Leg("bystander", "stayed", None, after)
        exported = {label: _export(recording, label, new) for label in labels}
    with _out_of_reach(new):
        for label in labels:
            yield _arrive(recording, label, exported[label], old, "back")


@contextmanager
def _out_of_reach(machine):
    """Or a path that was not rewritten would still lead to the history."""
    hidden = machine.root.rename(machine.root.with_name("hidden"))
    try:
        yield
    finally:
        hidden.rename(machine.root)


def _use(recording, machine):
    """Have the agent make a session. Returns its id, and the history that it resumes with."""
    driver = recording.driver
    with Model(driver.wires) as model:
        session = driver.start(machine, model, recording.run)
    used = tree.read(machine.root)
    history = history_of(driver, machine, recording.run, session)
    tree.write(used, machine.root)
    return session, history


def _file(recording, label):
    return recording.machine.root.with_name(f"{label}.runsync")


def _export(recording, label, machine):
    (file := _file(recording, label)).unlink(missing_ok=True)
    home = recording.driver.directory(machine, recording.run)
    return ask(machine, runsync.export, recording.sessions[label], file, source=home)


def _arrive(recording, label, exported, machine, name):
    said = exported
    if said.resumable:
        said = ask(machine, runsync.import_, _file(recording, label), project=machine.project)
    if not said.resumable:
        return Leg(label, name, said, Outcome("fails", "not run"))
    expected = recording.driver.after_import(machine, recording.about["histories"][label])

    def is_whole(history):
        if name == "there":
            return history == expected
        # It now has the turn that it took on the other machine, too.
        later = history[len(expected) :]
        return history[: len(expected)] == expected and any(PROBE in entry for entry in later)

    session = recording.sessions[label]
    outcome = _resumed(recording, machine, session, said.resume_command, is_whole, expected)
    return Leg(label, name, said, outcome)


def _resumed(recording, machine, session, command, is_whole, expected):
    try:
        history = history_of(recording.driver, machine, recording.run, session, command)
    except AgentFailed as failure:
        return Outcome.of_failure(failure, machine)
    return (
        Outcome("whole") if is_whole(history) else Outcome("forgets", difference(expected, history))
    )
