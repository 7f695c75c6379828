"""Helpers for the detect.py files. They run on every new run, so patterns compile on first use."""

import os
import re
from collections.abc import Callable, Collection, Container, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

from manifests.sqlite.header import read_head

UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
# Users keep their settings under git, and each machine's repository is its own.
GIT_FILES = r"\.git(?:ignore|attributes|modules)?"


def matches(pattern: str, path: str) -> bool:
    return compiled(pattern).fullmatch(path) is not None


@lru_cache(maxsize=512)
def compiled(pattern: str) -> re.Pattern[str]:
    """A look-up in the `re` module's own cache takes longer than most matches."""
    return re.compile(pattern, re.DOTALL)


def matches_any(patterns: Iterable[str]) -> Callable[[str], bool]:
    return partial(matches, "|".join(patterns))


def head_of(file: Path, size: int = 2**16) -> bytes:
    """The file's first bytes, or none if it cannot be read."""
    with suppress(OSError):
        return read_head(file, size)
    return b""


def provider_home(variable: str, default: str) -> Path:
    """The folder that the environment variable names, or else `default` in the user's home."""
    return Path(os.path.realpath(os.path.expanduser(os.environ.get(variable) or f"~/{default}")))


def is_named_home(directory: Path, paths: Container[str], name: str, files: str) -> bool:
    """A home with no session, away from its usual place, has its name and one of `files`."""
    return f"{directory}".endswith(f"/{name}") and any(file in paths for file in files.split())


def transcripts_among(paths: Collection[str], folder: str, name: str) -> list[str]:
    logs = (path for path in paths if path.endswith(".jsonl") and "-" in path)
    return [path for path in logs if matches(f"(?:{folder}/)?{name}", path)]


def are_in_store(directory: Path, transcripts: list[str], store: str) -> bool:
    folders = ((directory / path).parent for path in transcripts)
    return any(folder.parent.name == store and folder.name[:1] == "-" for folder in folders)


def is_session_folder(transcripts: list[str], paths: Collection[str], beside: str) -> bool:
    """False for a project that only keeps an exported transcript among its top-level files."""
    tops = (path for path in paths if "/" not in path and not path.startswith("."))
    return bool(transcripts) and (
        any("/" in path for path in transcripts) or all(matches(beside, top) for top in tops)
    )
