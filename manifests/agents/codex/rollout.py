"""Read one rollout. Another may continue it from the middle, so faults are noted by position."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from manifests.agents.codex.detect import FILE_NAME
from manifests.agents.kit.detection import compiled
from manifests.agents.kit.json_values import as_dict, as_path, as_text
from manifests.agents.kit.transcripts import (
    TURNS,
    Transcript,
    as_title,
    first_text,
    is_half_written,
    parse_entry,
)
from manifests.contract.view import MAX_DOCUMENT_SIZE, RunView, TooLargeError

ARCHIVE = "archived_sessions"
# For the parts of other threads that an imported session continues. Codex finds a base in this
# folder, but does not list it, even among archived threads.
SHELF = f"{ARCHIVE}/0"
SETTINGS_EVENT = "thread_settings_applied"
_KNOWN_TYPES = {
    *("session_meta", "response_item", "compacted", "turn_context", "event_msg", "world_state"),
    *("token_usage_record", "dynamic_tools_updated", "security_risk_score", "realtime_item"),
    *("inter_agent_communication", "inter_agent_communication_metadata"),
}
INJECTED = ("<", "# AGENTS.md")  # how the context starts that Codex adds as a user's message
_KNOWN_MODES = ("", "legacy", "paginated")
_ZSTD_STEP = 2048  # compressed bytes, which expand to at most 64 MiB


class Name(NamedTuple):
    thread: str
    segment: str  # "" for a thread's first file

    @staticmethod
    @lru_cache(maxsize=2**15)  # the rules ask many times for each rollout
    def of(path: str) -> "Name":
        found = compiled(FILE_NAME).fullmatch(path.rpartition("/")[2])
        return Name(found["id"], found["segment"] or "") if found else Name("", "")

    @property
    def key(self) -> str:
        """The id by which other rollouts and the history database refer to this file."""
        return self.segment or self.thread


class Base(NamedTuple):
    """The part of another rollout that a fork or a segment continues."""

    key: str
    ordinal: int  # the first that is not included
    offset: int  # in bytes


class Fault(NamedTuple):
    offset: int
    code: str
    message: str


@dataclass
class Rollout(Transcript):
    base: Base | None = None
    model_provider: str = ""
    cwd: str = ""  # the last that was recorded
    parent: str | None = None  # of a sub-agent; "" if it names none
    unknown: str = ""  # describes the first thing that is newer than these rules
    size: int = 0  # uncompressed
    first_turn: int | None = None  # its offset
    next_ordinal: int | None = None  # None in older rollouts, whose lines are not numbered
    faults: list[Fault] = field(default_factory=list)
    compactions: list[int] = field(default_factory=list)  # their offsets
    # The ordinal of each entry, and the offsets at which it starts and ends.
    ordinals: "array[int]" = field(default_factory=lambda: array("q"))
    starts: "array[int]" = field(default_factory=lambda: array("q"))
    ends: "array[int]" = field(default_factory=lambda: array("q"))

    def holds(self, base: Base) -> bool:
        """Whether the byte offset, by which Codex reads a base, still falls at that ordinal."""
        if not self.ordinals:
            return base.offset <= self.size
        count = bisect_left(self.ordinals, base.ordinal)
        if count == 0 or self.ordinals[count - 1] != base.ordinal - 1:
            return False
        following = self.starts[count] if count < len(self.starts) else self.size
        return self.ends[count - 1] <= base.offset <= following


def read_rollout(view: RunView, path: str) -> Rollout:
    if path.endswith(".zst"):
        return view.readings.of_file(view, path, _read_compressed)
    return view.readings.of_lines(view, path, _Reader)


def _read_compressed(view: RunView, path: str) -> Rollout:
    reader = _Reader(path)
    try:
        for line in decompressed_lines(view.blocks(path), path):
            reader.add(line)
    except CompressionError:
        reader.rollout.faults.append(Fault(0, "history-damaged", "cannot be decompressed"))
    return reader.finish()


@dataclass
class _Reader:
    path: str
    rollout: Rollout = field(init=False)
    _number: int = 0  # of the current line
    _offset: int = 0
    _unreadable: tuple[int, int] | None = None  # the first such line since the last entry
    _reasoning: tuple[int, int] | None = None  # one that no reply has followed yet

    def __post_init__(self) -> None:
        self.rollout = Rollout(self.path, id="", is_set_aside=self.path.startswith(f"{ARCHIVE}/"))

    def add(self, line: bytes) -> None:
        rollout = self.rollout
        self._number, self._offset = self._number + 1, rollout.size
        rollout.size += len(line)
        if (entry := parse_entry(line, "strict")) is not None:
            rollout.entries += 1
            rollout.last_time = as_text(entry.get("timestamp")) or rollout.last_time
            self._check_ordinal(_as_number(entry.get("ordinal")))
            self._take(as_text(entry.get("type")), as_dict(entry.get("payload")))
        elif line.isspace():
            return
        elif not is_half_written(line):
            self._unreadable = self._unreadable or (self._number, self._offset)
        else:
            rollout.is_torn = True
            rollout.faults.append(Fault(self._offset, "transcript-torn", "ends in half a line"))

    def finish(self) -> Rollout:
        self._report_unreadable()
        self._report_reasoning()
        return self.rollout

    def _check_ordinal(self, ordinal: int | None) -> None:
        """Ordinals have no gaps, so they show whether an unreadable line ever was an entry."""
        rollout, expected = self.rollout, self.rollout.next_ordinal
        if self._unreadable and ordinal is not None and ordinal == expected:
            number, offset = self._unreadable
            message = f"has half an entry in line {number}, from an interrupted write"
            rollout.faults.append(Fault(offset, "transcript-torn", message))
            self._unreadable = None
        elif self._unreadable:
            self._report_unreadable()
        elif ordinal is not None and expected is not None and ordinal > expected:
            message = f"has lost entries before line {self._number}"
            rollout.faults.append(Fault(rollout.ends[-1], "history-damaged", message))
        if ordinal is not None:
            rollout.next_ordinal = ordinal + 1
            rollout.ordinals.append(ordinal)
            rollout.starts.append(self._offset)
            rollout.ends.append(rollout.size)

    def _report_unreadable(self) -> None:
        if self._unreadable:
            number, offset = self._unreadable
            self.rollout.reject(number)
            message = f"has an unreadable entry in line {number}"
            self.rollout.faults.append(Fault(offset, "history-damaged", message))
        self._unreadable = None

    def _take(self, kind: str, payload: dict[str, Any]) -> None:
        rollout = self.rollout
        rollout.title = rollout.title or as_title(prompt_in(kind, payload))
        if kind == "response_item":
            self._take_item(payload)
        elif kind == "event_msg" and payload.get("type") == SETTINGS_EVENT:
            settings = as_dict(payload.get("thread_settings"))
            rollout.cwd = as_path(settings.get("cwd")) or rollout.cwd
            provider = as_text(settings.get("model_provider_id"))
            rollout.model_provider = provider or rollout.model_provider
        elif kind == "session_meta" and rollout.entries == 1:
            self._take_header(payload)
        elif kind == "compacted":
            self._saw_turn(*TURNS)
            self._reasoning = None
            if payload.get("replacement_history"):
                rollout.compactions.append(self._offset)
        elif kind and kind not in _KNOWN_TYPES:
            rollout.unknown = rollout.unknown or f"an entry of a new type in line {self._number}"

    def _take_header(self, header: dict[str, Any]) -> None:
        rollout = self.rollout
        rollout.id = as_text(header.get("id"))
        rollout.cwd = as_path(header.get("cwd"))
        rollout.saw_cwd(rollout.cwd)
        rollout.version = as_text(header.get("cli_version"))
        rollout.model_provider = as_text(header.get("model_provider"))
        rollout.parent = parent_of(header)
        rollout.is_set_aside |= rollout.parent is not None
        if as_text(header.get("history_mode")) not in _KNOWN_MODES:
            message = "keeps its history in a mode that runsync does not know"
            rollout.faults.append(Fault(0, "session-unchecked", message))
        rollout.base = base_of(header)
        if rollout.base is None and header.get("history_base") is not None:
            message = "names its base in a way that runsync does not know"
            rollout.faults.append(Fault(0, "session-unchecked", message))

    def _take_item(self, item: dict[str, Any]) -> None:
        role, kind = as_text(item.get("role")), as_text(item.get("type"))
        if role in TURNS:
            self._saw_turn(role)
        if kind == "reasoning":
            self._reasoning = self._reasoning or (self._number, self._offset)
        elif role == "user":
            self._report_reasoning()
        elif role in ("", "assistant"):
            self._reasoning = None

    def _saw_turn(self, *roles: str) -> None:
        self.rollout.roles.update(roles)
        if self.rollout.first_turn is None:
            self.rollout.first_turn = self._offset

    def _report_reasoning(self) -> None:
        if self._reasoning:
            number, offset = self._reasoning
            message = f"has reasoning with no reply after it in line {number}"
            self.rollout.faults.append(Fault(offset, "history-rejected", message))
        self._reasoning = None


def base_of(header: dict[str, Any]) -> Base | None:
    base = as_dict(header.get("history_base"))
    key = as_text(base.get("thread_id"))
    ordinal = _as_number(base.get("end_ordinal_exclusive"))
    offset = _as_number(base.get("end_byte_offset"))
    return None if not key or ordinal is None or offset is None else Base(key, ordinal, offset)


def parents_in(header: dict[str, Any]) -> list[str]:
    spawn = as_dict(as_dict(header.get("source")).get("subagent")).get("thread_spawn")
    named = (as_text(each.get("parent_thread_id")) for each in (as_dict(spawn), header))
    return list(filter(None, named))


def parent_of(header: dict[str, Any]) -> str | None:
    """None unless it is a sub-agent's header."""
    is_subagent = "subagent" in as_dict(header.get("source"))
    return next(iter(parents_in(header)), "" if is_subagent else None)


def prompt_in(kind: str, payload: dict[str, Any]) -> str:
    """What the user typed. Codex also sends context of its own in the user's name."""
    if kind == "response_item" and payload.get("role") == "user":
        text = first_text(payload.get("content"))
        return "" if text.lstrip().startswith(INJECTED) else text
    if kind == "event_msg" and as_dict(item := payload.get("item")).get("type") == "UserMessage":
        return first_text(as_dict(item).get("content"))
    return as_text(payload.get("message")) if payload.get("type") == "user_message" else ""


def _as_number(value: object) -> int | None:
    """`parse_entry` reads every number as a float."""
    return int(value) if isinstance(value, float) and 0 <= value < 2**53 else None


class CompressionError(Exception):
    pass


def decompressed_lines(blocks: Iterable[bytes], path: str) -> Iterator[bytes]:
    import zstandard

    frame, pending = zstandard.ZstdDecompressor().decompressobj(), bytearray()
    try:
        for block in blocks:
            for start in range(0, len(block), _ZSTD_STEP):
                *ends, rest = frame.decompress(block[start : start + _ZSTD_STEP]).split(b"\n")
                for end in ends:
                    yield bytes(pending) + end + b"\n"
                    pending.clear()
                pending += rest
                if len(pending) > MAX_DOCUMENT_SIZE:
                    raise TooLargeError(f"a line of {path} is over {MAX_DOCUMENT_SIZE:,} bytes")
    except zstandard.ZstdError as error:
        raise CompressionError from error
    if not frame.eof:
        raise CompressionError
    if pending:
        yield bytes(pending)
