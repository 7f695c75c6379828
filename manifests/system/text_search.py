"""Rule out text quickly. glibc does that in half the time of Python's `lower` and `find`."""

import sys
from collections.abc import Callable
from functools import cache
from string import ascii_lowercase, ascii_uppercase


def may_hold(data: bytes, lowered: bytes) -> bool:
    """False only if `data.lower()` lacks the ASCII text `lowered`."""
    find = _strcasestr()
    return find is None or b"\0" in data or find(data, lowered) is not None


@cache
def _strcasestr() -> Callable[[bytes, bytes], int | None] | None:
    if sys.platform != "linux":
        return None
    import ctypes

    if not hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
        return None
    find = libc.strcasestr
    find.argtypes, find.restype = (ctypes.c_char_p, ctypes.c_char_p), ctypes.c_void_p
    # In a Turkish locale, I and i are different letters.
    return find if find(ascii_uppercase.encode(), ascii_lowercase.encode()) else None
