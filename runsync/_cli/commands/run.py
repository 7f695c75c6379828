"""The `run` command."""

import logging
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import click

import runsync
from manifests.base.errors import UsageError
from manifests.base.text import command, count, printable
from manifests.system import disk
from runsync._cli import options
from runsync._cli.agent_process import Signals, supervise
from runsync._cli.console import Console, Styled
from runsync._cli.invocation import api_arguments, call, present, take_console
from runsync._cli.reports import brief_facts
from runsync._cli.values import Duration, age, size

_STDERR = 2


@click.command(short_help="Run an agent so that it survives the loss of its machine.")
@click.argument("directory", metavar="DIR", type=options.PATH)
@click.argument("url")
@click.argument("words", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--resume",
    metavar="COMMAND",
    help="Start this instead when there is a run to resume. {name} and {dir} are filled in.",
)
@click.option("--every", type=Duration(), default="30s", help="Checkpoint interval. Default: 30s")
@click.option(
    "--grace",
    type=Duration(),
    default="15s",
    help="How long the agent may take to exit after SIGTERM. Default: 15s",
)
@click.option(
    "--retry-for",
    type=Duration(),
    default="2m",
    help="How long to retry the final push if the store is unreachable. Default: 2m",
)
@options.flag("--fallback", "If the run is not resumable, go back to the last snapshot that is.")
@options.flag("--or-fresh", "If the run is not resumable, set its files aside and start anew.")
@options.retention
@options.flag("--cleanup", "After a successful finish, prune to the final snapshot.")
@click.option("--log", "log_file", type=options.PATH, metavar="FILE", help="Log checkpoints here.")
@options.judging
@options.selecting
@options.encrypt
@options.uploading
@options.dry_run
@options.output
def run(
    words: tuple[str, ...], resume: str | None, grace: timedelta, log_file: str | None, **flags: Any
) -> int:
    """Pull DIR if URL has a newer run, check it, start COMMAND, and checkpoint while it works.

    Repeat the same line on any machine to resume. The agent sees RUNSYNC_RESUMED=1 or 0.
    For an agent that names its own directory, end DIR in a quoted *. With no COMMAND, checkpoint
    a directory that something else is writing, until stopped. The --keep rules thin old
    checkpoints as `prune` would; without one, all are kept.

    \b
    Example:
      runsync run job1 s3://bucket/runs/job1 --resume 'agent --resume job1' -- agent --name job1
      runsync run 'strix_runs/*' s3://bucket/runs/scan1 \\
          --resume 'strix -n --resume {name}' -- strix -n -t https://app.example.com
    """
    console = take_console(flags)
    resume_words = _resume_words(resume, words, flags)
    shown = logging.WARNING if words or console.quiet else logging.INFO
    log_path = _start_log(log_file, flags["directory"], shown, dry_run=flags["dry_run"])
    jobs: list[runsync.Job] = []

    def begin(**arguments: Any) -> "runsync.StartResult":
        jobs.append(runsync.run(**arguments, attach=not words))
        return jobs[-1].begin(_admit=partial(_require_program, words, resume_words))

    start = call(begin, console, api_arguments(flags))
    job, code = jobs[-1], None
    chosen = _chosen(words, resume_words, start)
    if flags["dry_run"]:
        present(console, job.finish(succeeded=True), lambda out, _: _show_plan(out, start, chosen))
        return 0
    signals = Signals()
    _show_start(console.errors(), start, attached=not words)
    if words:
        output = _STDERR if console.as_json else None  # so that stdout holds only the result
        try:
            code = supervise(
                chosen, _agent_environment(job), signals, grace.total_seconds(), output
            )
        except UsageError:
            job.finish(succeeded=False)
            raise
    else:
        signals.wait()
    signals.guard_final_push(console.errors().line)

    def tell(notice: str) -> None:
        with suppress(OSError):
            console.errors().line(notice)

    succeeded = code == 0 and not signals.was_stopped
    result = job.finish(succeeded=succeeded, agent_exit_code=code, tell=tell)
    with suppress(OSError):  # after SIGHUP the terminal is gone, so printing can fail
        present(console, result, lambda out, ended: _show_end(out.errors(), ended, log_path))
        if result.cleanup_error is not None and not console.as_json:
            console.errors().error(result.cleanup_error, "Not pruned: ")
    return result.exit_code


def _resume_words(resume: str | None, words: Sequence[str], flags: dict[str, Any]) -> list[str]:
    """Split and check --resume now, so that a mistake shows before the machine is lost."""
    if not words and (resume or any(flags[name] for name in ("fallback", "or_fresh", "cleanup"))):
        raise UsageError(
            "--resume, --fallback, --or-fresh and --cleanup need a command",
            "Put the command that starts the agent after --",
        )
    if words and Path(words[0]).is_dir() and not shutil.which(words[0]):
        raise UsageError(f"{words[0]} is a directory, not a command", "Quote a DIR that ends in *.")
    try:
        resume_words = shlex.split(resume or "")
    except ValueError as error:
        raise UsageError(f"--resume cannot be split: {error}", "Check its quotes.") from None
    if resume is not None and not resume_words:
        raise UsageError("--resume is empty", "Give a command, or drop it.")
    for program in (*words[:1], *resume_words[:1]):
        # A program given by path may be inside the run, which has not been pulled yet.
        if "/" not in program and not shutil.which(program):
            raise UsageError(
                f"There is no program {command(program)}",
                "Check PATH. --resume is not run by a shell; use sh -c '...' if it needs one.",
            )
    return resume_words


def _chosen(words: Sequence[str], resume: Sequence[str], start: "runsync.StartResult") -> list[str]:
    if not (start.resumed and start.directory and resume):
        return list(words)
    values = {"{name}": Path(start.directory).name, "{dir}": start.directory}
    return [re.sub(r"\{(name|dir)\}", lambda found: values[found[0]], word) for word in resume]


def _require_program(
    words: Sequence[str], resume: Sequence[str], start: "runsync.StartResult"
) -> None:
    """After the pull, which may bring the program, and before this job overtakes another."""
    for program in _chosen(words, resume, start)[:1]:
        if not shutil.which(program):
            cause = "it is not executable" if os.path.exists(program) else "there is no such file"
            raise UsageError(f"{command(program)} cannot be started: {cause}", "Check the command.")


def _agent_environment(job: "runsync.Job") -> dict[str, str]:
    # Agents copy their environment into their history, so never give them the password.
    hidden = ("RUNSYNC_PASSWORD", "RUNSYNC_PASSWORD_FILE")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    environment["RUNSYNC_RESUMED"] = str(int(job.resumed))
    return environment | ({"RUNSYNC_DIR": str(job.directory)} if job.directory else {})


def _start_log(asked: str | None, directory: str, shown: int, *, dry_run: bool) -> Path | None:
    """The log gets everything, and stderr what is at least of the level `shown`."""
    from platformdirs import user_log_path

    if asked and Path(asked).resolve().is_relative_to(Path(directory).resolve()):
        # The log would look like a run to resume, and each checkpoint would trigger another.
        raise UsageError(f"The log {asked} lies inside the run", "Give --log a file outside DIR.")
    logger, logging.raiseExceptions = logging.getLogger("runsync"), False
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if dry_run:
        return None
    stderr = logging.StreamHandler(sys.stderr)
    stderr.setLevel(shown)
    # Among an agent's own output, a line must say whose it is.
    stderr.setFormatter(logging.Formatter("runsync: " * (shown > logging.INFO) + "%(message)s"))
    logger.addHandler(stderr)
    path = Path(asked) if asked else user_log_path("runsync") / "run.log"
    try:
        disk.make_folders(path.parent)
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError as error:
        if asked:
            raise UsageError(
                f"{path} cannot be written: {error.strerror}", "Check --log."
            ) from None
        return None  # the default log is optional: a container may have no home directory
    handler = logging.StreamHandler(os.fdopen(descriptor, "w", errors="backslashreplace"))
    label = printable(directory).replace("%", "%%")
    handler.setFormatter(logging.Formatter(f"%(asctime)s {label} [%(process)d] %(message)s"))
    logger.addHandler(handler)
    return path


def _show_start(console: Console, start: "runsync.StartResult", *, attached: bool) -> None:
    if not console.quiet:
        console.line(Styled(_start_line(start, attached), bold=True))
        if start.overtakes:
            console.line(f"  Taking over from a job on {start.overtakes}, which has not ended")
        console.findings(start.findings)
    elif not start.resumed:  # the first checkpoint decides this for good
        console.findings([found for found in start.findings if found.code == "not-encrypted"])
    for loss in start.lost:
        console.line(Styled("  Going on without ", "yellow"), loss)


def _show_plan(console: Console, start: "runsync.StartResult", words: Sequence[str]) -> None:
    console.line("Dry run: nothing was changed, and nothing was started.")
    _show_start(console, start, attached=not words)
    if start.source == "store":
        console.line(f"  It would be pulled into {start.directory}")
    if words:
        console.line("  The command would be: ", command(*words))


def _start_line(start: "runsync.StartResult", attached: bool) -> str:
    if attached:
        return f"Checkpointing to {start.url} until stopped"
    if not start.resumed:
        return (
            f"Starting a new run, with {'encrypted ' * start.encrypted}checkpoints to {start.url}"
        )
    facts = brief_facts(start.facts)
    if start.created is not None:
        parts = [f"snapshot {start.snapshot}", facts, f"saved {age(start.created)} on {start.host}"]
    else:
        ahead = f"ahead of snapshot {start.snapshot}" if start.snapshot else "not stored yet"
        parts = ["the local run", ahead, facts]
    return "Resuming from " + ", ".join(filter(None, parts))


def _show_end(console: Console, result: "runsync.RunResult", log_path: Path | None) -> None:
    final = result.final
    troubles = [f"{n} {what}" for what in ("skipped", "failed") if (n := getattr(result, what))]
    aside = [f"{result.aside} stored aside"] * bool(result.aside)
    tally = ", ".join(
        [count(result.pushed, "checkpoint"), *aside, *troubles, f"{size(result.bytes_sent)} sent"]
    )
    if final.error is None:
        state = "resumable" if result.known_agent else "intact, but its agent is unknown"
        saved = f"snapshot {final.snapshot} of {result.url} is {state} ({tally})"
        console.line(Styled("Saved: ", "green", bold=True), saved)
    else:
        labels = {"stopped": "Overtaken: ", "skipped": "Not saved as resumable: "}
        console.error(final.error, labels.get(final.outcome, "Not saved: "))
        kept = (
            f"stored as snapshot {final.stored_as}" if final.stored_as else "only on this machine"
        )
        number = final.snapshot or (result.start.snapshot if result.start else None)
        last = f"snapshot {number}" if number else "none"
        console.line(f"  The final state is {kept}. The last checkpoint: {last} ({tally})")
        if result.agent_exit_code not in (None, 0, result.exit_code):
            console.line(f"  The agent's own exit code was {result.agent_exit_code}")
    if log_path is not None and (troubles or final.error or console.verbose):
        console.line(f"  Log: {log_path}")
