"""Read the session files of Pi, Claude Code and Codex as each of them would."""

import codecs
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn

from manifests.base.text import as_fact
from manifests.contract.agent import as_dict, as_path, as_text
from manifests.contract.view import RunView

_TURNS = ("user", "assistant")
_UNLINKED = ""  # the parent of an entry that names none, though it is not the first


@dataclass
class Transcript:
    path: str
    id: str | None = None  # from the header; None for a format that has none
    cwds: dict[str, None] = field(default_factory=dict)  # in the order of appearance
    version: str = ""
    entries: int = 0
    roles: set[str] = field(default_factory=set)
    last_time: str = ""
    is_subagent: bool = False
    bad_line: int = 0  # the first one
    is_torn: bool = False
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
        """Finding codes with their messages, which quote none of the content."""
        if self.id == "":
            yield "history-damaged", "does not begin with a session header"
        elif self.bad_line:
            yield "history-damaged", f"has an unreadable entry in line {self.bad_line}"
        elif self.is_chain_broken:
            yield "history-damaged", "has a broken chain of entries, which hides the earlier turns"
        if self.is_torn:
            yield "transcript-torn", "ends in half a line"


def read_pi(view: RunView, path: str) -> Transcript:
    transcript, parents = Transcript(path, id=""), dict[str, str | None]()
    is_chained, leaf = False, None
    for line, entry in _entries(view, transcript):
        if transcript.entries == 1:
            transcript.id = pi_header_id(entry)
            transcript.saw_cwd(entry.get("cwd"))
            is_chained = entry.get("version") not in (None, 1)  # Pi chains version 1 as it loads
            continue
        leaf = as_text(entry.get("id")) or f"line {line}"
        parents[leaf] = _parent(entry, "parentId", is_first=not parents)
        if entry.get("type") == "message":
            if entry.get("message") is None:  # Pi then leaves the whole file out of its list
                transcript.reject(line)
            transcript.roles.add(as_text(as_dict(entry.get("message")).get("role")))
    transcript.roles &= set(_TURNS)
    transcript.is_chain_broken = is_chained and _is_broken(parents, leaf)
    return transcript


def pi_header_id(entry: dict[str, Any]) -> str:
    return as_fact(as_text(entry.get("id"))) if entry.get("type") == "session" else ""


def read_claude(view: RunView, path: str) -> Transcript:
    transcript, parents = Transcript(path), dict[str, str | None]()
    leaf, kept_by_compaction = None, []
    for line, entry in _entries(view, transcript, has_header=False):
        kind, uuid = entry.get("type"), as_text(entry.get("uuid"))
        if not uuid:
            if kind in _TURNS:
                transcript.reject(line)
            continue
        parents[uuid] = _parent(entry, "parentUuid", is_first=not parents)
        transcript.saw_cwd(entry.get("cwd"))
        transcript.version = as_text(entry.get("version")) or transcript.version
        if kind in _TURNS and not entry.get("isSidechain"):
            transcript.roles.add(kind)
            leaf = uuid
        elif entry.get("subtype") == "compact_boundary":
            kept_by_compaction += _first_kept(as_dict(entry.get("compactMetadata")))
    # Claude Code hangs these below the summary, whatever parent they name.
    parents.update({uuid: None for uuid in kept_by_compaction if uuid in parents})
    transcript.is_chain_broken = _is_broken(parents, leaf)
    return transcript


def read_codex(view: RunView, path: str) -> Transcript:
    transcript = Transcript(path, id="")
    for _, entry in _entries(view, transcript, errors="strict"):
        kind, payload = entry.get("type"), as_dict(entry.get("payload"))
        if transcript.entries == 1 and kind == "session_meta":
            transcript.id = as_text(payload.get("id"))
            transcript.saw_cwd(payload.get("cwd"))
            transcript.version = as_text(payload.get("cli_version"))
            transcript.is_subagent = "subagent" in as_dict(payload.get("source"))
        elif kind == "compacted":
            transcript.roles.update(_TURNS)
        elif kind == "response_item" and payload.get("role") in _TURNS:
            transcript.roles.add(payload["role"])
    return transcript


def parse_entry(line: bytes, errors: str = "replace") -> dict[str, Any] | None:
    """JSON as JavaScript and Rust read it: no BOM and no NaN, but numbers of any length."""
    try:
        entry = _DECODER.decode(line.decode("utf-8", errors))
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


_DECODER = json.JSONDecoder(parse_int=float, parse_constant=_refuse_constant)


def _entries(
    view: RunView, transcript: Transcript, *, has_header: bool = True, errors: str = "replace"
) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(view.lines(transcript.path), 1):
        if (entry := parse_entry(line, errors)) is not None:
            transcript.entries += 1
            transcript.last_time = as_text(entry.get("timestamp")) or transcript.last_time
            yield number, entry
        elif line.isspace():
            continue
        elif number == 1 and not has_header and _is_bookkeeping_behind_bom(line):
            transcript.entries += 1
        elif line.endswith(b"\n"):
            transcript.reject(number)
        else:
            transcript.is_torn = True


def _is_bookkeeping_behind_bom(line: bytes) -> bool:
    """A BOM costs the first line, which is no loss if that is no part of the conversation."""
    entry = parse_entry(line.removeprefix(codecs.BOM_UTF8))
    return entry is not None and "uuid" not in entry


def _parent(entry: dict[str, Any], key: str, *, is_first: bool) -> str | None:
    if key not in entry:
        return None if is_first else _UNLINKED
    return None if entry[key] is None else as_text(entry[key])


def _is_broken(parents: dict[str, str | None], leaf: str | None) -> bool:
    for _ in range(len(parents) + 1):
        if leaf is None or leaf not in parents:
            break
        leaf = parents[leaf]
    return leaf is not None


def _first_kept(compaction: dict[str, Any]) -> list[str]:
    listed = as_dict(compaction.get("preservedMessages")).get("uuids")
    head = as_dict(compaction.get("preservedSegment")).get("headUuid")
    return [as_text(uuid) for uuid in (head, *(listed[:1] if isinstance(listed, list) else ()))]
