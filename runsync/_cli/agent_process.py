"""The agent's process: it keeps the terminal, and gets each signal once."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from manifests.errors import UsageError
from manifests.text import command

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_EXITED = 0
_INTERRUPTS_TO_ABANDON = 3


class Signals:
    """Once made, signals no longer end runsync: they queue up for `supervise` or `wait`."""

    def __init__(self) -> None:
        self.events: SimpleQueue[int] = SimpleQueue()
        self.was_stopped = False
        for number in (*_STOP_SIGNALS, *_KEYBOARD_SIGNALS):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda received, _frame: self.events.put(received))

    def next(self) -> int | None:
        # Short waits: a signal that another thread took is handled only when this one wakes.
        with suppress(Empty):
            event = self.events.get(timeout=0.5)
            self.was_stopped |= event != _EXITED
            return event
        return None

    def wait(self, is_over: Callable[[], bool]) -> None:
        while self.next() is None and not is_over():
            pass

    def guard_final_push(self, tell: Callable[[str], None]) -> None:
        """People quit an agent with two Ctrl-Cs, and those must not cost them the last push."""
        left = _INTERRUPTS_TO_ABANDON

        def interrupted(_number: int, _frame: object) -> None:
            nonlocal left
            if (left := left - 1) == 0:
                raise KeyboardInterrupt
            with suppress(RuntimeError):  # the signal came in the middle of a print
                tell(f"Saving the run; {left} more Ctrl-C to abandon that")

        signal.signal(signal.SIGINT, interrupted)


def supervise(
    words: Sequence[str], environment: Mapping[str, str], signals: Signals, grace: float
) -> int:
    """Run the agent to its end. Returns its exit code as a shell would."""
    try:
        # In our own process group, so that the terminal is as much its as ours.
        process = subprocess.Popen(words, env=environment, close_fds=False)
    except OSError as error:
        raise UsageError(
            f"{command(words[0])} cannot be started: {error.strerror}", "Check the command."
        ) from None

    def await_exit() -> None:
        process.wait()
        signals.events.put(_EXITED)

    threading.Thread(target=await_exit, daemon=True).start()
    deadline = None
    while (event := signals.next()) != _EXITED:
        if event in _STOP_SIGNALS:
            deadline = deadline or time.monotonic() + grace
        if event is not None and (event in _STOP_SIGNALS or not _is_in_foreground()):
            process.send_signal(event)
        if deadline is not None and time.monotonic() >= deadline:
            process.kill()
    code = process.returncode
    return 128 - code if code < 0 else code


def _is_in_foreground() -> bool:
    """Then the terminal has sent Ctrl-C to the agent already."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
