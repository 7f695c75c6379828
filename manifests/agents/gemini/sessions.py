"""Find the sessions in Gemini CLI's files, and what each of them has lost."""

import re
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from manifests.agents.gemini.detect import CHATS
from manifests.agents.gemini.replay import NOT_PROMPTS, Replay, replay
from manifests.agents.kit.json_values import as_text, dicts_in
from manifests.agents.kit.session_files import STAGED
from manifests.agents.kit.sessions import conflict_copies
from manifests.base.findings import Finding, finding
from manifests.contract.view import RunView
from manifests.model.paths import original_name

TOP = "."  # the folder, when the run is itself one project's folder
SHORT_ID = 8  # a transcript's name ends in this many characters of its id
TRANSCRIPT = rf"{CHATS}session-[^/]*\.jsonl?"
SUB_AGENT = rf"{CHATS}(?<=chats/)[^/]+/[^/]+\.jsonl?"
# Gemini CLI's own leftovers end in `.unreadable-TIME` or `.tmp-PID`, and an editor's in `~`.
_OTHER_FORMAT = rf"{CHATS}(?<=chats/)session-[^/.]*\.(?!jsonl?$|.*(?:-\d+|~|bak|orig)$)[^/]+"
_IN_OTHER_FOLDER = r"(?:\.gemini/)?tmp/[^/]+/[^/]+/session-\d{4}-\d\d-\d\dT[^/]+"
_PROMPT_LOG = r"(?:(?:(?:\.gemini/)?tmp/)?[^/]+/)?logs\.json"
_LOG_SLACK_SECONDS = 1


@dataclass
class Found:
    """One session. `id` is only the short id if no header is left to give the rest."""

    id: str
    path: str
    time: float
    read: Replay | None = None
    findings: list[Finding] = field(default_factory=list)
    size: int | None = None


def folder_of(path: str) -> str:
    """The folder of the project that a transcript belongs to."""
    return path.rpartition("chats/")[0].removesuffix("/") or TOP


def short_id_in(path: str) -> str:
    return path.rpartition("/")[2].partition(".")[0][-SHORT_ID:]


def seconds(time: str) -> float:
    try:
        return datetime.fromisoformat(time).timestamp()
    except (ValueError, OverflowError):
        return 0


def find_sessions(view: RunView, owned: Container[str]) -> list[Found]:
    """The most recent first. `owned` has the folders that belong to a known project."""
    reads = [replay(view, path) for path in view.files(TRANSCRIPT)]
    # Of two files with one id, Gemini CLI takes the usable one that was updated last.
    reads.sort(
        key=lambda r: (folder_of(r.path) in owned, r.is_usable, seconds(r.updated), r.path),
        reverse=True,
    )
    children: dict[str, list[Replay]] = {}
    for path in view.files(SUB_AGENT):
        children.setdefault(path.split("/")[-2], []).append(replay(view, path))
    found: dict[str, Found] = {}
    full_ids = {key[:SHORT_ID]: key for key in (*children, *(read.id for read in reads)) if key}
    for read in reads:
        key = read.id or full_ids.get(short_id_in(read.path), short_id_in(read.path))
        # A start that got no prompt leaves a file with no conversation, which is no session.
        if key not in found and (read.is_usable or read.damage or read.has_unknown_history):
            found[key] = Found(key, read.path, _time_of(view, read), read)
            found[key].findings += _check(view, read, children.get(key, []))
            found[key].size = sum(view.entries[r.path].size for r in (read, *children.get(key, [])))
    lengths = {read.path: (read.id, read.records) for read in reads if read.id in found}
    for copy in conflict_copies(view, lengths, lambda path: replay(view, path).records):
        found[copy.session or ""].findings.append(copy)
    for path, message in _in_unknown_layouts(view):
        key = full_ids.get(short_id_in(path), short_id_in(path))
        problem = finding("session-unchecked", message, path)
        found.setdefault(key, Found(key, path, view.entries[path].mtime_ns / 1e9, None, [problem]))
    for key in children.keys() - found.keys() - {read.id for read in reads}:
        # Deleting a session in Gemini CLI removes its sub-agents too.
        folder = children[key][0].path.rpartition("/")[0]
        if view.files(rf".*-{re.escape(key[:SHORT_ID] + STAGED)}"):
            continue  # an import has yet to rename its transcript into place
        problem = finding("transcript-missing", "holds the sub-agents of a lost session", folder)
        time = max(_time_of(view, child) for child in children[key])
        found[key] = Found(key, folder, time, None, [problem])
    for key, (log, time) in _last_prompts(view).items():
        if key in found and time > found[key].time + _LOG_SLACK_SECONDS:
            # Only a warning: a prompt that is cancelled or refused is also logged.
            message = "has a prompt from after the transcript's end, which may have been cut off"
            found[key].findings.append(finding("session-inconsistent", message, log))
    return sorted(found.values(), key=lambda each: (each.time, each.id), reverse=True)


def _in_unknown_layouts(view: RunView) -> Iterator[tuple[str, str]]:
    for path in view.files(_OTHER_FORMAT):
        yield path, "is in a format that runsync does not know"
    for path in view.files(_IN_OTHER_FOLDER):
        if original_name(path.split("/")[-2]) != "chats":  # nor a user's backup of that folder
            yield path, "is in a folder that runsync does not know"


def _last_prompts(view: RunView) -> dict[str, tuple[str, float]]:
    """For each session, the log of what its user typed, and the time of the last prompt there."""
    last = {}
    for log in view.files(_PROMPT_LOG):
        with suppress(ValueError):
            for entry in dicts_in(view.json(log)):
                if not as_text(entry.get("message")).startswith(NOT_PROMPTS):
                    time = seconds(as_text(entry.get("timestamp")))
                    last[as_text(entry.get("sessionId"))] = log, time
    return last


def _time_of(view: RunView, read: Replay) -> float:
    return seconds(read.updated) or view.entries[read.path].mtime_ns / 1e9


def _check(view: RunView, read: Replay, children: list[Replay]) -> Iterator[Finding]:
    path = read.path
    if read.damage:
        yield finding("history-damaged", read.damage, path)
    if read.is_torn:
        yield finding("transcript-torn", "has half a line, which Gemini CLI skips", path)
    if read.unknown_line:
        message = (
            f"has a kind of entry that runsync does not know, first in line {read.unknown_line}"
        )
        yield finding(
            "session-unchecked" if read.has_unknown_history else "schema-newer", message, path
        )
    if read.is_waiting:
        message = "the last tool call has no result"
        remedy = "Gemini CLI will tell the model that the call was interrupted."
        yield finding("tool-call-unanswered", message, path, remedy=remedy)
    # The rest only warns: the model is sent what the transcript itself keeps of these files.
    for child in children:
        if child.damage:
            yield finding("history-damaged", child.damage, child.path, severity="warns")
    present = {re.sub(r".*/|\.jsonl?$", "", child.path) for child in children}
    chats, _, _ = path.rpartition("session-")
    for lost in sorted(set(read.sub_agents) - present) if chats else ():
        message = "a sub-agent's transcript is missing; the session keeps its result"
        yield finding(
            "transcript-missing", message, f"{chats}{read.id}/{lost}.jsonl", severity="warns"
        )
    for name in read.needs if chats else ():
        if not view.has_file(output := chats.removesuffix("chats/") + name):
            message = "a tool's full output is missing; the session keeps its start and end"
            remedy = "Expect this after a resume, when Gemini CLI itself can delete the file."
            yield finding("file-missing", message, output, remedy=remedy, severity="warns")
