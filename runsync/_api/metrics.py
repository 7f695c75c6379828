"""The `metrics` argument of ls, backup and scrub."""

import os
import signal
import time
from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, ParamSpec, TypeVar

from manifests.base.errors import UnavailableError, UsageError, explained
from manifests.base.progress import Meter
from syncer.many.fleet import RunsResult

Arguments = ParamSpec("Arguments")
Runs = TypeVar("Runs", bound=RunsResult[Any])


def with_metrics(function: Callable[Arguments, Runs]) -> Callable[Arguments, Runs]:
    """Write the file even if the call raises: a stale success would keep every alert quiet."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Runs:
        if kwargs.get("metrics") is None:
            return function(*args, **kwargs)
        from syncer.many.listing import LsResult
        from syncer.many.metrics import Outcome, write_metrics

        given, start = signature(function).bind(*args, **kwargs).arguments, time.monotonic()
        if not (file := os.path.expanduser(given["metrics"])) or "\0" in file:
            raise UsageError("--metrics is empty or malformed", "Give a file's path, or drop it.")
        if given.get("dry_run"):
            raise UsageError("--metrics would report a dry run as real", "Drop one of the two.")
        store = os.fspath(given.get("url") or given.get("root") or "")

        def write(code: int, runs: Any = ()) -> None:
            outcome = Outcome(function.__name__, store, code, time.monotonic() - start, runs)
            try:
                write_metrics(file, outcome)
            except OSError as error:
                problem = f"The metrics file {file} cannot be written: {error.strerror or error}"
                if not code:
                    remedy = f"The {outcome.command} itself succeeded. Check --metrics."
                    raise UnavailableError(problem, remedy) from None
                Meter(given.get("progress")).tell(problem)  # the command's own failure comes first

        try:
            result = function(*args, **kwargs)
        except KeyboardInterrupt as stop:
            write(128 + getattr(stop, "number", signal.SIGINT))
            raise
        except Exception as error:
            write(explained(error).exit_code)
            raise
        unsaved = result.unsaved if isinstance(result, LsResult) else []
        write(result.exit_code, [*result.runs, *unsaved])
        return result

    return call
