"""Chunks, and the zstd frames in packs that hold them."""

import threading
from collections.abc import Iterable
from functools import cache
from typing import Annotated, NamedTuple

import zstandard
from blake3 import blake3
from pydantic import Field

from manifests.model.manifest import Size
from syncer.format.cipher import Cipher

PACKS = "packs"
# The format fixes these limits for readers. A writer may choose smaller sizes.
MAX_CHUNK_SIZE = MAX_FRAME_CONTENT = 2**20
MAX_PACK_SIZE = 64 * 2**20
PACK_NAME = r"^[0-9a-f]{32}$"

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
PackName = Annotated[str, Field(pattern=PACK_NAME)]


class _ZstdContexts(threading.local):
    """zstandard's contexts are not thread-safe, so each thread has its own."""

    def __init__(self) -> None:
        self.compressor = cache(zstandard.ZstdCompressor)
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=8 * MAX_FRAME_CONTENT)


_contexts = _ZstdContexts()


class Chunk(NamedTuple):
    """The frame is `length` bytes at `offset` in `pack`; the chunk is `size` bytes at `skip`."""

    blake3: Digest
    pack: PackName
    offset: Annotated[int, Field(ge=0, le=MAX_PACK_SIZE)]
    length: Annotated[int, Field(gt=0, le=2 * MAX_FRAME_CONTENT)]
    skip: Annotated[int, Field(ge=0, lt=MAX_FRAME_CONTENT)]
    size: Annotated[int, Field(gt=0, le=MAX_CHUNK_SIZE)]


class PackInfo(NamedTuple):
    """A pack as it was when it was read back. `content` counts its bytes before compression."""

    size: Annotated[int, Field(ge=0, le=MAX_PACK_SIZE)]
    tag: str
    content: Size


def pack_key(pack: str) -> str:
    return f"{PACKS}/{pack}"


def frame_place(pack: str, offset: int) -> str:
    return f"{PACKS}/{pack}@{offset}"


def compress(data: bytes | memoryview, level: int) -> bytes:
    frame = _contexts.compressor(level=level).compress(data)
    # zstandard allocates for the worst case, so copy a much smaller frame to free that memory.
    return bytes(memoryview(frame)) if 4 * len(frame) < 3 * len(data) else frame


def open_frame(stored: bytes | memoryview, chunk: Chunk, cipher: Cipher) -> bytes | None:
    """The content of `chunk`'s frame, or None if it is damaged."""
    try:
        frame = cipher.open(stored, frame_place(chunk.pack, chunk.offset))
        # zstd stops at the stated size, so this bounds what a frame can inflate to.
        if not 0 < zstandard.frame_content_size(frame) <= MAX_FRAME_CONTENT:
            return None
        content: bytes = _contexts.decompressor.decompress(frame, allow_extra_data=False)
    except (ValueError, zstandard.ZstdError):
        return None
    return content


def extract(
    stored: bytes | bytearray, start: int, chunks: Iterable[Chunk], cipher: Cipher
) -> Iterable[tuple[Chunk, bytes | None]]:
    """Yield each chunk with its verified bytes, or None. `stored` begins at pack offset `start`."""
    view, opened, content = memoryview(stored), None, None
    for chunk in chunks:
        if opened != (chunk.offset, chunk.length):
            opened, begin = (chunk.offset, chunk.length), chunk.offset - start
            content = open_frame(view[begin : begin + chunk.length], chunk, cipher)
        data = content[chunk.skip : chunk.skip + chunk.size] if content else b""
        intact = len(data) == chunk.size and blake3(data).hexdigest() == chunk.blake3
        yield chunk, data if intact else None
