"""run: pull, check, checkpoint while the agent works, and push once more at the end."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from manifests.base.documents import Text
from manifests.base.errors import ExitCode, UnavailableError, UsageError, explained
from manifests.base.progress import OnProgress
from manifests.model.report import ErrorInfo, Result
from manifests.system.claims import claim, refuse_if_claimed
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
from runsync._api.run.notices import described, logger
from runsync._api.run.steps import Target, prepare, record_end
from runsync._api.run.stop_signals import StopSignals
from syncer.format.records import JobStatus
from syncer.maintain.retention import Policy
from syncer.resume.patterns import is_pattern
from syncer.resume.start import StartRequest, StartResult
from syncer.stores.options import StoreOptions


class RunResult(Result):
    """The exit code is the agent's, unless that would hide that its work was not saved.

    `pushed` counts the checkpoints that moved the run on, and `aside` those stored aside.
    """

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
    aside: int = 0
    overtaken: bool = False
    dry_run: bool = False

    def _exit_code(self) -> int:
        return _exit_code(self.final, self.agent_exit_code, self.start)


class Job:
    """Checkpoints a run. Enter it with `with` or `async with` before the agent opens its files.

    Entering pulls and checks, and raises if the agent should not start. Leaving makes the final
    push, and raises if that fails while no other exception is propagating. Inside the block,
    SIGTERM saves the run before it ends the program or reaches the program's own handler.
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
        keep_within: Seconds | None = None,
        keep_hourly: int | None = None,
        keep_daily: int | None = None,
        keep_weekly: int | None = None,
        keep_monthly: int | None = None,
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
        dry_run: bool = False,
        store: StoreOptions | None = None,
        progress: OnProgress | None = None,
    ) -> None:
        """`every=None` leaves checkpoints to you. `attach` skips the pull and the check, for a
        directory that something is already writing. `retry_for` is how long the final push
        waits for a store that cannot be reached. With `dry_run`, `start` says what would happen,
        and nothing is pulled or pushed.
        """
        self._every = None if every is None else duration(every, "every")
        if self._every is not None and self._every.total_seconds() < 0.1:
            raise UsageError("--every is under 0.1s", "Give a longer interval.")
        self._retry_for = duration(retry_for, "retry_for")
        within = None if keep_within is None else duration(keep_within, "keep_within")
        rules = keep_last, within, keep_hourly, keep_daily, keep_weekly, keep_monthly
        self._policy = Policy(*rules) if any(rule is not None for rule in rules) else None
        options = run_options(locals())
        opened = open_remote(url, store).store
        self.url = opened.url
        self._place = local_path(directory).resolve()
        if "*" in str(self._place.parent) and not self._place.parent.exists():
            raise UsageError(
                f"{directory} has a * before its last component", "Put it only at the end."
            )
        self._target = Target(self.url, options, opened.options, encrypt)
        self._request = StartRequest(fallback, or_fresh, encrypt, attach, dry_run)
        self._cleanup, self._progress = cleanup, progress
        self._signals = StopSignals(self._save_on_signal)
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
    def overtaken(self) -> bool:
        """Whether a later job or a push has taken the run over, so checkpoints are stored aside."""
        return self._running is not None and self._running.claim.is_overtaken

    stopped = overtaken

    def checkpoint(self) -> Checkpoint:
        """Push now if anything has changed. An error is returned in the result, never raised."""
        running = self._checkpointer()
        with self._signals.deferred():
            return running.last if self._request.dry_run else running.checkpoint()

    async def acheckpoint(self) -> Checkpoint:
        from asyncio import to_thread

        return await to_thread(self.checkpoint)

    def begin(self, *, _admit: Callable[[StartResult], None] | None = None) -> StartResult:
        """Pull, check and start the checkpoints, as entering the `with` block does."""
        request = self._request._replace(admit=_admit)
        for_agent = not (request.attach or is_pattern(self._place))
        if request.dry_run and for_agent:
            refuse_if_claimed(self._place)
        lock = ExitStack() if request.dry_run else claim(self._place, self.url, for_agent=for_agent)
        with lock as held:
            started, target = prepare(self._place, self._target, request, progress=self._progress)
            self._claim = held.pop_all()
        self.start = start = started.result
        place = Path(start.directory) if start.directory else self._place
        self._target = target._replace(encrypt=start.encrypted)
        self._running = Checkpointer(place, self._target, started, self._policy)
        if self._every is not None and not request.dry_run:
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
            final = running.last
            if not self._request.dry_run:
                final = running.final_checkpoint(self._retry_for, tell)
                self._wind_up(running, succeeded, tell)
        self.result = RunResult(
            directory=str(running.directory) if running.directory else None,
            url=self.url,
            start=self.start,
            final=final,
            known_agent=running.known_agent,
            **running.counts,
            bytes_sent=running.bytes_sent,
            agent_exit_code=agent_exit_code,
            cleanup_error=running.thinner.error,
            overtaken=self.overtaken,
            dry_run=self._request.dry_run,
        )
        return self.result

    def __enter__(self) -> Self:
        self.begin()
        self._signals.install()
        return self

    def __exit__(self, _kind: object, raised: BaseException | None, *_: object) -> None:
        with self._signals.leaving():
            self._leave(raised)
        self._report_end(raised)

    async def __aenter__(self) -> Self:
        from asyncio import to_thread

        await to_thread(self.begin)
        self._signals.install()
        return self

    async def __aexit__(self, _kind: object, raised: BaseException | None, *_: object) -> None:
        from asyncio import to_thread

        with self._signals.leaving():
            await to_thread(self._leave, raised)
        self._report_end(raised)

    def _leave(self, raised: BaseException | None) -> None:
        self.finish(succeeded=_is_quiet(raised) and self._signals.received is None)

    def _report_end(self, raised: BaseException | None) -> None:
        """No way of leaving the block may hide that the work is not where a restart finds it."""
        running = self._checkpointer()
        error = None if running.last.saved else running.error
        if error and _is_quiet(raised) and self._signals.fatal is None:
            raise error
        if error is None:
            return self._signals.end_process(0)
        notice = described("Stored aside" if running.is_stored else "Not saved", error)
        logger.warning("%s", notice)
        if _never_had_files(running.last, self.start):
            return self._signals.end_process(0)
        self._signals.end_process(error.exit_code)
        if isinstance(raised, SystemExit) and isinstance(raised.code, int):
            raise SystemExit(_exit_code(running.last, raised.code, self.start)) from error
        return raised.add_note(notice) if raised else None

    def _wind_up(self, running: Checkpointer, succeeded: bool, tell: Callable[[str], None]) -> None:
        """Record how the job ended, and prune. An overtaken job no longer speaks for the run."""
        final = running.last
        is_unreachable = final.outcome == "failed" and isinstance(running.error, UnavailableError)
        if self.overtaken or is_unreachable:
            return
        state: JobStatus = "finished" if succeeded and final.saved else "failed"
        if self._request.attach and final.saved and not succeeded:
            state = "detached"
        try:
            record_end(self._target, running.claim.job, state, running.snapshot_id)
        except Exception as error:
            notice = described("The job's end was not recorded", explained(error))
            logger.info("%s", notice)
            tell(notice)
        clean_up = self._cleanup and state == "finished"
        running.thinner.finish(clean_up=clean_up, is_pressed=not succeeded)

    def _save_on_signal(self) -> None:
        if not self._request.dry_run:
            self._checkpointer().checkpoint_unless_stopped()

    def _checkpointer(self) -> Checkpointer:
        if self._running is None:
            raise UsageError("The job has not begun", "Use it as `with runsync.run(...) as job`.")
        return self._running


def _is_quiet(raised: BaseException | None) -> bool:
    return raised is None or (isinstance(raised, SystemExit) and not raised.code)


def _never_had_files(final: Checkpoint, start: StartResult | None) -> bool:
    return final.outcome == "waiting" and not (final.snapshot or (start and start.resumed))


def _exit_code(final: Checkpoint, agents: int | None, start: StartResult | None) -> int:
    own = final.error.exit_code if final.error else 0
    if final.outcome == "stopped":
        return own
    if final.outcome in ("failed", "waiting") and not _never_had_files(final, start):
        # A script that knows the agent's codes must see a difference.
        return ExitCode.UNAVAILABLE if own == agents else own
    return agents or own


run = Job
