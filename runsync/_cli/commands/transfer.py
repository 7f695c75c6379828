"""export and import."""

from typing import Any

import click

import runsync
from manifests.base.text import count
from runsync._cli import options
from runsync._cli.console import Console, Styled
from runsync._cli.invocation import api_arguments, call, invoke, present, take_console
from runsync._cli.reports import extent, show_resume, show_verdict


@click.command(short_help="Take one session, to carry it on elsewhere.")
@click.argument("session", metavar="ID")
@click.argument("destination", metavar="DEST")
@click.option(
    "--from", "source", metavar="DIR|URL", help="Take the session from this home, or this backup."
)
@options.at
@options.flag("--with-changes", "Add the project's unpushed commits and uncommitted files.")
@options.flag("--encrypt", "Encrypt the export with a password.")
@options.accept
@options.limit_rate
@options.store
@options.dry_run
@options.output
def export(**flags: Any) -> int:
    """Take one session with all that it needs, and nothing of any other. The agent may be running.

    ID is any unique start or end of its id. DEST is a store's URL, a file NAME.runsync, or - for
    stdout, in which case the report goes to stderr.

    \b
    Example:
      runsync export 9c41e07b login-bug.runsync
      runsync export 9c41e07b - | ssh server runsync import - --project '~/src/app'
    """
    console = take_console(flags)._replace(to_stderr=flags["destination"] == "-")
    result = call(runsync.export, console, api_arguments(flags))
    present(console, result, _show_export)
    return result.exit_code


@click.command("import", short_help="Add an exported session to this machine.")
@click.argument("source")
@click.option(
    "--project", type=options.PATH, metavar="DIR", help="The session's project on this machine."
)
@click.option(
    "--into", type=options.PATH, metavar="DIR", help="Add it to this home, not the agent's usual."
)
@options.flag("--with-changes", "Apply the carried commits and files. The tree must be clean.")
@options.at
@options.accept
@options.limit_rate
@options.store
@options.dry_run
@options.output
def import_(**flags: Any) -> int:
    """Verify an export, add its session to the agent's home, and print the command that resumes it.

    SOURCE is a store's URL, a file, or - for stdin. No other session or setting is changed.

    \b
    Example:
      runsync import login-bug.runsync --project ~/src/app
    """
    return invoke(runsync.import_, _show_import, flags)


def _named(result: "runsync.ExportResult | runsync.ImportResult", session: str) -> str:
    return f"{result.agent} session {session}" + (f' "{result.title}"' if result.title else "")


def _work(result: "runsync.ExportResult") -> str:
    amounts = {
        "unpushed commit": result.unpushed_commits,
        "uncommitted file": result.uncommitted_files,
    }
    return " and ".join(count(number, noun) for noun, number in amounts.items() if number)


def _show_export(console: Console, result: "runsync.ExportResult") -> None:
    verb = "would export" if result.dry_run else "exported"
    amounts = extent(result.files, result.size) + ", encrypted" * result.encrypted
    headline = f"{verb} {_named(result, result.session)} to {result.destination} ({amounts})"
    show_verdict(console, result, headline)
    if result.project:
        git = result.git
        at = f" at {git.commit[:12]}" if git and git.commit else ""
        branch = f" on {git.branch}" if git and git.branch else ""
        remote = f", from {git.remote}" if git and git.remote else ""
        console.line(f"  project: {result.project}{branch}{at}{remote}")
    if result.with_changes:
        console.line(f"  changes: {_work(result) or 'none'}")
    elif _work(result):
        console.line(
            Styled("  left behind: ", "yellow"), f"{_work(result)} (--with-changes adds them)"
        )
    for note in result.notes:
        console.line(f"  note: {note}")


def _show_import(console: Console, result: "runsync.ImportResult") -> None:
    name, home = _named(result, result.exported_as), result.home
    added, extended = ("would add", "would extend") if result.dry_run else ("added", "extended")
    are, has = ("would be", "would get") if result.dry_run else ("are", "has")
    headline = {
        "added": f"{added} {name} to {home}",
        "extended": f"{extended} {name} in {home}",
        "unchanged": f"no change: {name} is already in {home}",
        "older": f"no change: {home} has a later copy of {name}",
        "forked": f"{name} has another history here, so both {are} kept: "
        f"the imported one {has} the new id {result.session} in {home}",
    }[result.outcome]
    if result.outcome != "forked" and result.session != result.exported_as:
        headline += f", under the id {result.session}"
    show_verdict(console, result, headline)
    console.line(f"  project: {result.project}")
    if result.changes == "already-applied":
        console.line("  changes: the project already has them")
    elif result.changes == "applied":
        verb = "would change" if result.dry_run else "changed"
        at = f", at commit {result.commit_here[:12]}" if result.commit_here else ""
        console.line(f"  changes: {verb} {count(len(result.changed_files), 'file')}{at}")
        console.some([[f"    {path}"] for path in result.changed_files])
    if result.permissions:
        named = "; ".join(result.permissions)
        console.line(
            Styled("  permissions: ", "yellow"),
            f"the session carries {named}. The resume command overrides that.",
        )
    for note in result.notes:
        console.line(f"  note: {note}")
    show_resume(console, None if result.dry_run else result.resume_command)
