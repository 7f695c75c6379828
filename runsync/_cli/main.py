"""The `runsync` command, and the one place where errors become exit codes."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from importlib import import_module
from keyword import iskeyword
from typing import NoReturn

import click

import runsync
from manifests.base.errors import RunsyncError, UsageError, explained

# Each command's module, in the order of --help. A module is imported only when it is used.
_COMMANDS = {
    "sessions": "sessions",
    "export": "transfer",
    "import": "transfer",
    "push": "sync",
    "pull": "sync",
    "check": "local",
    "manifest": "local",
    "verify": "local",
    "status": "sync",
    "log": "sync",
    "diff": "browse",
    "ls": "browse",
    "cat": "browse",
    "backup": "upkeep",
    "restore": "upkeep",
    "copy": "copy",
    "scrub": "upkeep",
    "prune": "upkeep",
    "rm": "upkeep",
    "run": "run",
}
# What similar tools call these commands.
_ALSO_CALLED = {
    "push": "upload save put sync",
    "pull": "download get fetch clone sync",
    "log": "history snapshots",
    "ls": "list",
    "copy": "cp mirror replicate",
    "prune": "gc forget",
    "rm": "remove delete",
    "run": "resume",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = import_module(f"runsync._cli.commands.{_COMMANDS[cmd_name]}")
        found: click.Command = getattr(module, cmd_name + "_" * iskeyword(cmd_name))
        return found

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not ctx.resilient_parsing and args[0] not in _COMMANDS and args[0][:1] != "-":
            raise _no_such_command(args[0])
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _refuse_repeats(command, rest)
        return name, command, rest


def _no_such_command(typed: str) -> UsageError:
    from difflib import get_close_matches

    word = typed.lower()
    meant = [name for name, others in _ALSO_CALLED.items() if word in others.split()]
    # A swap of two letters scores low in a short name, so compare the letters alone first.
    meant = meant or [name for name in _COMMANDS if sorted(name) == sorted(word)]
    meant = meant or get_close_matches(word, _COMMANDS, n=2)
    guess = f"Did you mean {' or '.join(meant)}? " if meant else ""
    return UsageError(f"No such command '{typed}'.", f"{guess}See runsync --help")


def _refuse_repeats(command: click.Command, words: list[str]) -> None:
    """click keeps only the last value of an option that takes one, and would drop the others."""
    params = [copy(param) for param in command.params]
    single = [p for p in params if isinstance(p, click.Option) and not (p.is_flag or p.multiple)]
    for option in single:
        option.multiple = True
    collecting = click.Command(command.name, params=params)
    context = click.Context(collecting, resilient_parsing=True, ignore_unknown_options=True)
    given = collecting.make_parser(context).parse_args(list(words))[0]
    for option in single:
        if isinstance(values := given.get(option.name or ""), list) and len(set(values)) > 1:
            raise UsageError(
                f"{option.opts[-1]} was given {len(values)} times, but takes one value",
                "Give it once.",
            )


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


class _InterruptedError(RunsyncError):
    code = "interrupted"


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, so that it runs the same cleanup as Ctrl-C."""

    number = signal.SIGTERM


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _terminate)
    code = run(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(code)  # all work is on disk, so do not wait for threads that a failure left running


def run(arguments: Sequence[str]) -> int:
    code = None
    try:
        return int(cli.main(arguments, prog_name="runsync", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return int(UsageError.exit_code)
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "runsync"
        failure: RunsyncError = UsageError(error.format_message(), f"See {path} --help")
    except (click.Abort, KeyboardInterrupt) as stop:
        code = 128 + getattr(stop.__cause__ or stop, "number", signal.SIGINT)
        failure = _InterruptedError("Interrupted", "Nothing is lost; run the command again.")
    except Exception as error:
        if os.environ.get("RUNSYNC_DEBUG") and not isinstance(error, RunsyncError):
            raise
        failure = explained(error)
    return _report(failure, code, arguments)


def _report(failure: RunsyncError, code: int | None, arguments: Sequence[str]) -> int:
    from manifests.model.report import ErrorInfo
    from runsync._cli.console import Console

    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    error = ErrorInfo.of(failure).model_copy(update={"exit_code": code} if code else {})
    console = Console(as_json="--json" in own, verbose="-v" in own or "--verbose" in own)
    is_stdout_taken = "export" in own[:1] and "-" in arguments
    with suppress(OSError):
        console._replace(to_stderr=is_stdout_taken).fail(error)
    return error.exit_code


def _terminate(_number: int, _frame: object) -> NoReturn:
    raise _Terminated
