"""push, pull, status and log."""

from typing import Any

import click

import runsync
from manifests.base.text import command, count
from runsync._cli import options
from runsync._cli.console import Console, Styled
from runsync._cli.invocation import invoke
from runsync._cli.reports import (
    brief_facts,
    extent,
    show_changes,
    show_left_out,
    show_report,
    show_resume,
    verdict,
)
from runsync._cli.values import age, local_time, size


@click.command(short_help="Store a snapshot of a run, and read it back.")
@click.argument("directory", metavar="DIR", type=options.PATH)
@click.argument("url", required=False)
@options.capturing
@options.encrypt
@options.flag("--force", "Push even if the store has newer snapshots. History keeps both.")
@options.flag("--only-resumable", "Store nothing if the snapshot would not be resumable.")
@options.uploading
@options.dry_run
@options.output
def push(**flags: Any) -> int:
    """Capture DIR, upload what is new, read it back, and commit a snapshot.

    The agent may be running. URL names this one run, and is remembered.

    \b
    Example:
      runsync push strix_runs/scan1 s3://bucket/runs/scan1
    """
    return invoke(runsync.push, _show_push, flags)


@click.command(short_help="Fetch a run, verify it, and put it in place.")
@click.argument("url")
@click.argument("directory", metavar="[DIR]", required=False, type=options.PATH)
@options.at
@options.judging
@options.pulling
@options.transfer
@options.dry_run
@options.output
def pull(**flags: Any) -> int:
    """Stage a snapshot, verify it, put it in DIR, and print the command that resumes it.

    DIR defaults to the last part of URL.

    \b
    Example:
      runsync pull s3://bucket/runs/scan1 strix_runs/scan1
    """
    return invoke(runsync.pull, _show_pull, flags)


@click.command(short_help="Compare a directory with its store.")
@click.argument("directory", metavar="[DIR]", default=".", type=options.PATH)
@click.argument("url", required=False)
@options.jobs
@options.store
@options.output
def status(**flags: Any) -> int:
    """Show what changed in DIR since the last push or pull, and whether the store is newer.

    Exits 3 if both the directory and the store have changed, and 1 if the store is damaged.

    \b
    Example:
      runsync status strix_runs/scan1
    """
    return invoke(runsync.status, _show_status, flags)


@click.command(short_help="List a run's snapshots.")
@click.argument("url")
@click.option("-n", "--limit", type=click.IntRange(1), metavar="N", help="Only the newest N.")
@options.store
@options.output
def log(**flags: Any) -> int:
    """List the snapshots stored at URL, newest first.

    \b
    Example:
      runsync log s3://bucket/runs/scan1 -n 10
    """
    return invoke(runsync.log, _show_log, flags)


def push_summary(result: "runsync.PushResult") -> str:
    url, number = result.url, result.snapshot
    amounts = f"{extent(result.files, result.size)}; {size(result.bytes_sent)}"
    if result.outcome == "skipped":
        return f"nothing was stored at {url}"
    if result.outcome == "unchanged":
        return f"no change since snapshot {number} of {url}"
    if result.outcome == "behind":
        return f"no change since snapshot {number}; {url} has a newer one to pull"
    if result.dry_run:
        return f"would push to {url} ({amounts} to send)"
    verb = "healed the run with" if result.outcome == "healed" else "pushed"
    sealed = ", encrypted" if result.encrypted else ""
    return f"{verb} snapshot {number} to {url} ({amounts} sent and read back{sealed})"


def _show_push(console: Console, result: "runsync.PushResult") -> None:
    show_report(console, result, push_summary(result))
    show_left_out(console, result.left_out)


def _show_pull(console: Console, result: "runsync.PullResult") -> None:
    verb = "would pull" if result.dry_run else "salvaged" if result.salvaged else "pulled"
    amounts = f"{count(result.written, 'file')} to write"
    if not result.dry_run:
        amounts = f"{count(result.written, 'file')} written, {size(result.bytes_received)} received"
    origin = f"saved {age(result.created)} on {result.host}"
    show_report(
        console,
        result,
        f"{verb} snapshot {result.snapshot} into {result.directory} ({origin}; {amounts})",
    )
    if result.instead_of is not None:
        console.line(f"  fell back: the work after snapshot {result.snapshot} is not in this copy")
    console.some([[f"  adapted: {each.path}: {each.change}"] for each in result.adapted], most=50)
    if result.kept:
        console.line(f"  kept as on this machine (--take NAME replaces): {', '.join(result.kept)}")
    if result.set_aside:
        moved = "would be moved to" if result.dry_run else "moved to"
        console.line(
            f"  {count(len(result.set_aside), 'local file')} {moved} {result.set_aside_in}"
        )
        console.some([[f"    {path}"] for path in result.set_aside], most=5)
    show_resume(console, None if result.dry_run else result.resume_command)


def _show_status(console: Console, result: "runsync.StatusResult") -> None:
    here, url, newest = result.directory, result.shorthand or result.url, result.newest
    changes = count(len(result.changes), "change")
    since = f"{changes} since snapshot {result.snapshot}"
    since = since if result.changes else "no file changed, but a push would store a new snapshot"
    fallback = ["--fallback"] if newest and newest.verdict == "not-resumable" else []
    headline, colour, advice = {
        "up-to-date": (f"Up to date with snapshot {result.snapshot} of {url}", "green", ""),
        "ahead": (f"Ahead of {url}: {since}", "yellow", command("runsync", "push", here)),
        "behind": (f"Behind {url}", "yellow", command("runsync", "pull", url, here, *fallback)),
        "diverged": (f"Diverged from {url}", "red", command("runsync", "diff", here, url)),
        "not-pushed": (
            f"Not pushed to {url}" if url else "Not pushed from here",
            "yellow",
            command("runsync", "push", here, url or "URL"),
        ),
        "unfinished-pull": (
            "Unfinished pull: the files are partly old and partly new",
            "red",
            command("runsync", "pull", url or "URL", here),
        ),
    }[result.state]
    if result.verdict == "not-resumable" and result.state in ("ahead", "not-pushed"):
        headline, colour = f"{headline}, and NOT resumable", "red"
        advice = command("runsync", "check", here)
    console.line(Styled(headline, colour, bold=True), " (the run is live)" * result.live)
    console.findings(result.findings)
    if newest is not None:
        saved = f", saved {age(newest.created)} on {newest.host}"
        console.line(f"  newest snapshot: {newest.number}, ", verdict(newest), saved)
    if result.kept:
        console.line(f"  stored with the next change: this machine's {', '.join(result.kept)}")
    show_changes(console, result.changes)
    if advice:
        console.line("Next: ", Styled(advice, bold=True))


def _show_log(console: Console, result: "runsync.LogResult") -> None:
    rows = (
        (
            Styled(f"{snapshot.number} aside", "yellow")
            if snapshot.aside
            else str(snapshot.number),
            snapshot.id[:8],
            local_time(snapshot.created),
            snapshot.host,
            verdict(snapshot),
            size(snapshot.size),
            ", ".join(dict.fromkeys(f.code for f in snapshot.findings))
            or brief_facts(snapshot.facts),
        )
        for snapshot in result.snapshots
    )
    console.table(["snapshot", "id", "saved", "host", "verdict", "size", "facts"], rows)
    if aside := next((snapshot for snapshot in result.snapshots if snapshot.aside), None):
        fetch = command(
            "runsync", "pull", result.shorthand or result.url, "DIR", "--at", aside.id[:8]
        )
        console.line("No restart resumes from a snapshot that is stored aside. To fetch one:")
        console.line("  ", Styled(fetch + " --salvage" * (aside.verdict != "resumable"), bold=True))
    for number in result.damaged_records:
        console.line(Styled(f"Record {number} of the log is damaged", "red"))
