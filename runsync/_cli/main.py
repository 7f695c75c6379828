"""The `runsync` command, and the one place where errors become exit codes."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

import click

import runsync
from manifests.errors import RunsyncError, UnavailableError, UsageError, disk_error

# In the order of the help. Each is imported only when it is used.
_COMMANDS = {
    "push": "sync",
    "pull": "sync",
    "check": "local",
    "manifest": "local",
    "verify": "local",
    "status": "sync",
    "log": "sync",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = import_module(f"runsync._cli.{_COMMANDS[cmd_name]}_commands")
        found: click.Command = getattr(module, cmd_name)
        return found


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(runsync.__version__, prog_name="runsync", message="%(prog)s %(version)s")
def cli() -> None:
    """Move an AI agent's run between machines, and know that it will resume.

    \b
    Example:
      runsync push strix_runs/scan1 s3://bucket/runs/scan1
      runsync pull s3://bucket/runs/scan1 strix_runs/scan1

    \b
    Exit codes:
      0 done, resumable   1 not resumable    2 wrong usage or password
      3 conflict          4 could not tell   5 no such run or snapshot
    """


class InterruptedByUserError(RunsyncError):
    code = "interrupted"


def main() -> NoReturn:
    # Start-up makes objects by the hundred thousand, and next to no garbage.
    gc.set_threshold(200_000, 20, 20)
    signal.signal(signal.SIGTERM, _interrupt)
    code = run(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(code)  # everything is on disk; do not wait for threads that a failure left behind


def run(arguments: Sequence[str]) -> int:
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    try:
        return int(cli.main(arguments, prog_name="runsync", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return int(UsageError.exit_code)
    except (click.Abort, KeyboardInterrupt) as stop:
        cause = stop.__cause__ or stop
        code = 128 + (cause.args[0] if cause.args else signal.SIGINT)
        failure: RunsyncError = InterruptedByUserError(
            "Interrupted", "Nothing is lost; run the command again to go on."
        )
    except Exception as error:
        if os.environ.get("RUNSYNC_DEBUG") and not isinstance(
            error, RunsyncError | click.UsageError
        ):
            raise
        failure = _explained(error)
        code = failure.exit_code
    from runsync._cli.console import Console

    Console(as_json="--json" in own, verbose="-v" in own or "--verbose" in own).fail(failure, code)
    return int(code)


def _explained(error: Exception) -> RunsyncError:
    if isinstance(error, RunsyncError):
        return error
    if isinstance(error, click.UsageError):
        path = error.ctx.command_path if error.ctx else "runsync"
        return UsageError(error.format_message(), f"See {path} --help")
    if isinstance(error, OSError):
        return disk_error(error)
    return UnavailableError(
        f"runsync met a fault of its own: {type(error).__name__}: {error}",
        "Set RUNSYNC_DEBUG=1 for the traceback, and report it.",
    )


def _interrupt(number: int, _frame: object) -> NoReturn:
    raise KeyboardInterrupt(number)
