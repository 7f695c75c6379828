"""`make soak`: real SIGKILLs at random instants, how long failures take, and a fleet of jobs."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

from benchmarks import report
from benchmarks.fleet_soak import fleet
from benchmarks.rig import RUNSYNC, rig_in
from docs.blocks import fill, table
from runsync._process.isolation import declare_own_process
from tests.support import crashes
from tests.support.cli import wait_until
from tests.support.proxy import proxy_to
from tests.support.runs import small_run
from tests.support.servers import free_port

KILLS = 200


def kills(rig):
    kinds, done = list(islice(cycle(crashes.SCENARIOS), KILLS)), Counter()
    for scenario in crashes.random_kills(
        rig.folder / "kills", rig.server.new_url, kinds, 8 * 2**20
    ):
        done[type(scenario).__name__] += 1
        print(f"\rRecovered from {done.total()} of {KILLS} kills", end="", flush=True)
    print("", dict(done))
    yield "SIGKILLs after which those three checks passed", done.total(), "", None


def failures(rig):
    run, url = small_run(rig.folder / "run"), rig.server.new_url()
    (run / "big").write_bytes(random.randbytes(60_000_000))
    rig.measure([RUNSYNC, "push", run, url])
    push, pull = ["push", run, rig.server.new_url()], ["pull", url, rig.folder / "copy"]
    with proxy_to(rig.server) as proxy:
        closed = f"http://127.0.0.1:{free_port()}"
        seconds = max(_seconds_to_fail(words, closed) for words in (push, pull))
        yield "Exit 4 from an endpoint that refuses", seconds, "s", 15
        proxy.fail("silence")
        seconds = max(_seconds_to_fail(words, proxy.endpoint) for words in (push, pull))
        yield "Exit 4 from an endpoint that stays silent", seconds, "s", 60
        stops = []
        for fault in (None, "silence"):
            proxy.fail(fault, path="/packs/")
            stops += [_seconds_to_stop(words, proxy) for words in (push, pull)]
        yield "Ctrl-C ends a transfer, flowing or stalled", max(stops), "s", 2


def _start(words, endpoint):
    command = [RUNSYNC, *words, "--endpoint-url", endpoint]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _seconds_to_fail(words, endpoint):
    started = time.monotonic()
    assert _start(words, endpoint).wait() == 4
    return time.monotonic() - started


def _seconds_to_stop(words, proxy):
    proxy.requests.clear()
    process = _start([*words, "--limit-rate", "10M"], proxy.endpoint)
    wait_until(lambda: any("/packs/" in path for _, path, *_ in proxy.requests))
    time.sleep(1)
    started = time.monotonic()
    process.send_signal(signal.SIGINT)
    assert process.wait() == 128 + signal.SIGINT
    return time.monotonic() - started


# Each part's page, its block there, and what it measures.
PARTS = {
    "crashes": ("guarantees.md", "soak", [failures, kills]),
    "fleet": ("run.md", "fleet-soak", [fleet]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int, nargs="?", default=random.randrange(10**6))
    parser.add_argument("--only", choices=PARTS)
    arguments = parser.parse_args()
    seed, has_missed = arguments.seed, False
    print("Seed", seed)
    random.seed(seed)
    declare_own_process()
    # a background job would inherit an ignored SIGINT
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder, rig_in(Path(folder).resolve()) as rig:
        environment = rig.environment("loopback")
        os.environ.clear()
        os.environ.update(environment)
        tempfile.tempdir = None
        for page, block, measures in [PARTS[arguments.only]] if arguments.only else PARTS.values():
            rows = [row for measure in measures for row in measure(rig)]
            text = table(["", "measured", "target, at most"], map(report.limit_row, rows))
            print(text)
            fill(report.PAGE.with_name(page), block, text)
            has_missed |= any(limit is not None and figure > limit for _, figure, _, limit in rows)
    sys.exit(has_missed)


if __name__ == "__main__":
    main()
