"""Find what the Messages API refuses in the history that Claude Code would send."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from manifests.agents.kit.json_values import as_dict, as_text, dicts_in

# The JSON parser has joined every whole pair, so any surrogate that is left stands alone.
_SURROGATE = re.compile("[\ud800-\udfff]")


class Turn(NamedTuple):
    """What the checks need of one entry. Its text is not kept, because transcripts are large."""

    line: int
    message: str  # a reply is stored as one entry for each block, and they share this id
    calls: tuple[str, ...]
    results: tuple[str, ...]
    is_blank: bool
    fault: str


def turn_of(line: int, entry: dict[str, Any]) -> Turn:
    message, is_user = as_dict(entry.get("message")), entry.get("type") == "user"
    content = message.get("content")
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else dicts_in(content)
    texts = [as_text(block.get("text")) for block in blocks if block.get("type") == "text"]
    fault = "empty text" if is_user and "" in texts else ""
    return Turn(
        line,
        as_text(message.get("id")) or f"line {line}",
        calls=_ids(blocks, "tool_use", "id"),
        results=_ids(blocks, "tool_result", "tool_use_id"),
        is_blank=bool(texts) and len(texts) == len(blocks) and not any(map(str.strip, texts)),
        fault="half of a surrogate pair" if _has_surrogate(content) else fault,
    )


def refusals(turns: Mapping[str, Turn], branch: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Finding codes and messages for the turns on `branch`, which lists the newest first."""
    messages = {turns[uuid].message for uuid in branch if uuid in turns}
    # Parallel tool calls fork the chain, so the rest of a reply and its results can lie beside it.
    sent = [turn for turn in turns.values() if turn.message in messages]
    called = {call for turn in sent for call in turn.calls}
    answered = {result for turn in turns.values() for result in turn.results}
    with_content = {turn.message for turn in sent if not turn.is_blank}
    unanswered = [turn for turn in sent if not answered.issuperset(turn.calls)]
    if unanswered:
        yield "tool-call-unanswered", f"has a tool call with no result in line {unanswered[0].line}"
    for turn in sent:
        if not called.issuperset(turn.results):
            fault = "a tool result with no call"
        else:
            fault = turn.fault or ("" if turn.message in with_content else "a blank message")
        if fault:
            yield "history-rejected", f"has {fault} in line {turn.line}, which the API refuses"
            return


def _ids(blocks: list[dict[str, Any]], kind: str, key: str) -> tuple[str, ...]:
    return tuple(as_text(block.get(key)) for block in blocks if block.get("type") == kind)


def _has_surrogate(content: object) -> bool:
    pending = [content]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            if not value.isascii() and _SURROGATE.search(value):
                return True
        elif isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
    return False
