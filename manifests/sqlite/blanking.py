"""Read a database with some tables emptied, and with zeros in every byte that holds no row.

DELETE is not enough: old rows survive in free pages, and in the unused parts of any page that was
reused. VACUUM would remove them, but it moves pages, so each push would upload the whole file.
Here every page that is kept stays where it is, and the result depends on those pages alone.
The offsets are from https://sqlite.org/fileformat2.html.
"""

import re
import sqlite3
import struct
from array import array
from bisect import bisect_left
from collections.abc import Collection
from typing import BinaryIO, NamedTuple

from manifests.sqlite.header import SCHEMA_COOKIE_OFFSET, DatabaseHeader
from manifests.sqlite.health import column_names, table_names
from manifests.sqlite.locks import LOCK_PAGE_OFFSET
from manifests.sqlite.structure.btree import LEAF_FLAG, PAGES_TOGETHER, overflow_pages, read_node
from manifests.sqlite.structure.pages import Pages
from manifests.system.files import BLOCK_SIZE

_LENGTH_BITS = 17  # a span lies within one page, of at most 64 KiB
_POINTER_TO_FREE_PAGE = b"\2\0\0\0\0"
_CREDENTIAL = (
    r"(?:\w+_)?(?:(?:access|refresh|auth|id|api|bearer)_?token|(?:api|private)_?key|secret|password)"
    "|token"
)
_ABOUT_LOGINS = r"token(?!s?_usage)|credential|secret|auth|login|account|key|provider|integration"


def credential_columns(database: sqlite3.Connection) -> dict[str, str]:
    """For each table with a column that is named like a credential, the first such column."""
    return {
        table: column
        for table in table_names(database)
        for column in sorted(column_names(database, table), reverse=True)
        if re.fullmatch(_CREDENTIAL, column, re.IGNORECASE)
    }


def with_credential_tables(tables: Collection[str], database: sqlite3.Connection) -> list[str]:
    """`tables`, and those that a newer agent added and that plainly hold only logins."""
    more = (
        table.lower()
        for table in credential_columns(database)
        if re.search(_ABOUT_LOGINS, table, re.IGNORECASE)
        and "session_id" not in column_names(database, table)
    )
    return list(dict.fromkeys([*tables, *more]))


class Blanks(NamedTuple):
    """What differs from the original: little enough to keep in memory, so no copy is needed."""

    size: int
    page_size: int
    zeroed: "array[int]"  # sorted spans, each an offset shifted left by _LENGTH_BITS, and a length
    rewritten: dict[int, bytes]  # the new start of a page, by its offset

    def read(self, source: BinaryIO, length: int, offset: int) -> bytes:
        end = min(offset + length, self.size)
        if end <= offset:
            return b""
        start = source.seek(offset - offset % self.page_size)
        data = bytearray(source.read(end + -end % self.page_size - start))
        stop = start + len(data)
        first, last = (bisect_left(self.zeroed, at << _LENGTH_BITS) for at in (start, stop))
        for span in self.zeroed[first:last]:
            at, count = divmod(span, 1 << _LENGTH_BITS)
            data[at - start : at - start + count] = bytes(count)
        for at in self.rewritten.keys() & range(start, stop, self.page_size):
            data[at - start : at - start + len(self.rewritten[at])] = self.rewritten[at]
        return bytes(memoryview(data)[offset - start : end - start])

    def write(self, source: BinaryIO, target: BinaryIO) -> None:
        target.writelines(
            self.read(source, BLOCK_SIZE, at) for at in range(0, self.size, BLOCK_SIZE)
        )


def find_blanks(tables: Collection[str], database: sqlite3.Connection, pages: Pages) -> Blanks:
    """`database` and `pages` are the same sound database. Raises ValueError if it is not sound."""
    walk = _Walk(pages)
    query = "SELECT rootpage, lower(tbl_name) FROM sqlite_master WHERE rootpage > 0"
    try:
        for root, table in [(1, ""), *database.execute(query)]:
            if table in tables:
                walk.add_emptied(root)
            else:
                walk.add_tree(root)
    except (IndexError, struct.error) as error:
        raise ValueError("a page is malformed") from error
    return walk.finish()


class _Walk:
    def __init__(self, pages: Pages) -> None:
        self._pages, self._size, self._usable = pages, pages.size, pages.usable
        self._head, self._header = bytearray(pages.head), DatabaseHeader.parse(pages.head)
        self._kept: set[int] = set()
        self._zeroed = array("Q")
        self._rewritten: dict[int, bytes] = {}

    def add_emptied(self, root: int) -> None:
        empty = bytearray(self._size)
        kind = self._take(root)[0] | LEAF_FLAG
        struct.pack_into(">BHHH", empty, 0, kind, 0, 0, self._usable & 0xFFFF)
        self._write(root, empty)

    def add_tree(self, root: int) -> None:
        pending = [array("I", [root])]
        while pending:
            found = self._pages.derive(_survey, pending.pop().tobytes())
            self._keep(found.pages)
            children, unused = found.value
            self._zeroed += unused
            starts = range(0, len(children), PAGES_TOGETHER)
            pending += (children[at : at + PAGES_TOGETHER] for at in starts)

    def finish(self) -> Blanks:
        """Make every other page free, and drop those at the end, which a login may have added."""
        last, lock_page = max(self._kept), LOCK_PAGE_OFFSET // self._size + 1
        if self._header.shrinks:
            self._add_pointer_maps(last, lock_page)
        free = [n for n in range(1, last) if n not in self._kept and n != lock_page]
        for number in (*free, *[lock_page] * (lock_page < last)):
            self._zeroed.append((number - 1) * self._size << _LENGTH_BITS | self._size)
        per_trunk = self._usable // 4 - 7
        for at in range(0, len(free), per_trunk):
            trunk, *leaves = free[at : at + per_trunk]
            following = free[at + per_trunk] if at + per_trunk < len(free) else 0
            self._write(trunk, struct.pack(f">{len(leaves) + 2}I", following, len(leaves), *leaves))
        head = self._head
        struct.pack_into(">III", head, 28, last, free[0] if free else 0, len(free))
        head[92:96] = head[24:28]  # marks the page count as valid
        if last < self._header.pages:
            # As after VACUUM, a new cookie tells rollback detection why there are fewer pages.
            cookie = (self._header.schema_cookie + 1) % 2**32
            struct.pack_into(">I", head, SCHEMA_COOKIE_OFFSET, cookie)
        self._write(1, head)
        return Blanks(
            last * self._size, self._size, array("Q", sorted(self._zeroed)), self._rewritten
        )

    def _add_pointer_maps(self, last: int, lock_page: int) -> None:
        """With auto-vacuum, pages at fixed places record the kind of each page that follows."""
        step = self._usable // 5 + 1
        for first in range(2, last, step):
            old, new = self._take(number := first + (first == lock_page)), bytearray(self._size)
            for index, page in enumerate(range(number + 1, min(first + step, last + 1))):
                entry = slice(5 * index, 5 * index + 5)
                new[entry] = old[entry] if page in self._kept else _POINTER_TO_FREE_PAGE
            self._write(number, new)

    def _take(self, number: int) -> bytes:
        self._keep([number])
        return self._pages.read(number)

    def _keep(self, numbers: Collection[int]) -> None:
        expected = len(self._kept) + len(numbers)
        self._kept.update(numbers)
        if len(self._kept) < expected:
            raise ValueError("a page is used twice")

    def _write(self, number: int, data: bytes | bytearray) -> None:
        self._rewritten[(number - 1) * self._size] = bytes(data)


def _survey(pages: Pages, numbers: bytes) -> tuple["array[int]", "array[int]"]:
    """The children of some pages of a b-tree, and their unused spans that are not yet zero."""
    children, unused = array("I"), array("Q")

    def note(number: int, page: bytes, start: int, end: int) -> None:
        if (span := page[start:end]) != bytes(len(span)):
            unused.append(((number - 1) * pages.size + start) << _LENGTH_BITS | len(span))

    for number in array("I", numbers):
        node = read_node(pages, number)
        children.extend(node.children)
        for further in overflow_pages(pages, node):
            note(*further, pages.usable)
        note(number, node.page, *node.gap)
        freeblock = node.freeblock
        while freeblock:
            following, length = struct.unpack_from(">HH", node.page, freeblock)
            note(number, node.page, freeblock + 4, freeblock + length)
            freeblock = following if following > freeblock else 0
    return children, unused
