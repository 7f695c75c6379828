"""A `.runsync` file: the objects of one stored run in a row, written and read as a stream."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from manifests.base.errors import NotResumableError, UsageError

# As in PNG, the first byte and the line ends show whether something has treated the file as text.
MAGIC = b"\x89runsync\r\n\x1a\n"
VERSION = 1
MAX_OBJECTS = 10_000
MAX_OBJECT_SIZE = 64 * 2**20
MAX_SIZE = 4 * 2**30

_KEY = rb"log/[0-9]{12}(?:-[0-9a-f]{32})?\.json|packs/[0-9a-f]{32}"
_OBJECT_LINE = re.compile(rb"(%s) (0|[1-9][0-9]{0,19})\n" % _KEY)
_VERSION_LINE = re.compile(rb"format ([1-9][0-9]{0,8})\n")
_END = b"end\n"
_LONGEST_LINE = 100
_BLOCK = 2**20


def pack(store: Path) -> Iterator[bytes]:
    """The file for a run that is stored in the folder `store`."""
    hasher = blake3()
    for part in _parts(store):
        hasher.update(part)
        yield part
    yield hasher.hexdigest().encode() + b"\n"


def _parts(store: Path) -> Iterator[bytes]:
    yield MAGIC + b"format %d\n" % VERSION
    for file in sorted(store.glob("*/*")):
        if re.fullmatch(_KEY, key := bytes(file.relative_to(store))):
            yield b"%s %d\n" % (key, file.stat().st_size)
            with file.open("rb") as opened:
                while block := opened.read(_BLOCK):
                    yield block
    yield _END


def unpack(stream: BinaryIO, name: str, store: Path) -> None:
    """Make the new folder `store` from an untrusted stream. After an error, discard the folder."""
    reader = _Reader(stream, name)
    _read_start(reader)
    for folder in (store, store / "log", store / "packs"):
        folder.mkdir(0o700)
    keys: set[bytes] = set()
    total = 0
    while (line := reader.line()) != _END:
        if not (match := _OBJECT_LINE.fullmatch(line)) or match[1] in keys:
            raise reader.refusal("was altered: one of its parts has no valid name")
        keys.add(match[1])
        total += (size := int(match[2]))
        if size > MAX_OBJECT_SIZE or total > MAX_SIZE or len(keys) > MAX_OBJECTS:
            raise reader.refusal("is larger than the format allows, or was altered")
        with (store / match[1].decode()).open("xb") as file:
            file.writelines(reader.blocks(size))
    expected = reader.hasher.hexdigest().encode() + b"\n"
    if reader.line() != expected:
        raise reader.refusal("was altered: it does not match its hash")
    if stream.read(1):
        raise reader.refusal("was altered: it goes on after its hash")
    if sum(key.startswith(b"log/") for key in keys) != 1:
        raise reader.refusal("does not hold exactly one snapshot")


def _read_start(reader: "_Reader") -> None:
    start = b"".join(reader.blocks(len(MAGIC), may_end=True))
    if not start:
        raise reader.refusal("is empty")
    if not MAGIC.startswith(start):
        if b"runsync" in start.replace(b"\0", b""):
            raise NotResumableError(
                f"{reader.name} was altered, probably by being handled as text",
                "Nothing was written. Copy it in binary mode, and run ssh without -t.",
            )
        raise NotResumableError(
            f"{reader.name} does not begin like a session that runsync exported",
            "Nothing was written. Make the file with `runsync export ID NAME.runsync`.",
        )
    if not (version := _VERSION_LINE.fullmatch(reader.line())):
        raise reader.refusal("was altered: it does not state its format")
    if int(version[1]) > VERSION:
        raise UsageError(
            f"{reader.name} has format {int(version[1])}, and this runsync reads up to {VERSION}",
            "Upgrade runsync.",
        )


class _Reader:
    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream, self.name, self.hasher = stream, name, blake3()

    def line(self) -> bytes:
        line = self._stream.readline(_LONGEST_LINE)
        if len(line) < _LONGEST_LINE and not line.endswith(b"\n"):
            raise self.refusal("is cut short")
        self.hasher.update(line)
        return line

    def blocks(self, size: int, *, may_end: bool = False) -> Iterator[bytes]:
        while size and (block := self._stream.read(min(size, _BLOCK))):
            size -= len(block)
            self.hasher.update(block)
            yield block
        if size and not may_end:
            raise self.refusal("is cut short")

    def refusal(self, problem: str) -> NotResumableError:
        return NotResumableError(
            f"{self.name} {problem}", "Nothing was written. Export or copy the session again."
        )
