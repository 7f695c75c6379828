"""Which other processes are working in a run."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from manifests.model.paths import STATE_FOLDER
from manifests.system.machine import relative_to

_LSOF_SECONDS = 20


class Writer(NamedTuple):
    pid: int
    path: str

    def __str__(self) -> str:
        if self.pid <= 0:
            return "another process"
        with suppress(OSError):
            name = Path(f"/proc/{self.pid}/comm").read_text(errors="replace").strip()
            return f"{name} (pid {self.pid})"
        return f"pid {self.pid}"


def writers_under(folder: Path) -> list[Writer]:
    """Files at or below `folder` that are open for writing, as far as this user may see."""
    top = str(folder)
    found = _from_proc(top) if sys.platform == "linux" else _from_lsof()
    return [
        Writer(pid, below)
        for pid, path in found
        if pid != os.getpid()
        and (below := relative_to(path, top)) is not None
        and STATE_FOLDER not in below.split("/")
        and not _is_own_output(path)
    ]


def _is_own_output(path: str) -> bool:
    """In `runsync ... >DIR/log`, the shell that holds the log is no agent."""
    with suppress(OSError):
        return any(os.path.samestat(os.stat(path), os.fstat(stream)) for stream in (1, 2))
    return False


def _from_proc(top: str) -> Iterator[tuple[int, str]]:
    try:
        pids = [name for name in os.listdir("/proc") if name.isdigit()]
    except OSError:
        return
    for pid in pids:
        with suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                link = f"/proc/{pid}/fd/{descriptor}"
                with suppress(OSError):
                    path = os.readlink(link)
                    # The link's own mode tells how the file was opened.
                    is_writing = path.startswith(top) and os.lstat(link).st_mode & 0o200
                    if is_writing and os.stat(link).st_nlink:
                        yield int(pid), path


def _from_lsof() -> Iterator[tuple[int, str]]:
    try:
        listing = subprocess.run(
            ["lsof", "-nPw", "-F0pan"], capture_output=True, timeout=_LSOF_SECONDS, check=False
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return
    yield from parse_lsof(listing)


def parse_lsof(listing: bytes) -> Iterator[tuple[int, str]]:
    pid, access = 0, b""
    for field in (field.lstrip(b"\n") for field in listing.split(b"\0")):
        tag, value = field[:1], field[1:]
        if tag == b"p":
            pid = int(value)
        elif tag == b"a":
            access = value
        elif tag == b"n" and access in (b"w", b"u"):
            yield pid, os.fsdecode(value)
