"""Tune glibc's allocator for many threads that pass buffers of a few MB between them."""

import ctypes
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def reuse_large_buffers() -> None:
    """Call this only in runsync's own processes, and before they start a thread.

    By default each thread keeps freed buffers to itself, which costs memory, or hands them back
    to the kernel, which costs a page fault for every 4 kB of the next one.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 16 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
