"""Print results to stdout and everything else to stderr, with control characters escaped."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, TextIO

import click

from manifests.base.findings import Finding
from manifests.base.text import printable
from manifests.model.report import ErrorInfo

_COLOURS = {"blocks": "red", "unchecked": "yellow", "warns": "yellow"}
_LABELS = {"blocks": "blocks", "unchecked": "unchecked", "warns": "warning"}
_SHOWN_PER_GROUP = 5


@dataclass(frozen=True)
class Styled:
    text: str
    colour: str | None = None
    bold: bool = False
    dim: bool = False


def supports_styles(stream: TextIO | None) -> bool:
    is_terminal = stream is not None and stream.isatty()
    return is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


class Console(NamedTuple):
    as_json: bool = False
    quiet: bool = False
    verbose: bool = False
    to_stderr: bool = False

    def line(self, *parts: str | Styled) -> None:
        stream = sys.stderr if self.to_stderr else sys.stdout
        if stream is not None:
            styled = supports_styles(stream)
            text = "".join(_rendered(part, styled) for part in parts).rstrip(" ") + "\n"
            stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
            stream.flush()

    def errors(self) -> "Console":
        return self._replace(to_stderr=True)

    def some(self, lines: Sequence[Sequence[str | Styled]], most: int = 20) -> None:
        shown = lines if self.verbose or len(lines) <= most + 1 else lines[:most]
        for parts in shown:
            self.line(*parts)
        if len(shown) < len(lines):
            self.line(
                Styled(f"  ... and {len(lines) - len(shown):,} more (-v shows all)", dim=True)
            )

    def table(
        self, heads: Sequence[str], rows: Iterable[Sequence[str | Styled]], indent: str = ""
    ) -> None:
        cells: list[Sequence[str | Styled]] = [[Styled(head, dim=True) for head in heads], *rows]
        widths = [max(_width(row[column]) for row in cells) for column in range(len(heads))]
        for row in cells:
            gaps = (
                " " * (width - _width(cell) + 2) for cell, width in zip(row, widths, strict=True)
            )
            self.line(indent, *(part for pair in zip(row, gaps, strict=True) for part in pair))

    def findings(self, findings: Sequence[Finding]) -> None:
        """Print the findings in groups, each followed by the remedy that it shares."""
        first_seen: dict[tuple[str, str, str], int] = {}
        ordered = sorted(findings, key=lambda f: first_seen.setdefault(_kind(f), len(first_seen)))
        for (_, _, remedy), group in groupby(ordered, _kind):
            alike = list(group)
            self.some([_finding_line(found) for found in alike], _SHOWN_PER_GROUP)
            if remedy and not all(found.accepted for found in alike):
                self.line(Styled(f"      {remedy}", dim=True))

    def fail(self, error: ErrorInfo) -> None:
        if self.as_json:
            self.json({"error": error.model_dump(mode="json"), "exit_code": error.exit_code})
        else:
            self.errors().error(error, "error: ")

    def error(self, error: ErrorInfo, label: str) -> None:
        self.line(Styled(label, "red", bold=True), error.message)
        hidden = {"remedy": ""} if error.remedy else {}
        shown = [f for f in error.findings if f.severity != "warns" or self.verbose]
        self.findings([found.model_copy(update=hidden) for found in shown])
        if error.remedy:
            self.line("  ", error.remedy)

    def json(self, document: object) -> None:
        print(json.dumps(document, indent=2), flush=True)


def _kind(found: Finding) -> tuple[str, str, str]:
    return found.severity, found.code, found.remedy


def _finding_line(found: Finding) -> list[str | Styled]:
    label = "accepted" if found.accepted else _LABELS[found.severity]
    session = f"session {found.session}: " if found.session else ""
    subject = f"{found.path}: " if found.path else ""
    colour = _COLOURS.get(found.severity)
    code = Styled(f" [{found.code}]", dim=True)
    return [
        "  ",
        Styled(f"{label}: ", colour),
        session,
        Styled(subject, bold=True),
        found.message,
        code,
    ]


def _rendered(part: str | Styled, styled: bool) -> str:
    if isinstance(part, str):
        return printable(part)
    text = printable(part.text)
    if styled and text:
        return click.style(text, fg=part.colour, bold=part.bold or None, dim=part.dim or None)
    return text


def _width(cell: str | Styled) -> int:
    return len(printable(cell if isinstance(cell, str) else cell.text))
