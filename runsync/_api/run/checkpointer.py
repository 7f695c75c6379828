"""Checkpoint a directory while an agent works in it."""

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
from manifests.base.text import command
from manifests.model.report import ErrorInfo
from manifests.system.watch import Fingerprint, Watch
from runsync._api.run.notices import Notices, described, logger
from runsync._api.run.steps import Attempt, Target, push_checkpoint
from runsync._api.run.thinning import Thinner
from syncer.maintain.retention import Policy
from syncer.push.push import PushResult
from syncer.resume.patterns import is_pattern, matches
from syncer.resume.start import Started
from syncer.tracking.takeover import Claim

Outcome = Literal["pushed", "unchanged", "waiting", "skipped", "failed", "stopped"]

_TROUBLES = {
    "waiting": "Checkpoint skipped",
    "skipped": "Checkpoint skipped",
    "failed": "Checkpoint failed",
    "stopped": "Overtaken",
}
_PATTERN_POLL_SECONDS = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 5.0


class Checkpoint(Model):
    """`waiting`: no run yet. `skipped`: not resumable. `stopped`: the job is overtaken.

    `snapshot` is the job's last that a restart could resume from. `stored_as` is the one that holds
    the files as they are now, which after `skipped` or `stopped` may be stored aside.
    """

    outcome: Outcome
    snapshot: int | None = None
    stored_as: int | None = None
    error: ErrorInfo | None = None

    @property
    def saved(self) -> bool:
        return self.outcome in ("pushed", "unchanged")


class Checkpointer:
    """Returns errors instead of raising them, and leaves the run's files to a worker process."""

    def __init__(
        self, place: Path, target: Target, started: Started, policy: Policy | None
    ) -> None:
        self._place, self._target = place, target
        self._notices = Notices()
        self.thinner = Thinner(target, policy, self._notices)
        self.claim, self._follows = started.claim, started.result.follows
        self.directory = None if is_pattern(place) else place
        self._already_there = set() if self.directory else matches(place)
        self._watch = Watch(tuple(target.options.exclude))
        self._last_fingerprint: Fingerprint | None = None  # at the last completed attempt
        self._lock, self._stop = threading.RLock(), threading.Event()
        self._timer: threading.Thread | None = None
        self.last = Checkpoint(outcome="waiting")
        self.error: RunsyncError | None = None
        self.snapshot_id: str | None = None  # of the last snapshot, even if it is stored aside
        self.snapshot: int | None = None
        self.counts = {"pushed": 0, "skipped": 0, "failed": 0, "aside": 0}
        self.bytes_sent = 0
        self.known_agent = False

    @property
    def is_stored(self) -> bool:
        return self.last.stored_as is not None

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
            try:
                self.last = self._attempt(final)
            except Exception as error:
                self.last = self._record_error("failed", explained(error), final)
            if self.error and not (final or self.is_stored or self._awaits_session(self.error)):
                self._notices.still_unsaved(self.error)
            return self.last

    def checkpoint_unless_stopped(self) -> None:
        """For a thread that may come too late: nothing may follow the final checkpoint."""
        with self._lock:
            if not self._stop.is_set():
                self.checkpoint()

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

    def _tick(self, every: float) -> None:
        due = time.monotonic() + every
        while True:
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
            self._last_fingerprint = None
            return self._record_error("waiting", absent, final)
        # Taken before the push, so that whatever is written during it counts as new.
        fingerprint = self._watch.fingerprint(self.directory)
        if not final and fingerprint is not None and fingerprint == self._last_fingerprint:
            unchanged = self.last.model_copy(update={"outcome": "unchanged"})
            return unchanged if self.last.saved else self.last
        self._last_fingerprint = None
        return self._push(self.directory, fingerprint, final=final)

    def _push(self, directory: Path, fingerprint: Fingerprint | None, *, final: bool) -> Checkpoint:
        is_first, mid_run = self.snapshot_id is None, not final and self.is_stored
        databases = fingerprint.wal_databases if fingerprint else ()
        attempt = Attempt(self.claim, self._follows, is_first, final, mid_run, databases)
        try:
            result, watch, may_lack_write = push_checkpoint(directory, self._target, attempt)
        except NotResumableError as error:
            if [found.code for found in error.findings] != ["run-empty"]:
                raise
            self._last_fingerprint = fingerprint
            return self._record_error("waiting", error, final)
        self._last_fingerprint = None if may_lack_write else fingerprint
        self._watch, self.bytes_sent = watch or self._watch, self.bytes_sent + result.bytes_sent
        self.known_agent = result.known_agent
        if result.snapshot is None:
            return self._record_error("skipped", _unfit_error(result), final)
        self._notices.gaps(result.findings)
        self.claim = Claim(self.claim.job, self.claim.is_overtaken or result.is_overtaken)
        self.snapshot_id, is_new = result.snapshot_id, result.outcome != "unchanged"
        if is_new:
            self.counts["aside" if result.is_aside else "pushed"] += 1
            where, sent = " aside" * result.is_aside, f"{result.bytes_sent:,}"
            logger.info("Pushed snapshot %s%s (%s bytes sent)", result.snapshot, where, sent)
        if not result.is_aside and _is_fit(result):
            self.snapshot = result.snapshot
        if not final:
            self._notices.relief()
        if self.claim.is_overtaken:
            return self._record_error("stopped", _overtaken_error(result), final, result.snapshot)
        if not _is_fit(result):
            return self._record_error("skipped", _unfit_error(result), final, result.snapshot)
        self.error = None
        self.thinner.is_newest_checked = result.is_fully_checked
        if is_new:
            self.thinner.note_checkpoint(result.bytes_sent, is_last=final)
        outcome: Outcome = "pushed" if is_new else "unchanged"
        return Checkpoint(outcome=outcome, snapshot=result.snapshot, stored_as=result.snapshot)

    def _record_error(
        self, outcome: Outcome, error: RunsyncError, final: bool, stored_as: int | None = None
    ) -> Checkpoint:
        self.error = error
        if outcome in self.counts:
            self.counts[outcome] += 1
        what = _TROUBLES[outcome]
        if outcome == "waiting" and self.snapshot_id is None:
            logger.debug("%s", described(what, error))  # the agent has yet to write its first file
        elif final or self._awaits_session(error):  # the result tells of the end
            logger.info("%s", described(what, error))
        else:
            self._notices.trouble(what, error)
        info = ErrorInfo.of(error)
        return Checkpoint(outcome=outcome, snapshot=self.snapshot, stored_as=stored_as, error=info)

    def _awaits_session(self, error: RunsyncError) -> bool:
        """A home has nothing to lose before its first session."""
        return self.snapshot is None and {found.code for found in error.findings} == {"no-session"}


def _is_fit(result: PushResult) -> bool:
    """By the verdict that was stored, which leaves out what only this machine lacks."""
    return result.stored_verdict == "resumable"


def _unfit_error(result: PushResult) -> RunsyncError:
    reasons = [found for found in result.findings if found.severity != "warns"]
    is_bad = result.stored_verdict == "not-resumable"
    kind = NotResumableError if is_bad else UnavailableError
    state = (
        f"{result.directory} {'is not resumable as it is' if is_bad else 'could not be checked'}"
    )
    if result.snapshot is None:
        remedy = "To store it anyway, use `runsync push`; or run with --accept CODE."
        return kind(f"{state}, so it was not stored", remedy, reasons)
    message = f"{state}, so a restart will not resume from it"
    return kind(message, f"--accept CODE waives a finding. To fetch it: {_fetch(result)}", reasons)


def _overtaken_error(result: PushResult) -> ConflictError:
    return ConflictError(
        f"Another job or a push has taken over {result.url}, so this job's further work is stored "
        "aside, and no restart resumes from it",
        f"To fetch this job's work: {_fetch(result)}",
    )


def _fetch(result: PushResult) -> str:
    salvage = [] if _is_fit(result) else ["--salvage"]
    at = (result.snapshot_id or "")[:8]
    return command("runsync", "pull", result.shorthand or result.url, "DIR", "--at", at, *salvage)
