"""The child process behind the API: it serves one call at a time until its parent disconnects."""

import gc
import itertools
import os
import queue
import signal
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, cast

from manifests.base.errors import RunsyncError
from runsync._process.allocator import reuse_large_buffers
from runsync._process.isolation import declare_own_process
from syncer.stores import store
from syncer.stores.base import Backend
from syncer.stores.s3.process import BackendProxy
from syncer.stores.storage_options import StorageOptions

_SECONDS_TO_CLEAN_UP = 1.5


class _Parent:
    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        self._sending = threading.Lock()
        self.calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # Requests to a store overlap, so each has a number, which its answer repeats.
        self._numbers = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[Any]] = {}

    def listen(self) -> None:
        try:
            while True:
                kind, payload = self._connection.recv()
                (self.calls if kind == "call" else self._waiting.pop(payload[0])).put(payload)
        finally:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            time.sleep(_SECONDS_TO_CLEAN_UP)
            os._exit(0)

    def send(self, kind: str, payload: object) -> None:
        with self._sending, suppress(OSError):
            self._connection.send((kind, payload))

    def backend(self, service: str, extra: StorageOptions) -> Backend:
        return cast(Backend, BackendProxy(partial(self._ask_store, (service, extra))))

    def _ask_store(self, place: object, method: str, *args: object, **kwargs: object) -> object:
        number = next(self._numbers)
        answer = self._waiting.setdefault(number, queue.SimpleQueue())
        self.send("store", (number, place, method, args, kwargs))
        _, failed, outcome = answer.get()
        if failed:
            raise outcome
        return outcome


def serve(descriptor: int) -> None:
    declare_own_process()
    reuse_large_buffers()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    parent = _Parent(descriptor)
    store.borrow_backend = parent.backend
    with suppress(KeyboardInterrupt):
        threading.Thread(target=parent.listen, daemon=True).start()
        while True:
            modules = len(sys.modules)
            parent.send(*_run(parent, *parent.calls.get()))
            if len(sys.modules) > modules:  # what was imported stays, so never scan it again
                gc.collect()
                gc.freeze()
    os._exit(0)


def _run(
    parent: _Parent,
    function: Any,
    args: Any,
    kwargs: dict[str, Any],
    reports_progress: bool,
    directory: str,
    environment: dict[str, str],
) -> tuple[str, object]:
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    if reports_progress:
        kwargs["progress"] = partial(parent.send, "progress")
    try:
        with suppress(OSError):
            os.chdir(directory)
        return "result", function(*args, **kwargs)
    except (RunsyncError, TypeError) as error:
        return "error", error
    except Exception:
        return "error", RuntimeError(f"runsync failed:\n{traceback.format_exc()}")
    finally:
        os.chdir("/")
