"""A progress bar on stderr, for terminals and for jobs long enough to need one."""

import sys
import threading
from typing import Any, Self

from manifests.base.progress import Progress
from runsync._cli.console import Console, supports_styles

_SECONDS_BEFORE_SHOWING = 0.4


class ProgressBar:
    def __init__(self, console: Console) -> None:
        self._console = console.errors()
        self._wanted = supports_styles(sys.stderr) and not console.quiet
        self._lock = threading.Lock()
        self._latest = Progress("Working")
        self._bar: Any = None
        self._task: Any = None
        self._stage: tuple[str, str] | None = None
        self._timer = threading.Timer(_SECONDS_BEFORE_SHOWING, self._appear)

    def __enter__(self) -> Self:
        if self._wanted:
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        with self._lock:
            self._wanted = False
            if self._bar is not None:
                self._bar.stop()

    def __call__(self, progress: Progress) -> None:
        with self._lock:
            if not progress.notice:
                self._latest = progress
                self._draw()
            elif not self._console.quiet:
                self._console.line(progress.notice)

    def _appear(self) -> None:
        from rich import progress as bars
        from rich.console import Console as RichConsole
        from rich.text import Text

        class Amount(bars.ProgressColumn):
            def render(self, task: bars.Task) -> Text:
                if not task.total:
                    return Text("")
                if task.fields["unit"] != "bytes":
                    return Text(f"{task.completed:,.0f}/{task.total:,.0f} {task.fields['unit']}")
                done, rate = bars.DownloadColumn(), bars.TransferSpeedColumn()
                return Text("  ").join([done.render(task), rate.render(task)])

        with self._lock:
            if self._wanted:
                self._bar = bars.Progress(
                    bars.TextColumn("{task.description}", markup=False),
                    bars.BarColumn(),
                    Amount(),
                    bars.TimeRemainingColumn(),
                    console=RichConsole(file=sys.stderr),
                    transient=True,
                    refresh_per_second=5,
                    redirect_stdout=False,
                )
                self._draw()
                self._bar.start()

    def _draw(self) -> None:
        if self._bar is None:
            return
        now = self._latest
        if self._stage != (now.stage, now.unit):
            if self._task is not None:
                self._bar.remove_task(self._task)
            self._task = self._bar.add_task(
                now.stage, completed=now.done, total=None, unit=now.unit
            )
            self._stage = now.stage, now.unit
        self._bar.update(self._task, completed=now.done, total=now.total or None)
