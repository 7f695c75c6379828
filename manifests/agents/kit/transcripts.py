"""Read a transcript in JSON Lines, and record what would keep its agent from loading it."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from manifests.agents.kit.json_values import as_project, as_text, dicts_in, refuse_constant
from manifests.base.text import as_fact

TURNS = ("user", "assistant")
_TITLE_LENGTH = 100
_UNLINKED = ""  # stands for the missing parent id of an entry that should have one


@dataclass
class Transcript:
    path: str
    id: str | None = None  # from the header; "" if that is lost, None if the format has no header
    cwds: dict[str, None] = field(default_factory=dict)  # in the order of appearance
    version: str = ""
    title: str = ""
    entries: int = 0
    roles: set[str] = field(default_factory=set)
    last_time: str = ""
    is_set_aside: bool = False  # archived or a sub-agent's, so a plain resume does not pick it
    bad_line: int = 0  # the number of the first unreadable line
    is_torn: bool = False  # the last line is incomplete
    is_chain_broken: bool = False
    last_bad_line: int = 0
    last_garbled_line: int = 0  # the last unreadable line that a kill in mid-write cannot explain
    is_format_unknown: bool = False  # it holds history in a form that the rules cannot follow
    remarks: list[tuple[str, str]] = field(default_factory=list)  # more codes and messages

    @property
    def time(self) -> float | None:
        try:
            return datetime.fromisoformat(self.last_time).timestamp()
        except (ValueError, OverflowError):
            return None

    def saw_cwd(self, cwd: object) -> None:
        if as_text(cwd) not in self.cwds and (path := as_project(cwd)):
            self.cwds[path] = None

    def reject(self, line: int, *, is_torn: bool = False) -> None:
        self.bad_line, self.last_bad_line = self.bad_line or line, line
        if not is_torn:
            self.last_garbled_line = line

    def excuse_bad_lines(self) -> None:
        """Only warn of the unreadable lines, because the history is known to be whole."""
        if self.bad_line:
            message = f"has an unreadable entry in line {self.bad_line}, which a resume skips"
            self.remarks.append(("session-inconsistent", message))
            self.bad_line = 0

    def damage(self) -> Iterator[tuple[str, str]]:
        """Finding codes and messages. They quote no content, which could hold a secret."""
        if self.id == "":
            yield "history-damaged", "does not begin with a session header"
        elif self.bad_line:
            yield "history-damaged", f"has an unreadable entry in line {self.bad_line}"
        elif self.is_format_unknown:
            yield "session-unchecked", "holds its turns in a format that runsync does not know"
        elif self.is_chain_broken:
            yield "history-damaged", "has a broken chain of entries, which hides the earlier turns"
        if self.is_torn:
            yield "transcript-torn", "ends in half a line"
        yield from self.remarks


def as_title(text: str) -> str:
    """The start of a title or prompt, on one line."""
    return as_fact(" ".join(text.lstrip()[: 10 * _TITLE_LENGTH].split()), _TITLE_LENGTH)


def as_time(seconds: float) -> datetime | None:
    try:
        return datetime.fromtimestamp(seconds, UTC)
    except (ValueError, OverflowError, OSError):
        return None


def first_text(content: object) -> str:
    """The first text in a message's content, which is a string or a list of blocks."""
    texts = (as_text(block.get("text")) for block in dicts_in(content))
    return as_text(content) or next(filter(None, texts), "")


def parse_entry(line: bytes, errors: str = "replace") -> dict[str, Any] | None:
    """JSON as JavaScript and Rust read it: no BOM and no NaN, but numbers of any length."""
    try:
        entry = _DECODER.decode(line.decode("utf-8", errors))
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None


_DECODER = json.JSONDecoder(parse_int=float, parse_constant=refuse_constant)


def count_line(
    transcript: Transcript, number: int, line: bytes, *, has_header: bool = True
) -> dict[str, Any] | None:
    """The line's entry. If it has none, the transcript notes why."""
    if (entry := parse_entry(line)) is not None:
        transcript.entries += 1
        transcript.last_time = as_text(entry.get("timestamp")) or transcript.last_time
    elif line.isspace():
        pass
    elif number == 1 and not has_header and _is_metadata_after_bom(line):
        transcript.entries += 1
    elif not is_half_written(line):
        is_torn = line.startswith(b'{"') and not line.rstrip().endswith((b"}", b"\0"))
        transcript.reject(number, is_torn=is_torn)
    else:
        transcript.is_torn = True
    return entry


def is_half_written(line: bytes) -> bool:
    """No agent writes zeros. They stand for any number of lines that a copy or a disk has lost."""
    return not line.endswith((b"\n", b"\0"))


def _is_metadata_after_bom(line: bytes) -> bool:
    """The agent skips a first line that has a BOM, which is harmless if it holds only metadata."""
    entry = parse_entry(line.removeprefix(codecs.BOM_UTF8))
    return entry is not None and "uuid" not in entry


def parent_of(entry: dict[str, Any], key: str, *, is_first: bool) -> str | None:
    if key not in entry:
        return None if is_first else _UNLINKED
    return None if entry[key] is None else as_text(entry[key])


def branch_of(parents: dict[str, str | None], leaf: str | None) -> list[str]:
    """The ids from the leaf up to the root, or to where the chain breaks or loops."""
    branch: dict[str, None] = {}
    while leaf is not None and leaf in parents and leaf not in branch:
        branch[leaf] = None
        leaf = parents[leaf]
    return list(branch)


def is_chain_broken(parents: dict[str, str | None], leaf: str | None) -> bool:
    branch = branch_of(parents, leaf)
    return (parents[branch[-1]] if branch else leaf) is not None
