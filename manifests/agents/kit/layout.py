"""Where Pi, Claude Code and Codex keep their sessions, and how they name the folders."""

import os
import re
import struct
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from manifests.agents.kit import transcripts
from manifests.agents.kit.transcripts import Transcript
from manifests.agents.signs import (
    CLAUDE_HOME,
    CLAUDE_NAME,
    CODEX_HOME,
    CODEX_NAME,
    PI_HOME,
    PI_NAME,
    UUID,
    provider_home,
)
from manifests.base.text import command
from manifests.contract.view import RunView

_LONGEST_CLAUDE_FOLDER = 200
_HEADER_SIZE = 2**14


@dataclass(frozen=True)
class Provider:
    """The patterns are for paths below the store: `store_name` in the provider's home."""

    name: str  # as Archon's rows and the attached roots have it
    title: str
    variable: str
    default_home: str
    store_name: str
    read: Callable[[RunView, str], Transcript]
    file_name: str
    folder_pattern: str
    file_pattern: str
    # Every name that a cwd's folder may have, the provider's own choice first.
    spellings: Callable[[str], list[str]] | None = None
    resolves_links: bool = False

    def store(self) -> Path:
        return Path(
            os.path.realpath(provider_home(self.variable, self.default_home) / self.store_name)
        )

    def setting_for(self, store: Path) -> str:
        """What must precede a command for the provider to use `store`."""
        is_default = os.path.realpath(store) == str(self.store())
        return "" if is_default else f"{self.variable}={command(store.parent)} "

    def seen_as(self, cwd: str) -> str:
        """Asks the disk, so it is not for judging bytes."""
        return os.path.realpath(cwd) if self.resolves_links else cwd

    def folder_for(self, cwd: str) -> str:
        return self.spellings(cwd)[0] if self.spellings else ""

    def is_folder_for(self, name: str, cwd: str) -> bool:
        if self.spellings is None:
            return True
        if self.is_hashed(name):
            stem = name[:_LONGEST_CLAUDE_FOLDER]
            return any(self.is_hashed(s) and s.startswith(stem) for s in self.spellings(cwd))
        return name in self.spellings(cwd)

    def is_hashed(self, folder_name: str) -> bool:
        """Such a name ends in a hash that Claude Code may work out differently."""
        return self is CLAUDE and len(folder_name) > _LONGEST_CLAUDE_FOLDER

    def is_unproven(self, folder_name: str, transcript: Transcript) -> bool:
        """A hashed name is known to be right only where the provider itself wrote the file."""
        is_native = any(self.is_folder_for(folder_name, cwd) for cwd in transcript.cwds)
        return self.is_hashed(folder_name) and not is_native

    def admits(self, path: str, *, is_folder: bool) -> bool:
        pattern = self.folder_pattern if is_folder else self.file_pattern
        return re.fullmatch(pattern, path, re.DOTALL) is not None

    def id_in_name(self, path: str) -> str:
        found = re.fullmatch(self.file_name, path.rpartition("/")[2], re.DOTALL)
        return found["id"] if found else ""

    def id_of(self, path: str, head: Callable[[str, int], bytes]) -> str:
        """Pi goes by the header. The name still tells whose header was lost."""
        if self is PI:
            header = transcripts.parse_entry(first_line(head, path))
            return transcripts.pi_header_id(header or {}) or self.id_in_name(path)
        return self.id_in_name(path)


def first_line(head: Callable[[str, int], bytes], path: str) -> bytes:
    return head(path, _HEADER_SIZE).lstrip().partition(b"\n")[0].rstrip()


def _pi_spellings(cwd: str) -> list[str]:
    return ["--" + re.sub(r"[/\\:]", "-", cwd.removeprefix("/")) + "--"]


def _claude_spellings(cwd: str) -> list[str]:
    """JavaScript counts UTF-16 units and composes accents only on macOS; Python does neither."""
    composed = unicodedata.normalize("NFC", cwd)
    forms = [composed, cwd] if os.uname().sysname == "Darwin" else [cwd, composed]
    return [*(_claude_folder(_utf16_units(form)) for form in forms), _claude_folder(composed)]


def _utf16_units(text: str) -> str:
    data = text.encode("utf-16-le", "surrogatepass")
    return "".join(chr(unit) for (unit,) in struct.iter_unpack("<H", data))


def _claude_folder(cwd: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]", "-", cwd)
    if len(name) <= _LONGEST_CLAUDE_FOLDER:
        return name
    number, digits = 0, ""
    for unit in cwd:
        number = (number * 31 + ord(unit)) % 2**32
    number = min(number, 2**32 - number)
    while number or not digits:
        number, digit = divmod(number, 36)
        digits = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + digits
    return f"{name[:_LONGEST_CLAUDE_FOLDER]}-{digits}"


PI = Provider(
    "pi",
    "Pi",
    *PI_HOME,
    "sessions",
    transcripts.read_pi,
    PI_NAME,
    folder_pattern=r"--[^/]*--",
    file_pattern=r"--[^/]*--/[^/]+\.jsonl",
    spellings=_pi_spellings,
)
CLAUDE = Provider(
    "claude",
    "Claude Code",
    *CLAUDE_HOME,
    "projects",
    transcripts.read_claude,
    CLAUDE_NAME,
    folder_pattern=rf"-[A-Za-z0-9-]*(?:/{UUID}(?:/.+)?)?",
    file_pattern=rf"-[A-Za-z0-9-]*/{UUID}(?:\.jsonl|/.+)",
    spellings=_claude_spellings,
    resolves_links=True,
)
CODEX = Provider(
    "codex",
    "Codex",
    *CODEX_HOME,
    "sessions",
    transcripts.read_codex,
    CODEX_NAME,
    folder_pattern=r"\d{4}(?:/\d\d){0,2}",
    file_pattern=rf"\d{{4}}/\d\d/\d\d/{CODEX_NAME}",
)
PROVIDERS = {provider.name: provider for provider in (PI, CLAUDE, CODEX)}
