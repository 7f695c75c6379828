"""Claude Code's folder names and transcript format."""

import os
import re
import struct
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from manifests.agents.claude_code.detect import FILE_NAME, HOME, MIRROR
from manifests.agents.claude_code.messages import Turn, refusals, turn_of
from manifests.agents.kit.detection import UUID, matches
from manifests.agents.kit.json_values import as_count, as_dict, as_path, as_text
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
)
from manifests.contract.view import RunView, parse_json

# Claude Code cuts a longer folder name, and appends a hash that differs between its builds.
_LONGEST_FOLDER = 200
TITLES = ("customTitle", "aiTitle", "summary")  # the first of these that a session has is its title
_NOT_PROMPTS = re.compile(r"\s*(?:<(?:command|local-command|ide_|bash-|system-)|\[Request interr)")


class Running(NamedTuple):
    """What Claude Code notes in `sessions/<pid>.json`."""

    pid: int = 0
    session: str = ""
    cwd: str = ""


class _Claude(Provider):
    name = "claude"
    title = "Claude Code"
    variable, default_home = HOME
    store_name = "projects"
    file_name = FILE_NAME
    folder_pattern = rf"-[A-Za-z0-9-]*(?:/{UUID}(?:/.+)?)?"
    file_pattern = rf"-[A-Za-z0-9-]*/{UUID}(?:\.jsonl|/.+)"

    def seen_as(self, cwd: str) -> str:
        return os.path.realpath(cwd) if os.path.isabs(cwd) else cwd

    def folder_for(self, cwd: str) -> str:
        return _folder_names(cwd)[0]

    def is_folder_for(self, name: str, cwd: str) -> bool:
        before_hash = _LONGEST_FOLDER + 1
        if len(name) > _LONGEST_FOLDER:
            return any(f"{name[:_LONGEST_FOLDER]}-" == n[:before_hash] for n in _folder_names(cwd))
        return name in _folder_names(cwd)

    def has_uncertain_folder(self, folder_name: str, transcript: Transcript) -> bool:
        """A hashed name is known to be right only if Claude Code itself wrote the file there."""
        is_native = any(self.is_folder_for(folder_name, cwd) for cwd in transcript.cwds)
        return self.is_hashed(folder_name) and not is_native

    def is_hashed(self, folder_name: str) -> bool:
        return len(folder_name) > _LONGEST_FOLDER

    def read(self, view: RunView, path: str) -> Transcript:
        transcript = view.readings.of_lines(view, path, _Reader)
        is_mirror = matches(MIRROR, view.folder_name(path))
        return replace(transcript, is_set_aside=True) if is_mirror else transcript


CLAUDE = _Claude()


@dataclass
class _Reader:
    path: str
    transcript: Transcript = field(init=False)
    line: int = 0
    parents: dict[str, str | None] = field(default_factory=dict)
    turns: dict[str, Turn] = field(default_factory=dict)
    titles: dict[str, str] = field(default_factory=dict)
    leaf: str | None = None
    kept_by_compaction: list[str] = field(default_factory=list)
    has_other_messages: bool = False

    def __post_init__(self) -> None:
        self.transcript = Transcript(self.path)

    def add(self, line: bytes) -> None:
        self.line += 1
        transcript = self.transcript
        if (entry := count_line(transcript, self.line, line, has_header=False)) is None:
            return
        kind, uuid = entry.get("type"), as_text(entry.get("uuid"))
        self.has_other_messages |= kind not in TURNS and "role" in as_dict(entry.get("message"))
        if not uuid:
            if kind in TURNS:
                transcript.reject(self.line)
            self.titles |= {key: text for key in TITLES if (text := as_text(entry.get(key)))}
            return
        self.parents[uuid] = parent_of(entry, "parentUuid", is_first=not self.parents)
        transcript.saw_cwd(entry.get("cwd"))
        transcript.version = as_text(entry.get("version")) or transcript.version
        if kind in TURNS and not entry.get("isSidechain"):
            transcript.roles.add(kind)
            transcript.title = transcript.title or as_title(_prompt_in(entry))
            self.leaf, self.turns[uuid] = uuid, turn_of(self.line, entry)
        elif entry.get("subtype") == "compact_boundary":
            self.kept_by_compaction += _first_kept(as_dict(entry.get("compactMetadata")))

    def finish(self) -> Transcript:
        transcript, parents, turns, titles = self.transcript, self.parents, self.turns, self.titles
        transcript.title = next(
            (as_title(titles[k]) for k in TITLES if k in titles), transcript.title
        )
        # Claude Code links the entries that a compaction kept to the summary, not to their parents.
        parents.update({uuid: None for uuid in self.kept_by_compaction if uuid in parents})
        transcript.is_chain_broken = is_chain_broken(parents, self.leaf)
        transcript.is_format_unknown = self.has_other_messages and not turns
        if self.has_other_messages and turns:
            message = "has messages of a type that runsync does not know"
            transcript.remarks.append(("schema-newer", message))
        if turns and not transcript.is_chain_broken:
            transcript.remarks += refusals(turns, branch_of(parents, self.leaf))
            if not transcript.last_garbled_line:  # a kill tore a line, and the session went on
                transcript.excuse_bad_lines()
        return transcript


def running_session(note: bytes) -> Running:
    with suppress(ValueError):
        fields = as_dict(parse_json(note))
        session = as_text(fields.get("sessionId"))
        return Running(as_count(fields.get("pid")), session, as_path(fields.get("cwd")))
    return Running()


def _prompt_in(entry: dict[str, Any]) -> str:
    if entry.get("type") != "user" or entry.get("isMeta") or entry.get("isCompactSummary"):
        return ""
    content = as_dict(entry.get("message")).get("content")
    texts = (first_text([each]) for each in content) if isinstance(content, list) else [content]
    return next((text for text in map(as_text, texts) if text and not _NOT_PROMPTS.match(text)), "")


def _first_kept(compaction: dict[str, Any]) -> list[str]:
    listed = as_dict(compaction.get("preservedMessages")).get("uuids")
    head = as_dict(compaction.get("preservedSegment")).get("headUuid")
    return [as_text(uuid) for uuid in (head, *(listed[:1] if isinstance(listed, list) else ()))]


@lru_cache(maxsize=1024)  # thousands of sessions share a few projects
def _folder_names(cwd: str) -> list[str]:
    """Every name that the folder may have, starting with the one that the CLI would choose.

    The CLI replaces UTF-16 units, and composes accents only on macOS. The last name is for
    clients in Python, which replace code points.
    """
    composed = unicodedata.normalize("NFC", cwd)
    forms = [composed, cwd] if os.uname().sysname == "Darwin" else [cwd, composed]
    return [*(_encode(_utf16_units(form)) for form in forms), _encode(composed)]


def _utf16_units(text: str) -> str:
    data = text.encode("utf-16-le", "surrogatepass")
    return "".join(chr(unit) for (unit,) in struct.iter_unpack("<H", data))


def _encode(cwd: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]", "-", cwd)
    if len(name) <= _LONGEST_FOLDER:
        return name
    number, digits = 0, ""
    for unit in cwd:
        number = (number * 31 + ord(unit)) % 2**32
    number = min(number, 2**32 - number)
    while number or not digits:
        number, digit = divmod(number, 36)
        digits = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + digits
    return f"{name[:_LONGEST_FOLDER]}-{digits}"
