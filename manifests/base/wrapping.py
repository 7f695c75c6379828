"""Fit a line to a terminal's width, so that ids, paths and commands can still be copied."""

import re
from collections.abc import Container
from unicodedata import combining, east_asian_width

_OWN = (
    "sessions|export|import|push|pull|check|manifest|verify|status|log|diff|ls|cat|"
    "backup|restore|copy|scrub|prune|rm|run"
)
_PROGRAMS = rf"runsync (?:{_OWN})|cd|ln|touch|git|ssh|ssh-\w+|aws|sqlite3|npm|pipx|uv|\S+ -m|--map"
# Text that may be a command. It is taken to reach the end of the line.
_COMMAND = re.compile(rf"(?<!\S)`?(?:(?:{_PROGRAMS}) |[A-Z_]+=)|(?<=^Resume with: )|(?<!\S)`")
_WORD = re.compile(r"[^ ]+")
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|[^ ])+""")
_HANGING = 4


def columns_of(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if combining(c) else 1 + (east_asian_width(c) in "WF") for c in text)


def wrap(text: str, width: int, unbroken: Container[int] = ()) -> list[str]:
    """What to print for each character of `text`. Only spaces outside `unbroken` change.

    A newline would cut a command in two. So a command is padded to the edge instead, where the
    terminal wraps it, and it is still copied as one line.
    """
    cells = list(text)
    if columns_of(text) <= width:
        return cells
    command = found.start() if (found := _COMMAND.search(text)) else len(text)
    words = _words(text, command, unbroken)
    indent = min(len(text) - len(text.lstrip(" ")) + _HANGING, width // 2)
    column = last_end = 0
    for start, end in words:
        gap, size = start - last_end, columns_of(text[start:end])
        needed = columns_of(text[start:]) if start == command else size
        if last_end and gap and column + gap + needed > width:
            margin = indent if indent + needed <= width else 0
            if start <= command:
                cells[last_end:start] = ["\n" + " " * margin, *[""] * (gap - 1)]
                column, gap = margin, 0
            elif size <= width:
                padding = width - column + (margin if column < width else max(margin, 1))
                cells[last_end:start] = [" " * padding, *[""] * (gap - 1)]
                gap = padding
        column, last_end = (column + gap + size - 1) % width + 1, end
    return cells


def _words(text: str, command: int, unbroken: Container[int]) -> list[tuple[int, int]]:
    words: list[tuple[int, int]] = []
    for word in (*_WORD.finditer(text, 0, command), *_SHELL_WORD.finditer(text, command)):
        is_joined = words and word.start() < command and word.start() - 1 in unbroken
        words.append((words.pop()[0] if is_joined else word.start(), word.end()))
    return words
