"""Progress reports from long-running jobs to their caller."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

_SECONDS_BETWEEN_REPORTS = 0.1


@dataclass(frozen=True)
class Progress:
    """`done` of `total` bytes (or runs) in `stage`; or a `notice` to show to the user."""

    stage: str
    done: int = 0
    total: int = 0
    unit: str = "bytes"
    notice: str = ""


OnProgress = Callable[[Progress], None]


class Meter:
    """A thread-safe counter that limits how often it reports, so that a display can keep up."""

    def __init__(self, on_progress: OnProgress | None = None) -> None:
        self._on_progress = on_progress
        self._lock = threading.Lock()
        self._stage, self._unit = "", "bytes"
        self._done = self._total = 0
        self._reported_at = 0.0

    def start(self, stage: str, total: int = 0, unit: str = "bytes") -> None:
        with self._lock:
            self._stage, self._unit, self._done, self._total = stage, unit, 0, total
            self._report()

    def advance(self, amount: int) -> None:
        if self._on_progress is None:
            return
        with self._lock:
            self._done += amount
            overdue = time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS
            if overdue or self._done - amount < self._total <= self._done:
                self._report()

    def tell(self, notice: str) -> None:
        if self._on_progress is not None:
            with self._lock:
                self._on_progress(Progress(self._stage, notice=notice))

    def notices_only(self) -> "Meter":
        """A meter for one of several parallel jobs, whose byte counts would garble a shared bar."""
        return Meter(lambda progress: self.tell(progress.notice) if progress.notice else None)

    def _report(self) -> None:
        if self._on_progress is not None:
            self._reported_at = time.monotonic()
            total = self._total and max(self._total, self._done)
            self._on_progress(Progress(self._stage, self._done, total, self._unit))
