"""The b-trees of tables and indexes, as https://sqlite.org/fileformat2.html describes them.

A malformed page raises one of `MALFORMED`.
"""

import struct
from array import array
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from manifests.sqlite.header import HEADER_SIZE
from manifests.sqlite.structure.pages import Pages

MALFORMED = (ValueError, IndexError, struct.error)
LEAF_FLAG = 8
PAGES_TOGETHER = 16  # neighbours that are remembered as one, which bounds the memory for that
_INDEX_INTERIOR, _TABLE_INTERIOR, _INDEX_LEAF, _TABLE_LEAF = 2, 5, 10, 13
_HIGHEST_ROWID = 2**63 - 1
_DEEPEST = 20  # SQLite's own limit


class Node(NamedTuple):
    page: bytes
    kind: int
    cells: tuple[int, ...]  # their offsets
    children: list[int]
    gap: tuple[int, int]  # the unused bytes between the cells' pointers and the cells
    freeblock: int


def read_node(pages: Pages, number: int) -> Node:
    page, start = pages.read(number), HEADER_SIZE if number == 1 else 0
    kind, freeblock, count, content = struct.unpack_from(">BHHH", page, start)
    if kind not in (_INDEX_INTERIOR, _TABLE_INTERIOR, _INDEX_LEAF, _TABLE_LEAF):
        raise ValueError(f"page {number} is not part of a table or an index")
    pointers = start + (8 if kind & LEAF_FLAG else 12)
    cells = struct.unpack_from(f">{count}H", page, pointers)
    children = [] if kind & LEAF_FLAG else [_number_at(page, at) for at in (*cells, start + 8)]
    return Node(page, kind, cells, children, (pointers + 2 * count, content or 65536), freeblock)


def overflow_pages(pages: Pages, node: Node) -> Iterator[tuple[int, bytes, int]]:
    """For the cells that do not fit: each further page's number, bytes, and unused bytes' start."""
    page, kind, usable = node.page, node.kind, pages.usable
    child = 4 if kind == _INDEX_INTERIOR else 0
    most = usable - 35 if kind == _TABLE_LEAF else (usable - 12) * 64 // 255 - 23
    least = (usable - 12) * 32 // 255 - 23
    cells = () if kind == _TABLE_INTERIOR else node.cells
    for cell in (cell for cell in cells if page[cell + child] > min(most, 0x7F)):
        payload, at = _varint(page, cell + child)
        if payload > pages.count * pages.size:
            raise ValueError("a row is larger than the database")
        if payload > most:
            at = _varint(page, at)[1] if kind == _TABLE_LEAF else at  # skips the rowid
            local = least + (payload - least) % (usable - 4)
            local = local if local <= most else least
            number = _number_at(page, at + local)
            for left in range(payload - local, 0, 4 - usable):
                yield number, (further := pages.read(number)), 4 + left
                number = _number_at(further, 0)


class Stretch(NamedTuple):
    """The rows of some neighbouring leaves."""

    up_to: int  # the highest rowid that belongs here
    digest: bytes  # of every page that has a byte of them


def stretches(pages: Pages, root: int) -> list[Stretch]:
    """A table's rows, in order. It is malformed unless a search finds just what a scan does."""
    numbers, keys = array("I", [root]), array("q", [_HIGHEST_ROWID])
    for _ in range(_DEEPEST):
        if read_node(pages, numbers[0]).kind != _TABLE_INTERIOR:
            break
        level, numbers, keys = zip(numbers, keys, strict=True), array("I"), array("q")
        for number, highest in level:
            children, dividers = pages.derive(_branches, number).value
            numbers += children
            keys += dividers + array("q", [highest])
            if len(numbers) > pages.count:
                raise ValueError("a page is used twice")
    keys.insert(0, -_HIGHEST_ROWID - 1)
    found = []
    for at in range(0, len(numbers), PAGES_TOGETHER):
        leaves, bounds = numbers[at : at + PAGES_TOGETHER], keys[at : at + PAGES_TOGETHER + 1]
        read = pages.derive(_read_leaves, leaves.tobytes(), bounds.tobytes())
        found.append(Stretch(bounds[-1], read.digest))
    return found


def _branches(pages: Pages, number: int) -> tuple["array[int]", "array[int]"]:
    if (node := read_node(pages, number)).kind != _TABLE_INTERIOR:
        raise ValueError(f"page {number} is out of place")
    return array("I", node.children), array("q", (_rowid(node.page, at + 4) for at in node.cells))


def _read_leaves(pages: Pages, leaves: bytes, bounds: bytes) -> None:
    for number, (above, most) in zip(array("I", leaves), pairwise(array("q", bounds)), strict=True):
        node = read_node(pages, number)
        rowids = [_rowid(node.page, _varint(node.page, cell)[1]) for cell in node.cells]
        is_ordered = all(one < other for one, other in pairwise([above, *rowids, most + 1]))
        if node.kind != _TABLE_LEAF or not rowids or not is_ordered:
            raise ValueError(f"page {number} is empty or out of place")
        for _ in overflow_pages(pages, node):
            pass


def _number_at(page: bytes, at: int) -> int:
    return int.from_bytes(page[at : at + 4])


def _rowid(page: bytes, at: int) -> int:
    value = _varint(page, at)[0]
    return value if value <= _HIGHEST_ROWID else value - 2**64


def _varint(page: bytes, at: int) -> tuple[int, int]:
    """The value, and the offset after it."""
    value = 0
    for offset in range(at, at + 8):
        value = value << 7 | page[offset] & 0x7F
        if page[offset] < 0x80:
            return value, offset + 1
    return value << 8 | page[at + 8], at + 9
