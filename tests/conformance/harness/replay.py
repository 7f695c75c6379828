"""The small set of recorded cases that `make test` replays."""

import fcntl
import json
import shutil
from contextlib import contextmanager
from pathlib import Path

from tests.conformance.damage import interleaved
from tests.conformance.harness.recording import Outcome, Recording
from tests.conformance.machine import SCRATCH
from tests.support.tools import PROJECT, TOOLS

RECORDED = Path(__file__).parents[1] / "recorded"
CASES_PER_AGENT = 12


def kept(driver):
    return [Recording(driver, run, RECORDED / driver.name / run) for run in driver.runs]


def keep(driver):
    """Replace an agent's recorded set with a sample of the cases in which it was not whole."""
    sources = Recording.cached(driver)
    for source in sources:
        _refuse_local_paths(source)
    shutil.rmtree(RECORDED / driver.name, ignore_errors=True)
    for source, target in zip(sources, kept(driver), strict=True):
        target.folder.mkdir(parents=True)
        shutil.copyfile(source.folder / "files.tar.xz", target.folder / "files.tar.xz")
        about = {key: source.about[key] for key in ("version", "sessions")}
        (target.folder / "run.json").write_text(json.dumps(about, indent=1) + "\n")
        for damage, label, outcome in _sample(source)[: CASES_PER_AGENT // len(sources)]:
            target.add(damage, label, Outcome(outcome.state))


def _sample(recording):
    outcomes, by_kind = recording.outcomes(), {}
    for turn, (damage, labels) in enumerate(recording.cases()):
        tried = [(label, outcomes.get((damage.id, label))) for label in labels]
        if broken := [
            (label, outcome) for label, outcome in tried if outcome and not outcome.whole
        ]:
            by_kind.setdefault(damage.kind, []).append((damage, *broken[turn % len(broken)]))
    return interleaved(by_kind.values())


def _refuse_local_paths(recording):
    folders = {PROJECT, TOOLS.resolve(), Path.home()}
    for files in recording.trees:
        for path, entry in files.items():
            for folder in folders:
                if f"{folder}/".encode() in entry.content:
                    raise SystemExit(f"{recording.driver.name}: {path} mentions {folder}")


@contextmanager
def scratch_of(driver):
    """Outside the namespaces, every process shares the one place where a run can lie."""
    SCRATCH.mkdir(exist_ok=True)
    with (SCRATCH / f"{driver.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
