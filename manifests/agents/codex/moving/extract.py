"""Copy one session out of a home that Codex may be writing in."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from manifests.agents.codex.databases import HISTORY, Position
from manifests.agents.codex.index import NAMES, names_in
from manifests.agents.codex.moving import rows
from manifests.agents.codex.moving.survey import File, Survey
from manifests.agents.codex.rollout import SHELF, Name
from manifests.agents.kit.detection import UUID
from manifests.agents.kit.json_values import as_text
from manifests.agents.kit.session_files import blocks_of, listed, whole_lines
from manifests.agents.kit.session_rows import no_such_session
from manifests.contract.transfer import Home
from manifests.system.disk import remove_tree, write_new

ATTACHMENTS = "attachments"
_ATTACHMENT = re.compile(rf"/{ATTACHMENTS}/({UUID})/".encode())
_ATTEMPTS = 5


def extract(home: Home, session: str, into: Path) -> None:
    """Start again if the session gains a file meanwhile: a sub-agent, or a revert's segment."""
    survey = Survey(home)
    for attempt in range(_ATTEMPTS, 0, -1):
        parts = survey.parts(session)
        if not (parts or session in survey.rows):
            raise no_such_session(home.path, session)
        try:
            _copy(survey, session, parts, into)
        except FileNotFoundError:  # it was archived or compressed
            if attempt == 1:
                raise
        else:
            if attempt == 1 or not survey.may_be_open(session):
                return
            if Survey(home).parts(session) == parts:
                return
        remove_tree(into)
        into.mkdir(0o700)
        survey = Survey(home)


def _copy(survey: Survey, session: str, parts: dict[File, int | None], into: Path) -> None:
    """Rows are read first, because Codex writes them after the lines that they describe."""
    family = survey.family(session)
    state = rows.read_rows(survey.index, (rows.THREADS, *rows.BESIDE_THREADS), family)
    goals = rows.read_rows(survey.databases / rows.GOALS, rows.GOAL_TABLES, family)
    keys = {file.name.key for file in parts}
    history = rows.read_rows(survey.databases / HISTORY, rows.HISTORY_TABLES, keys)

    objectives = (as_text(row.get("objective")) for row in goals.get(rows.THREAD_GOALS, ()))
    attached = {found for text in objectives for found in _ATTACHMENT.findall(text.encode())}
    places = {file.name: _place(survey, file, is_own=end is None) for file, end in parts.items()}
    for file, end in parts.items():
        _write(into / places[file.name], _noting(file.lines_before(end), attached), file.path)
    for name in map(bytes.decode, attached):
        for entry in attachments_in(survey.home.path, name):
            _write(into / ATTACHMENTS / name / entry.name, blocks_of(Path(entry)), entry.path)

    for row in state.get(rows.THREADS, ()):
        if place := places.get(Name.of(as_text(row.get("rollout_path")))):
            row["rollout_path"] = str(survey.home.origin / place)
    if survey.index:
        rows.save_rows(into / survey.index.name, state)
    rows.save_rows(into / rows.GOALS, goals)
    rows.save_rows(into / HISTORY, rows.history_before(history, _cuts(parts)))
    if name := name_of(survey, session):
        write_new(into / NAMES, [name_entry(session, name, "1970-01-01T00:00:00Z")], durable=False)


def _place(survey: Survey, file: File, *, is_own: bool) -> str:
    path = os.path.relpath(file.path, survey.home.path).removesuffix(".zst")
    return path if is_own else f"{SHELF}/{os.path.basename(path)}"


def _write(target: Path, parts: Iterable[bytes], source: str) -> None:
    mtime_ns = os.lstat(source).st_mtime_ns
    target.parent.mkdir(0o700, parents=True, exist_ok=True)
    write_new(target, parts, durable=False)
    os.utime(target, ns=(mtime_ns, mtime_ns))


def _noting(lines: Iterable[bytes], attached: set[bytes]) -> Iterator[bytes]:
    for line in lines:
        # A command's output may list the attachments of other sessions.
        if (found := _ATTACHMENT.findall(line)) and re.search(rb'"role":\s*"user"', line):
            attached.update(found)
        yield line


def _cuts(parts: dict[File, int | None]) -> dict[str, Position]:
    ends = {file.name.key: end for file, end in parts.items()}
    bases = filter(None, map(File.base, parts))
    return {b.key: Position(b.offset, b.ordinal) for b in bases if ends.get(b.key) == b.offset}


def attachments_in(home: Path, name: str) -> list[os.DirEntry[str]]:
    folder = home / ATTACHMENTS / name
    entries = [] if folder.is_symlink() else listed(folder)
    return [entry for entry in entries if entry.is_file(follow_symlinks=False)]


def name_of(survey: Survey, thread: str) -> str:
    if (row := survey.rows.get(thread)) and as_text(row.name):
        return as_text(row.name)
    with suppress(FileNotFoundError):
        lines = whole_lines((survey.home.path / NAMES).resolve())
        return names_in(line for line in lines if thread.encode() in line).get(thread, "")
    return ""


def name_entry(thread: str, name: str, time: str) -> bytes:
    return json.dumps({"id": thread, "thread_name": name, "updated_at": time}).encode() + b"\n"
