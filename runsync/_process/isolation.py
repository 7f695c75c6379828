"""Run API calls in a child process.

The caller may be the agent. If its process opened and closed a live database's file, it
would lose its SQLite locks, and another process could then delete its WAL.
"""

import atexit
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from manifests.base.errors import UnavailableError, disk_errors_explained

if TYPE_CHECKING:
    from manifests.base.progress import OnProgress

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from runsync._process.worker import serve; serve(int(sys.argv[1]))"
)
_MAX_IDLE_WORKERS = 2
_SECONDS_TO_CLEAN_UP = 2

_is_own_process = False
_idle: list["_Worker"] = []
_idle_lock = threading.Lock()


def declare_own_process() -> None:
    """Run API calls in this process from now on. Safe only if it runs nothing but runsync."""
    global _is_own_process
    _is_own_process = True


def isolated(function: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
        with disk_errors_explained():
            if _is_own_process:
                return function(*args, **kwargs)
            worker = _take_worker()
        options: dict[str, Any] = dict(kwargs)
        progress = options.pop("progress", None)
        try:
            failed, outcome = worker.call(call, args, options, progress)
        except BaseException:
            worker.stop()
            raise
        _put_back(worker)
        if failed:
            raise outcome
        answer: Answer = outcome
        return answer

    return call


class _Worker:
    def __init__(self) -> None:
        from multiprocessing.connection import Connection

        ours, theirs = socket.socketpair()
        with theirs:
            ours.setblocking(True)
            theirs.setblocking(True)
            paths = json.dumps([os.path.abspath(path) for path in sys.path])
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno()), paths],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,  # so that only the caller gets Ctrl-C
            )
        self._connection = Connection(ours.detach())
        self._sending = threading.Lock()
        self.owner = (os.getpid(), os.geteuid())

    def is_usable(self) -> bool:
        return self.owner == (os.getpid(), os.geteuid()) and self._process.poll() is None

    def call(
        self, function: object, args: object, kwargs: object, progress: "OnProgress | None"
    ) -> tuple[bool, Any]:
        """Returns (whether it raised, the result or the error)."""
        directory = "/"
        with suppress(FileNotFoundError):
            directory = os.getcwd()
        self._send("call", (function, args, kwargs, bool(progress), directory, dict(os.environ)))
        while True:
            try:
                kind, payload = self._connection.recv()
            except (EOFError, OSError):
                raise _died() from None
            if kind == "progress" and progress:
                progress(payload)
            elif kind == "store":
                threading.Thread(target=self._answer, args=payload, daemon=True).start()
            else:
                return kind == "error", payload

    def _answer(self, number: int, *request: Any) -> None:
        with suppress(UnavailableError):  # `call` reports that the worker has ended
            try:
                self._send("answer", (number, *_call_backend(*request)))
            except Exception as error:  # the answer cannot be pickled, but the worker waits for one
                self._send("answer", (number, True, RuntimeError(repr(error))))

    def stop(self) -> None:
        with self._sending:
            self._connection.close()
        if self.owner[0] == os.getpid():
            try:
                self._process.wait(_SECONDS_TO_CLEAN_UP)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()

    def _send(self, kind: str, payload: object) -> None:
        try:
            with self._sending:
                self._connection.send((kind, payload))
        except OSError:
            raise _died() from None


def _died() -> UnavailableError:
    return UnavailableError(
        "runsync's worker process ended unexpectedly", "Nothing is lost; make the call again."
    )


def _call_backend(place: Any, method: str, args: Any, kwargs: Any) -> tuple[bool, object]:
    """Serve the worker's call to a filesystem that exists only in this process, like memory://."""
    from syncer.stores.options import S3Options
    from syncer.stores.store import open_backend

    service, extra = place
    try:
        return False, getattr(open_backend(service, S3Options(), extra), method)(*args, **kwargs)
    except Exception as error:
        return True, error


def _take_worker() -> _Worker:
    with _idle_lock:
        while _idle:
            if (worker := _idle.pop()).is_usable():
                return worker
            worker.stop()
    return _Worker()


def _put_back(worker: _Worker) -> None:
    """Keep the worker for the next call, which then skips the imports and the connection setup."""
    with _idle_lock:
        if len(_idle) < _MAX_IDLE_WORKERS:
            _idle.append(worker)
            return
    worker.stop()


@atexit.register
def _stop_idle_workers() -> None:
    while _idle:
        _idle.pop().stop()
