"""The project that opencode would give a folder. Its picker lists only that project's sessions."""

import hashlib
import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from manifests.agents.opencode.schema import ONE, Line
from manifests.sqlite.rows import Row

_GLOBAL = "global"
_GIT_SECONDS = 60


class Project(NamedTuple):
    id: str
    worktree: Path
    is_git: bool
    directory: Path  # at or below the worktree

    def row(self) -> Row:
        now = time.time_ns() // 10**6
        times = dict.fromkeys(("time_created", "time_updated"), now)
        vcs = "git" if self.is_git else None
        return {
            "id": self.id,
            "worktree": str(self.worktree),
            "vcs": vcs,
            "sandboxes": "[]",
        } | times

    def session_columns(self) -> Row:
        path = "/".join(self.directory.relative_to(self.worktree).parts)
        return {"project_id": self.id, "directory": str(self.directory), "path": path}


def project_at(folder: Path, line: Line) -> Project:
    folder = folder.resolve()
    places = _git(folder, "rev-parse", "--show-toplevel", "--git-common-dir")
    if len(places) != 2 or not folder.is_relative_to(places[0]):
        if line is ONE:
            return Project(_GLOBAL, Path("/"), False, folder)
        return Project(_hashed(f"directory:{folder}"), folder, False, folder)
    remote = _host_and_path("".join(_git(folder, "remote", "get-url", "origin")))
    name = remote and _hashed(f"git-remote:{remote}")
    with suppress(OSError):
        name = name or (folder / places[1] / "opencode").read_text(errors="replace").strip()
    name = name or min(_git(folder, "rev-list", "--max-parents=0", "HEAD"), default=_GLOBAL)
    return Project(name, Path(places[0]), True, folder)


def _host_and_path(url: str) -> str:
    host = path = ""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*:", url):  # opencode also takes `host:path` for a URL
        with suppress(ValueError):
            if (parts := urlsplit(url)).scheme != "file":
                host, path = parts.hostname or "", parts.path
    elif found := re.fullmatch(r"(?:[^@/:]+@)?([^/:]+):(.+)", url):
        host, path = found.groups()
    path = re.sub(r"\.git/?$", "", path.lstrip("/")).rstrip("/")
    return f"{host.lower()}/{path}" if host and path else ""


def _hashed(text: str) -> str:
    return hashlib.sha1(os.fsencode(text), usedforsecurity=False).hexdigest()


def _git(folder: Path, *words: str) -> list[str]:
    """The lines that git prints; none if it fails or is not installed."""
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            ["git", "-C", folder, *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
        return os.fsdecode(done.stdout).splitlines()
    return []
