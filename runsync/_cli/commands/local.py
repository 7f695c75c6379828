"""check, manifest and verify."""

from typing import Any

import click

import runsync
from runsync._cli import options
from runsync._cli.console import Console
from runsync._cli.invocation import invoke
from runsync._cli.reports import extent, show_left_out, show_report, show_resume


@click.command(short_help="Could the agent resume this directory?")
@click.argument("directory", metavar="DIR", type=options.PATH)
@options.judging
@options.output
def check(**flags: Any) -> int:
    """Could the agent resume DIR, as it is now? Needs no manifest and writes nothing.

    \b
    Example:
      runsync check strix_runs/scan1 && strix --resume scan1
    """
    return invoke(runsync.check, _show_check, flags)


@click.command(short_help="Write a manifest, so that any copy can be verified.")
@click.argument("directory", metavar="DIR", type=options.PATH)
@options.capturing
@options.jobs
@options.dry_run
@options.output
def manifest(**flags: Any) -> int:
    """Hash DIR into DIR/.runsync/, so that a copy made by any tool can be verified.

    \b
    Example:
      runsync manifest strix_runs/scan1 && rsync -a strix_runs/scan1 host:strix_runs/
    """
    return invoke(runsync.manifest, _show_manifest, flags)


@click.command(short_help="Check every byte of a directory or a stored run.")
@click.argument("target", metavar="DIR|URL", type=options.PATH)
@options.at
@options.flag("--quick", "For a URL: only list the objects; read no file's bytes.")
@options.judging
@options.transfer
@options.output
def verify(**flags: Any) -> int:
    """Do what `check` does, and compare every byte with the manifest.

    \b
    Example:
      runsync verify strix_runs/scan1
      runsync verify s3://bucket/runs/scan1 --at 3
    """
    return invoke(runsync.verify, _show_verify, flags)


def _show_check(console: Console, result: "runsync.CheckResult") -> None:
    show_report(console, result, f"{result.directory} ({extent(result.files, result.size)})")
    show_resume(console, result.resume_command)


def _show_manifest(console: Console, result: "runsync.ManifestResult") -> None:
    done = "would write" if result.dry_run else "wrote"
    show_report(console, result, f"{done} {result.manifest} ({extent(result.files, result.size)})")
    show_left_out(console, result.left_out)


def _show_verify(console: Console, result: "runsync.VerifyResult") -> None:
    subject = result.directory or f"snapshot {result.snapshot} of {result.url}"
    depth = "; objects listed, their bytes not read" if result.quick else ""
    is_exact = not (result.quick or any(found.code == "file-missing" for found in result.findings))
    matches = " matches its manifest" if result.resumable and is_exact else ""
    show_report(console, result, f"{subject}{matches} ({extent(result.files, result.size)}{depth})")
