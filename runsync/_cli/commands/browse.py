"""ls, cat and diff."""

import signal
import stat
import sys
from datetime import UTC, datetime, timedelta
from typing import Any

import click

import runsync
from manifests.base.errors import UsageError
from manifests.base.text import count
from runsync._cli import options
from runsync._cli.console import Console, Styled
from runsync._cli.invocation import invoke
from runsync._cli.reports import show_changes
from runsync._cli.run_table import show_listing
from runsync._cli.values import Duration, Moment, local_time, size

_FILE_TYPES = {"directory": stat.S_IFDIR, "link": stat.S_IFLNK}
_EPOCH = datetime.fromtimestamp(0, UTC)


@click.command(short_help="List stored runs, or one run's files.")
@click.argument("url")
@options.flag("--files", "List the files of the snapshot.")
@options.at
@click.option(
    "--max-age",
    type=Duration(),
    help="Exit 1 if an unfinished run has no resumable snapshot this recent.",
)
@options.metrics
@options.store
@options.output
def ls(**flags: Any) -> int:
    """List the run at URL, or the runs under it, with state, verdict, age and stored bytes.

    A run is running, finished, failed or stale. "Last good" is the age of its last resumable
    snapshot. Columns that do not fit the terminal are left out; -v shows them all.

    \b
    Example:
      runsync ls s3://bucket/runs --max-age 2h
      runsync ls s3://bucket/runs/scan1 --files --at 3
    """
    return invoke(runsync.ls, _show_ls, flags)


@click.command(short_help="Print one stored file.")
@click.argument("url")
@click.argument("path")
@options.at
@options.limit_rate
@options.store
@options.output
def cat(**flags: Any) -> int:
    """Write the stored file PATH to stdout, checked against its hash.

    \b
    Example:
      runsync cat s3://bucket/runs/scan1 vulnerabilities/vuln-0001.md
    """
    if not flags["as_json"]:
        if sys.stdout is None:
            raise UsageError("The standard output is closed", "Redirect it: ... > FILE")
        flags["output"] = _TerminalText() if sys.stdout.isatty() else sys.stdout.buffer
        flags["quiet"] = True  # a progress bar would be mixed into the file's text
    try:
        return invoke(runsync.cat, lambda _console, _result: None, flags)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE


@click.command(short_help="Compare directories and snapshots.")
@click.argument("old", metavar="DIR|URL", type=options.PATH)
@click.argument("new", metavar="[DIR|URL]", required=False, type=options.PATH)
@click.option(
    "--at",
    type=Moment(),
    multiple=True,
    metavar="N|ID|TIME",
    help="The snapshot of the first URL; given again, of the second.",
)
@options.store
@options.output
def diff(**flags: Any) -> int:
    """Show the paths that differ, and for a database its rows per table.

    A DIR alone is compared with its store; a URL alone, with its previous snapshot.

    \b
    Example:
      runsync diff strix_runs/scan1
      runsync diff s3://bucket/runs/scan1 --at 3 --at 7
    """
    return invoke(runsync.diff, _show_diff, flags)


class _TerminalText:
    """Prints a file to a terminal with control characters escaped, so none takes effect."""

    def writelines(self, pieces: Any) -> None:
        from codecs import iterdecode

        from manifests.base.text import printable

        for text in iterdecode(pieces, "utf-8", "surrogateescape"):
            if "\0" in text:
                raise UsageError("The file is not text", "Redirect the output: ... > FILE")
            lines = text.replace("\r\n", "\n").split("\n")
            sys.stdout.write("\n".join("\t".join(map(printable, n.split("\t"))) for n in lines))


def _show_ls(console: Console, result: "runsync.LsResult") -> None:
    show_listing(console, result)
    for run in result.runs:
        if run.result and run.result.entries is not None:
            console.line()
            console.line(Styled(f"{run.name}:", bold=True))
            console.table(["mode", "size", "modified", "path"], map(_file_row, run.result.entries))


def _file_row(file: "runsync.FileInfo") -> list[str]:
    return [
        stat.filemode(_FILE_TYPES.get(file.kind, stat.S_IFREG) | file.mode),
        size(file.size) if file.blake3 else "",
        local_time(_EPOCH + timedelta(microseconds=file.mtime_ns // 1000)),
        f"{file.path} -> {file.target}" if file.target else file.path,
    ]


def _show_diff(console: Console, result: "runsync.DiffResult") -> None:
    old, new = (
        side.place if side.snapshot is None else f"snapshot {side.snapshot} of {side.place}"
        for side in (result.old, result.new)
    )
    amount = count(len(result.changes), "difference") if result.changes else "No differences"
    console.line(Styled(amount, bold=True), f" from {old} to {new}")
    show_changes(console, result.changes, most=1000)
