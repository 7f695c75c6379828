"""sessions."""

import os
import shutil
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

import click

import runsync
from manifests.base.text import command, printable
from manifests.base.wrapping import columns_of
from runsync._api.lookalikes import as_typed
from runsync._cli import options
from runsync._cli.console import Console, Styled
from runsync._cli.invocation import invoke
from runsync._cli.reports import VERDICTS
from runsync._cli.values import Since

_SHOWN = 20
_HEADS = ("id", "agent", "age", "project", "title", "size", "verdict")
_PROJECT, _TITLE = _HEADS.index("project"), _HEADS.index("title")
_AGES = (("y", 365 * 86400), ("d", 86400), ("h", 3600))
_NARROWEST = 7
_ROOMY = 100


@click.command(short_help="List agents' sessions, newest first.")
@click.argument("source", metavar="[DIR|URL]", required=False, type=options.PATH)
@click.option("--agent", metavar="NAME", multiple=True, help="Only this agent's sessions.")
@click.option(
    "--project",
    metavar="DIR|NAME",
    type=options.PATH,
    help="Only those in this folder, or in one of this name.",
)
@click.option(
    "--since", type=Since(), metavar="AGE|TIME", help="Only those used since, such as 2d."
)
@click.option("--grep", metavar="TEXT", help="Only those whose conversation has this text.")
@click.option("--all", "show_all", is_flag=True, help=f"Show more than the first {_SHOWN}.")
@options.at
@options.store
@options.output
def sessions(show_all: bool, **flags: Any) -> int:
    """List the sessions of every agent on this machine, or those in DIR or at URL.

    DIR is an agent's home, a project, or a folder that holds runs. URL is a stored run or a
    prefix of runs, with their older snapshots. Nothing is written in an agent's home.

    \b
    Example:
      runsync sessions --grep "login bug"
      runsync sessions s3://bucket/agents --project app --since 30d
    """
    flags["limit"] = None if show_all or flags["as_json"] else _SHOWN
    return invoke(runsync.sessions, partial(_show, flags["source"]), flags)


def _show(source: str | None, console: Console, result: "runsync.SessionsResult") -> None:
    if not console.quiet:
        _show_sessions(console, result.sessions, result.total, source)
    for each in result.unread:
        console.errors().line(Styled("Not listed: ", "red", bold=True), each.place)
        console.errors().error(each.error, "  ")


def _show_sessions(
    console: Console, shown: Sequence["runsync.SessionInfo"], total: int, source: str | None
) -> None:
    if not shown:
        console.line("No session found.")
        return
    has_hosts = len({each.host for each in shown}) > 1
    rows = [_HEADS, *(_cells(each, has_hosts, is_whole=console.verbose) for each in shown)]
    columns = shutil.get_terminal_size().columns
    gap = " " if columns < _ROOMY else "  "
    widths = [max(map(columns_of, column)) for column in zip(*rows, strict=True)]
    if not console.verbose:
        widths = _fitted(widths, columns - len(gap) * (len(widths) - 1))
    heads, *lines = ([_cut(*pair) + gap for pair in zip(row, widths, strict=True)] for row in rows)
    console.line(Styled("".join(heads), dim=True))
    for cells, each in zip(lines, shown, strict=True):
        console.line("".join(cells[:-1]), VERDICTS[each.verdict])
    if older := total - len(shown):
        console.line(Styled(f"... and {older:,} older (--all shows them)", dim=True))
    if any(each.deleted for each in shown):
        console.line(Styled("* Only an older snapshot holds it.", dim=True))
    if bad := next((each for each in shown if each.verdict != "resumable"), None):
        console.line(f"To see what is wrong with {bad.short_id}:")
        console.line(f"  {_explaining(bad, source)}")


def _explaining(bad: "runsync.SessionInfo", source: str | None) -> str:
    url = as_typed(source, bad.url) if source and bad.url else bad.url
    words = ["verify", url, "--at", bad.snapshot] if url else ["check", bad.home]
    is_whole_run = bad.id == os.path.basename(bad.home)
    return command("runsync", *words, *(() if is_whole_run else ("--session", bad.id)))


def _cells(each: "runsync.SessionInfo", has_hosts: bool, *, is_whole: bool) -> list[str]:
    project = each.project if is_whole else os.path.basename(each.project.rstrip("/"))
    cells = (
        each.id if is_whole else each.short_id,
        each.agent,
        _age(each.updated) + "*" * each.deleted,
        f"{each.host.partition('.')[0]}:{project}" if has_hosts else project,
        " ".join(each.title.split()),
        _size(each.size),
        VERDICTS[each.verdict].text,
    )
    return [printable(cell) or "-" for cell in cells]


def _fitted(widths: list[int], room: int) -> list[int]:
    """The project and the title share what the other columns leave, and the title gets more."""
    fitted = list(widths)
    left = room - (sum(widths) - widths[_PROJECT] - widths[_TITLE])
    fitted[_PROJECT] = min(widths[_PROJECT], max(left // 3, left - widths[_TITLE], _NARROWEST))
    fitted[_TITLE] = min(widths[_TITLE], max(left - fitted[_PROJECT], _NARROWEST))
    return fitted


def _cut(text: str, width: int) -> str:
    if columns_of(text) > width:
        while columns_of(text) > width - 2:
            text = text[:-1]
        text += ".."
    return text + " " * (width - columns_of(text))


def _age(moment: datetime | None) -> str:
    if moment is None:
        return ""
    seconds = max((datetime.now(UTC) - moment).total_seconds(), 0)
    unit, length = next((pair for pair in _AGES if seconds >= 2 * pair[1]), ("m", 60))
    return f"{seconds // length:.0f}{unit}"


def _size(size: int | None) -> str:
    if size is None:
        return ""
    unit, factor = next(
        (pair for pair in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)) if size >= pair[1]),
        ("B", 1),
    )
    return f"{size // factor}{unit}"
