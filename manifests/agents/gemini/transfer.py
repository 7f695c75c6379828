"""One Gemini CLI session: its transcript, its sub-agents, its long tool output and its plans."""

import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from manifests.agents.gemini import projects, retention
from manifests.agents.gemini.detect import HOME, MARKER, configured_home
from manifests.agents.gemini.machine import check_version, running, start_command
from manifests.agents.gemini.replay import CONTEXT
from manifests.agents.gemini.sessions import SHORT_ID, short_id_in
from manifests.agents.kit import session_files as files
from manifests.agents.kit.detection import UUID, matches
from manifests.agents.kit.file_transfer import (
    Copy,
    Entry,
    FileTransfer,
    Move,
    Role,
    as_line,
    exact_entry,
    with_text_replaced,
)
from manifests.agents.kit.installed import installed_version
from manifests.agents.kit.json_values import as_dict, as_text, dicts_in
from manifests.agents.kit.transcripts import parse_entry
from manifests.base.errors import ConflictError
from manifests.base.text import as_fact
from manifests.contract.transfer import Arrival, Home, Merged, MergeOutcome
from manifests.contract.view import MAX_DOCUMENT_SIZE

_NAME = re.compile(r"session-(?P<start>\d{4}-\d\d-\d\dT\d\d-\d\d-)?[^/]*\.jsonl?")
_USUAL_HEADER = re.compile(rb'\{\s*"sessionId":\s*"([\w-]+)"')
# An id names a folder beside these, and `--resume` takes a number or "latest" for a position.
_PLAIN_ID = re.compile(
    r"(?!(?:chats|logs|tool-outputs|memory|checkpoints|shell_history|plans|tracker|latest|\d{1,7})\Z)"
    r"[\w-]{1,150}",
    re.ASCII | re.IGNORECASE,
)
_OUTPUTS = "tool-outputs"
_HEAD_SIZE = 2**10
_MOST_NAMED = 10


class _GeminiTransfer(FileTransfer):
    title = "Gemini CLI"
    moved_paths = re.compile(rf"/{_OUTPUTS}/session-[\w-]+/")

    def home_for(self, project: Path) -> Path:
        return configured_home()

    def transcripts(
        self, home: Path, session: str = ""
    ) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
        stores = (home, home / "tmp", home / HOME / "tmp")
        folders = [str(home), *(each.path for store in stores for each in files.listed(store))]
        for chats in (str(home), *(f"{folder}/chats" for folder in folders)):
            entries = {entry.name: entry for entry in files.listed(chats)}
            names = [n for n in entries if session[:SHORT_ID] in n and _NAME.fullmatch(n)]
            beside = files.listed(os.path.dirname(chats)) if names else []
            markers = [entry for entry in beside if entry.name == MARKER]
            for entry in (entries[name] for name in names):
                if entry.is_file(follow_symlinks=False) and (key := _id_of(entry, entries)):
                    children = files.listed(entries[key].path) if key in entries else []
                    yield key, [entry, *children, *markers]

    def rank(self, transcript: Path) -> tuple[int, ...]:
        """A resume converts a JSON document to lines, and leaves the document behind."""
        return transcript.suffix == ".jsonl", *super().rank(transcript)

    def own_folders(self, copy: Copy) -> list[Path]:
        if not copy.transcript.parent.parent.is_relative_to(copy.home):
            return _folders(copy)[:1]
        return [*_folders(copy), *(_outputs(copy, key) for key in _with_outputs(copy))]

    def folder_pairs(self, move: Move) -> list[tuple[Path, Path]]:
        """A fork has the same sub-agents as its original, and must leave their output alone."""
        source, _, target = move
        if not source.transcript.parent.parent.is_relative_to(source.home):
            return [(_folders(source)[0], _folders(target)[0])]
        pairs = list(zip(_folders(source), _folders(target), strict=True))
        for key in _with_outputs(source):
            parents = {file.parent.name for file in target.transcript.parent.glob(f"*/{key}.json*")}
            aside = _outputs(target, target.id) / key
            place = aside if parents - {target.id} else _outputs(target, key)
            pairs.append((_outputs(source, key), place))
        return pairs

    def project_of(self, home: Path, transcript: Path) -> str:
        folder = transcript.parent.parent
        return projects.owner_of(folder) if folder.is_relative_to(home) else ""

    def copy_out(self, copy: Copy, into: Path) -> None:
        """Only a marker says which project a session belongs to."""
        super().copy_out(copy, into)
        if copy.project:
            folder = copy.transcript.parent.parent.relative_to(copy.home)
            (into / folder / MARKER).write_bytes(os.fsencode(copy.project))

    def merge(self, incoming: Home, session: str, to: Arrival) -> Merged:
        """Gemini CLI can be pointed only at a folder that has its home inside."""
        is_home = to.home.name == HOME or to.home == configured_home()
        if not is_home and ((to.home / HOME).is_dir() or not any(to.home.glob(f"tmp/*/{MARKER}"))):
            to = to._replace(home=to.home / HOME)
        return super().merge(incoming, session, to)

    def locate(self, source: Copy, session: str, to: Arrival) -> Copy | None:
        """Gemini CLI deletes a sub-agent's folders with its parent, going by the file's name."""
        if target := super().locate(source, session, to):
            taken = {short_id_in(e.name) for e in files.listed(target.transcript.parent)}
            for child in files.listed(_folders(source)[0]):
                key = child.name.partition(".")[0]
                is_other = key[:SHORT_ID] in taken and self.find(to.home, key)
                if is_other or (".json" in child.name and not matches(UUID, key)):
                    message = f"the sub-agent {key} is named like other files of Gemini CLI here"
                    raise ConflictError(message, "Ask for a new export of the session.")
        return target

    def place_for(self, source: Copy, session: str, to: Arrival) -> Copy | None:
        """The cleanup deletes all the files with one short id together, so it must be unused."""
        project = os.path.realpath(to.project)
        chats, short_id = projects.folder_in(to.home, project) / "chats", session[:SHORT_ID]
        ends = tuple(f"-{short_id.lower()}{suffix}" for suffix in (".json", ".jsonl"))
        if any(entry.name.lower().endswith(ends) for entry in files.listed(chats)):
            return None
        start = (found := _NAME.fullmatch(source.transcript.name)) and found["start"]
        file = chats / f"session-{start or '1970-01-01T00-00-'}{short_id}.jsonl"
        return Copy(to.home, file, session, project)

    def register(self, target: Copy) -> None:
        """Gemini CLI adds the project to projects.json by itself, once it finds the marker."""
        marker = target.transcript.parent.with_name(MARKER)
        if not os.path.lexists(marker):
            files.add_files([(marker, [os.fsencode(target.project)])])

    def lines_of(self, transcript: Path) -> Iterator[bytes]:
        """A JSON document is converted as Gemini CLI would do it."""
        if transcript.suffix == ".jsonl":
            return files.whole_lines(transcript)
        document = exact_entry(files.first_bytes(str(transcript), MAX_DOCUMENT_SIZE))
        messages = dicts_in(document.pop("messages", None))
        return map(as_line, [document, *messages])

    def said_in(self, entry: Entry) -> Iterable[str]:
        fields = as_dict(entry.get("$set")) or entry
        said = [fields.get("summary")]
        for message in (entry, *dicts_in(fields.get("messages"))):
            calls = dicts_in(message.get("toolCalls"))
            said += [message.get("content"), *(call.get("args") for call in calls)]
            said += [call.get("result") for call in calls]
        return (text for text in files.strings_in(said) if not text.startswith(CONTEXT))

    def essence(self, entry: Entry) -> tuple[Role, object]:
        """A start that gets no prompt still sets some fields, and edits the first message."""
        if entry.keys() == {"$patch"} and as_dict(entry["$patch"]).keys() == {"updates"}:
            return "bookkeeping", entry
        if entry.keys() == {"$set"}:
            fields = _portable(as_dict(entry["$set"]))
            return "history" if "messages" in fields else "bookkeeping", fields
        if "projectHash" in entry and "id" not in entry:
            return "history", [entry.get("startTime"), entry.get("messages")]
        return "history", _portable(entry)

    def moved(self, entry: Entry, move: Move, *, is_sub_agent: bool) -> Entry:
        old, new = (str(_outputs(copy, "")) for copy in (move.recorded, move.target))
        entry = with_text_replaced(entry, old, new)
        old, new = (f"/{_OUTPUTS}/session-{copy.id}/" for copy in (move.source, move.target))
        entry = with_text_replaced(entry, old, new)
        if is_sub_agent:
            return entry
        if isinstance(fields := entry.get("$set"), dict):
            entry["$set"] = _confined(fields, move.target.id)
        return _confined(entry, move.target.id)

    def last_lines(self, move: Move) -> Iterable[bytes]:
        return [retention.renewal(move.target.id, time.time())]

    def processes_in(self, copy: Copy) -> Iterable[int]:
        here = copy.home.resolve(), os.path.realpath(copy.project)
        return [pid for pid, *place in running(copy.home) if tuple(place) == here]

    def describe(self, outcome: MergeOutcome, source: Copy, target: Copy) -> Merged:
        """No option keeps a resume from opening the session's folders, so an import drops them."""
        folders: dict[str, None] = {}
        for entry in filter(None, map(parse_entry, self.lines_of(source.transcript))):
            for fields in (entry, as_dict(entry.get("$set"))):
                folders |= dict.fromkeys(files.strings_in(fields.get("directories")))
        others = [as_fact(folder) for folder in folders if folder != source.project][:_MOST_NAMED]
        permissions = tuple(f"access to the folder {folder}" for folder in others)
        notes = ("the import left that access out. /directory add gives it back",) * bool(others)
        resume = start_command(target.transcript, target.id, target.project)
        path = str(target.transcript.relative_to(target.home))
        findings = tuple(check_version(installed_version("gemini") or "", path))
        return Merged(outcome, target.id, resume, permissions, notes, findings)


TRANSFER = _GeminiTransfer()


def _outputs(copy: Copy, owner: str) -> Path:
    return copy.transcript.parent.parent / _OUTPUTS / f"session-{owner}"


def _folders(copy: Copy) -> list[Path]:
    """Of its sub-agents, of its tool output, and of its plans and tasks."""
    chats = copy.transcript.parent
    return [chats / copy.id, _outputs(copy, copy.id), chats.parent / copy.id]


def _with_outputs(copy: Copy) -> list[str]:
    """The sub-agents that have tool output, which is filed under their own ids."""
    keys = {entry.name.partition(".")[0] for entry in files.listed(_folders(copy)[0])} - {copy.id}
    return sorted(key for key in keys if matches(UUID, key) and _outputs(copy, key).is_dir())


def _id_of(entry: os.DirEntry[str], beside: Iterable[str]) -> str:
    """If the header is lost, the folder of its sub-agents may have the id, as in the rules."""
    if found := _USUAL_HEADER.match(files.first_bytes(entry.path, _HEAD_SIZE)):
        key = found[1].decode()
    else:
        data, short_id = files.first_bytes(entry.path, MAX_DOCUMENT_SIZE), short_id_in(entry.name)
        header = parse_entry(data if entry.name.endswith(".json") else data.partition(b"\n")[0])
        named = next((name for name in beside if name[:SHORT_ID] == short_id), short_id)
        key = as_text(as_dict(header).get("sessionId")) or named
    return key if _PLAIN_ID.fullmatch(key) else ""


def _portable(fields: Entry) -> Entry:
    return {key: value for key, value in fields.items() if key not in ("sessionId", "directories")}


def _confined(fields: Entry, session: str) -> Entry:
    """Any line can give the file another session's id, or add folders to the workspace."""
    kept = {key: value for key, value in fields.items() if key != "directories"}
    return kept | {"sessionId": session} if "sessionId" in kept else kept
