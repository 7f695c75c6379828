"""A pack's twin in a copy of the run: the same frames, under that copy's key."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import zstandard
from blake3 import blake3

from syncer.format.cipher import Cipher
from syncer.format.frames import Chunk, frame_place

_NAMES_PER_TWIN = 16
# From RFC 8878.
_HEADER_START, _BLOCK_HEADER, _CHECKSUM = 5, 3, 4
_HAS_CHECKSUM, _RUN_LENGTH_BLOCK = 0b100, 1


class Home(NamedTuple):
    """What a pack's bytes depend on, besides its frames."""

    name: str
    cipher: Cipher


def twin_names(pack: Home, cipher: Cipher) -> list[str]:
    """The names that the pack may have under `cipher`, the usual one first.

    Either store can compute the other's names, and copies under different keys share none.
    """
    usual = int(pack.name, 16) ^ _mask(pack.cipher) ^ _mask(cipher)
    return [f"{usual ^ spare:032x}" for spare in range(_NAMES_PER_TWIN)]


def reseal(
    data: bytes, old: Home, new: Home, known: Mapping[int, int]
) -> tuple[bytes, dict[int, int]]:
    """The twin's bytes, and each frame's new offset by its old one. A damaged frame becomes zeros.

    `known` gives the lengths of some frames by offset, and the result covers at least those.
    """
    if old.cipher.key == new.cipher.key and (old.name == new.name or not old.cipher.key):
        return data, {offset: offset for offset in known}
    twin, offsets, size = list[bytes](), dict[int, int](), 0
    for offset, stored in _frames(memoryview(data), old.cipher, known):
        offsets[offset] = size
        try:
            frame = bytes(old.cipher.open(stored, frame_place(old.name, offset)))
            twin.append(new.cipher.seal(frame, frame_place(new.name, size)))
        except ValueError:
            twin.append(bytes(max(len(stored) - old.cipher.overhead + new.cipher.overhead, 0)))
        size += len(twin[-1])
    return b"".join(twin), offsets


def matching_frames(own: Iterable[Chunk], twin: Sequence[Chunk], growth: int) -> dict[int, int]:
    """The twin's offset for each of a pack's frames that can be placed without reading either.

    `twin` are some chunks of the twin, in which every frame is longer by `growth`.
    """
    by_content = {(c.blake3, c.length - growth, c.skip): c.offset for c in twin}
    lengths, moved = dict[int, int](), {0: 0}
    for chunk in own:
        lengths[chunk.offset] = chunk.length
        if not growth:
            moved[chunk.offset] = chunk.offset
        elif (there := by_content.get((chunk.blake3, chunk.length, chunk.skip))) is not None:
            moved[chunk.offset] = there
    # A later snapshot may cut a frame into other chunks. A neighbour then tells where it lies.
    for offset, length in sorted(lengths.items()):
        if offset in moved:
            moved.setdefault(offset + length, moved[offset] + length + growth)
    for offset, length in sorted(lengths.items(), reverse=True):
        if offset + length in moved:
            moved.setdefault(offset, moved[offset + length] - length - growth)
    frames = {(chunk.offset, chunk.length - growth) for chunk in twin}
    return {at: moved[at] for at, length in lengths.items() if (moved.get(at), length) in frames}


def _mask(cipher: Cipher) -> int:
    return int(blake3(cipher.key.wrapped.encode()).hexdigest(16), 16) if cipher.key else 0


def _frames(
    data: memoryview, cipher: Cipher, known: Mapping[int, int]
) -> Iterator[tuple[int, memoryview]]:
    """Frames that no kept snapshot uses count too, so that a pack's twin is always the same."""
    limits, offset = [*sorted(at for at in known if at < len(data)), len(data)], 0
    while offset < len(data):
        rest = data[offset : limits[bisect_right(limits, offset)]]
        try:
            length = known.get(offset) or _zstd_length(cipher.peek(rest)) + cipher.overhead
        except (ValueError, zstandard.ZstdError):
            length = len(rest)
        yield offset, rest[:length]
        offset += min(length, len(rest))


def _zstd_length(read: Callable[[int], bytes]) -> int:
    start = read(_HEADER_START)
    if len(start) < _HEADER_START or not start.startswith(zstandard.FRAME_HEADER):
        raise ValueError("no frame starts here")
    length, is_last = zstandard.frame_header_size(start), False
    read(length - _HEADER_START)
    while not is_last:
        if len(header := read(_BLOCK_HEADER)) < _BLOCK_HEADER:
            raise ValueError("the frame is cut short")
        fields = int.from_bytes(header, "little")
        is_last, kind = bool(fields & 1), fields >> 1 & 0b11
        read(size := 1 if kind == _RUN_LENGTH_BLOCK else fields >> 3)
        length += _BLOCK_HEADER + size
    return length + _CHECKSUM * bool(start[-1] & _HAS_CHECKSUM)
