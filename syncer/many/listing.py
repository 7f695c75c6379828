"""Every run under a prefix, with totals."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import Any, get_args

from manifests.base.documents import Model, Text
from manifests.base.errors import ExitCode, NotFoundError, worst
from manifests.base.progress import Meter
from manifests.model.manifest import Time
from manifests.model.report import Result
from syncer.inspect.browse import RunInfo, run_info
from syncer.inspect.run_state import STALE_AFTER, RunState
from syncer.many.fleet import RunOutcome, RunsResult, for_each, require_runs
from syncer.repository.history import At
from syncer.repository.log import LOG
from syncer.repository.remote import Remote
from syncer.repository.tickets import unsaved_since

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


class UnsavedJob(Result):
    """A job that has started and has no snapshot yet. `stale` is as in `RunInfo`."""

    name: Text
    url: Text
    started: Time
    state: RunState
    stale: bool

    def _exit_code(self) -> int:
        return ExitCode.NOT_RESUMABLE if self.stale else ExitCode.OK


class LsResult(RunsResult[RunInfo]):
    """`totals` and the exit code cover `unsaved` as well as `runs`."""

    totals: Totals
    unsaved: list[UnsavedJob] = []

    def _exit_code(self) -> int:
        return worst([each.exit_code for each in (*self.runs, *self.unsaved)])


def list_runs(
    prefix: Remote, at: At | None, max_age: timedelta | None, meter: Meter, *, files: bool
) -> LsResult:
    def look(remote: Remote) -> RunInfo | UnsavedJob:
        log = remote.store.objects(LOG)
        if (since := unsaved_since(log)) is None:
            return run_info(remote, log, at, max_age, files=files)
        if not remote.name:
            raise NotFoundError(
                f"A job has started at {remote.url}, but has stored no snapshot",
                "If it has had time for a checkpoint, its own output says why.",
            )
        return _unsaved_job(remote, datetime.fromtimestamp(since, UTC), max_age)

    names = require_runs(prefix, with_unsaved=True)
    found: list[RunOutcome[Any]] = for_each(look, prefix, names, meter, _RUNS_AT_ONCE).runs
    unsaved = [run.result for run in found if isinstance(run.result, UnsavedJob)]
    runs = [run for run in found if not isinstance(run.result, UnsavedJob)]
    states = Counter(run.result.state if run.result else "unread" for run in found)
    totals = Totals(
        runs=len(found),
        **{state: states[state] for state in (*get_args(RunState), "unread")},
        stored_bytes=sum(run.result.stored_bytes for run in runs if run.result),
    )
    return LsResult.model_construct(url=prefix.url, runs=runs, totals=totals, unsaved=unsaved)


def _unsaved_job(remote: Remote, started: datetime, max_age: timedelta | None) -> UnsavedJob:
    is_old = datetime.now(UTC) - started > (STALE_AFTER if max_age is None else max_age)
    return UnsavedJob(
        name=remote.name,
        url=remote.url,
        started=started,
        state="stale" if is_old else "running",
        stale=is_old and max_age is not None,
    )
