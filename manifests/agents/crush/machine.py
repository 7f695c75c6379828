"""What Crush needs of this machine: write access, free locks, and a recent enough version."""

import fcntl
import os
import re
import shutil
import sqlite3
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from manifests.agents.crush.detect import LOCK
from manifests.agents.crush.parts import CANNOT_LOAD, SHELL_COMMAND, parse_parts
from manifests.agents.kit.json_values import as_count, as_text
from manifests.base.findings import Finding, finding
from manifests.base.text import count
from manifests.contract.view import RunView
from manifests.model.manifest import Header
from manifests.sqlite.health import column_names
from manifests.sqlite.locks import write_lock_holder
from manifests.system.machine import is_read_only
from manifests.system.processes import Writer
from manifests.system.scan import FileStat, stat_of

TAKES_SESSION_FLAG = (0, 51)

_FILLS_IN_TOOL_RESULTS = (0, 57)
_KNOWS_SHELL_COMMANDS = (0, 78)
# Crush's transactions take milliseconds, so a lock held this long with no write is stuck.
_STUCK_SECONDS = 2.0


def installed_version() -> str | None:
    if (program := shutil.which("crush")) is None:
        return None
    return _version_of(program, stat_of(os.path.realpath(program)))


@lru_cache(maxsize=4)
def _version_of(program: str, _stat: FileStat | None) -> str | None:
    """`crush --version` is quick and writes nothing. `_stat` makes the cache miss on an upgrade."""
    try:
        answer = subprocess.run(
            [program, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=5,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(rb"\d+\.\d+\.\d+", answer.stdout)
    return found[0].decode() if found else None


def is_older_than(release: tuple[int, int]) -> bool:
    """False if there is no Crush here, or its version is unknown."""
    version = installed_version()
    # A build from source reports 0.0.0, which says nothing about its age.
    return version is not None and (0, 0) < tuple(map(int, version.split(".")[:2])) < release


def unwritable(view: RunView, path: str) -> Iterator[Finding]:
    for each in (os.path.dirname(path) or ".", path, f"{path}-wal", f"{path}-shm"):
        if is_read_only(view.location(each)):
            message = 'is read-only for this user; Crush would stop with "readonly database"'
            yield finding("not-writable", message, each)


def held_locks(view: RunView, path: str) -> Iterator[Finding]:
    if (pid := _stuck_writer(view.location(path))) is not None:
        message = f'{Writer(pid, path)} keeps the write lock; Crush would say "database is locked"'
        yield finding("run-locked", message, path)
    lock = os.path.join(os.path.dirname(path), LOCK)
    if view.has_file(lock) and _is_flocked(view.location(lock)):
        yield finding("run-locked", "is held by a Crush server", lock)


def _stuck_writer(database: Path) -> int | None:
    def stats() -> list[FileStat | None]:
        return [stat_of(database), stat_of(f"{database}-wal")]

    before, deadline = stats(), time.monotonic() + _STUCK_SECONDS
    with suppress(PermissionError):
        while (pid := write_lock_holder(database)) is not None and stats() == before:
            if time.monotonic() > deadline:
                return pid
            time.sleep(0.005)
    return None


def _is_flocked(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as opened:
        try:
            fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def too_old(view: RunView, path: str, header: Header) -> Iterator[Finding]:
    """Sessions that a later Crush could continue, but not the one installed here."""

    def block(code: str, ids: Iterable[str | None], problem: str, remedy: str) -> list[Finding]:
        text = f"Crush {installed_version()} {problem}"
        return [finding(code, text, path, session=s, remedy=remedy, severity="blocks") for s in ids]

    waiting = [f.session for f in header.findings if f.code == "tool-call-unanswered"]
    # While Crush is running, the tool's result may still arrive.
    if waiting and is_older_than(_FILLS_IN_TOOL_RESULTS) and not (view.on_disk and view.live):
        problem = "would send the tool call without a result, which strict model APIs refuse"
        remedy = "Install Crush 0.57 or later; if your provider allows such a call, "
        remedy += "pass --accept tool-call-unanswered."
        yield from block("tool-call-unanswered", waiting, problem, remedy)
    if header.sessions and (database := view.database(path)) is not None:
        users = _sessions_with_shell_commands(database) & {s.id for s in header.sessions}
        if users and is_older_than(_KNOWS_SHELL_COMMANDS):
            problem = f'does not know {SHELL_COMMAND} parts, and would stop with "{CANNOT_LOAD}"'
            remedy = "Install Crush 0.78 or later."
            yield from block("session-not-resumable", sorted(users), problem, remedy)


def _sessions_with_shell_commands(database: sqlite3.Connection) -> set[str]:
    sessions = set()
    query = "SELECT session_id, parts FROM messages WHERE instr(parts, ?)"
    for session, parts in database.execute(query, [SHELL_COMMAND]):
        with suppress(ValueError):
            if any(part.type == SHELL_COMMAND for part in parse_parts(parts)):
                sessions.add(session)
    return sessions


def stale_reads(database: sqlite3.Connection, session: str, project: Path) -> Iterator[Finding]:
    if not column_names(database, "read_files") >= {"session_id", "path", "read_at"}:
        return
    newer = []
    query = "SELECT path, read_at FROM read_files WHERE session_id = ? ORDER BY path"
    for name, read_at in database.execute(query, [session]):
        with suppress(OSError, ValueError):
            if int((project / as_text(name)).stat().st_mtime) > as_count(read_at):
                newer.append(as_text(name))
    if newer:
        others = f" and {count(len(newer) - 1, 'other file')}" if newer[1:] else ""
        message = f"{newer[0]}{others} changed after the session's last read"
        yield finding("file-newer-than-read", message, session=session)
