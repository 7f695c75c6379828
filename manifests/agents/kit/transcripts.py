"""Read a transcript in JSON Lines, and record what would keep its agent from loading it."""

import codecs
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from manifests.agents.kit.json_values import as_path, as_text, refuse_constant
from manifests.contract.view import RunView

TURNS = ("user", "assistant")
_UNLINKED = ""  # stands for the missing parent id of an entry that should have one


@dataclass
class Transcript:
    path: str
    id: str | None = None  # from the header; "" if that is lost, None if the format has no header
    cwds: dict[str, None] = field(default_factory=dict)  # in the order of appearance
    version: str = ""
    entries: int = 0
    roles: set[str] = field(default_factory=set)
    last_time: str = ""
    is_set_aside: bool = False  # archived or a sub-agent's, so a plain resume does not pick it
    bad_line: int = 0  # the number of the first unreadable line
    is_torn: bool = False  # the last line is incomplete
    is_chain_broken: bool = False

    @property
    def time(self) -> float | None:
        with suppress(ValueError, OverflowError):
            return datetime.fromisoformat(self.last_time).timestamp()
        return None

    def saw_cwd(self, cwd: object) -> None:
        if as_text(cwd) not in self.cwds and (path := as_path(cwd)):
            self.cwds[path] = None

    def reject(self, line: int) -> None:
        self.bad_line = self.bad_line or line

    def damage(self) -> Iterator[tuple[str, str]]:
        """Finding codes and messages. They quote no content, which could hold a secret."""
        if self.id == "":
            yield "history-damaged", "does not begin with a session header"
        elif self.bad_line:
            yield "history-damaged", f"has an unreadable entry in line {self.bad_line}"
        elif self.is_chain_broken:
            yield "history-damaged", "has a broken chain of entries, which hides the earlier turns"
        if self.is_torn:
            yield "transcript-torn", "ends in half a line"


def parse_entry(line: bytes, errors: str = "replace") -> dict[str, Any] | None:
    """JSON as JavaScript and Rust read it: no BOM and no NaN, but numbers of any length."""
    try:
        entry = _DECODER.decode(line.decode("utf-8", errors))
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None


_DECODER = json.JSONDecoder(parse_int=float, parse_constant=refuse_constant)


def read_entries(
    view: RunView, transcript: Transcript, *, has_header: bool = True, errors: str = "replace"
) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(view.lines(transcript.path), 1):
        if (entry := parse_entry(line, errors)) is not None:
            transcript.entries += 1
            transcript.last_time = as_text(entry.get("timestamp")) or transcript.last_time
            yield number, entry
        elif line.isspace():
            continue
        elif number == 1 and not has_header and _is_metadata_after_bom(line):
            transcript.entries += 1
        elif line.endswith(b"\n"):
            transcript.reject(number)
        else:
            transcript.is_torn = True


def _is_metadata_after_bom(line: bytes) -> bool:
    """The agent skips a first line that has a BOM, which is harmless if it holds only metadata."""
    entry = parse_entry(line.removeprefix(codecs.BOM_UTF8))
    return entry is not None and "uuid" not in entry


def parent_of(entry: dict[str, Any], key: str, *, is_first: bool) -> str | None:
    if key not in entry:
        return None if is_first else _UNLINKED
    return None if entry[key] is None else as_text(entry[key])


def is_chain_broken(parents: dict[str, str | None], leaf: str | None) -> bool:
    for _ in range(len(parents) + 1):
        if leaf is None or leaf not in parents:
            break
        leaf = parents[leaf]
    return leaf is not None
