"""A Crush message's `parts`, accepted and refused as Go's JSON decoder does."""

import json
from typing import Any, NamedTuple

from manifests.agents.kit.json_values import refuse_constant

SHELL_COMMAND = "shell_command"
CANNOT_LOAD = "failed to get session messages"  # Crush's error for parts that it cannot decode


def _texts(*names: str) -> dict[str, type]:
    return dict.fromkeys(names, str)


# Go ignores unknown fields. These may be absent or null, but a wrong type fails the session.
_FIELDS: dict[str, dict[str, type]] = {
    "text": _texts("text"),
    "reasoning": {**_texts("thinking", "signature"), "started_at": int, "finished_at": int},
    "image_url": _texts("url", "detail"),
    "binary": _texts("path", "mimetype"),
    "tool_call": {**_texts("id", "name", "input"), "provider_executed": bool, "finished": bool},
    "tool_result": {
        **_texts("tool_call_id", "name", "content", "data", "mime_type", "metadata"),
        "is_error": bool,
    },
    "finish": {**_texts("reason", "message", "details"), "time": int},
    SHELL_COMMAND: {},
}


class Part(NamedTuple):
    type: str
    data: dict[str, Any]


class UnknownPartError(ValueError):
    """A part of a type that no Crush up to 0.90 knows."""


_decode = json.JSONDecoder(parse_constant=refuse_constant).decode


def parse_value(stored: object) -> Any:
    """Raises ValueError, with a reason that quotes none of the content."""
    try:
        return _decode(
            stored.decode(errors="replace") if isinstance(stored, bytes) else str(stored)
        )
    except (ValueError, RecursionError):
        raise ValueError("is not valid JSON") from None


def parse_parts(stored: object) -> list[Part]:
    """Raises ValueError for a message that would keep Crush from loading its session."""
    parts = parse_value(stored)
    if stored is None or not isinstance(parts, list | None):
        raise ValueError("is not a list of parts")
    return [_part(_fields_of(part)) for part in parts or ()]


def _fields_of(value: object) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise ValueError("has a part that is not an object")
    return {name.lower(): field for name, field in (value or {}).items()}


def _part(wrapper: dict[str, Any]) -> Part:
    kind = wrapper.get("type")
    if not kind or not isinstance(kind, str) or "data" not in wrapper:
        raise ValueError("has a part without a type or data")
    if kind not in _FIELDS:
        raise UnknownPartError(f"has a part of the unknown type {kind[:40]!r}")
    data = _fields_of(wrapper["data"])
    for name, expected in _FIELDS[kind].items():
        if (value := data.get(name)) is not None and type(value) is not expected:
            raise ValueError(f"has a {kind} part with a malformed {name}")
    return Part(kind, data)
