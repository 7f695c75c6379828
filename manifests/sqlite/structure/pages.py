"""A database's pages, and what was worked out from those that have not changed since."""

import os
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar

from blake3 import blake3

from manifests.model.manifest import CHUNK_SIZE
from manifests.sqlite.header import HEADER_SIZE, DatabaseHeader

Value = TypeVar("Value")

_RESERVED_BYTES_OFFSET = 20
_PAGE_HASH_SIZE = 8
_PAGE_SIZES = [2**power for power in range(9, 17)]


@dataclass(frozen=True, slots=True)
class Derived(Generic[Value]):
    value: Value
    pages: "array[int]"  # the numbers of those that it was read from
    digest: bytes  # of their content


class Recollection(NamedTuple):
    """What one state of a database passes on to the next."""

    page_hashes: dict[tuple[str, int], bytes]  # by the hash of their chunk, and their size
    derived: dict[Hashable, Derived[Any]]


class Pages:
    """Remembers nothing. Raises ValueError for a page that the database does not have."""

    def __init__(self, source: BinaryIO) -> None:
        source.seek(0)
        self.head = source.read(HEADER_SIZE).ljust(HEADER_SIZE, b"\0")
        self.size = DatabaseHeader.parse(self.head).page_size
        if self.size not in _PAGE_SIZES:
            raise ValueError("the page size is not valid")
        self.usable = self.size - self.head[_RESERVED_BYTES_OFFSET]
        self.count = source.seek(0, os.SEEK_END) // self.size
        self._source, self._read = source, list[int]()

    def read(self, number: int) -> bytes:
        self._source.seek(max(number - 1, 0) * self.size)
        if not 1 <= number <= self.count or len(page := self._source.read(self.size)) < self.size:
            raise ValueError(f"page {number} is missing")
        self._read.append(number)
        return page

    def derive(self, work: Callable[..., Value], *arguments: Hashable) -> Derived[Value]:
        """Call `work(self, *arguments)`, which may depend only on the pages that it reads."""
        self._read.clear()
        value = work(self, *arguments)
        return Derived(value, numbers := array("I", self._read), self._digest(numbers))

    def _digest(self, numbers: Sequence[int]) -> bytes:
        return b""


class RememberedPages(Pages):
    """`chunks` are the hashes of the source's chunks. What is of use later is added to `now`."""

    def __init__(
        self, source: BinaryIO, chunks: Sequence[str], last: Recollection, now: Recollection
    ) -> None:
        super().__init__(source)
        self._last, self._now = last, now
        self._hashes = array("Q", [0])  # pages count from 1
        for number, chunk in enumerate(chunks):
            if (key := (chunk, self.size)) not in now.page_hashes:
                now.page_hashes[key] = last.page_hashes.get(key) or self._hash_pages(number)
            self._hashes.frombytes(now.page_hashes[key])

    def derive(self, work: Callable[..., Value], *arguments: Hashable) -> Derived[Value]:
        found = self._last.derived.get(key := (work, self.usable, *arguments))
        if found is None or found.digest != self._digest(found.pages):
            found = super().derive(work, *arguments)
        self._now.derived[key] = found
        return found

    def _digest(self, numbers: Sequence[int]) -> bytes:
        try:
            return blake3(array("Q", map(self._hashes.__getitem__, numbers)).tobytes()).digest()
        except IndexError:  # the database has shrunk
            return b""

    def _hash_pages(self, chunk_number: int) -> bytes:
        self._source.seek(chunk_number * CHUNK_SIZE)
        chunk = self._source.read(CHUNK_SIZE)
        pages = (chunk[at : at + self.size] for at in range(0, len(chunk), self.size))
        return b"".join(blake3(page).digest(_PAGE_HASH_SIZE) for page in pages)
