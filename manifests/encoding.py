"""A manifest as JSON lines: the header, one line per entry, and the hash of those lines."""

import json
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from typing import BinaryIO

from blake3 import blake3
from pydantic import TypeAdapter

from manifests.errors import UsageError
from manifests.model import FORMAT, Entry, Header, Manifest

MAX_LINE = 64 * 2**20
_BATCH = 2000
_BETWEEN_ENTRIES = b'},{"path":'  # cannot occur inside a JSON string, where quotes are escaped


@cache
def _entry_list() -> TypeAdapter[list[Entry]]:
    return TypeAdapter(list[Entry])


def entries_to_json(entries: list[Entry]) -> bytes:
    return _entry_list().dump_json(entries, exclude_defaults=True)


def entries_from_json(data: bytes) -> list[Entry]:
    return _entry_list().validate_json(data)


def encode_manifest(manifest: Manifest) -> list[bytes]:
    parts = [manifest.header.model_dump_json().encode() + b"\n"]
    entries = iter(manifest.entries.values())
    while batch := list(islice(entries, _BATCH)):
        parts.append(entries_to_json(batch)[1:-1].replace(_BETWEEN_ENTRIES, b'}\n{"path":') + b"\n")
    return [*parts, _trailer(hash_of(parts))]


def decode_manifest(file: BinaryIO) -> Manifest:
    """Raises ValueError for a damaged manifest."""
    first = file.readline(MAX_LINE)
    hasher = blake3(first)
    entries: dict[str, Entry] = {}
    require_known_format(first, "The manifest")
    header = Header.model_validate_json(first)
    for lines in _batches(file):
        trailer = lines.pop() if lines[-1].startswith(b'{"blake3"') else None
        hasher.update(b"".join(lines))
        entries.update((e.path, e) for e in entries_from_json(b"[%s]" % b",".join(lines)))
        if trailer == _trailer(hasher.hexdigest()):
            return Manifest(header, entries)
    raise ValueError("it does not match its own hash")


def require_known_format(document: bytes, what: str) -> None:
    try:
        version = json.loads(document).get("format")
    except (ValueError, AttributeError, RecursionError):
        raise ValueError("it is not a JSON object") from None
    if isinstance(version, int) and version > FORMAT:
        raise UsageError(
            f"{what} has format {version}, and this runsync reads up to {FORMAT}",
            "Upgrade runsync.",
        )


def hash_of(parts: Iterable[bytes]) -> str:
    hasher = blake3()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


def _batches(file: BinaryIO) -> Iterator[list[bytes]]:
    while lines := file.readlines(2**19):
        yield lines


def _trailer(digest: str) -> bytes:
    return b'{"blake3":"%s"}\n' % digest.encode()
