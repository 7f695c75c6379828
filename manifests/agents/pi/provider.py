"""Pi's folder names and transcript format."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from manifests.agents.kit.json_values import as_dict, as_text
from manifests.agents.kit.provider import Provider
from manifests.agents.kit.transcripts import (
    TURNS,
    Transcript,
    as_title,
    branch_of,
    count_line,
    first_text,
    is_chain_broken,
    parent_of,
    parse_entry,
)
from manifests.agents.pi.detect import FILE_NAME, HOME
from manifests.base.text import as_fact
from manifests.contract.view import RunView

_HEADER_SIZE = 2**14
_NEWEST_VERSION = 3
_ENTRY_TYPES = {
    *("message", "compaction", "branch_summary", "context_edit", "custom", "custom_message"),
    *("label", "model_change", "session_info", "thinking_level_change", "usage"),
}


class _Pi(Provider):
    name = "pi"
    title = "Pi"
    variable, default_home = HOME
    store_name = "sessions"
    file_name = FILE_NAME
    folder_pattern = r"--[^/]*--"
    file_pattern = r"--[^/]*--/[^/]+\.jsonl"

    def folder_for(self, cwd: str) -> str:
        return "--" + re.sub(r"[/\\:]", "-", re.sub(r"^[/\\]", "", cwd)) + "--"

    def id_of(self, path: str, head: Callable[[str, int], bytes]) -> str:
        """Pi takes the id from the header. If that is lost, the file name still has the id."""
        return header_id(parse_entry(first_line(head, path)) or {}) or self.id_in_name(path)

    def id_in(self, view: RunView, path: str) -> str:
        if view.readings.remembers:  # which spares opening every file
            return view.readings.of_lines(view, path, _Reader).listed_id
        return super().id_in(view, path)

    def read(self, view: RunView, path: str) -> Transcript:
        return view.readings.of_lines(view, path, _Reader)


PI = _Pi()


@dataclass
class _Transcript(Transcript):
    listed_id: str = ""  # what `id_of` gives


@dataclass
class _Reader:
    path: str
    transcript: _Transcript = field(init=False)
    line: int = 0
    head: bytes = b""  # up to the end of the first line that is not blank
    parents: dict[str, str | None] = field(default_factory=dict)
    # For each compaction, where the history now begins.
    first_kept: dict[str, str] = field(default_factory=dict)
    name: str = ""
    has_parent_ids: bool = False
    is_newer: bool = False
    leaf: str | None = None
    leaf_line: int = 0
    empty_line: int = 0
    is_type_unknown: bool = False

    def __post_init__(self) -> None:
        self.transcript = _Transcript(self.path, id="")

    def add(self, line: bytes) -> None:
        self.line += 1
        if not self.head or self.head.isspace():
            self.head = (self.head + line)[:_HEADER_SIZE]
        if (entry := count_line(self.transcript, self.line, line)) is None:
            return
        if self.transcript.entries == 1:
            self._take_header(entry)
        else:
            self._take(entry)

    def _take_header(self, header: dict[str, Any]) -> None:
        self.transcript.id, version = header_id(header), header.get("version")
        self.transcript.saw_cwd(header.get("cwd"))
        self.has_parent_ids = version not in (None, 1)  # Pi adds them as it loads version 1
        self.is_newer = isinstance(version, float) and version > _NEWEST_VERSION

    def _take(self, entry: dict[str, Any]) -> None:
        transcript, kind, self.leaf_line = self.transcript, as_text(entry.get("type")), self.line
        self.leaf = as_text(entry.get("id")) or f"line {self.line}"
        self.parents[self.leaf] = parent_of(entry, "parentId", is_first=not self.parents)
        self.is_type_unknown |= kind not in _ENTRY_TYPES
        if kind == "compaction":
            self.first_kept[self.leaf] = as_text(entry.get("firstKeptEntryId"))
        elif kind == "session_info":
            self.name = as_text(entry.get("name"))
        elif kind == "message":
            if entry.get("message") is None:  # Pi would leave this session out of its list
                self.empty_line = self.empty_line or self.line
            message = as_dict(entry.get("message"))
            transcript.roles.add(as_text(message.get("role")))
            if message.get("role") == "user" and not transcript.title:
                transcript.title = as_title(first_text(message.get("content")))

    def finish(self) -> _Transcript:
        transcript, is_newer = self.transcript, self.is_newer
        transcript.listed_id = PI.id_of(self.path, lambda _path, _size: self.head)
        transcript.title = as_title(self.name) or transcript.title
        transcript.roles &= set(TURNS)
        if self.has_parent_ids:
            transcript.is_chain_broken = _loses_turns(self.parents, self.leaf, self.first_kept)
            # Pi starts from the last entry, so the chain vouches for no garbled line after it.
            if not transcript.is_chain_broken and transcript.last_garbled_line < self.leaf_line:
                transcript.excuse_bad_lines()
        if self.empty_line:
            transcript.reject(self.empty_line)
        if is_newer and self.parents and (transcript.is_chain_broken or not transcript.roles):
            transcript.is_format_unknown = True
        elif is_newer or self.is_type_unknown:
            what = "a newer format" if is_newer else "entries of a type that runsync does not know"
            transcript.remarks.append(("schema-newer", f"has {what}"))
        return transcript


def _loses_turns(
    parents: dict[str, str | None], leaf: str | None, first_kept: dict[str, str]
) -> bool:
    """A break in the chain costs nothing above the first entry that the last compaction kept."""
    branch = branch_of(parents, leaf)
    start = next((first_kept[entry] for entry in branch if entry in first_kept), None)
    return is_chain_broken(parents, leaf) and start not in branch


def header_id(entry: dict[str, Any]) -> str:
    return as_fact(as_text(entry.get("id"))) if entry.get("type") == "session" else ""


def first_line(head: Callable[[str, int], bytes], path: str) -> bytes:
    return head(path, _HEADER_SIZE).lstrip().partition(b"\n")[0].rstrip()
