"""Many runs under one prefix: find them, and run a job on each, even if others fail."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, as_completed
from contextlib import contextmanager
from functools import partial
from typing import Generic, TypeVar

from manifests.base.documents import Text
from manifests.base.errors import NotFoundError, RunsyncError, UsageError, explained, worst
from manifests.base.progress import Meter
from manifests.base.workers import Pool, in_order
from manifests.model.report import ErrorInfo, Result
from syncer.format.frames import PACKS
from syncer.repository.keys import Keyring, PasswordRequiredError
from syncer.repository.log import LOG, OWN_NAMES, has_old_packs, is_record_name
from syncer.repository.nesting import DEEPEST_NAME
from syncer.repository.remote import Remote
from syncer.repository.tickets import unsaved_since
from syncer.stores.address import Address
from syncer.stores.options import StoreOptions
from syncer.stores.store import Store

Outcome = TypeVar("Outcome", bound=Result)
Operation = Callable[[Remote], Outcome]

_LISTINGS_AT_ONCE = 16


class RunOutcome(Result, Generic[Outcome]):
    """One run's `result`, or its `error`. `name` is its path below the prefix."""

    name: Text
    url: Text
    result: Outcome | None = None
    error: ErrorInfo | None = None

    def _exit_code(self) -> int:
        return (self.result or self.error or Result()).exit_code


class RunsResult(Result, Generic[Outcome]):
    """The exit code is the worst of the runs'.

    `not_stored`: the files in a backup's ROOT. `databases_not_stored`: the SQLite files among them.
    """

    url: Text
    runs: list[RunOutcome[Outcome]]
    not_stored: list[Text] = []
    databases_not_stored: list[Text] = []

    def _exit_code(self) -> int:
        return worst([run.exit_code for run in self.runs])


def find_runs(prefix: Remote, *, with_unsaved: bool = False) -> list[str]:
    """The names of the runs below `prefix`; [""] if it is a run itself. Needs no password.

    `with_unsaved` adds the places where a job has started and has no snapshot yet.
    """

    def look(name: str) -> tuple[str, list[str] | None]:
        """The folders in `name`, or None for a run."""
        try:
            store = prefix.below(name).store
        except UsageError:  # a name that no push could have made
            return name, []
        children = store.children()
        if f"{LOG}/" in children and _counts_as_run(store, children, with_unsaved):
            return name, None
        if f"{PACKS}/" in children and has_old_packs(store):
            return name, None
        return name, [f"{name}/{c}".strip("/") for c in children if c.endswith("/") and c != "/"]

    runs, level = [], [""]
    for _ in range(DEEPEST_NAME + 1):
        found = list(in_order(look, level, _LISTINGS_AT_ONCE))
        runs += [name for name, folders in found if folders is None]
        level = [folder for _, folders in found for folder in folders or ()]
    return sorted(runs)


def _counts_as_run(store: Store, children: Sequence[str], with_unsaved: bool) -> bool:
    has_own_names = set(children) >= OWN_NAMES
    if has_own_names and with_unsaved:  # it counts either way, so save the request
        return True
    log = store.objects(LOG, limit=20)
    if unsaved_since(log) is not None:
        return with_unsaved
    return has_own_names or any(is_record_name(found.name) for found in log)


def require_runs(prefix: Remote, *, with_unsaved: bool = False) -> list[str]:
    if names := find_runs(prefix, with_unsaved=with_unsaved):
        return names
    raise NotFoundError(
        f"There is no run at or under {prefix.url}",
        "Check the URL, and --profile or --endpoint-url.",
    )


def work_on(
    job: Operation[Outcome],
    prefix: Address,
    options: StoreOptions,
    keyring: Keyring | None,
    name: str,
) -> Outcome | ErrorInfo:
    """One run's job, in a thread here or on a Dask worker."""
    try:
        return job(Remote(Store(prefix, options), keyring).below(name))
    except Exception as error:
        if keyring is None and isinstance(error, PasswordRequiredError):
            error.remedy = "No password is sent to a worker. Set RUNSYNC_PASSWORD_FILE on each."
        return ErrorInfo.of(explained(error))


def for_each(
    job: Operation[Outcome],
    prefix: Remote,
    names: Sequence[str],
    meter: Meter,
    at_once: int,
    scheduler: str | None = None,
) -> RunsResult[Outcome]:
    """Errors are collected per run, except that a URL which is a single run raises its error."""
    address, options = prefix.store.address, prefix.store.options
    outcomes: dict[str, Outcome | ErrorInfo] = {}
    if list(names) == [""] and scheduler is None:
        outcomes[""] = job(prefix)
    else:
        task = partial(work_on, job, address, options, prefix.keyring)
        if scheduler is not None:
            task = partial(work_on, job, address, options.for_workers(address.service), None)
        meter.start("Working", len(names), "runs")
        with _executor(scheduler, at_once) as executor:
            futures = {executor.submit(task, name): name for name in names}
            for future in as_completed(futures):
                error = CancelledError() if future.cancelled() else future.exception()
                outcomes[futures[future]] = ErrorInfo.of(_lost(error)) if error else future.result()
                meter.advance(1)
    runs = [_outcome(address, name, outcomes[name]) for name in names]
    return RunsResult.model_construct(url=prefix.url, runs=runs)


def _outcome(prefix: Address, name: str, outcome: Outcome | ErrorInfo) -> RunOutcome[Outcome]:
    result, error = (None, outcome) if isinstance(outcome, ErrorInfo) else (outcome, None)
    url = f"{prefix}/{name}".rstrip("/")
    return RunOutcome.model_construct(name=name or prefix.name, url=url, result=result, error=error)


def _lost(error: BaseException) -> RunsyncError:
    if isinstance(error, CancelledError):
        return RunsyncError(
            "The cluster lost its scheduler, or all its workers",
            "Bring it back, then run the command again.",
        )
    return RunsyncError(
        f"The worker gave no answer: {type(error).__name__}: {str(error)[:200]}",
        "Check that every worker has this version of runsync, then run the command again.",
    )


@contextmanager
def _executor(scheduler: str | None, at_once: int) -> Iterator[Executor]:
    if scheduler is None:
        with Pool(at_once) as pool:
            yield pool
    else:
        from syncer.many.cluster import dask_executor

        with dask_executor(scheduler) as executor:
            yield executor
