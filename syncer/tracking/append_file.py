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
        # Hashes stand for the items, which are tens of MB for a run of many files.
        self._hashes: list[int] = []
        self._size: int | None = None

    def read(self) -> list[bytes]:
        data, items, start = self._state.read_local(self._name), [], 0
        while (size := int.from_bytes(data[start : start + _LENGTH])) > 0:
            items.append(data[start + _LENGTH : start + _LENGTH + size])
            start += _LENGTH + size
        self._hashes, self._size = list(map(hash, items)), start
        return items

    def save(self, wanted: Sequence[bytes]) -> None:
        """Afterwards the file holds all of `wanted`, and ends with the last of them.

        A file that was not read is written anew.
        """
        present = set(self._hashes)
        new = [item for item in dict.fromkeys(wanted[:-1]) if hash(item) not in present]
        if new or self._hashes[-1:] != list(map(hash, wanted[-1:])):
            new += wanted[-1:]
        if not new:
            return
        file, size_now = self._state.local_file(self._name), -1
        with suppress(OSError):
            size_now = file.stat().st_size
        # Another size means that a write was torn, so that nothing after it could be found.
        if self._size == size_now <= 2 * sum(map(len, wanted)) + _WASTE_ALLOWED:
            with open(disk.open_private(file, os.O_WRONLY | os.O_APPEND), "wb") as opened:
                opened.writelines(_framed(new))
            self._hashes += map(hash, new)
            self._size = size_now + sum(map(len, _framed(new)))
        else:
            disk.replace_file(file, _framed(wanted), durable=False)
            self._hashes, self._size = list(map(hash, wanted)), sum(map(len, _framed(wanted)))


def _framed(items: Sequence[bytes]) -> list[bytes]:
    return [part for item in items for part in (len(item).to_bytes(_LENGTH), item)]
