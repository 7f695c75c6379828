"""Compare runsync's verdicts with what the real agents do. Linux only."""

import argparse
import math
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from docs import blocks
from tests.conformance import machine
from tests.conformance.damage import SOUND
from tests.conformance.driver import all_drivers
from tests.conformance.harness import moves, replay, report, tree, verdicts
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
            report.write_rows([report.row(driver, score)])
            blocks.fill(report.PAGE, "traceless", report.traceless_table(all_drivers().values()))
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
    return score


def show(drivers, options):
    """Lay out one --case, named as in the list of mismatches, to look at it by hand."""
    (driver,) = drivers
    run_name, label, damage_id = options.case.split("/", 2)
    recording = next(each for each in _recorded(driver) if each.run == run_name)
    place = recording.machine
    with replay.scratch_of(driver):
        if damage_id == "moved":
            place = machine.Machine.second(driver.name)
            print(next(moves.move(recording, [label], resume=False)).pulled)
        else:
            manifest = verdicts.manifest_files(recording) if options.manifest else {}
            recording.lay_out({each.id: each for each in (SOUND, *recording.damages)}[damage_id])
            tree.add(manifest, place.root)
    session = recording.sessions[label]
    command = f"runsync check {driver.directory(place, run_name)}"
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
    option("--moves", action="store_true", help="have the real agent resume the pulled copies")
    option("--write", action="store_true", help="update the tables in docs/agents.md")
    option("--lists", type=Path, default=RESULTS, help="the folder for the lists")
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
    if options.step in (record, judge) and not machine.is_isolated():
        return subprocess.call(machine.isolated(_command(*sys.argv[1:])))
    return options.step([known[name] for name in options.agents or known], options)


sys.exit(main())
