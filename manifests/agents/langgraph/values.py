"""Read LangGraph's stored values as plain data. Its own decoder imports the classes they name."""

import json
from typing import Any, Literal, NamedTuple

import msgpack

# Codes 0 to 7 are MessagePack extensions that hold more MessagePack: objects and delta snapshots.
_LAST_KNOWN_EXTENSION = 7


class Value(NamedTuple):
    """`foreign`: only the application or a newer LangGraph can tell whether it is sound."""

    state: Literal["sound", "damaged", "foreign"]
    data: Any = None


def decode(kind: object, stored: object) -> Value:
    if kind in ("null", "bytes", "bytearray"):
        return Value("sound")
    if kind not in ("json", "msgpack"):
        return Value("foreign" if kind else "damaged")
    if not isinstance(stored, bytes | str):
        return Value("damaged")
    try:
        return Value("sound", json.loads(stored)) if kind == "json" else _unpack(stored)
    except (msgpack.UnpackException, ValueError, TypeError, RecursionError):
        return Value("damaged")


def _unpack(stored: bytes | str) -> Value:
    extensions: list[tuple[int, bytes]] = []

    def unpack(data: bytes | str) -> Any:
        return msgpack.unpackb(
            data,
            ext_hook=lambda *extension: extensions.append(extension),
            object_pairs_hook=lambda pairs: {k: v for k, v in pairs if isinstance(k, str)},
            strict_map_key=False,
        )

    value = Value("sound", unpack(stored))
    while extensions:  # a loop, because recursion could overflow the C stack
        code, data = extensions.pop()
        if code <= _LAST_KNOWN_EXTENSION:
            unpack(data)
        else:
            value = value._replace(state="foreign")
    return value
