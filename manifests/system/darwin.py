"""What macOS tells through its C library, where Linux has /proc and /etc/machine-id."""

import ctypes
import os
import struct
from pathlib import Path

from manifests.system import disk

# From `struct statfs` with 64-bit inodes, in <sys/mount.h>.
_STATFS_SIZE, _FLAGS_OFFSET, _MNT_LOCAL = 2168, 64, 0x1000
_WAIT_SECONDS = 5


def is_remote(directory: Path) -> bool:
    # On Intel, the plain name is the older call, whose struct has another layout.
    statfs = getattr(disk.libc(), "statfs$INODE64", None) or disk.libc().statfs
    found = ctypes.create_string_buffer(_STATFS_SIZE)
    if statfs(os.fsencode(directory), found):
        return False
    return not struct.unpack_from("=I", found, _FLAGS_OFFSET)[0] & _MNT_LOCAL


def hardware_uuid() -> bytes:
    """Empty if the system does not tell."""
    found, timespec = ctypes.create_string_buffer(16), struct.pack("ll", _WAIT_SECONDS, 0)
    return b"" if disk.libc().gethostuuid(found, timespec) else found.raw
