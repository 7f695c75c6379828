"""Dask distributed as an executor. A job can be repeated, so a lost worker costs only time."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from typing import Any

from manifests.base.errors import UnavailableError, UsageError
from manifests.base.extras import missing_extra

_CONNECT_SECONDS = 10
_SECONDS_WITHOUT_WORKERS = 60


@contextmanager
def dask_executor(scheduler: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError:
        raise missing_extra("--scheduler", "dask") from None
    connect: Any = Client
    try:
        client = connect(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"{scheduler} is not a scheduler's address: {error}", "Give tcp://HOST:PORT"
        ) from None
    except OSError:
        raise UnavailableError(
            f"The Dask scheduler at {scheduler} does not answer", "Check --scheduler."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_SECONDS_WITHOUT_WORKERS)
        except TimeoutError:
            raise UnavailableError(
                f"{scheduler} has no workers", "Start one: dask worker"
            ) from None
        executor, done = client.get_executor(pure=False), threading.Event()
        threading.Thread(target=_watch, args=(client, executor, done), daemon=True).start()
        try:
            yield executor
        finally:
            done.set()


def _watch(client: Any, executor: Executor, done: threading.Event) -> None:
    """Cancel the jobs once no worker is left: Dask would wait forever, and hang a cron job."""
    last_seen = time.monotonic()
    while not done.wait(_SECONDS_WITHOUT_WORKERS / 12):
        with suppress(Exception):  # if the scheduler is lost, Dask cancels the jobs itself
            if client.nthreads():
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > _SECONDS_WITHOUT_WORKERS:
                executor.shutdown(wait=False)
                return
