"""How the rules read a history from a table, so that a checkpoint parses only its new rows.

A fold passes a table's rows, in the order of their rowids, to a state. The state after some rows is
remembered under the hash of the pages that hold them, so it is not found again once one of those
rows was edited, deleted or damaged.
"""

import sqlite3
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

from blake3 import blake3

from manifests.model.manifest import CHUNK_SIZE
from manifests.sqlite.health import quoted
from manifests.sqlite.image import DatabaseImage
from manifests.sqlite.structure.btree import MALFORMED, stretches
from manifests.sqlite.structure.pages import Pages, Recollection, RememberedPages

# An agent rewrites its latest rows, so states are also kept from further back: at the last two
# multiples of each of these numbers of stretches.
_STRIDES = (1, 16)
_MOST_BYTES = 32 * 2**20  # of pickled states, for one run
_MOST_RUNS = 2


class RowReader(Protocol):
    """A state that can be pickled. `add` must depend on nothing but that state and the row."""

    @property
    def add(self) -> Callable[..., None]: ...


State = TypeVar("State", bound=RowReader)


class Folds:
    """Those of one database. This class reads every row afresh."""

    remembers = False

    def fold(self, database: sqlite3.Connection, table: str, columns: str, state: State) -> State:
        """Use only the result, which may be `state` itself or another object."""
        return _add_rows(database, table, columns, state, "1")


class _Memory(NamedTuple):
    databases: dict[Path, Recollection]
    states: dict[bytes, bytes]  # pickled, by the hash of all that led to them


# By the run's directory. Its checkpoints share a process, and any other process reads everything.
_memories: dict[Path, _Memory] = {}


class Recall:
    """What one attempt at a checkpoint in mid-run takes from the one before, and passes on."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._last, self._next = _memories.get(directory, _Memory({}, {})), _Memory({}, {})
        self._room = _MOST_BYTES
        self.chunks: dict[DatabaseImage, Sequence[str]] = {}  # the hashes that the capture made

    def pages(self, image: DatabaseImage, source: BinaryIO) -> Pages:
        """`source` is a fresh stream of `image`."""
        if not self.chunks.get(image):
            blocks = iter(lambda: source.read(CHUNK_SIZE), b"")
            self.chunks[image] = [blake3(block).hexdigest() for block in blocks]
        last = self._last.databases.get(image.original.file, Recollection({}, {}))
        now = self._next.databases.setdefault(image.original.file, Recollection({}, {}))
        return RememberedPages(source, self.chunks[image], last, now)

    def state(self, digest: bytes) -> bytes | None:
        return self._last.states.get(digest)

    def keep(self, digest: bytes, state: bytes) -> None:
        if len(state) <= self._room:
            self._next.states[digest] = state
            self._room -= len(state)

    def save(self) -> None:
        """Only once it is certain that no database changed while it was read."""
        _memories.pop(self._directory, None)
        _memories[self._directory] = self._next
        for oldest in list(_memories)[:-_MOST_RUNS]:
            _memories.pop(oldest, None)


class RememberedFolds(Folds):
    remembers = True

    def __init__(self, recall: Recall, image: DatabaseImage) -> None:
        self._recall, self._image = recall, image.with_logins()

    def fold(self, database: sqlite3.Connection, table: str, columns: str, state: State) -> State:
        import pickle  # only `run` needs it

        bookmarks = self._bookmarks(database, table, columns.encode() + pickle.dumps(state))
        saved = {rowid: self._recall.state(digest) for rowid, digest in bookmarks.items()}
        unread = "1"
        if known := [(rowid, pickled) for rowid, pickled in saved.items() if pickled]:
            unread, state = f"rowid > {known[-1][0]}", pickle.loads(known[-1][1])
        for rowid in saved:
            if not known or rowid > known[-1][0]:
                _add_rows(database, table, columns, state, f"{unread} AND rowid <= {rowid}")
                unread, saved[rowid] = f"rowid > {rowid}", pickle.dumps(state)
        for rowid, pickled in reversed(saved.items()):  # the latest is of most use
            if pickled:
                self._recall.keep(bookmarks[rowid], pickled)
        return _add_rows(database, table, columns, state, unread)

    def _bookmarks(self, database: sqlite3.Connection, table: str, seed: bytes) -> dict[int, bytes]:
        """For a few rowids, the hash of the rows up to each. None in an empty or unusual table."""
        query = "SELECT rootpage, sql FROM sqlite_master WHERE name = ? AND rootpage > 0"
        # A column of that name would hide the real rowid.
        for root, schema in database.execute(f"{query} AND sql NOT LIKE '%rowid%'", [table]):
            with suppress(*MALFORMED), self._image.open() as source:
                *full, _last = stretches(self._recall.pages(self._image, source), root)
                ends = {(len(full) // step - back) * step for step in _STRIDES for back in (0, 1)}
                hasher, bookmarks = blake3(seed + schema.encode()), {}
                for number, stretch in enumerate(full, 1):
                    hasher.update(stretch.digest)
                    if number in ends:
                        bookmarks[stretch.up_to] = hasher.digest()
                return bookmarks
        return {}


def _add_rows(
    database: sqlite3.Connection, table: str, columns: str, state: State, condition: str
) -> State:
    query = f"SELECT {columns} FROM {quoted(table)} WHERE {condition} ORDER BY rowid"
    for row in database.execute(query):
        state.add(*row)
    return state
