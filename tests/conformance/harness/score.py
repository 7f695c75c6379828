"""The four targets, from what runsync said and what the agent did."""

from collections import Counter
from dataclasses import dataclass, field

from tests.conformance.damage import SOUND

MOVE = "not whole after a move"
TRIP = "not whole after an export and import"
WITH_MANIFEST = "resumable but broken, with a manifest"
BARE = "resumable but broken, with no manifest"
SOUND_BLOCKED = "sound but blocked"
TARGETS = (MOVE, TRIP, WITH_MANIFEST, BARE, SOUND_BLOCKED)
TRACELESS = "lost without a trace"
FALSE_ALARM = "harmless damage, blocked"


@dataclass(frozen=True)
class Remark:
    heading: str  # One of the above.
    case: str  # As `show --case` takes it.
    lines: tuple[str, ...]


@dataclass
class Score:
    # sound, moved, legs, broken, harmless and untried
    counts: Counter = field(default_factory=Counter)
    remarks: list[Remark] = field(default_factory=list)

    def under(self, *headings):
        return [remark for remark in self.remarks if remark.heading in headings]

    @property
    def misses(self):
        return self.under(*TARGETS)

    def add_case(self, recording, case):
        if case.damage is SOUND:
            kind, headings = "sound", _of_sound(recording, case)
        elif case.outcome.whole:
            blocked = {case.bare.verdict, case.checked.verdict} & {"not-resumable", "error"}
            kind, headings = "harmless", [FALSE_ALARM] if blocked else []
        else:
            kind, headings = "broken", _of_broken(recording.driver, case)
        self.counts[kind] += 1
        lines = (
            f"agent: {case.outcome.state} {case.outcome.note}",
            *([f"dropped: {case.damage.lost[:200]}"] if case.damage.lost else []),
            f"check, no manifest: {case.bare}",
            f"check, manifest: {case.checked}",
            *([f"verify: {case.verified}"] if case.verified else []),
        )
        name = f"{recording.run}/{case.label}/{case.damage.id}"
        self.remarks += [Remark(heading, name, lines) for heading in headings]

    def add_move(self, recording, move):
        self.counts["moved"] += 1
        if _passes(recording, move.pulled) and (move.outcome is None or move.outcome.whole):
            return
        lines = (
            f"agent: {f'{move.outcome.state} {move.outcome.note}' if move.outcome else 'not run'}",
            f"pull: {move.pulled}",
            f"command: {move.pulled.resume_command}",
        )
        self.remarks.append(Remark(MOVE, f"{recording.run}/{move.label}/moved", lines))

    def add_leg(self, recording, leg):
        self.counts["legs"] += 1
        if leg.outcome.whole:
            return
        lines = [f"agent: {leg.outcome.state} {leg.outcome.note}"]
        if leg.said:
            lines += [f"export and import: {leg.said}", f"command: {leg.said.resume_command}"]
        self.remarks.append(Remark(TRIP, f"{recording.run}/{leg.label}/{leg.name}", tuple(lines)))


def _passes(recording, said):
    driver = recording.driver
    unreadable = said.verdict == "unchecked" and recording.run in driver.unreadable_runs
    return (said.resumable or unreadable) and said.agent == driver.agent


def _of_sound(recording, case):
    answers = (case.bare, case.checked, case.verified)
    return [] if all(_passes(recording, said) for said in answers) else [SOUND_BLOCKED]


def _of_broken(driver, case):
    excuses = [
        kind
        for kind in driver.traceless
        if case.outcome.state == "forgets" and kind.covers(case.damage, case.label)
    ]
    check_can_tell = not any(kind.needs_verify for kind in excuses)
    headings = []
    if case.verified.resumable or (case.checked.resumable and check_can_tell):
        headings.append(WITH_MANIFEST)
    if case.bare.resumable:
        headings.append(TRACELESS if excuses else BARE)
    return headings
