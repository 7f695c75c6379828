"""Push a sound run, and pull it under another home and project path."""

import shutil
from dataclasses import dataclass

import runsync
from tests.conformance.harness import tree
from tests.conformance.harness.recording import Outcome
from tests.conformance.harness.verdicts import Said, ask
from tests.conformance.machine import Machine


@dataclass(frozen=True)
class Move:
    label: str
    pulled: Said
    outcome: Outcome | None  # None if the agent was not run.


def move(recording, labels, *, resume):
    """A Move for each of these sessions, each from a pull of its own."""
    driver, old = recording.driver, recording.machine
    new, store = Machine.second(driver.name), old.root.with_name("store")
    shutil.rmtree(store, ignore_errors=True)
    recording.lay_out()
    ask(old, runsync.push, recording.directory, store)
    new.wipe()
    driver.furnish(old, new, recording.run)
    furnished = tree.read(new.root)
    shutil.rmtree(old.root)  # Or a path that was not adapted would still lead to the history.
    for label in labels:
        tree.write(furnished, new.root)
        pulled = ask(
            new,
            runsync.pull,
            store,
            driver.directory(new, recording.run),
            session=recording.sessions[label],
            path_map={old.project: new.project},
        )
        outcome = recording.resume(label, new, pulled.resume_command) if resume else None
        yield Move(label, pulled, outcome)
