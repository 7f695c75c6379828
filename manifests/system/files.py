"""Read a file that another program may be changing."""

import os

from blake3 import blake3

from manifests.model.manifest import CHUNK_SIZE

BLOCK_SIZE = 8 * CHUNK_SIZE
# If a link or a FIFO replaced the file after the scan, do not follow it or block on it.
OPEN_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def read_fully(descriptor: int, size: int, offset: int) -> bytes:
    """Like `os.pread`, but returns fewer than `size` bytes only at the end of the file."""
    data = os.pread(descriptor, size, offset)
    while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
        data += more
    return data


def hash_prefix(descriptor: int, size: int) -> str:
    hasher = blake3()
    for offset in range(0, size, BLOCK_SIZE):
        hasher.update(read_fully(descriptor, min(BLOCK_SIZE, size - offset), offset))
    return hasher.hexdigest()
