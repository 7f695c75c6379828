"""Save the run when SIGTERM reaches a program inside `with runsync.run(...)`."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from runsync._api.run.notices import logger

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
# The interrupted code may hold a lock that the checkpoint needs, so the wait has a limit.
_SECONDS_BEFORE_OWN_HANDLER = 10


class StopSignals:
    """A signal starts a checkpoint. Then the program's own handler runs, or else the block is left.

    Python lets only the main thread handle signals, so in any other this can only warn.
    """

    def __init__(self, checkpoint: Callable[[], object]) -> None:
        self._checkpoint = checkpoint
        self._previous: dict[int, Any] = {}
        self._process: int | None = None  # where the block is open; a forked child has it too
        self._deferred: list[int] | None = None
        self.received: int | None = None
        self.fatal: int | None = None  # a signal that the program has no handler for

    def install(self) -> None:
        if _is_main_thread():
            self._process = os.getpid()
            for number in _STOP_SIGNALS:
                # None is a handler from outside Python, which cannot be called or restored.
                if (previous := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    self._previous[number] = previous
                    signal.signal(number, self._handle)
        elif signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            logger.warning(
                "SIGTERM will end this program without a last checkpoint, because runsync.run() "
                "is outside the main thread. Call job.checkpoint() from a handler of your own."
            )

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Hold signals back while the main thread is inside a push, so that it completes."""
        if not _is_main_thread() or self._deferred is not None:
            yield
            return
        self._deferred = waiting = list[int]()
        try:
            yield
        finally:
            self._deferred = None
            for number in dict.fromkeys(waiting):
                signal.raise_signal(number)

    @contextmanager
    def leaving(self) -> Iterator[None]:
        """Defer signals until the block has ended, and then give the program its handlers back."""
        with self.deferred():
            try:
                yield
            finally:
                self._process, waiting = None, self._deferred or []
                for number, previous in self._previous.items():
                    if number in waiting and not callable(previous):
                        self.fatal = number
                        waiting[:] = [other for other in waiting if other != number]
                    if _is_main_thread() and signal.getsignal(number) == self._handle:
                        signal.signal(number, previous)

    def end_process(self, exit_code: int) -> None:
        """After a fatal signal, end as the program would have, unless there is a code to report."""
        if self.fatal is not None:
            if not exit_code:
                _die_of(self.fatal)
            raise SystemExit(exit_code or 128 + self.fatal)  # process 1 survives its own signals

    def _handle(self, number: int, frame: FrameType | None) -> None:
        previous: Callable[[int, FrameType | None], None] | int = self._previous[number]
        if self._process != os.getpid():
            return previous(number, frame) if callable(previous) else _die_of(number)
        self.received = number
        if self.fatal is not None and not callable(previous):
            return None
        if self._deferred is not None:
            return self._deferred.append(number)
        # Start at once: the program may never get as far as leaving the block.
        saving = threading.Thread(target=self._checkpoint, daemon=True)
        saving.start()
        if not callable(previous):
            self.fatal = number
            raise SystemExit(128 + number)
        saving.join(_SECONDS_BEFORE_OWN_HANDLER)
        return previous(number, frame)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _die_of(number: int) -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError, RuntimeError):
            stream.flush()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
