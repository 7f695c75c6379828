"""Read the process table: who writes in a run, and who descends from whom."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from manifests.model.paths import STATE_FOLDER
from manifests.system.machine import relative_to

_TOOL_SECONDS = 20
_SHARED_WRITABLE = re.compile(rb" .w.s [0-9a-f]+ [0-9a-f:]+ (\d+)")  # in /proc/PID/maps
_LSOF_ESCAPE = re.compile(rb"\\(?:x[0-9a-f]{2}|[bfnrt\\])")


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
    found = _writers_from_proc(top) if sys.platform == "linux" else _writers_from_lsof()
    return [
        Writer(pid, below)
        for pid, path in found
        if pid != os.getpid()
        and (below := relative_to(path, top)) is not None
        and STATE_FOLDER not in below.split("/")
        and not _is_own_output(path)
    ]


def mapped_inodes() -> set[int]:
    """Of the files that a process has mapped for writing, on any device. Empty except on Linux."""
    inodes: set[int] = set()
    for pid in _pids_in_proc() if sys.platform == "linux" else ():
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb", buffering=0) as maps:
            inodes.update(map(int, _SHARED_WRITABLE.findall(maps.readall())))
    return inodes


def _is_own_output(path: str) -> bool:
    """In `runsync ... >DIR/log` the shell has the log open, and must not count as an agent."""
    with suppress(OSError):
        return any(os.path.samestat(os.stat(path), os.fstat(stream)) for stream in (1, 2))
    return False


def _writers_from_proc(top: str) -> Iterator[tuple[int, str]]:
    for pid in _pids_in_proc():
        with suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                link = f"/proc/{pid}/fd/{descriptor}"
                with suppress(OSError):
                    path = os.readlink(link)
                    # The link's permission bits show whether the file is open for writing.
                    is_writing = path.startswith(top) and os.lstat(link).st_mode & 0o200
                    # In another mount namespace the same path can name another file.
                    if is_writing and os.path.samefile(link, path):
                        yield int(pid), path


def _writers_from_lsof() -> Iterator[tuple[int, str]]:
    listing = _output_of("lsof", "-nPw", "-F0pan")
    pid, access = 0, b""
    for field in (field.lstrip(b"\n") for field in listing.split(b"\0")):
        tag, value = field[:1], field[1:]
        if tag == b"p":
            pid = int(value)
        elif tag == b"a":
            access = value
        elif tag == b"n" and access in (b"w", b"u"):
            yield pid, _path_from_lsof(value)


def _path_from_lsof(name: bytes) -> str:
    """lsof escapes the bytes that its locale cannot print. Only some versions escape `\\`."""
    if b"\\" in name and not os.path.lexists(name):
        name = _LSOF_ESCAPE.sub(lambda m: m[0].decode("unicode_escape").encode("latin-1"), name)
    return os.fsdecode(name)


def _sees_another(pid: int, folder: Path) -> bool:
    """Whether that path names a different folder for the process, as it can in a container."""
    with suppress(OSError):
        return not os.path.samefile(f"/proc/{pid}/root{folder}", folder)
    return False


def processes_named(*names: str, sharing: Path) -> Iterator[int]:
    """Leaves out a process for which the path `sharing` is another folder."""
    if sys.platform == "linux":
        for pid in _pids_in_proc():
            with suppress(OSError):
                name = os.fsdecode(Path("/proc", pid, "comm").read_bytes().strip())
                if name in names and not _sees_another(int(pid), sharing):
                    yield int(pid)
    else:
        for line in os.fsdecode(_output_of("ps", "-A", "-opid=", "-ocomm=")).splitlines():
            pid, _, program = line.strip().partition(" ")
            if os.path.basename(program.strip()) in names:
                yield int(pid)


def working_directory(pid: int) -> str | None:
    """None if the process has ended, or this user may not see it."""
    if sys.platform == "linux":
        with suppress(OSError):
            return os.readlink(f"/proc/{pid}/cwd")
        return None
    fields = _output_of("lsof", "-w", "-a", f"-p{pid}", "-dcwd", "-Fn").splitlines()
    return next((_path_from_lsof(field[1:]) for field in fields if field[:1] == b"n"), None)


def arguments_of(pid: int) -> list[str]:
    """A process's command line. Without /proc, an argument with spaces comes in pieces."""
    if sys.platform == "linux":
        with suppress(OSError):
            return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
        return []
    return os.fsdecode(_output_of("ps", "-ww", f"-p{pid}", "-oargs=")).split()


def started_at(pid: int) -> float | None:
    """The Unix time at which a process started. None without /proc."""
    if sys.platform == "linux":
        with suppress(OSError):
            ticks = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
            booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
            return booted + ticks / os.sysconf("SC_CLK_TCK")
    return None


def variables_of(pid: int, *names: str) -> dict[str, str]:
    """Those variables of a process's environment. Without /proc, this process's stand in."""
    try:
        pairs = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {name: os.environ[name] for name in names if name in os.environ}
    return {name: value for name, _, value in (p.partition("=") for p in pairs) if name in names}


def process_table() -> Iterator[tuple[int, list[bytes]]]:
    """Each process id, with its state, parent id and process group id."""
    if sys.platform == "linux":
        for pid in _pids_in_proc():
            with suppress(OSError):
                if fields := Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split():
                    yield int(pid), fields[:3]
    else:
        for line in _output_of("ps", "-A", "-opid=", "-ostate=", "-oppid=", "-opgid=").splitlines():
            yield int(line.split()[0]), line.split()[1:]


def _pids_in_proc() -> list[str]:
    with suppress(OSError):
        return [name for name in os.listdir("/proc") if name.isdigit()]
    return []


def _output_of(*words: str) -> bytes:
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(words, capture_output=True, timeout=_TOOL_SECONDS, check=False).stdout
    return b""
