"""Replay a transcript as Gemini CLI does, and notice the traces that a lost line leaves.

Messages are not linked to each other. But Gemini CLI writes a stamp (a line that sets only
`lastUpdated`) after each new message, and its edits name messages by id.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from manifests.agents.kit.json_values import as_dict, as_text, dicts_in
from manifests.agents.kit.transcripts import as_title, is_half_written, parse_entry
from manifests.base.text import as_fact
from manifests.contract.view import RunView

USER, MODEL = "user", "gemini"
_NOT_SENT = ("info", "warning", "error")
CONTEXT = "<session_context>"  # begins the first message, which every start writes afresh
NOT_PROMPTS = ("/", "?", CONTEXT, "<hook_context>")
_SUMMARY = "<state_snapshot>"
_ACKNOWLEDGEMENT = "Got it. Thanks for the additional context!"  # the reply to every summary
_OUTPUT_FILE = re.compile(r"/(tool-outputs/session-[\w-]+/[\w.-]+\.txt)")
_HOLDS_HISTORY = re.compile(r'"(?:content|messages|parts)":')
# A resume appends this line, even to half a line.
_RESUMED = re.compile(rb'\{"\$set":\{"sessionId":"[^"]+"\}\}\n\Z')


class Message(NamedTuple):
    role: str  # "" if the model is not sent this message
    is_reply: bool  # the model's text with no tool call, which ends a turn
    is_waiting: bool  # one of its tool calls has no result
    needs: tuple[str, ...]  # its files of long tool output, below the project's folder
    sub_agents: tuple[str, ...]


@dataclass
class Replay:
    """What Gemini CLI would load from one file. Problems quote no content."""

    path: str
    id: str = ""  # "" without a header
    is_sub_agent: bool = False
    updated: str = ""
    used: str = ""  # `updated`, but for the date that an import or a pull gave it
    model: str = ""
    title: str = ""  # its summary, or else its first prompt
    records: int = 0  # the lines that hold or edit history, whose number never falls
    turns: int = 0  # the messages that the model is sent; the next three are about those
    is_waiting: bool = False  # a tool call of the last one has no result
    needs: tuple[str, ...] = ()
    sub_agents: tuple[str, ...] = ()
    damage: str = ""
    is_torn: bool = False
    unknown_line: int = 0
    has_unknown_history: bool = False

    @property
    def is_usable(self) -> bool:
        """Whether Gemini CLI lists it. Its cleanup deletes any other file."""
        return bool(self.id) and not self.is_sub_agent and bool(self.turns)


def replay(view: RunView, path: str) -> Replay:
    if path.endswith(".json"):
        return view.readings.of_file(view, path, _replay_document)
    return view.readings.of_lines(view, path, _Reader)


def _replay_document(view: RunView, path: str) -> Replay:
    """Old releases wrote one JSON document, which is a header that also holds the messages."""
    reader = _Reader(path)
    reader.add(view.read(path) + b"\n")
    return replace(reader.finish(), records=0)  # it is rewritten in place, and a rewind shortens it


@dataclass
class _Reader:
    path: str
    found: Replay = field(init=False)
    _line: int = 0
    _messages: dict[str, Message] = field(default_factory=dict)
    _seen: set[str] = field(default_factory=set)
    _calls: set[str] = field(default_factory=set)
    _last: Message | None = None  # the latest message that the model is sent
    _stamp: str = ""  # the time in the latest stamp
    _awaits_stamp: bool = False
    _gap: int = 0  # the line of a stamp that follows no message or edit
    # New messages, and how their text begins.
    _unstamped: list[tuple[Message, str]] = field(default_factory=list)
    _before_unstamped: Message | None = None

    def __post_init__(self) -> None:
        self.found = Replay(self.path)

    def add(self, line: bytes) -> None:
        self._line += 1
        if (record := parse_entry(line, "strict")) is not None:
            self._apply(record)
        elif line.isspace() and self.found.id:
            pass
        elif is_half_written(line) or _RESUMED.search(line):
            self.found.is_torn = True
        else:
            self._reject(f"has an unreadable entry in line {self._line}")

    def finish(self) -> Replay:
        self._close_gap(USER)
        if not self.found.id:
            self.found.damage = "does not begin with a session header"
        turns = [message for message in self._messages.values() if message.role]
        self.found.turns, self.found.is_waiting = len(turns), bool(turns) and turns[-1].is_waiting
        self.found.needs = tuple(sorted({name for turn in turns for name in turn.needs}))
        self.found.sub_agents = tuple(sorted({key for turn in turns for key in turn.sub_agents}))
        return self.found

    def _apply(self, record: dict[str, Any]) -> None:
        if "$rewindTo" in record:
            self._rewind(as_text(record["$rewindTo"]))
        elif "$patch" in record:
            self._patch(as_dict(record["$patch"]))
        elif isinstance(record.get("id"), str):
            self._add(record)
        elif "$set" in record:
            self._set(as_dict(record["$set"]))
            return
        elif as_text(record.get("sessionId")) and as_text(record.get("projectHash")):
            self.found.id = as_fact(record["sessionId"])
            self.found.is_sub_agent = record.get("kind") == "subagent"
            self._set(record)
        else:
            self._note_unknown(record)
        self._awaits_stamp = True
        self.found.records += 1

    def _set(self, fields: dict[str, Any]) -> None:
        time = as_text(fields.get("lastUpdated"))
        self.found.updated = time or self.found.updated
        if fields.keys() != {"sessionId", "lastUpdated"}:  # see `retention.renewal`
            self.found.used = time or self.found.used
        self.found.title = as_title(as_text(fields.get("summary"))) or self.found.title
        if fields.keys() == {"lastUpdated"}:
            if not self._awaits_stamp and time >= self._stamp:
                self._gap = self._line
            self._end_batch(removes=False)
            self._stamp, self._awaits_stamp = time, False
        elif isinstance(fields.get("messages"), list):
            self._messages.clear()
            self._last, self._gap = None, 0
            for message in dicts_in(fields["messages"]):
                self._add(message)
            self._unstamped.clear()
            self.found.records += 1

    def _add(self, record: dict[str, Any]) -> None:
        key, kind = as_text(record.get("id")), record.get("type")
        if kind not in (USER, MODEL, *_NOT_SENT):
            self._note_unknown(record)
        parts = _parts(record.get("content"))
        text = "".join(as_text(part.get("text")) for part in parts).strip()
        message = _message(record, parts, text)
        if key not in self._seen and kind in (USER, MODEL):
            self._close_gap(as_text(kind))
            if not self._unstamped:
                self._before_unstamped = self._last
            self._unstamped.append((message, text[:200]))
        self._pair_tool_calls(record, parts)
        self._seen.add(key)
        self._messages[key] = message
        self.found.model = as_text(record.get("model")) or self.found.model
        if message.role:
            self._last = message
        if message.role == USER and not self.found.title and not text.startswith(_SUMMARY):
            self.found.title = as_title(text)

    def _pair_tool_calls(self, record: dict[str, Any], parts: list[dict[str, Any]]) -> None:
        self._calls.update(_ids(dicts_in(record.get("toolCalls"))))
        self._calls.update(_ids(as_dict(part.get("functionCall")) for part in parts))
        results = _ids(as_dict(part.get("functionResponse")) for part in parts)
        if self._last and self._last.role == USER and not self._calls.issuperset(results):
            self._reject(f"has a tool's result without its call in line {self._line}")

    def _close_gap(self, next_role: str) -> None:
        """A spare stamp shows a loss if the same side speaks before and after it."""
        last = self._last
        if last is None or last.is_reply:
            is_lost = next_role == MODEL
        else:
            is_lost = last.role == USER and next_role == USER
        if self._gap and is_lost:
            self._reject(f"has lost a message before line {self._gap}")
        self._gap = 0

    def _end_batch(self, *, removes: bool) -> None:
        """Compression appends a summary, its reply and the last turns, and removes the old ones."""
        batch, self._unstamped = self._unstamped, []
        # An import or a conversion also writes many messages at once, but before any stamp.
        if len(batch) < 2 or not self._stamp:
            return
        texts = [text for _, text in batch]
        if _ACKNOWLEDGEMENT not in texts and not texts[0].startswith(_SUMMARY):
            return
        place = texts.index(_ACKNOWLEDGEMENT) if _ACKNOWLEDGEMENT in texts else 0
        kept, before = [message for message, _ in batch[place + 1 :]], self._before_unstamped
        lacks_start = bool(kept) and kept[0].role == MODEL
        lacks_end = bool(kept and before and before.is_reply) and kept[-1].role == USER
        if not place or not removes or lacks_start or lacks_end:
            self._reject(f"has lost part of the compression that ends in line {self._line}")

    def _rewind(self, key: str) -> None:
        messages = self._messages
        if key not in messages:
            self._reject(f"rewinds to a lost message in line {self._line}, which drops them all")
            return
        while messages.popitem()[0] != key:
            pass
        self._after_edit()

    def _patch(self, patch: dict[str, Any]) -> None:
        messages, removed = self._messages, _texts(patch.get("removeIds"))
        self._end_batch(removes=bool(removed))
        order = _texts(patch.get("orderIds"))
        if not self._seen.issuperset([*_ids([patch, *dicts_in(patch.get("updates"))]), *order]):
            self._reject(f"edits a lost message in line {self._line}")
        for key in removed:
            messages.pop(key, None)
        for key in order:
            if key in messages:
                messages[key] = messages.pop(key)
        self._after_edit()

    def _after_edit(self) -> None:
        self._last = next((m for m in reversed(self._messages.values()) if m.role), None)

    def _note_unknown(self, record: dict[str, Any]) -> None:
        self.found.unknown_line = self.found.unknown_line or self._line
        self.found.has_unknown_history |= bool(_HOLDS_HISTORY.search(json.dumps(record)))

    def _reject(self, problem: str) -> None:
        self.found.damage = self.found.damage or problem


def _message(record: dict[str, Any], parts: list[dict[str, Any]], text: str) -> Message:
    kind, calls = record.get("type"), dicts_in(record.get("toolCalls"))
    has_call = bool(calls) or any("functionCall" in part for part in parts)
    has_more = any("text" not in part for part in parts)
    if kind == USER:
        is_sent = not text.startswith(NOT_PROMPTS) and (bool(text) or has_more)
    else:
        is_sent = kind == MODEL and bool(text or calls or has_more or record.get("thoughts"))
    results = (part for call in calls for part in _parts(call.get("result")))
    responses = (as_dict(as_dict(part.get("functionResponse")).get("response")) for part in results)
    outputs = (_OUTPUT_FILE.search(as_text(each.get("output")), 0, 2000) for each in responses)
    return Message(
        role=as_text(kind) if is_sent else "",
        is_reply=kind == MODEL and bool(text) and not has_call,
        is_waiting=not all(call.get("result") for call in calls),
        needs=tuple(found[1] for found in outputs if found),
        sub_agents=tuple(filter(None, (as_text(call.get("agentId")) for call in calls))),
    )


def _parts(content: object) -> list[dict[str, Any]]:
    items = content if isinstance(content, list) else [content]
    return dicts_in([{"text": item} if isinstance(item, str) else item for item in items])


def _ids(records: Iterable[dict[str, Any]]) -> list[str]:
    return [key for record in records if (key := as_text(record.get("id")))]


def _texts(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []
