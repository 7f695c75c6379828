"""Prune a job's old checkpoints, beside the checkpoints and only now and then."""

import threading
from dataclasses import replace

from manifests.base.errors import explained
from manifests.model.report import ErrorInfo
from runsync._api.run.notices import Notices
from runsync._api.run.steps import Target, thin
from syncer.maintain.retention import Policy

_FEWEST_CHECKPOINTS = 8
_MOST_BYTES = 256 * 2**20
_QUICK_TO_READ = 200  # snapshots
_SECONDS_WHEN_STOPPED = 5


def is_due(checkpoints: int, sent: int, kept: int) -> bool:
    """A prune reads all `kept` snapshots, so it waits until half as many again have come.

    Large checkpoints do not wait so long, because the store would grow by too much.
    """
    return checkpoints >= max(_FEWEST_CHECKPOINTS, kept // 2) or (
        sent >= _MOST_BYTES and checkpoints * _QUICK_TO_READ >= kept
    )


class Thinner:
    """Without a `policy` it prunes nothing, unless `finish` is told to clean up."""

    def __init__(self, target: Target, policy: Policy | None, notices: Notices) -> None:
        self._target, self._policy, self._notices = target, policy, notices
        self._checkpoints = self._sent = 0  # since the last prune began
        self._kept = 0
        self._thread: threading.Thread | None = None
        self.error: ErrorInfo | None = None
        # After a checkpoint that skipped SQLite's check, a prune could leave only damaged ones.
        self.is_newest_checked = True

    def note_checkpoint(self, sent: int, *, is_last: bool) -> None:
        self._checkpoints, self._sent = self._checkpoints + 1, self._sent + sent
        must_wait = is_last or (self._thread is not None and self._thread.is_alive())
        if self._policy and not must_wait and is_due(self._checkpoints, self._sent, self._kept):
            self._start(self._policy)

    def finish(self, *, clean_up: bool, is_pressed: bool) -> None:
        """`is_pressed`: a SIGKILL may follow, so wait only briefly. A prune is safe to abandon."""
        if clean_up:
            self._start(Policy(last=1, ended_checked=True))
        elif self._policy and self._checkpoints and self._kept <= _QUICK_TO_READ:
            self._start(self._policy)
        if self._thread is not None:
            self._thread.join(_SECONDS_WHEN_STOPPED if is_pressed else None)

    def _start(self, policy: Policy) -> None:
        if not self.is_newest_checked:
            return
        self._checkpoints = self._sent = 0
        self._thread = threading.Thread(
            target=self._prune, args=[policy, self._thread], daemon=True
        )
        self._thread.start()

    def _prune(self, policy: Policy, earlier: threading.Thread | None) -> None:
        if earlier is not None:
            earlier.join()
        try:
            # Nobody chose to delete the work that a job started over or stored aside.
            self._kept, self.error = thin(self._target, replace(policy, overridden=True)), None
        except Exception as error:
            if not threading.main_thread().is_alive():  # abandoned: no pool takes work any more
                return
            self.error = ErrorInfo.of(explained(error))
            self._notices.trouble("Prune failed", explained(error))
            self._kept = max(self._kept * 2, _FEWEST_CHECKPOINTS * 4)  # so try less often
