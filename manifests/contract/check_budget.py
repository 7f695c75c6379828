"""Ration SQLite's checks of large databases among the checkpoints in the middle of a run."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from manifests.base.findings import Finding
from manifests.model.manifest import DatabaseState
from manifests.sqlite.image import DatabaseImage

_SHARE_OF_TIME = 0.01
_ALWAYS_CHECKED = 8 * 2**20


@dataclass
class _Round:
    """The checks since all were last due. For each that passed, its warning if it gave one."""

    passed: dict[tuple[Path, int, str], Finding | None] = field(default_factory=dict)
    next_at: float = field(default_factory=time.monotonic)


# By the run's directory. Its checkpoints share a process, and any other process checks everything.
_rounds: dict[Path, _Round] = {}


class CheckBudget:
    """With `mid_run`, checks that passed are repeated only as their share of the time allows."""

    def __init__(self, directory: Path | None = None, *, mid_run: bool = False) -> None:
        last = _rounds.pop(directory, None) if directory else None
        is_early = mid_run and last is not None and time.monotonic() < last.next_at
        self._round = last if last and is_early else _Round()
        self._directory, self._is_early, self.mid_run = directory, is_early, mid_run
        self.skipped: set[Path] = set()
        self._keep_round()

    def examine(self, image: DatabaseImage, *, deep: bool) -> DatabaseState:
        states: list[DatabaseState] = []

        def check() -> Finding | None:
            states.append(image.examine(deep=deep))
            return states[0].problem

        problem = self.run(image, f"{deep=} {image.original.path}", check)
        state = states[0] if states else image.examine(deep=deep, check=False)
        return state.model_copy(update={"problem": state.problem or problem})

    def run(
        self, image: DatabaseImage, kind: str, check: Callable[[], Finding | None]
    ) -> Finding | None:
        """The result of `check`, or else the warning that it gave last time, if any."""
        file, file_stat = image.original.file, image.original.file_stat
        key, current = (file, file_stat.inode, kind), self._round
        if self._is_early and key in current.passed:
            self.skipped.add(file)
            return current.passed[key]
        current.passed.pop(key, None)
        started = time.thread_time()
        problem = check()
        if file_stat.size > _ALWAYS_CHECKED and (problem is None or problem.severity == "warns"):
            current.passed[key] = problem
            current.next_at += (time.thread_time() - started) / _SHARE_OF_TIME
            self._keep_round()
        return problem

    def _keep_round(self) -> None:
        if self._directory and self._round.passed:
            _rounds[self._directory] = self._round
