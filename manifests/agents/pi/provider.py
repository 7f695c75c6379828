"""Pi's folder names and transcript format."""

import re
from collections.abc import Callable
from typing import Any

from manifests.agents.kit.json_values import as_dict, as_text
from manifests.agents.kit.provider import Provider
from manifests.agents.kit.transcripts import (
    TURNS,
    Transcript,
    as_title,
    branch_of,
    first_text,
    is_chain_broken,
    parent_of,
    parse_entry,
    read_entries,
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

    def read(self, view: RunView, path: str) -> Transcript:
        transcript, parents = Transcript(path, id=""), dict[str, str | None]()
        first_kept: dict[str, str] = {}  # for each compaction, where the history now begins
        name = ""
        version, leaf, leaf_line, empty_line, is_type_unknown = None, None, 0, 0, False
        for line, entry in read_entries(view, transcript):
            if transcript.entries == 1:
                transcript.id, version = header_id(entry), entry.get("version")
                transcript.saw_cwd(entry.get("cwd"))
                continue
            kind, leaf_line = as_text(entry.get("type")), line
            leaf = as_text(entry.get("id")) or f"line {line}"
            parents[leaf] = parent_of(entry, "parentId", is_first=not parents)
            is_type_unknown |= kind not in _ENTRY_TYPES
            if kind == "compaction":
                first_kept[leaf] = as_text(entry.get("firstKeptEntryId"))
            elif kind == "session_info":
                name = as_text(entry.get("name"))
            elif kind == "message":
                if entry.get("message") is None:  # Pi would leave this session out of its list
                    empty_line = empty_line or line
                message = as_dict(entry.get("message"))
                transcript.roles.add(as_text(message.get("role")))
                if message.get("role") == "user" and not transcript.title:
                    transcript.title = as_title(first_text(message.get("content")))
        transcript.title = as_title(name) or transcript.title
        transcript.roles &= set(TURNS)
        # Version 1 stores no parent ids; Pi adds them as it loads the file.
        if version not in (None, 1):
            transcript.is_chain_broken = _loses_turns(parents, leaf, first_kept)
            # Pi starts from the last entry, so the chain vouches for no garbled line after it.
            if not transcript.is_chain_broken and transcript.last_garbled_line < leaf_line:
                transcript.excuse_bad_lines()
        if empty_line:
            transcript.reject(empty_line)
        is_newer = isinstance(version, float) and version > _NEWEST_VERSION
        if is_newer and parents and (transcript.is_chain_broken or not transcript.roles):
            transcript.is_format_unknown = True
        elif is_newer or is_type_unknown:
            what = "a newer format" if is_newer else "entries of a type that runsync does not know"
            transcript.remarks.append(("schema-newer", f"has {what}"))
        return transcript


PI = _Pi()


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
