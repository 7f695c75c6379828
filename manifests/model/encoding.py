"""A manifest as JSON lines: the header, one line per entry, and the hash of those lines."""

import json
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import islice
from typing import BinaryIO, TypeVar

from blake3 import blake3
from pydantic import BaseModel, TypeAdapter

from manifests.base.codes import CODES
from manifests.base.documents import StoredList
from manifests.base.errors import UsageError
from manifests.base.findings import Fact
from manifests.model.manifest import FORMAT, Entry, Header, Manifest
from manifests.model.paths import first_escaping, is_root_name

MAX_LINE = 64 * 2**20
MAX_JSON_VALUES = 2_000_000
MAX_MOVES = 1000

_BATCH = 2000
_READ_SIZE = 2**19
_BETWEEN_ENTRIES = b'},{"path":'  # cannot occur inside a JSON string, where quotes are escaped

Document = TypeVar("Document", bound=BaseModel)


@cache
def _entry_list() -> TypeAdapter[list[Entry]]:
    return TypeAdapter(StoredList[Entry])


def entries_to_json(entries: list[Entry]) -> bytes:
    return _entry_list().dump_json(entries, exclude_defaults=True)


def entries_from_json(data: bytes) -> list[Entry]:
    return _entry_list().validate_json(within_bounds(data))


def parse(model: type[Document], document: bytes) -> Document:
    """Untrusted JSON as a model, in bounded memory. Raises ValueError."""
    return model.model_validate_json(within_bounds(document))


def within_bounds(document: bytes) -> bytes:
    """Limit the number of JSON values: a two-byte value takes hundreds of bytes once parsed."""
    if len(document) <= MAX_JSON_VALUES or sum(map(document.count, b",[{")) <= MAX_JSON_VALUES:
        return document
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    values, in_string = 0, False
    for start in range(0, len(unescaped), _READ_SIZE):
        parts = unescaped[start : start + _READ_SIZE].split(b'"')
        values += sum(map(b"".join(parts[in_string::2]).count, b",[{"))
        in_string ^= len(parts) % 2 == 0
        if values > MAX_JSON_VALUES:
            raise ValueError(f"it has over {MAX_JSON_VALUES:,} JSON values in one document")
    return document


def encode_manifest(manifest: Manifest) -> list[bytes]:
    parts = [manifest.header.model_dump_json().encode() + b"\n"]
    try:
        if len(within_bounds(parts[0])) > MAX_LINE:
            raise ValueError(f"its header is over {MAX_LINE:,} bytes")
        check_header(manifest.header)
    except ValueError as error:
        raise unreadable_manifest(error) from None
    entries = iter(manifest.entries.values())
    while batch := list(islice(entries, _BATCH)):
        parts.append(entries_to_json(batch)[1:-1].replace(_BETWEEN_ENTRIES, b'}\n{"path":') + b"\n")
    hasher = blake3()
    for part in parts:
        hasher.update(part)
    return [*parts, _trailer(hasher.hexdigest())]


def unreadable_manifest(error: ValueError) -> UsageError:
    """The error for a manifest that is not written, because readers would reject it as damaged."""
    return UsageError(
        f"The run's manifest could not be read again: {error}",
        "If very many files are left out, exclude their folders instead.",
    )


def decode_manifest(file: BinaryIO) -> Manifest:
    """Raises ValueError for a damaged manifest. The file is untrusted: it travels with copies."""
    first = file.readline(MAX_LINE)
    hasher, trailer, listed = blake3(first), b"", 0
    entries: dict[str, Entry] = {}
    require_known_format(first, "The manifest")
    header = parse(Header, first)
    check_header(header)
    for lines in _whole_lines(file):
        if trailer:
            raise ValueError("it goes on after its hash")
        last = lines.rfind(b"\n", 0, -1) + 1
        if lines.startswith(b'{"blake3"', last):
            lines, trailer = lines[:last], lines[last:]
        hasher.update(lines)
        batch = entries_from_json(b"[%s]" % lines[:-1].replace(b"\n", b","))
        entries.update((entry.path, entry) for entry in batch)
        if (listed := listed + len(batch)) != len(entries):
            raise ValueError("it lists a path twice")
    if trailer != _trailer(hasher.hexdigest()):
        raise ValueError("it does not match its own hash")
    # A pull deletes paths that the previous manifest lists, so none may lie outside the run.
    if first_escaping(entries) is not None:
        raise ValueError("it lists a path outside the run")
    return Manifest(header, entries)


def check_header(header: Header) -> None:
    """Raises ValueError for values that have the right type but that runsync never writes."""
    if header.format != FORMAT:
        raise ValueError("its format is unknown")
    if len(header.moved) > MAX_MOVES:
        raise ValueError(f"it records over {MAX_MOVES:,} moves")
    places = [header.directory, header.home, *header.roots.values()]
    if any("\0" in place for place in (*places, *(end for pair in header.moved for end in pair))):
        raise ValueError("it names a folder that cannot exist")
    if not all(map(is_root_name, header.roots)):
        raise ValueError("it has an attached root with an invalid name")
    for found in header.findings:
        if found.accepted and found.code in CODES and not CODES[found.code].waivable:
            raise ValueError(f"it waives {found.code}, which cannot be waived")
    check_facts(header.facts)


def check_facts(facts: Mapping[str, Fact]) -> None:
    for fact in facts.values():
        if isinstance(fact, int | float) and not abs(fact) <= sys.float_info.max:
            raise ValueError("one of its facts is not a finite number")


def require_known_format(document: bytes, what: str) -> None:
    try:
        version = json.loads(within_bounds(document)).get("format")
    except (ValueError, AttributeError, RecursionError):
        raise ValueError("it is not a JSON object") from None
    if isinstance(version, int) and version > FORMAT:
        raise UsageError(
            f"{what} has format {str(version)[:20]}, and this runsync reads up to {FORMAT}",
            "Upgrade runsync.",
        )


def _whole_lines(file: BinaryIO) -> Iterator[bytes]:
    while lines := file.read(_READ_SIZE) + file.readline(MAX_LINE):
        if not lines.endswith(b"\n"):
            raise ValueError("it has a line without an end")
        yield lines


def _trailer(digest: str) -> bytes:
    return b'{"blake3":"%s"}\n' % digest.encode()
