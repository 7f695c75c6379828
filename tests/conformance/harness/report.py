"""Scores as text: the list of mismatches, and the tables in the manual."""

import re

from docs import blocks
from tests.conformance.harness.recording import Recording
from tests.conformance.harness.score import FALSE_ALARM, TARGETS, TRACELESS, TRIP
from tests.support.tools import PROJECT

PAGE = PROJECT / "docs/agents.md"
_HEADINGS = (*TARGETS, TRACELESS, FALSE_ALARM)
_COLUMNS = (
    "Agent",
    "Version",
    "Sound sessions",
    "Damaged cases",
    "Of those, broken",
    "Broken without a trace",
    "Harmless but blocked",
    "Outcome",
)
_TRIP_COLUMNS = ("Agent", "Version", "Sessions", "Resumes", "Whole")


def summary(score):
    counts = ", ".join(f"{count} {kind}" for kind, count in score.counts.items() if count)
    return "\n".join([counts, *(f"{len(score.under(each)):6} {each}" for each in _HEADINGS)])


def listing(score, headings=_HEADINGS):
    lines = []
    for heading in headings:
        if remarks := sorted(score.under(heading), key=lambda remark: remark.case):
            lines.append(f"\n## {heading} ({len(remarks)})")
        for remark in remarks:
            lines += [remark.case, *(f"    {line}" for line in remark.lines)]
    return "\n".join(lines) + "\n"


def row(driver, score):
    counts = score.counts
    missed = [f"{len(score.under(each))} {each}" for each in TARGETS if score.under(each)]
    untried = [f"{counts['untried']} cases not tried"] if counts["untried"] else []
    cells = (
        f"`{driver.name}`",
        driver.version(),
        counts["sound"],
        counts["broken"] + counts["harmless"],
        counts["broken"],
        len(score.under(TRACELESS)),
        f"{len(score.under(FALSE_ALARM))} of {counts['harmless']}",
        "; ".join([*(missed or ["All targets met"]), *untried]),
    )
    return list(map(str, cells))


def write_damage(driver, score):
    _write_row("conformance", _COLUMNS, row(driver, score))


def write_trip(driver, score):
    if legs := score.counts["legs"]:
        sessions = sum(len(recording.sessions) for recording in Recording.cached(driver))
        cells = f"`{driver.name}`", driver.version(), sessions, legs, legs - len(score.under(TRIP))
        _write_row("trips", _TRIP_COLUMNS, list(map(str, cells)))


def _write_row(name, columns, cells):
    """Put this row in one of the manual's tables, and keep those of the other agents."""
    block = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", PAGE.read_text(), re.DOTALL)
    old = [line.strip("| ").split(" | ") for line in block[1].splitlines()[2:]]
    by_agent = {each[0]: each for each in [*old, cells]}
    blocks.fill(PAGE, name, blocks.table(columns, sorted(by_agent.values())))


def traceless_table(drivers):
    rows = [
        [f"`{driver.name}`", kind.what, kind.reason, "`verify`" if kind.needs_verify else "`check`"]
        for driver in drivers
        for kind in driver.traceless
    ]
    return blocks.table(
        ["Agent", "Loss", "Why it leaves no trace", "With a manifest, found by"], rows
    )
