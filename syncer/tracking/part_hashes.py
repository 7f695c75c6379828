"""The hashes of the parts of a directory's databases, which tell a push what changed in them.

A file's parts are its blocks, and a block's parts are its slices. Each list is found by the hash of
the whole, so none can go out of date. One that is lost or damaged only makes a push send more.
"""

from collections.abc import Iterable, Sequence

from blake3 import blake3

from syncer.tracking.append_file import AppendFile

HASH_SIZE = 32


class PartHashes:
    """An item is the hash of the whole, those of its parts, and a hash of all that."""

    def __init__(self, file: AppendFile) -> None:
        self._file = file
        self._items = {item[:HASH_SIZE].hex(): item for item in file.read()}

    def __contains__(self, whole: str) -> bool:
        return whole in self._items

    def get(self, whole: str) -> list[bytes]:
        item = self._items.get(whole, b"")
        if blake3(item[:-HASH_SIZE]).digest() != item[-HASH_SIZE:]:
            self._items.pop(whole, None)
            return []
        starts = range(HASH_SIZE, len(item) - HASH_SIZE, HASH_SIZE)
        return [item[start : start + HASH_SIZE] for start in starts]

    def add(self, whole: str, parts: Sequence[bytes]) -> None:
        item = b"".join([bytes.fromhex(whole), *parts])
        self._items[whole] = item + blake3(item).digest()

    def save(self, files: Iterable[str]) -> None:
        """Keep what is known about the files with these hashes."""
        wholes = (whole for file in files for whole in (*map(bytes.hex, self.get(file)), file))
        self._file.save([self._items[whole] for whole in wholes if whole in self._items])
