"""backup, restore, prune, scrub and rm."""

from typing import Any

import click

import runsync
from manifests.base.errors import UsageError
from manifests.base.text import command, count, printable
from runsync._api.lookalikes import as_typed
from runsync._cli import options
from runsync._cli.console import Console, Styled
from runsync._cli.invocation import (
    api_arguments,
    call,
    can_prompt,
    invoke,
    present,
    take_console,
    take_other_store,
)
from runsync._cli.reports import brief_facts, show_runs, verdict
from runsync._cli.values import Duration, Percent, size

_FILES_NAMED = 5


@click.command(short_help="Push every run under a folder.")
@click.argument("root", required=False, type=options.PATH)
@click.argument("url", required=False, metavar="URL")
@options.flag("--agents", "Instead of ROOT, every agent's home on this machine.")
@click.option(
    "--glob",
    default=["*"],
    metavar="PATTERN",
    multiple=True,
    help="Which folders are runs. May be repeated. Default: *",
)
@options.capturing
@options.encrypt
@options.uploading
@options.metrics
@options.dry_run
@options.output
def backup(**flags: Any) -> int:
    """Push each run under ROOT to URL/NAME, several at once.

    A run that fails does not stop the others, and the worst result sets the exit code. A run
    that is deleted locally stays in the store.

    \b
    Example:
      runsync backup strix_runs s3://bucket/runs -q
      runsync backup ~/src s3://bucket/crush --glob '*/.crush' --encrypt
      runsync backup --agents s3://bucket/agents -q
    """
    if flags["agents"] and flags["url"] is None:
        flags["root"], flags["url"] = None, flags["root"]
    console = take_console(flags)
    result = call(runsync.backup, console, api_arguments(flags))
    present(console, result, _show_backup)
    # A database may hold sessions, so even a quiet backup names it.
    for name in () if console.as_json else result.databases_not_stored:
        problem = f"{name} is a database directly in ROOT, so it was not stored."
        remedy = " Move it into a subfolder, or push ROOT as one run."
        console.errors().line(Styled("warning: ", "yellow"), problem, remedy)
    return result.exit_code


@click.command(short_help="Pull every run under a prefix.")
@click.argument("url")
@click.argument("root", type=options.PATH)
@click.option(
    "--glob",
    metavar="PATTERN",
    multiple=True,
    help="Only the runs whose names match. May be repeated.",
)
@options.at
@options.agent
@options.accept
@options.path_map
@options.deep
@options.pulling
@options.transfer
@options.dry_run
@options.output
def restore(**flags: Any) -> int:
    """Pull each run under URL into ROOT/NAME: the reverse of `backup`.

    \b
    Example:
      runsync restore s3://bucket/runs strix_runs --fallback
    """
    return invoke(runsync.restore, _show_restore, flags)


@click.command(short_help="Drop old snapshots and free their space.")
@click.argument("url")
@options.retention
@options.flag("--drop-aside", "Also drop what jobs stored aside, or were overtaken with.")
@click.option(
    "--grace",
    type=Duration(),
    default="24h",
    help="How long to keep the packs of unfinished pushes. Default: 24h",
)
@options.scheduler
@options.store
@options.server_encryption
@options.dry_run
@options.output
def prune(**flags: Any) -> int:
    """Drop the snapshots that no --keep rule keeps, from the run at URL or all runs under it.

    The newest snapshot and the newest resumable one always stay. Pushes may run at the same time.

    \b
    Example:
      runsync prune s3://bucket/runs --keep-last 10 --keep-daily 30 --keep-monthly 24
    """
    return invoke(runsync.prune, _show_prune, flags)


@click.command(short_help="Read stored runs back and record damage.")
@click.argument("url")
@click.option("--sample", type=Percent(), default="100", help="Read only this share of the packs.")
@click.option("--repair-from", metavar="URL", help="Heal damaged packs from this copy.")
@click.option(
    "--repair-password-file",
    type=options.PATH,
    metavar="FILE",
    help="The password of that copy, if it has another.",
)
@options.other_connection("repair", "that copy")
@options.scheduler
@options.transfer
@options.server_encryption
@options.metrics
@options.dry_run
@options.output
def scrub(**flags: Any) -> int:
    """Read back the run at URL, or all runs under it, and record any damage.

    Damaged snapshots stop being resumable, and the next push repairs the run. Deletes nothing.

    \b
    Example:
      runsync scrub s3://bucket/runs --sample 10
      runsync scrub s3://bucket/runs --repair-from /mnt/nas/runs
    """
    flags["repair_store"] = take_other_store(flags, "repair")
    return invoke(runsync.scrub, _show_scrub, flags)


@click.command(short_help="Delete a stored run.")
@click.argument("url")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@options.connection
@options.dry_run
@options.output
def rm(yes: bool, **flags: Any) -> int:
    """Delete the run at URL with all its snapshots, after asking.

    \b
    Example:
      runsync rm s3://bucket/runs/scan1 --yes
    """
    console, arguments = take_console(flags), api_arguments(flags)
    if not (yes or arguments["dry_run"]):
        found = call(runsync.rm, console, {**arguments, "dry_run": True})
        question = f"Delete {printable(found.url)} ({size(found.bytes_freed)}) for good?"
        typed = as_typed(arguments["url"], found.url)
        if not (can_prompt() and click.confirm(question, err=True)):
            raise UsageError(
                f"{found.url} was not removed, as that was not confirmed",
                f"To remove it without a prompt: {command('runsync', 'rm', typed, '--yes')}",
            )
    present(console, call(runsync.rm, console, arguments), _show_rm)
    return 0


def _show_backup(console: Console, result: "runsync.RunsResult[runsync.PushResult]") -> None:
    def row(push: "runsync.PushResult") -> list[str | Styled]:
        outcome = "to push" if push.dry_run and push.snapshot is None else push.outcome
        cells = [str(push.snapshot or ""), size(push.size), size(push.bytes_sent)]
        return [verdict(push), outcome, *cells, brief_facts(push.facts)]

    show_runs(console, result, ["verdict", "outcome", "snapshot", "size", "sent", "facts"], row)
    if (files := result.not_stored) and not console.quiet:
        shown = ", ".join(files[:_FILES_NAMED]) + ", ..." * (len(files) > _FILES_NAMED)
        console.line(f"Not stored: {count(len(files), 'file')} directly in ROOT ({shown})")


def _show_restore(console: Console, result: "runsync.RunsResult[runsync.PullResult]") -> None:
    def row(pull: "runsync.PullResult") -> list[str | Styled]:
        notes = [
            "dry run" * pull.dry_run,
            f"fell back from {pull.instead_of}" if pull.instead_of else "",
            count(len(pull.adapted), "adaptation") if pull.adapted else "",
            f"local files moved to {pull.set_aside_in}" if pull.set_aside else "",
        ]
        cells = [str(pull.snapshot), str(pull.written), size(pull.bytes_received)]
        return [verdict(pull), *cells, ", ".join(filter(None, notes))]

    show_runs(console, result, ["verdict", "snapshot", "written", "received", "notes"], row)


def _show_prune(console: Console, result: "runsync.RunsResult[runsync.PruneResult]") -> None:
    def row(prune: "runsync.PruneResult") -> list[str | Styled]:
        note = "dry run: nothing was changed" * prune.dry_run
        if prune.packs_waiting:
            note = f"{count(prune.packs_waiting, 'pack')} will go with the next prune"
        if console.verbose and prune.dropped:
            note = f"{note}; dropped {', '.join(map(str, prune.dropped))}".lstrip("; ")
        return [str(len(prune.kept)), str(len(prune.dropped)), size(prune.bytes_freed), note]

    show_runs(console, result, ["kept", "dropped", "freed", ""], row)
    pruned = (run.result for run in result.runs if run.result)
    _show_old_versions(console, sum(prune.bytes_in_old_versions for prune in pruned))


def _show_old_versions(console: Console, amount: int) -> None:
    if amount:
        console.line(f"The bucket has versioning, and still keeps {size(amount)} as old versions.")
        console.line("To free them, give it a lifecycle rule with NoncurrentVersionExpiration.")


def _show_scrub(console: Console, result: "runsync.RunsResult[runsync.ScrubResult]") -> None:
    def row(scrub: "runsync.ScrubResult") -> list[str | Styled]:
        state = Styled("healed", "yellow") if scrub.findings else Styled("intact", "green")
        repaired = count(len(scrub.repaired_packs), "pack")
        notes = [
            f"{repaired} {'to repair' if scrub.dry_run else 'repaired'}"
            * bool(scrub.repaired_packs),
            "" if scrub.recorded else "not recorded in the store",
        ]
        return [
            Styled("DAMAGED", "red") if scrub.exit_code else state,
            str(scrub.snapshots),
            f"{scrub.packs_read} of {scrub.packs}",
            size(scrub.bytes_received),
            ", ".join(filter(None, notes)),
        ]

    show_runs(console, result, ["state", "snapshots", "packs read", "received", ""], row)


def _show_rm(console: Console, result: "runsync.RemoveResult") -> None:
    amounts = f"{count(result.records, 'record')}, {count(result.packs, 'pack')}"
    verb = "Would remove" if result.dry_run else "Removed"
    deleted = result.bytes_freed + result.bytes_in_old_versions
    console.line(f"{verb} {result.url} ({amounts}, {size(deleted)})")
    _show_old_versions(console, result.bytes_in_old_versions)
