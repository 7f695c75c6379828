"""Evidence that a write-ahead log lost commits. SQLite itself discards them silently."""

import os
import struct
from pathlib import Path
from typing import NamedTuple

from manifests.sqlite.header import read_head

WAL_MAGIC = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83")
_WAL_HEADER, _FRAME_HEADER, _INDEX_HEADER = 32, 24, 48
_INDEX_VERSION = 3007000


class WalIndex(NamedTuple):
    """What the `-shm` file records about the last commit."""

    frames: int
    pages: int
    salt: bytes
    checkpointed: int


def read_index(database: Path) -> WalIndex | None:
    try:
        head = read_head(f"{database}-shm", size := 2 * _INDEX_HEADER + 4)
    except OSError:
        return None
    # The header is stored twice. The copies differ while SQLite is rewriting it.
    first, second = head[:_INDEX_HEADER], head[_INDEX_HEADER : 2 * _INDEX_HEADER]
    if len(head) < size or first != second or struct.unpack_from("=I", head)[0] != _INDEX_VERSION:
        return None
    frames, pages = struct.unpack_from("=II", head, 16)
    return WalIndex(frames, pages, head[32:40], struct.unpack_from("=I", head, 96)[0])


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


def _is_valid_header(head: bytes) -> bool:
    if len(head) < _WAL_HEADER or head[:4] not in WAL_MAGIC:
        return False
    words, first, second = struct.unpack_from(">6I" if head[3] & 1 else "<6I", head), 0, 0
    for even, odd in zip(words[::2], words[1::2], strict=True):
        first = (first + even + second) % 2**32
        second = (second + odd + first) % 2**32
    return (first, second) == struct.unpack_from(">II", head, 24)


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
