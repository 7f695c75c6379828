"""copy."""

from typing import Any

import click

import runsync
from manifests.base.text import count
from runsync._cli import options
from runsync._cli.console import Console, Styled
from runsync._cli.invocation import invoke, take_other_store
from runsync._cli.reports import show_runs
from runsync._cli.values import size


@click.command(short_help="Copy stored runs to another store.")
@click.argument("source")
@click.argument("dest")
@click.option(
    "--new-password-file",
    type=options.PATH,
    metavar="FILE",
    help="Encrypt the copy under a new key, with the password in FILE.",
)
@options.scheduler
@options.limit_rate
@options.store
@options.other_connection("dest", "DEST")
@options.server_encryption
@options.storage_class
@options.dry_run
@options.output
def copy(**flags: Any) -> int:
    """Copy the run at SOURCE, or all runs under it, to DEST, with its history.

    It sends only what DEST lacks, and reads that back before a snapshot counts there. It drops
    nothing from DEST, and refuses a DEST that holds a different history.

    \b
    Example:
      runsync copy s3://bucket/runs /mnt/nas/runs -q
      runsync copy team:scan1 offsite:scan1
      runsync copy s3://bucket/runs s3://bucket/new --new-password-file new.txt
    """
    flags["dest_store"] = take_other_store(flags, "dest")
    return invoke(runsync.copy, _show, flags)


def _show(console: Console, result: "runsync.RunsResult[runsync.CopyResult]") -> None:
    def row(run: "runsync.CopyResult") -> list[str | Styled]:
        outcome = "to copy" if run.dry_run and run.outcome == "copied" else run.outcome
        left_out = len(run.damaged_snapshots)
        notes = [
            "DEST has later snapshots" * (run.outcome == "ahead"),
            f"{count(left_out, 'damaged snapshot')} left out" if left_out else "",
            "new key" * run.new_key,
        ]
        return [
            Styled("DAMAGED", "red") if run.exit_code else outcome,
            str(len(run.copied)),
            str(run.snapshot or ""),
            size(run.bytes_sent),
            ", ".join(filter(None, notes)),
        ]

    show_runs(console, result, ["outcome", "snapshots", "newest", "sent", ""], row)
    for run in result.runs if not console.quiet else ():
        if run.result and run.result.findings and not run.exit_code:
            console.line(Styled(f"{run.name}:", bold=True))
            console.findings(run.result.findings)
