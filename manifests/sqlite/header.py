"""The database header, and the content hash that ignores its counters."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from blake3 import blake3

from manifests.model.manifest import CHUNK_SIZE

MAGIC = b"SQLite format 3\0"
_JOURNAL_MAGIC = bytes.fromhex("d9d505f920a163d7")
HEADER_SIZE = 100
_VERSION_OFFSET = 96
SCHEMA_COOKIE_OFFSET, VERSION_OFFSET = 40, 96

# The change counter, schema cookie and version fields differ between copies of the same pages.
_COUNTERS = ((24, 28), (40, 44), (92, 100))


class DatabaseHeader(NamedTuple):
    page_size: int
    pages: int  # 0 where the header's count is not valid
    schema_cookie: int
    uses_wal: bool
    shrinks: bool  # auto-vacuum is on
    written_by: tuple[int, int, int]  # the SQLite version that last wrote the first page

    @classmethod
    def parse(cls, head: bytes) -> "DatabaseHeader":
        head = head[:HEADER_SIZE].ljust(HEADER_SIZE, b"\0")
        (page_size,) = struct.unpack_from(">H", head, 16)
        (pages,) = struct.unpack_from(">I", head, 28)
        (cookie,) = struct.unpack_from(">I", head, SCHEMA_COOKIE_OFFSET)
        (version,) = struct.unpack_from(">I", head, VERSION_OFFSET)
        return cls(
            page_size=65536 if page_size == 1 else page_size,
            pages=pages if head[24:28] == head[92:96] else 0,
            schema_cookie=cookie,
            uses_wal=head[18] == 2,
            shrinks=head[52:56] != bytes(4),
            written_by=(version // 10**6, version // 1000 % 1000, version % 1000),
        )

    @classmethod
    def read(cls, file: Path) -> "DatabaseHeader":
        return cls.parse(read_head(file))

    @property
    def length(self) -> int:
        return self.pages * self.page_size


def read_head(file: Path | str, size: int = HEADER_SIZE) -> bytes:
    with open(file, "rb", buffering=0) as opened:
        return opened.read(size)


def is_journal(file: Path | str) -> bool:
    """A rollback journal begins with its magic, or with zeros while it is not hot."""
    try:
        head = read_head(file, len(_JOURNAL_MAGIC))
    except OSError:
        return True  # `pin` meets the same error, and handles it
    return not any(head) or _JOURNAL_MAGIC.startswith(head)


def content_piece(chunk: bytes | memoryview, offset: int, length: int, digest: str = "") -> str:
    """A chunk's part of the content hash: its hash without header counters or excess pages."""
    if length and offset >= length:
        return ""
    if length and offset + len(chunk) > length:
        chunk, digest = chunk[: length - offset], ""
    if offset == 0:
        first = bytearray(chunk)
        for start, end in _COUNTERS:
            first[start:end] = bytes(len(first[start:end]))
        return blake3(first).hexdigest()
    return digest or blake3(chunk).hexdigest()


def join_content(pieces: Iterable[str]) -> str:
    return blake3("".join(pieces).encode()).hexdigest()


def content_hash(stream: BinaryIO) -> str:
    length = DatabaseHeader.parse(stream.read(HEADER_SIZE)).length
    stream.seek(0)
    chunks = iter(lambda: stream.read(CHUNK_SIZE), b"")
    return join_content(content_piece(c, n * CHUNK_SIZE, length) for n, c in enumerate(chunks))


@contextmanager
def keeping_newest_writer(file: Path) -> Iterator[None]:
    """Keep a newer SQLite's version in the header: only that explains its syntax in the schema."""
    before = read_head(file, HEADER_SIZE)[_VERSION_OFFSET:]
    yield
    if before > read_head(file, HEADER_SIZE)[_VERSION_OFFSET:]:
        with file.open("r+b") as database:
            database.seek(_VERSION_OFFSET)
            database.write(before)
