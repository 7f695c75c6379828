"""Pi's folder names and transcript format."""

import re
from collections.abc import Callable
from typing import Any

from manifests.agents.kit.json_values import as_dict, as_text
from manifests.agents.kit.provider import Provider
from manifests.agents.kit.transcripts import (
    TURNS,
    Transcript,
    is_chain_broken,
    parent_of,
    parse_entry,
    read_entries,
)
from manifests.agents.pi.detect import FILE_NAME, HOME
from manifests.base.text import as_fact
from manifests.contract.view import RunView

_HEADER_SIZE = 2**14


class _Pi(Provider):
    name = "pi"
    title = "Pi"
    variable, default_home = HOME
    store_name = "sessions"
    file_name = FILE_NAME
    folder_pattern = r"--[^/]*--"
    file_pattern = r"--[^/]*--/[^/]+\.jsonl"

    def folder_for(self, cwd: str) -> str:
        return "--" + re.sub(r"[/\\:]", "-", cwd.removeprefix("/")) + "--"

    def id_of(self, path: str, head: Callable[[str, int], bytes]) -> str:
        """Pi takes the id from the header. If that is lost, the file name still has the id."""
        return header_id(parse_entry(first_line(head, path)) or {}) or self.id_in_name(path)

    def read(self, view: RunView, path: str) -> Transcript:
        transcript, parents = Transcript(path, id=""), dict[str, str | None]()
        is_chained, leaf = False, None
        for line, entry in read_entries(view, transcript):
            if transcript.entries == 1:
                transcript.id = header_id(entry)
                transcript.saw_cwd(entry.get("cwd"))
                # Version 1 stores no parent ids; Pi adds them as it loads the file.
                is_chained = entry.get("version") not in (None, 1)
                continue
            leaf = as_text(entry.get("id")) or f"line {line}"
            parents[leaf] = parent_of(entry, "parentId", is_first=not parents)
            if entry.get("type") == "message":
                if entry.get("message") is None:  # Pi would leave this session out of its list
                    transcript.reject(line)
                transcript.roles.add(as_text(as_dict(entry.get("message")).get("role")))
        transcript.roles &= set(TURNS)
        transcript.is_chain_broken = is_chained and is_chain_broken(parents, leaf)
        return transcript


PI = _Pi()


def header_id(entry: dict[str, Any]) -> str:
    return as_fact(as_text(entry.get("id"))) if entry.get("type") == "session" else ""


def first_line(head: Callable[[str, int], bytes], path: str) -> bytes:
    return head(path, _HEADER_SIZE).lstrip().partition(b"\n")[0].rstrip()
