"""Run the agent as a child process that keeps the terminal and gets each signal once."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from manifests.base.errors import UsageError
from manifests.base.text import command
from manifests.system.processes import process_table

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_EXITED = 0
_INTERRUPTS_TO_ABANDON = 3


class Signals:
    """Once this exists, signals no longer end runsync: they queue for `supervise` or `wait`."""

    def __init__(self) -> None:
        self.events: SimpleQueue[int] = SimpleQueue()
        self.was_stopped = False
        for number in (*_STOP_SIGNALS, *_KEYBOARD_SIGNALS):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda received, _frame: self.events.put(received))

    def next(self) -> int | None:
        # Wake often: Python handles a signal sent to another thread only when the main one runs.
        with suppress(Empty):
            event = self.events.get(timeout=0.5)
            self.was_stopped |= event != _EXITED
            return event
        return None

    def wait(self) -> None:
        while self.next() is None:
            pass

    def guard_final_push(self, tell: Callable[[str], None]) -> None:
        """Survive the two Ctrl-Cs that people quit an agent with, so the final push completes."""
        left = _INTERRUPTS_TO_ABANDON

        def interrupted(_number: int, _frame: object) -> None:
            nonlocal left
            if (left := left - 1) == 0:
                raise KeyboardInterrupt
            with suppress(RuntimeError):  # the signal came in the middle of a print
                tell(f"Saving the run; {left} more Ctrl-C to abandon that")

        signal.signal(signal.SIGINT, interrupted)


def supervise(
    words: Sequence[str],
    environment: Mapping[str, str],
    signals: Signals,
    grace: float,
    output: int | None = None,
) -> int:
    """Run the agent to its end. Returns its exit code as a shell would."""
    try:
        # The agent stays in runsync's process group, so that it can use the terminal.
        process = subprocess.Popen(words, env=environment, stdout=output, close_fds=False)
    except OSError as error:
        raise UsageError(
            f"{command(words[0])} cannot be started: {error.strerror}", "Check the command."
        ) from None

    def await_exit() -> None:
        process.wait()
        signals.events.put(_EXITED)

    threading.Thread(target=await_exit, daemon=True).start()
    deadline, stop, family = None, signal.SIGTERM.value, {process.pid}
    while (event := signals.next()) != _EXITED:
        if event is not None and event in _STOP_SIGNALS:
            deadline, stop = deadline or time.monotonic() + grace, event
        if deadline is not None:
            family = set(_descendants(family))
        if event is not None and (event in _STOP_SIGNALS or not _is_in_foreground()):
            process.send_signal(event)
        if deadline is not None and time.monotonic() >= deadline:
            process.kill()
    if deadline is not None:
        _stop_orphans(family, stop, deadline)
    code = process.returncode
    return 128 - code if code < 0 else code


def _stop_orphans(family: set[int], stop: int, deadline: float) -> None:
    """Stop processes left by a wrapper such as `sh -c`, which dies without forwarding signals."""
    told: set[int] = set()
    while parents := _descendants(family):
        family, is_late = set(parents), time.monotonic() >= deadline
        orphans = {pid for pid, parent in parents.items() if parent not in family}
        for pid in family if is_late else orphans - told:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL if is_late else stop)
        if is_late:
            return
        told |= orphans
        time.sleep(0.05)


def _descendants(family: set[int]) -> dict[int, int]:
    """Map the live processes of `family` and their descendants, in our group, to their parents."""
    group = os.getpgrp()
    parents = {
        pid: int(parent)
        for pid, (state, parent, its_group) in process_table()
        if int(its_group) == group and not state.startswith(b"Z")
    }
    found = family & parents.keys()
    while born := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= born
    return {pid: parents[pid] for pid in found}


def _is_in_foreground() -> bool:
    """Whether we are the terminal's foreground job. If so, the agent has had the Ctrl-C too."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
