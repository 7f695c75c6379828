"""Push, step and pull of one workload over one network, by each contender in turn."""

import os
from statistics import median

from blake3 import blake3

from benchmarks.contenders import CONTENDERS
from benchmarks.rig import Sample, workloads
from tests.support.servers import BUCKET

OPERATIONS = ("push", "step", "pull")
# Upper bounds on runsync's figure over the best peer's: push, step, pull, and MB sent by step.
TARGETS = {
    "link/typical": (1.0, 0.8, 0.9, 0.5),
    "link/session": (0.85, 0.8, 0.85, 0.65),
    "link/files": (0.7, 0.6, 0.6, 0.5),
    "link/blobs": (1.05, None, 1.03, None),
    "loopback/typical": (None, None, None, None),
    "loopback/session": (0.6, 0.8, 0.8, None),
    "loopback/files": (0.7, 0.75, 0.55, None),
    "loopback/blobs": (1.25, None, 1.5, None),
}
# A peer this far behind the best peer in every operation cannot change a result.
_HOPELESS = 1.5


def measure_cell(rig, cell, rounds, names):
    """Medians by contender and operation, with the number of rounds behind each."""
    samples = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            samples[name].append(_round(rig, name, *cell.split("/")))
            shown = (f"{s.seconds:6.2f} s {s.peak_mb:4.0f} MB" for s in samples[name][-1])
            print(f"{cell:17} {name:8}", *shown, sep=" | ", flush=True)
        if number == 0:
            names = [name for name in names if not _is_hopeless(name, samples)]
    return {
        name: {"rounds": len(runs)}
        | {op: medians(run[index] for run in runs)._asdict() for index, op in enumerate(OPERATIONS)}
        for name, runs in samples.items()
    }


def medians(samples):
    return Sample(*(round(median(values), 3) for values in zip(*samples, strict=True)))


def _is_hopeless(name, samples):
    peers = [runs[0] for peer, runs in samples.items() if peer != "runsync"]
    return name != "runsync" and all(
        own.seconds > _HOPELESS * min(peer[index].seconds for peer in peers)
        for index, own in enumerate(samples[name][0])
    )


def _round(rig, name, network, shape):
    run = rig.fresh_run(shape)
    tool = CONTENDERS[name](rig.endpoint(network), f"{BUCKET}/{os.urandom(4).hex()}")
    if preparation := tool.prepare():
        rig.measure(preparation, network, **tool.environment)
    push = rig.measure(tool.push(run), network, **tool.environment)
    workloads("step", run)
    step = rig.measure(tool.push(run), network, **tool.environment)
    copy = run.with_name("copy")
    pull = rig.measure(tool.pull(copy), network, then_sync=True, **tool.environment)
    if _hashes(copy) != _hashes(run):
        raise SystemExit(f"{name} pulled something else than was pushed")
    return push, step, pull


def _hashes(run):
    files = (path for path in run.rglob("*") if ".runsync" not in path.parts and path.is_file())
    return {path.relative_to(run): blake3().update_mmap(path).digest() for path in files}
