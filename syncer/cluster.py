"""Dask distributed as an executor. A job can be repeated, so a lost worker costs only time."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

from manifests.errors import UnavailableError, UsageError

_CONNECT_SECONDS = 10
_FIRST_WORKER_SECONDS = 60


@contextmanager
def dask_executor(scheduler: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError:
        raise UsageError(
            "--scheduler needs Dask distributed", "Install runsync with its `dask` extra."
        ) from None
    connect: Any = Client
    try:
        client = connect(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"{scheduler} is no scheduler's address: {error}", "Give tcp://HOST:PORT"
        ) from None
    except OSError:
        raise UnavailableError(
            f"The Dask scheduler at {scheduler} does not answer", "Check --scheduler."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        except TimeoutError:
            raise UnavailableError(
                f"{scheduler} has no workers", "Start one: dask worker"
            ) from None
        yield client.get_executor(pure=False)
