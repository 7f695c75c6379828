"""Compare runsync's verdicts with what the real agents do. Linux only."""

import argparse
import math
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from manifests.agents import table
from tests.conformance import machine
from tests.conformance.damage import SOUND
from tests.conformance.driver import all_drivers
from tests.conformance.harness import moves, replay, report, tree, trips, verdicts
from tests.conformance.harness import recording as recordings
from tests.conformance.harness.recording import RESULTS, Recording
from tests.conformance.harness.score import Score


def run(drivers, options):
    """install, record, and judge --moves --write. One agent's trouble does not stop the others."""
    steps = (["install"], ["record"], ["judge", "--moves", "--write"])
    missed = [
        driver.name
        for driver in drivers
        if any(subprocess.call(_command(step, driver.name, *flags)) for step, *flags in steps)
    ]
    return f"Not conformant: {', '.join(missed)}" if missed else 0


def install(drivers, options):
    """Install the newest releases in .tools/conformance."""
    for driver in drivers:
        driver.install()
        print(driver.name, driver.version(), flush=True)


def record(drivers, options):
    """Make the sound runs and really resume each damaged copy. Goes on where it last stopped."""
    for driver in drivers:
        with closing(driver):
            for recording in Recording.cached(driver):
                if options.again or not recording.exists:
                    recordings.make(recording)
                started = time.monotonic()
                left = recordings.try_cases(recording, started + options.minutes * 60)
                print(f"  {time.monotonic() - started:.0f} s, {left} left", flush=True)


def judge(drivers, options):
    """Score runsync's verdicts against what was recorded, and list each mismatch in a file."""
    failed = False
    for driver in drivers:
        with closing(driver):
            score = _score(driver, resume_moves=options.moves)
        file = options.lists / f"mismatches-{driver.name}.txt"
        text = f"{driver.name} {driver.version()}: {report.summary(score)}"
        file.write_text(f"{text}\n{report.listing(score)}")
        print(f"{text}\n       listed in {machine.as_seen_outside(file)}", flush=True)
        if options.write:
            report.write_damage(driver, score)
            report.write_trip(driver, score)
        failed |= bool(score.misses or score.counts["untried"])
    return int(failed)


def _score(driver, *, resume_moves):
    score = Score()
    for recording in _recorded(driver):
        for case in verdicts.judge(recording):
            score.add_case(recording, case)
        for move in moves.move(recording, recording.sessions, resume=resume_moves):
            score.add_move(recording, move)
        score.counts["untried"] += len(recording.untried())
    if resume_moves:
        _add_trips(driver, score)
    return score


def _add_trips(driver, score):
    for recording in _recorded(driver) if table.moves_sessions(driver.agent) else ():
        for leg in trips.trip(recording):
            score.add_leg(recording, leg)


def trip(drivers, options):
    """Only the export and import of single sessions, which `judge --moves` includes."""
    failed = False
    for driver in drivers:
        with closing(driver):
            _add_trips(driver, score := Score())
        counts = f"{score.counts['legs']} resumes, {len(score.misses)} not whole"
        print(f"{driver.name} {driver.version()}: {counts}{report.listing(score)}", flush=True)
        if options.write:
            report.write_trip(driver, score)
        failed |= bool(score.misses)
    return int(failed)


def show(drivers, options):
    """Lay out one --case, named as in the list of mismatches, to look at it by hand."""
    driver, *others = drivers
    cases = {
        f"{recording.run}/{label}/{damage.id if damage else 'moved'}": (recording, label, damage)
        for recording in _recorded(driver)
        for label in recording.sessions
        for damage in (None, SOUND, *recording.damages)
    }
    if others or options.case not in cases:
        sys.exit("Name one agent, and a case from the list that `judge` wrote for it.")
    recording, label, damage = cases[options.case]
    place = recording.machine if damage else machine.Machine.second(driver.name)
    with replay.scratch_of(driver):
        if damage:
            manifest = verdicts.manifest_files(recording) if options.manifest else {}
            recording.lay_out(damage)
            tree.add(manifest, place.root)
        else:
            print(next(moves.move(recording, [label], resume=False)).pulled)
    session = recording.sessions[label]
    command = f"runsync check {driver.directory(place, recording.run)}"
    print(f"HOME={place.home} TMPDIR={place.tmp} {command}", f"--session {session}" * bool(session))


def keep(drivers, options):
    """Refresh the recorded set that `make test` replays."""
    for driver in drivers:
        _recorded(driver)
        replay.keep(driver)


def _recorded(driver):
    found = Recording.cached(driver)
    if not all(recording.exists for recording in found):
        sys.exit(f"Nothing is recorded yet. Run `python -m {__package__} record {driver.name}`.")
    return found


def _command(*words):
    return [sys.executable, "-m", __package__, *words]


def _parser():
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    steps = parser.add_subparsers(required=True)

    def step(function):
        added = steps.add_parser(function.__name__, help=function.__doc__)
        added.add_argument("agents", nargs="*", metavar="AGENT", help=", ".join(all_drivers()))
        added.set_defaults(step=function)
        return added.add_argument

    step(run)
    step(install)
    option = step(record)
    option("--again", action="store_true", help="make new sound runs, and forget the outcomes")
    option("--minutes", type=float, default=math.inf, help="stop each run's cases after so long")
    option = step(judge)
    option(
        "--moves", action="store_true", help="have the real agent resume pulled and imported copies"
    )
    option("--write", action="store_true", help="update the tables in docs/agents.md")
    option("--lists", type=Path, default=RESULTS, help="the folder for the lists")
    option = step(trip)
    option("--write", action="store_true", help="update its table in docs/agents.md")
    option = step(show)
    option("--case", required=True, metavar="RUN/SESSION/DAMAGE")
    option("--manifest", action="store_true", help="with a manifest from before the damage")
    step(keep)
    return parser


def main():
    parser, known = _parser(), all_drivers()
    options = parser.parse_args()
    if unknown := [name for name in options.agents if name not in known]:
        parser.error(f"no driver for {', '.join(unknown)}; choose from {', '.join(known)}")
    if options.step is judge and options.write and not options.moves:
        parser.error("--write needs --moves, whose results are in the table too")
    if options.step in (record, judge, trip) and not machine.is_isolated():
        return subprocess.call(machine.isolated(_command(*sys.argv[1:])))
    return options.step([known[name] for name in options.agents or known], options)


sys.exit(main())
