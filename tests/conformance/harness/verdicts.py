"""What runsync says of each copy of a recorded run. No real agent is needed."""

import os
from dataclasses import dataclass
from unittest import mock

import runsync
from tests.conformance.damage import SOUND, Damage
from tests.conformance.harness import tree
from tests.conformance.harness.recording import Outcome


@dataclass(frozen=True)
class Said:
    verdict: str  # One of runsync's, or `error`.
    agent: str | None
    findings: tuple[str, ...]
    resume_command: str | None = None

    @property
    def resumable(self):
        return self.verdict == "resumable"

    def __str__(self):
        return f"{self.verdict} as {self.agent} [{'; '.join(self.findings)}]"


@dataclass(frozen=True)
class Case:
    damage: Damage
    label: str
    outcome: Outcome
    bare: Said  # `check` with no manifest
    checked: Said  # `check` with a manifest from before the damage
    verified: Said | None  # `verify`. Not asked after harmless damage, which it rightly reports.


def ask(machine, function, *arguments, **options):
    """Call runsync as the machine's user."""
    with (
        mock.patch.dict(os.environ, machine.environment(), clear=True),
        mock.patch("tempfile.tempdir", None),  # Or this machine's TMPDIR would be remembered.
    ):
        try:
            result = function(*arguments, **options)
        except runsync.RunsyncError as error:
            return Said("error", None, (error.message, *_described(error.findings)))
    command = getattr(result, "resume_command", None)
    return Said(result.verdict, result.agent, _described(result.findings), command)


def _described(findings):
    return tuple(
        each.code if each.severity == "warns" else f"{each.code.upper()}: {each.message}"
        for each in findings
    )


def manifest_files(recording):
    """What `runsync manifest` adds to the machine that holds the sound run."""
    recording.lay_out()
    ask(recording.machine, runsync.manifest, recording.directory)
    now = tree.read(recording.machine.root)
    return {path: entry for path, entry in now.items() if path not in recording.trees[-1]}


def judge(recording):
    """A Case for each session of the sound run, and for each damaged one that was resumed."""
    machine, directory, sessions = recording.machine, recording.directory, recording.sessions
    outcomes = recording.outcomes() | {(SOUND.id, label): Outcome("whole") for label in sessions}
    manifest = manifest_files(recording)

    def said(function, label):
        return ask(machine, function, directory, session=sessions[label])

    for damage in (SOUND, *recording.damages):
        tried = {label: found for label in sessions if (found := outcomes.get((damage.id, label)))}
        if not tried:
            continue
        recording.lay_out(damage)
        bare = {label: said(runsync.check, label) for label in tried}
        tree.add(manifest, machine.root)
        for label, outcome in tried.items():
            checked = said(runsync.check, label)
            verified = said(runsync.verify, label) if damage is SOUND or not outcome.whole else None
            yield Case(damage, label, outcome, bare[label], checked, verified)
