"""Where a write-ahead log has its commits, and evidence that it lost some, which SQLite hides."""

import os
import struct
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from manifests.sqlite.header import read_head
from manifests.sqlite.locks import write_lock_holder
from manifests.system.files import read_fully

WAL_MAGIC = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83")
_WAL_HEADER, _FRAME_HEADER, _INDEX_HEADER = 32, 24, 48
_INDEX_VERSION = _WAL_VERSION = 3007000
_INDEX_SIZE = 2 * _INDEX_HEADER + 4
_BYTES_SUMMED_AT_ONCE = 2**21


class MismatchError(Exception):
    """A WAL does not hold the commits that its `-shm` file describes."""


class WalIndex(NamedTuple):
    """What the `-shm` file records about the last commit."""

    frames: int
    pages: int
    salt: bytes
    checkpointed: int
    checksum: tuple[int, int]  # of the last frame


def read_index(database: Path) -> WalIndex | None:
    try:
        return _parse_index(read_head(f"{database}-shm", _INDEX_SIZE))
    except OSError:
        return None


def read_open_index(shm: int) -> WalIndex | None:
    return _parse_index(os.pread(shm, _INDEX_SIZE, 0))


def _parse_index(head: bytes) -> WalIndex | None:
    # The header is stored twice. The copies differ while SQLite is rewriting it.
    first, second = head[:_INDEX_HEADER], head[_INDEX_HEADER : 2 * _INDEX_HEADER]
    if len(head) < _INDEX_SIZE or first != second:
        return None
    version, frames, pages, *checksum, salt = struct.unpack_from("=I12x4I8s", head)
    (checkpointed,) = struct.unpack_from("=I", head, 2 * _INDEX_HEADER)
    index = WalIndex(frames, pages, salt, checkpointed, (checksum[0], checksum[1]))
    return index if version == _INDEX_VERSION else None


def page_offsets(wal: int, index: WalIndex, page_size: int) -> dict[int, int]:
    """By page number, where the WAL has the newest version of a page that is not checkpointed."""
    offsets, step = {}, _FRAME_HEADER + page_size
    end = _WAL_HEADER + index.frames * step
    for offset in range(_WAL_HEADER + index.checkpointed * step, end, step):
        head = os.pread(wal, 16, offset)
        if head[8:] != index.salt:
            raise MismatchError
        offsets[int.from_bytes(head[:4])] = offset + _FRAME_HEADER
    if offsets:
        last = struct.pack(">I8s2I", index.pages, index.salt, *index.checksum)
        if os.pread(wal, len(last), end - step + 4) != last or os.fstat(wal).st_size < end:
            raise MismatchError
    return offsets


def is_intact(wal: int, index: WalIndex) -> bool:
    """Whether the checksums hold up to the last commit that `index` knows. Slow in Python."""
    head = read_fully(wal, _WAL_HEADER, 0)
    if not _is_valid_header(head) or head[16:24] != index.salt:
        return False
    step = _FRAME_HEADER + int.from_bytes(head[8:12])
    checksum = _checksum(head, head[:24], (0, 0))
    for offset in range(_WAL_HEADER, _WAL_HEADER + index.frames * step, step):
        if len(frame := read_fully(wal, step, offset)) < step or step % 8:
            return False
        checksum = _checksum(head, frame[:8] + frame[_FRAME_HEADER:], checksum)
        if frame[8:_FRAME_HEADER] != index.salt + struct.pack(">2I", *checksum):
            return False
    return checksum == index.checksum


def one_commit(pages: Mapping[int, bytes], page_size: int, page_count: int) -> Iterator[bytes]:
    """A WAL that writes `pages`, numbered from 0, and leaves the database with `page_count`."""
    salt = os.urandom(8)
    head = WAL_MAGIC[0] + struct.pack(">3I", _WAL_VERSION, page_size, 0) + salt
    checksum, numbers = _checksum(head, head, (0, 0)), sorted(pages)
    yield head + struct.pack(">2I", *checksum)
    at_once = _BYTES_SUMMED_AT_ONCE // page_size
    for first in range(0, len(numbers), at_once):
        frames = [
            struct.pack(">2I", n + 1, page_count if n == numbers[-1] else 0) + pages[n]
            for n in numbers[first : first + at_once]
        ]
        checksums = _running_checksums(frames, checksum)
        for frame, checksum in zip(frames, checksums, strict=True):
            yield frame[:8] + salt + struct.pack(">2I", *checksum) + frame[8:]


class WalExtent(NamedTuple):
    """How far a WAL's commits reach. It only grows, until SQLite restarts it with a new salt."""

    salt: bytes
    frames: int


class WalSurvey(NamedTuple):
    salt: bytes | None  # None without a valid header
    is_garbled: bool
    commits: list[int]  # frame numbers, whether or not their checksums are valid


def survey(wal: Path) -> WalSurvey:
    with wal.open("rb", buffering=0) as file:
        head = file.read(_WAL_HEADER)
        if not _is_valid_header(head):
            # All zeros is not damage: a power cut can leave that before the first commit.
            return WalSurvey(None, any(head), [])
        salt, step = head[16:24], _FRAME_HEADER + struct.unpack_from(">I", head, 8)[0]
        if step < 512:
            return WalSurvey(salt, True, [])
        offsets = range(_WAL_HEADER, os.fstat(file.fileno()).st_size - step + 1, step)
        frames = (os.pread(file.fileno(), 16, offset) for offset in offsets)
        commits = [n for n, f in enumerate(frames, 1) if f[8:] == salt and f[4:8] != bytes(4)]
    return WalSurvey(salt, False, commits)


def is_committing(database: Path) -> bool:
    """Whether a writer has put a commit in the WAL, and has yet to show it to readers.

    It shows it after its fsync, by a write to the mapped `-shm` file alone.
    """
    with suppress(OSError):
        if write_lock_holder(database) is not None and (index := read_index(database)):
            found = survey(Path(f"{database}-wal"))
            return max(found.commits, default=0) > (index.frames if index.salt == found.salt else 0)
    return False


def _is_valid_header(head: bytes) -> bool:
    if len(head) < _WAL_HEADER or head[:4] not in WAL_MAGIC:
        return False
    return _checksum(head, head[:24], (0, 0)) == struct.unpack_from(">II", head, 24)


def _checksum(wal_header: bytes, data: bytes, before: tuple[int, int]) -> tuple[int, int]:
    first, second = before
    for even, odd in struct.iter_unpack(">2I" if wal_header[3] & 1 else "<2I", data):
        first = (first + even + second) & 0xFFFFFFFF
        second = (second + odd + first) & 0xFFFFFFFF
    return first, second


def _running_checksums(frames: Sequence[bytes], before: tuple[int, int]) -> list[tuple[int, int]]:
    """The little-endian `_checksum` after each frame, without a Python loop over every word.

    The checksum is linear. So all frames are summed side by side from zero, each in 64 bits of one
    long integer, and the share of the preceding checksum is added afterwards.
    """
    pairs, pairs_per_frame = array("Q", b"".join(frames)), len(frames[0]) // 8
    low_halves = int.from_bytes(struct.pack("<Q", 0xFFFFFFFF) * len(frames), "little")
    first = second = 0
    for column in range(pairs_per_frame):
        words = int.from_bytes(pairs[column::pairs_per_frame], "little")
        first = (first + second + (words & low_halves)) & low_halves
        second = (second + first + (words >> 32 & low_halves)) & low_halves
    from_zero = (first | second << 32).to_bytes(8 * len(frames), "little")
    of_first, of_second = (
        _checksum(WAL_MAGIC[0], bytes(len(frames[0])), unit) for unit in ((1, 0), (0, 1))
    )
    checksums, (first, second) = [], before
    for own in struct.iter_unpack("<2I", from_zero):
        first, second = (
            (own[0] + first * of_first[0] + second * of_second[0]) & 0xFFFFFFFF,
            (own[1] + first * of_first[1] + second * of_second[1]) & 0xFFFFFFFF,
        )
        checksums.append((first, second))
    return checksums


def loss(wal: WalSurvey, index: WalIndex | None, recovered_frames: int) -> str | None:
    if wal.is_garbled:
        return "has a damaged header, so SQLite ignores every commit in it"
    if (
        index
        and wal.salt in (index.salt, None)
        and index.frames > max(recovered_frames, index.checkpointed)
    ):
        return f"only {recovered_frames} of its {index.frames} committed pages can be read"
    # A crash can tear only the last commit, so two unreadable commits mean damage.
    stranded = sum(frame > recovered_frames for frame in wal.commits)
    return f"{stranded} commits lie beyond a damaged page" if stranded > 1 else None
