"""run: pull, check, checkpoint while the agent works, and push once more at the end."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from manifests.base.documents import Text
from manifests.base.errors import UsageError
from manifests.base.progress import OnProgress
from manifests.model.report import ErrorInfo, Result
from manifests.system.claims import claim
from runsync._api.arguments import (
    Expect,
    Moves,
    StrPath,
    local_path,
    open_remote,
    run_options,
)
from runsync._api.durations import Seconds, duration
from runsync._api.run.checkpointer import Checkpoint, Checkpointer
from runsync._api.run.steps import Target, prepare
from syncer.maintain.retention import Policy
from syncer.resume import StartRequest, StartResult, is_pattern
from syncer.stores.options import StoreOptions


class RunResult(Result):
    """The exit code is the agent's, unless that is 0 and the final push failed."""

    directory: Text | None
    url: Text
    start: StartResult | None
    final: Checkpoint
    known_agent: bool
    pushed: int
    skipped: int
    failed: int
    bytes_sent: int
    agent_exit_code: int | None
    cleanup_error: ErrorInfo | None

    def _exit_code(self) -> int:
        return self.agent_exit_code or (self.final.error.exit_code if self.final.error else 0)


class Job:
    """Checkpoints a run. Enter it with `with` or `async with` before the agent opens its files.

    Entering pulls and checks, and raises if the agent should not start. Leaving makes the final
    push, and raises if that fails while no other exception is propagating.
    """

    def __init__(
        self,
        directory: StrPath,
        url: StrPath,
        *,
        every: Seconds | None = 30,
        fallback: bool = False,
        or_fresh: bool = False,
        attach: bool = False,
        keep_last: int | None = None,
        cleanup: bool = False,
        retry_for: Seconds = 120,
        agent: StrPath | None = None,
        session: str | None = None,
        expect: Expect | None = None,
        exclude: Sequence[str] = (),
        reset_excludes: bool = False,
        include_logins: bool = False,
        accept: Sequence[str] = (),
        path_map: Moves | None = None,
        encrypt: bool = False,
        deep: bool = False,
        jobs: int | None = None,
        store: StoreOptions | None = None,
        progress: OnProgress | None = None,
    ) -> None:
        """`every=None` leaves checkpoints to you. `attach` skips the pull and the check, for a
        directory that something is already writing. `retry_for` is how long the final push
        waits for a store that cannot be reached.
        """
        self._every = None if every is None else duration(every, "every")
        if self._every is not None and self._every.total_seconds() < 0.1:
            raise UsageError("--every is under 0.1s", "Give a longer interval.")
        self._retry_for = duration(retry_for, "retry_for")
        if keep_last is not None:
            Policy(last=keep_last)
        options = run_options(locals())
        opened = open_remote(url, store).store
        self.url = opened.url
        self._place = local_path(directory).resolve()
        if "*" in str(self._place.parent) and not self._place.parent.exists():
            raise UsageError(
                f"{directory} has a * before its last component", "Put it only at the end."
            )
        self._target = Target(self.url, options, opened.options, encrypt)
        self._request = StartRequest(fallback, or_fresh, encrypt, attach)
        self._keep_last, self._cleanup, self._progress = keep_last, cleanup, progress
        self._running: Checkpointer | None = None
        self._claim = ExitStack()
        self.start: StartResult | None = None
        self.result: RunResult | None = None

    @property
    def resumed(self) -> bool:
        return self.start is not None and self.start.resumed

    @property
    def directory(self) -> Path | None:
        """None while a pattern has no match yet."""
        if self._running is not None:
            return self._running.directory
        return None if is_pattern(self._place) else self._place

    @property
    def stopped(self) -> bool:
        """Whether checkpoints have ended because another machine pushed to the URL."""
        return self._running is not None and self._running.last.outcome == "stopped"

    def checkpoint(self) -> Checkpoint:
        """Push now if anything has changed. An error is returned in the result, never raised."""
        return self._checkpointer().checkpoint()

    async def acheckpoint(self) -> Checkpoint:
        from asyncio import to_thread

        return await to_thread(self.checkpoint)

    def begin(self) -> StartResult:
        """Pull, check and start the checkpoints, as entering the `with` block does."""
        for_agent = not (self._request.attach or is_pattern(self._place))
        with claim(self._place, self.url, for_agent=for_agent) as held:
            self.start = start = prepare(
                self._place, self._target, self._request, progress=self._progress
            )
            self._claim = held.pop_all()
        place = Path(start.directory) if start.directory else self._place
        self._running = Checkpointer(place, self._target, self._keep_last, start.follows)
        if self._every is not None:
            self._running.start(self._every)
        return start

    def finish(
        self,
        *,
        succeeded: bool,
        agent_exit_code: int | None = None,
        tell: Callable[[str], None] = lambda _notice: None,
    ) -> RunResult:
        """Make the final push, as leaving the block does, without raising. `tell` gets notices."""
        running = self._checkpointer()
        with self._claim:
            running.stop()
            final = running.final_checkpoint(self._retry_for, tell)
            if self._cleanup and succeeded and final.saved:
                running.prune(1)
        self.result = RunResult(
            directory=str(running.directory) if running.directory else None,
            url=self.url,
            start=self.start,
            final=final,
            known_agent=running.known_agent,
            **running.counts,
            bytes_sent=running.bytes_sent,
            agent_exit_code=agent_exit_code,
            cleanup_error=running.prune_error,
        )
        return self.result

    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, _kind: object, raised: BaseException | None, *_: object) -> None:
        saved = self.finish(succeeded=raised is None).final.saved
        # Raise over sys.exit(0) too, which would otherwise report success for unsaved work.
        is_quiet = raised is None or (isinstance(raised, SystemExit) and not raised.code)
        if is_quiet and not saved and (error := self._checkpointer().error):
            raise error

    async def __aenter__(self) -> Self:
        from asyncio import to_thread

        return await to_thread(self.__enter__)

    async def __aexit__(self, kind: object, raised: BaseException | None, *_: object) -> None:
        from asyncio import to_thread

        await to_thread(self.__exit__, kind, raised)

    def _checkpointer(self) -> Checkpointer:
        if self._running is None:
            raise UsageError("The job has not begun", "Use it as `with runsync.run(...) as job`.")
        return self._running


run = Job
