"""Compare runsync's verdicts with what the real agents do. Linux only."""

import argparse
import math
import subprocess
import sys
import time
from contextlib import closing

from tests.conformance import machine
from tests.conformance.driver import all_drivers
from tests.conformance.harness import recording as recordings
from tests.conformance.harness.recording import Recording


def install(drivers, options):
    """Install the newest releases."""
    for driver in drivers:
        driver.install()
        print(driver.name, driver.version(), flush=True)


def record(drivers, options):
    """Make the sound runs and resume their damaged copies. Goes on where it last stopped."""
    for driver in drivers:
        with closing(driver):
            for recording in Recording.cached(driver):
                if options.again or not recording.exists:
                    recordings.make(recording)
                started = time.monotonic()
                left = recordings.try_cases(recording, started + options.minutes * 60)
                print(f"  {time.monotonic() - started:.0f} s, {left} left", flush=True)


def main():
    steps = {step.__name__: step for step in (install, record)}
    known = all_drivers()
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("agents", nargs="*", metavar="AGENT", help=", ".join(known))
    parser.add_argument("--again", action="store_true", help="record: make new sound runs")
    parser.add_argument("--minutes", type=float, default=math.inf, help="record: limit per run")
    options = parser.parse_args()
    if options.step != "install" and not machine.is_isolated():
        return subprocess.call(machine.isolated([sys.executable, "-m", __package__, *sys.argv[1:]]))
    return steps[options.step]([known[name] for name in options.agents or known], options)


sys.exit(main())
