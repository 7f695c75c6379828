"""The table of `ls`, fitted to the terminal."""

import shutil
from collections.abc import Sequence

import runsync
from manifests.base.text import count, printable
from manifests.base.wrapping import columns_of
from runsync._cli.console import Console, Styled
from runsync._cli.reports import brief_facts, show_troubles, verdict
from runsync._cli.values import age, size

Row = dict[str, str | Styled]

_STATE_COLOURS = {"running": None, "finished": "green", "failed": "red", "stale": "red"}
_ALWAYS = ("run", "state", "verdict", "last good", "stored")
_IF_ROOM = ("snapshot", "agent", "host", "size", "saved", "facts")
_GAP = 2


def show_listing(console: Console, result: "runsync.LsResult") -> None:
    rows = [_row(run) for run in result.runs if run.exit_code or not console.quiet]
    rows += [_unsaved_row(job) for job in result.unsaved if job.exit_code or not console.quiet]
    room = None if console.verbose else shutil.get_terminal_size().columns
    heads = _fitting(rows, room)
    notes = [] if "facts" in heads else [_text(row.get("facts", "")) for row in rows]
    console.table(heads, ([row.get(head, "") for head in heads] for row in rows), notes=notes)
    show_troubles(console, result)
    for run in result.runs:
        if run.result and run.result.stale:
            last = run.result.last_resumable_at
            since = (
                f"the last resumable snapshot was saved {age(last)}" if last else "none resumable"
            )
            console.line(Styled("Too old: ", "red", bold=True), f"{run.name}: {since}")
    for job in result.unsaved:
        if job.stale:
            since = f"its job started {age(job.started)}, and has stored no snapshot"
            console.line(Styled("Too old: ", "red", bold=True), f"{job.name}: {since}")
    if result.totals.runs > 1:
        console.line(Styled(_totals(result), bold=True))


def _row(run: "runsync.RunOutcome[runsync.RunInfo]") -> Row:
    if (info := run.result) is None:
        return {"run": run.name, "state": Styled("UNREAD", "red")}
    snapshot, last = info.details, info.last_resumable_at
    problems = ", ".join(dict.fromkeys(f.code for f in (*info.findings, *snapshot.findings)))
    return {
        "run": run.name,
        "state": Styled(info.state, _STATE_COLOURS[info.state]),
        "verdict": Styled("DAMAGED", "red") if info.damaged else verdict(snapshot),
        "last good": Styled(age(last) if last else "never", "red" if info.stale else None),
        "stored": size(info.stored_bytes),
        "snapshot": str(snapshot.number),
        "agent": snapshot.agent,
        "host": snapshot.host,
        "size": size(snapshot.size),
        "saved": age(snapshot.created) if snapshot.created != last else "",
        "facts": problems or brief_facts(snapshot.facts),
    }


def _unsaved_row(job: "runsync.UnsavedJob") -> Row:
    return {
        "run": job.name,
        "state": Styled(job.state, _STATE_COLOURS[job.state]),
        "verdict": "no snapshot",
        "last good": Styled("never", "red" if job.stale else None),
        "facts": f"started {age(job.started)}",
    }


def _fitting(rows: Sequence[Row], room: int | None) -> list[str]:
    """A column is shown whole or not at all, so that a name can always be copied."""

    def width(head: str) -> int:
        cells = [head, *(_text(row.get(head, "")) for row in rows)]
        return max(columns_of(printable(cell)) for cell in cells) + _GAP

    heads, used = list(_ALWAYS), sum(map(width, _ALWAYS)) - _GAP
    for head in _IF_ROOM:
        if any(row.get(head) for row in rows) and (room is None or used + width(head) <= room):
            heads.append(head)
            used += width(head)
    return heads


def _text(cell: str | Styled) -> str:
    return cell if isinstance(cell, str) else cell.text


def _totals(result: "runsync.LsResult") -> str:
    totals = result.totals
    bad = sum(bool(each.exit_code) for each in (*result.runs, *result.unsaved))
    numbers = ((getattr(totals, state), state) for state in (*_STATE_COLOURS, "unread"))
    states = ", ".join(f"{number:,} {state}" for number, state in numbers if number)
    trouble = f", {bad:,} in trouble" if bad else ""
    return f"{count(totals.runs, 'run')}{trouble}: {states}; {size(totals.stored_bytes)} stored"
