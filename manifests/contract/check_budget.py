"""Ration SQLite's checks of large databases among the checkpoints in the middle of a run."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from manifests.base.findings import Finding
from manifests.model.manifest import DatabaseState
from manifests.sqlite.image import DatabaseImage

_SHARE_OF_TIME = 0.01
_ALWAYS_CHECKED = 8 * 2**20


class _Passed(NamedTuple):
    inode: int
    due_at: float
    warning: Finding | None


# By file and kind of check. The checkpoints of a run share a process, and any other one checks all.
_passed: dict[tuple[Path, str], _Passed] = {}


@dataclass
class CheckBudget:
    """With `mid_run`, a check that passed is not repeated until it has used only its share."""

    mid_run: bool = False
    skipped: set[Path] = field(default_factory=set)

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
        last = _passed.get((file, kind))
        if (
            self.mid_run
            and last
            and last.inode == file_stat.inode
            and time.monotonic() < last.due_at
        ):
            self.skipped.add(file)
            return last.warning
        _passed.pop((file, kind), None)
        started = time.thread_time()
        problem = check()
        if file_stat.size > _ALWAYS_CHECKED and (problem is None or problem.severity == "warns"):
            due_at = time.monotonic() + (time.thread_time() - started) / _SHARE_OF_TIME
            _passed[file, kind] = _Passed(file_stat.inode, due_at, problem)
        return problem
