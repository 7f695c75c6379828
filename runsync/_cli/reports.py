"""Print verdicts, facts and sessions in human-readable form."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import runsync
from manifests.base.findings import Fact, Verdict
from manifests.base.text import count
from manifests.model.manifest import LeftOut
from manifests.model.report import Report, Result
from runsync._cli.console import Console, Styled
from runsync._cli.values import size

Outcome = TypeVar("Outcome", bound=Result)

VERDICTS: dict[Verdict, Styled] = {
    "resumable": Styled("resumable", "green"),
    "not-resumable": Styled("NOT resumable", "red"),
    "unchecked": Styled("unchecked", "yellow"),
}
_HEADLINES: dict[Verdict, Styled] = {
    "resumable": Styled("Resumable: ", "green", bold=True),
    "not-resumable": Styled("Not resumable: ", "red", bold=True),
    "unchecked": Styled("Could not tell: ", "yellow", bold=True),
}
_WHY_LEFT_OUT = {
    "login": "may hold a login; --include-logins includes it",
    "special": "a socket, FIFO or device",
    "runsync": "runsync's own state",
}
_CHANGE_COLOURS = {"added": "green", "removed": "red", "modified": "yellow", "mode": None}
_SESSIONS_SHOWN = 10
_BRIEF_FACTS = ("status", "iteration", "target", "sessions", "cost")


def verdict(judged: "Report | runsync.SnapshotInfo") -> Styled:
    """Only an agent's rules can say "resumable". Without any, sound files are "intact"."""
    return Styled("intact", "green") if _is_only_intact(judged) else VERDICTS[judged.verdict]


def _is_only_intact(judged: "Report | runsync.SnapshotInfo") -> bool:
    return judged.verdict == "resumable" and not judged.known_agent


def extent(files: int, total: int) -> str:
    return f"{count(files, 'file')}, {size(total)}"


def fact_text(name: str, value: Fact) -> str:
    if name == "cost" and isinstance(value, int | float):
        return f"${value:,.2f}"
    return ", ".join(value) if isinstance(value, list) else str(value)


def brief_facts(facts: Mapping[str, Fact]) -> str:
    names = [name for name in _BRIEF_FACTS if name in facts] or list(facts)[:3]
    bare = ("status", "target", "cost")
    return ", ".join(("" if n in bare else f"{n} ") + fact_text(n, facts[n]) for n in names)


def show_verdict(console: Console, report: Report, headline: str) -> None:
    if _is_only_intact(report):
        console.line(Styled("Files intact, agent unknown: ", "green", bold=True), headline)
        console.line("  runsync does not know this agent, so it cannot say that it will resume.")
    else:
        console.line(_HEADLINES[report.verdict], headline)
    console.findings(report.findings)


def show_report(console: Console, report: Report, headline: str) -> None:
    show_verdict(console, report, headline)
    facts = {"agent": report.agent, **{n: fact_text(n, v) for n, v in report.facts.items()}}
    width = max(map(len, facts)) + 2
    for name, text in facts.items():
        console.line(Styled(f"  {name:{width}}", dim=True), text)
    if report.sessions:
        shown = report.sessions if console.verbose else report.sessions[:_SESSIONS_SHOWN]
        rows = (
            (s.id, VERDICTS[s.verdict], s.status, "" if s.items is None else str(s.items), s.title)
            for s in shown
        )
        console.table(["session", "verdict", "status", "items", "title"], rows, "  ")
        if hidden := len(report.sessions) - len(shown):
            console.line(Styled(f"  ... and {hidden:,} older (-v shows all)", dim=True))


def show_left_out(console: Console, left_out: Sequence[LeftOut]) -> None:
    notable = [left for left in left_out if console.verbose or left.reason in ("login", "special")]
    console.some(
        [
            [f"  left out: {left.path} ({_WHY_LEFT_OUT.get(left.reason, left.reason)})"]
            for left in notable
        ],
        most=5,
    )
    if excluded := sum(left.reason == "excluded" for left in left_out) * (not console.verbose):
        console.line(f"  left out: {count(excluded, 'excluded path')} (-v lists them)")


def show_resume(console: Console, resume_command: str | None) -> None:
    if resume_command:
        console.line("Resume with: ", Styled(resume_command, bold=True))


def show_changes(console: Console, changes: Sequence["runsync.PathChange"], most: int = 20) -> None:
    lines: list[list[str | Styled]] = []
    for change in changes:
        sizes = ""
        if change.change == "modified" and change.old_size != change.new_size:
            sizes = f"  {size(change.old_size or 0)} -> {size(change.new_size or 0)}"
        label = Styled(f"  {change.change:10}", _CHANGE_COLOURS[change.change])
        lines.append([label, change.path, Styled(sizes, dim=True)])
        for table in change.tables:
            old, new = ("none" if n is None else f"{n:,}" for n in (table.old_rows, table.new_rows))
            lines.append([f"{'':14}{table.table}: {old} -> {new} rows"])
    console.some(lines, most)


def show_runs(
    console: Console,
    result: "runsync.RunsResult[Outcome]",
    heads: Sequence[str],
    row: Callable[[Outcome], Sequence[str | Styled]],
) -> None:
    """A table with a row per run, then what is wrong with each bad one."""
    bad = [run for run in result.runs if run.exit_code]
    blanks = [""] * (len(heads) - 1)
    rows = (
        (run.name, *(row(run.result) if run.result else (Styled("FAILED", "red"), *blanks)))
        for run in (bad if console.quiet else result.runs)
    )
    console.table(["run", *heads], rows)
    show_troubles(console, result)
    if len(result.runs) > 1:
        trouble = f", {len(bad):,} in trouble" if bad else ""
        console.line(Styled(f"{count(len(result.runs), 'run')}{trouble}", bold=True))


def show_troubles(console: Console, result: "runsync.RunsResult[Outcome]") -> None:
    for run in (run for run in result.runs if run.exit_code):
        findings = getattr(run.result, "findings", [])
        if run.error is not None:
            console.error(run.error, f"{run.name}: ")
        elif findings:
            console.line(Styled(f"{run.name}:", bold=True))
            console.findings([f for f in findings if f.severity != "warns" or console.verbose])
