"""A local cache of byte strings that is saved by appending the new ones."""

import os
from collections.abc import Sequence
from contextlib import suppress

from manifests.directory.state import State
from manifests.system import disk

_LENGTH = 4
_WASTE_ALLOWED = 2**16


class AppendFile:
    """Each item is stored after its length. Whoever reads one must check it against a hash."""

    def __init__(self, state: State, name: str) -> None:
        self._state, self._name = state, name
        self.items: list[bytes] = []
        data, start = state.read_local(name), 0
        while (size := int.from_bytes(data[start : start + _LENGTH])) > 0:
            self.items.append(data[start + _LENGTH : start + _LENGTH + size])
            start += _LENGTH + size
        self._size = start

    def save(self, wanted: Sequence[bytes]) -> None:
        """Afterwards the file holds all of `wanted`, and ends with the last of them."""
        present = set(self.items)
        new = [item for item in dict.fromkeys(wanted[:-1]) if item not in present]
        if new or self.items[-1:] != wanted[-1:]:
            new += wanted[-1:]
        if not new:
            return
        file, size_now = self._state.local_file(self._name), None
        with suppress(OSError):
            size_now = file.stat().st_size
        # Another size means that a write was torn, so that nothing after it could be found.
        if size_now == self._size <= 2 * sum(map(len, wanted)) + _WASTE_ALLOWED:
            with open(disk.open_private(file, os.O_WRONLY | os.O_APPEND), "wb") as opened:
                self._size += opened.write(_framed(new))
            self.items += new
        else:
            disk.replace_file(file, [data := _framed(wanted)], durable=False)
            self.items, self._size = list(wanted), len(data)


def _framed(items: Sequence[bytes]) -> bytes:
    return b"".join(part for item in items for part in (len(item).to_bytes(_LENGTH), item))
