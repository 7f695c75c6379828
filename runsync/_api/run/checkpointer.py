"""Checkpoint a directory while an agent works in it."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Literal

from manifests.base.documents import Model
from manifests.base.errors import (
    ConflictError,
    NotFoundError,
    NotResumableError,
    RunsyncError,
    UnavailableError,
    UsageError,
    explained,
)
from manifests.base.text import printable
from manifests.directory.state import Position
from manifests.model.report import ErrorInfo
from manifests.system.watch import Watch
from runsync._api.run.steps import Target, keep_only, push_checkpoint
from syncer.resume import is_pattern, matches

logger = logging.getLogger("runsync")

Outcome = Literal["pushed", "unchanged", "waiting", "skipped", "failed", "stopped"]

_PATTERN_POLL_SECONDS = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 5.0


class Checkpoint(Model):
    """`waiting`: no run yet. `skipped`: not resumable. `stopped`: another machine pushed."""

    outcome: Outcome
    snapshot: int | None = None
    error: ErrorInfo | None = None

    @property
    def saved(self) -> bool:
        return self.outcome in ("pushed", "unchanged")


class Checkpointer:
    """Returns errors instead of raising them, and leaves the run's files to a worker process."""

    def __init__(
        self, place: Path, target: Target, keep_last: int | None, follows: Position | None
    ) -> None:
        self._place, self._target = place, target
        self._keep_last, self._follows = keep_last, follows
        self.directory = None if is_pattern(place) else place
        self._already_there = set() if self.directory else matches(place)
        self._watch = Watch(tuple(target.options.exclude))
        self._last_fingerprint: int | None = None  # of the files at the last completed attempt
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._timer: threading.Thread | None = None
        self.last = Checkpoint(outcome="waiting")
        self.error: RunsyncError | None = None
        self.prune_error: ErrorInfo | None = None
        self.snapshot: int | None = None
        self.counts = {"pushed": 0, "skipped": 0, "failed": 0}
        self.bytes_sent = 0
        self.known_agent = False

    def start(self, every: timedelta) -> None:
        self._timer = threading.Thread(target=self._tick, args=[every.total_seconds()], daemon=True)
        self._timer.start()

    def stop(self) -> None:
        self._stop.set()
        if self._timer is not None:
            self._timer.join()

    def checkpoint(self, *, final: bool = False) -> Checkpoint:
        """Push if the files have changed. A `final` checkpoint contacts the store regardless."""
        with self._lock:
            if self.last.outcome != "stopped":
                try:
                    self.last = self._attempt(final)
                except ConflictError as error:
                    self.last = self._record_error("stopped", error)
                except Exception as error:
                    self.last = self._record_error("failed", explained(error))
            return self.last

    def final_checkpoint(self, retry_for: timedelta, notify: Callable[[str], None]) -> Checkpoint:
        """Retry while the store is unreachable, because no later checkpoint will save the work."""
        deadline, pause = time.monotonic() + retry_for.total_seconds(), _FIRST_PAUSE
        while self.checkpoint(final=True).outcome == "failed":
            left = deadline - time.monotonic()
            if left <= 0 or not isinstance(self.error, UnavailableError):
                break
            if pause == _FIRST_PAUSE:
                notify(
                    f"The final push failed; trying again for {left:.0f} s: {self.error.message}"
                )
            time.sleep(min(pause, left))
            pause = min(pause * 2, _LONGEST_PAUSE)
        return self.last

    def prune(self, last: int) -> None:
        self.prune_error = None
        try:
            keep_only(last, self._target)
        except Exception as error:
            logger.warning("Prune failed: %s", printable(explained(error).message))
            self.prune_error = ErrorInfo.of(explained(error))

    def _tick(self, every: float) -> None:
        due = time.monotonic() + every
        while self.last.outcome != "stopped":
            wait = max(due - time.monotonic(), 0)
            # Look often, so that no other agent's directory is mistaken for ours.
            if self.directory is None:
                wait = min(wait, _PATTERN_POLL_SECONDS)
            if self._stop.wait(wait):
                return
            if time.monotonic() >= due:
                due = time.monotonic() + every
                self.checkpoint()
            elif self.directory is None and len(new := self._new_matches()) == 1:
                self.directory = new[0]

    def _new_matches(self) -> list[Path]:
        return sorted(matches(self._place) - self._already_there)

    def _attempt(self, final: bool) -> Checkpoint:
        if self.directory is None and (new := self._new_matches()):
            if len(new) > 1:
                raise UsageError(
                    f"Both {new[0]} and {new[1]} appeared", "Give each agent a folder of its own."
                )
            self.directory = new[0]
        if self.directory is None or not self.directory.is_dir():
            absent = NotFoundError(f"{self.directory or self._place} is not there", "Check DIR.")
            return self._record_error("waiting", absent)
        # Taken before the push, so that whatever is written during it counts as new.
        fingerprint = self._watch.fingerprint(self.directory)
        if not final and fingerprint is not None and fingerprint == self._last_fingerprint:
            unchanged = Checkpoint(outcome="unchanged", snapshot=self.snapshot)
            return unchanged if self.last.saved else self.last
        self._last_fingerprint = None
        checkpoint = self._push(self.directory, mid_run=not final and self.last.saved)
        self._last_fingerprint = fingerprint
        return checkpoint

    def _push(self, directory: Path, *, mid_run: bool) -> Checkpoint:
        try:
            result, watch = push_checkpoint(directory, self._target, self._follows, mid_run=mid_run)
        except NotResumableError as error:
            if [found.code for found in error.findings] != ["run-empty"]:
                raise
            return self._record_error("waiting", error)
        self._watch, self.bytes_sent = watch or self._watch, self.bytes_sent + result.bytes_sent
        self.known_agent = result.known_agent
        if result.outcome == "behind":
            raise ConflictError(
                f"Another machine has pushed to {result.url}",
                "See `runsync status` when it is done.",
            )
        if result.outcome == "skipped":
            reasons = [found for found in result.findings if found.severity != "warns"]
            is_bad = result.verdict == "not-resumable"
            verdict = "is not resumable as it is" if is_bad else "could not be checked"
            message = f"{directory} {verdict}, so it was not stored"
            remedy = "To store it anyway, use `runsync push`; or run with --accept CODE."
            kind = NotResumableError if is_bad else UnavailableError
            return self._record_error("skipped", kind(message, remedy, reasons))
        self.snapshot, self.error = result.snapshot, None
        if result.outcome == "unchanged":
            return Checkpoint(outcome="unchanged", snapshot=result.snapshot)
        self.counts["pushed"] += 1
        logger.info("Pushed snapshot %s (%s bytes sent)", result.snapshot, f"{result.bytes_sent:,}")
        if self._keep_last is not None:
            self.prune(self._keep_last)
        return Checkpoint(outcome="pushed", snapshot=result.snapshot)

    def _record_error(self, outcome: Outcome, error: RunsyncError) -> Checkpoint:
        self.error = error
        if outcome in self.counts:
            self.counts[outcome] += 1
        if outcome != "waiting":
            codes = "".join(f" [{found.code}]" for found in error.findings[:3])
            kept = "; the local work is kept" * (outcome == "stopped")
            what = "Checkpoints stopped" if outcome == "stopped" else f"Checkpoint {outcome}"
            logger.warning("%s: %s%s%s", what, printable(error.message), codes, kept)
        return Checkpoint(outcome=outcome, snapshot=self.snapshot, error=ErrorInfo.of(error))
