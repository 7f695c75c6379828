"""Every run under a prefix, with totals."""

from datetime import timedelta
from functools import partial
from typing import get_args

from manifests.base.documents import Model
from manifests.base.progress import Meter
from syncer.inspect.browse import RunInfo, run_info
from syncer.inspect.run_state import RunState
from syncer.many.fleet import RunsResult, for_each, require_runs
from syncer.repository.history import At
from syncer.repository.remote import Remote

_RUNS_AT_ONCE = 32


class Totals(Model):
    """A run that gave an error is `unread`, and adds nothing to the states or `stored_bytes`."""

    runs: int
    running: int
    finished: int
    failed: int
    stale: int
    unread: int
    stored_bytes: int


class LsResult(RunsResult[RunInfo]):
    totals: Totals


def list_runs(
    prefix: Remote, at: At | None, max_age: timedelta | None, meter: Meter, *, files: bool
) -> LsResult:
    job = partial(run_info, at=at, max_age=max_age, files=files)
    runs = for_each(job, prefix, require_runs(prefix), meter, _RUNS_AT_ONCE).runs
    read = [run.result for run in runs if run.result]
    totals = Totals(
        runs=len(runs),
        **{state: sum(info.state == state for info in read) for state in get_args(RunState)},
        unread=len(runs) - len(read),
        stored_bytes=sum(info.stored_bytes for info in read),
    )
    return LsResult.model_construct(url=prefix.url, runs=runs, totals=totals)
