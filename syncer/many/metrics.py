"""The outcome of ls, backup or scrub as Prometheus gauges, in a file for a textfile collector."""

import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

from manifests.base.text import printable, without_secrets
from syncer.inspect.browse import RunInfo
from syncer.inspect.run_state import RunState
from syncer.maintain.scrub import ScrubResult
from syncer.many.fleet import RunOutcome
from syncer.many.listing import UnsavedJob
from syncer.push.push import PushResult

_HELP = {
    "command_exit_code": "The exit code of the command.",
    "command_end_timestamp_seconds": "When the command ended.",
    "command_duration_seconds": "How long the command took.",
    "command_runs": "How many runs the command found.",
    "run_exit_code": "The exit code that this run alone would have given.",
    "run_state": "1 for the state that the run is in, and 0 for the others.",
    "run_resumable": "1 if the newest snapshot is resumable.",
    "run_damaged": "1 if the stored run is known to be damaged.",
    "run_last_resumable_timestamp_seconds": "When the last resumable snapshot was saved; else 0.",
    "run_stored_bytes": "The size of the run's packs and records.",
    "run_sent_bytes": "What this backup uploaded.",
    "run_received_bytes": "What this scrub read back.",
    "run_damaged_packs": "The packs that are missing or wrong.",
}


class Outcome(NamedTuple):
    """`runs` is empty if the command failed as a whole."""

    command: str
    store: str
    exit_code: int
    seconds: float
    runs: Sequence[RunOutcome[Any] | UnsavedJob]


class _Sample(NamedTuple):
    name: str
    value: float
    state: str | None = None


def write_metrics(file: str, outcome: Outcome) -> None:
    """Replaces `file` by a rename, so that a scrape never reads half of it."""
    registry, gauges = CollectorRegistry(), dict[str, Gauge]()
    for sample, labels in _labelled(outcome):
        if sample.name not in gauges:
            name, text = f"runsync_{sample.name}", _HELP[sample.name]
            gauges[sample.name] = Gauge(name, text, list(labels), registry=registry)
        gauges[sample.name].labels(**labels).set(sample.value)
    if os.path.exists(file) and not os.path.isfile(file):
        raise OSError("it is not a regular file")  # the rename would replace /dev/null, say
    write_to_textfile(os.path.realpath(file), registry)


def _labelled(outcome: Outcome) -> Iterator[tuple[_Sample, dict[str, str]]]:
    common = {"command": outcome.command, "store": _label(without_secrets(outcome.store))}
    yield _Sample("command_exit_code", outcome.exit_code), common
    yield _Sample("command_end_timestamp_seconds", time.time()), common
    yield _Sample("command_duration_seconds", outcome.seconds), common
    yield _Sample("command_runs", len(outcome.runs)), common
    taken = set[str]()
    for run in outcome.runs:
        name = _label(run.name)
        while name in taken:  # another run's real name may look like this one's escaped name
            name += "'"
        taken.add(name)
        for sample in _samples(run):
            state = {"state": sample.state} if sample.state else {}
            yield sample, {**common, "run": name, **state}


def _samples(run: RunOutcome[Any] | UnsavedJob) -> Iterator[_Sample]:
    yield _Sample("run_exit_code", run.exit_code)
    found = run if isinstance(run, UnsavedJob) else run.result
    if isinstance(found, RunInfo | UnsavedJob):
        yield from (_Sample("run_state", found.state == each, each) for each in get_args(RunState))
    if isinstance(found, UnsavedJob):
        yield _Sample("run_damaged", False)
        yield _Sample("run_last_resumable_timestamp_seconds", 0)
    elif isinstance(found, RunInfo):
        yield _Sample("run_resumable", found.details.verdict == "resumable")
        yield _Sample("run_damaged", found.damaged)
        saved = found.last_resumable_at
        yield _Sample("run_last_resumable_timestamp_seconds", saved.timestamp() if saved else 0)
        yield _Sample("run_stored_bytes", found.stored_bytes)
    elif isinstance(found, PushResult):
        yield _Sample("run_resumable", found.resumable)
        yield _Sample("run_sent_bytes", found.bytes_sent)
    elif isinstance(found, ScrubResult):
        yield _Sample("run_damaged", bool(found.exit_code))
        yield _Sample("run_damaged_packs", len(found.damaged_packs))
        yield _Sample("run_received_bytes", found.bytes_received)


def _label(text: str) -> str:
    """The library escapes quotes, backslashes and line feeds, but needs valid Unicode."""
    return "\n".join(map(printable, text.split("\n")))
