"""Print results to stdout and everything else to stderr, with control characters escaped."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise, zip_longest
from typing import NamedTuple, TextIO

import click

from manifests.base.findings import Finding
from manifests.base.text import printable
from manifests.base.wrapping import columns_of, wrap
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
            stream.write(_rendered(parts, stream) + "\n")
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
        self,
        heads: Sequence[str],
        rows: Iterable[Sequence[str | Styled]],
        indent: str = "",
        notes: Sequence[str] = (),
    ) -> None:
        """Each of the `notes` goes on a line of its own, below its row."""
        cells: list[Sequence[str | Styled]] = [[Styled(head, dim=True) for head in heads], *rows]
        widths = [max(_width(row[column]) for row in cells) for column in range(len(heads))]
        for row, note in zip_longest(cells, ["", *notes]):
            gaps = (
                " " * (width - _width(cell) + 2) for cell, width in zip(row, widths, strict=True)
            )
            self.line(indent, *(part for pair in zip(row, gaps, strict=True) for part in pair))
            if note:
                self.line(indent, Styled(f"  {note}", dim=True))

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
        print(
            json.dumps(document, indent=2), file=sys.stderr if self.to_stderr else None, flush=True
        )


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


def _rendered(parts: Sequence[str | Styled], stream: TextIO) -> str:
    styles = [Styled(part) if isinstance(part, str) else part for part in parts]
    texts = [
        printable(style.text).encode(stream.encoding, "backslashreplace").decode(stream.encoding)
        for style in styles
    ]
    spans = [range(*ends) for ends in pairwise(accumulate(map(len, texts), initial=0))]
    line = "".join(texts).rstrip(" ")
    cells: Sequence[str] = line
    if width := _terminal_width(stream):
        # A bold part is a name, such as a path, and may have spaces in it.
        bold = (span[:-1] for style, span in zip(styles, spans, strict=True) if style.bold)
        cells = wrap(line, width, {at for span in bold if len(span) < width for at in span})
    texts = ["".join(cells[span.start : span.stop]) for span in spans]
    return "".join(map(_with_style, texts, styles) if supports_styles(stream) else texts)


def _with_style(text: str, style: Styled) -> str:
    if not text or not (style.colour or style.bold or style.dim):
        return text
    return click.style(text, fg=style.colour, bold=style.bold or None, dim=style.dim or None)


def _terminal_width(stream: TextIO) -> int:
    """0 for a pipe or a file, where each item stays on one line."""
    return os.get_terminal_size(stream.fileno()).columns if stream.isatty() else 0


def _width(cell: str | Styled) -> int:
    return columns_of(printable(cell if isinstance(cell, str) else cell.text))
