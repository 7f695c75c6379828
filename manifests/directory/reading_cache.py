"""What the rules learnt from each transcript, by its hash. Losing it costs only time.

`local/readings` is a log: each record holds the readings that one capture added. A long
transcript also has a bookmark, which is its reader's state after some earlier line.
"""

import io
import os
import pickle
import sys
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3

import manifests
from manifests.contract.readings import LineReader, Reading, Readings
from manifests.contract.view import OtherStartError, RunView
from manifests.directory.state import State
from manifests.system import disk

_LOG, _BOOKMARK = "readings", "bookmark-"
_BOOKMARKED_FROM = 2**20  # a shorter transcript is parsed in a few milliseconds
_LARGEST_SAVED_WHILE_GROWING = 2**16
_MOST_RECORDS = 256
_SEAL_SIZE, _LENGTH_SIZE = 32, 8

_Key = tuple[str, str]  # what reads the file, and its path
_Known = dict[_Key, tuple[str, Any]]  # the file's hash, and its reading if that was saved


class _Log(NamedTuple):
    known: _Known
    is_appendable: bool  # it is whole, and not yet due to be compacted


class ReadingCache(Readings):
    """For a capture that hashes. Only the holder of the state's write lock may set `writing`."""

    remembers = True

    def __init__(self, state: State, *, writing: bool) -> None:
        self._state, self._is_writing = state, writing
        self._used: dict[_Key, tuple[str, Any]] = {}
        self._unsaved: _Known = {}
        self._bookmarks: set[str] = set()  # of the long transcripts that are still here

    def of_file(self, view: RunView, path: str, read: Callable[[RunView, str], Reading]) -> Reading:
        key, digest = _key(view, path, read), view.entries[path].blake3
        reading: Reading | None = self._recall(key, digest)
        if reading is None:
            reading = read(view, path)
            self._used[key] = self._unsaved[key] = digest, reading
        return reading

    def of_lines(self, view: RunView, path: str, kind: type[LineReader[Reading]]) -> Reading:
        key, entry = _key(view, path, kind), view.entries[path]
        if is_long := entry.size >= _BOOKMARKED_FROM:
            self._bookmarks.add(_bookmark_name(key))
        reading: Reading | None = self._recall(key, entry.blake3)
        if reading is not None:
            return reading
        if is_long:
            reading = self._read_on(view, path, kind, _bookmark_name(key))
        else:
            reading = super().of_lines(view, path, kind)
        self._used[key] = self._unsaved[key] = entry.blake3, reading
        has_changed = self._log.known.get(key, self._used[key])[0] != entry.blake3
        if is_long and has_changed and len(pickle.dumps(reading)) > _LARGEST_SAVED_WHILE_GROWING:
            self._unsaved[key] = entry.blake3, None  # saved by the next capture that finds it so
        return reading

    def save(self) -> None:
        if not (self._is_writing and self._used):
            return
        with suppress(OSError):
            file, log = self._state.local_file(_LOG), self._log
            if not log.is_appendable or len(log.known) > 2 * len(self._used):
                disk.replace_file(file, self._record(self._used | self._unsaved), durable=False)
            elif self._unsaved:
                with open(disk.open_private(file, os.O_WRONLY | os.O_APPEND), "wb") as end:
                    end.writelines(self._record(self._unsaved))
            for name in set(os.listdir(file.parent)) - self._bookmarks:
                if name.startswith(_BOOKMARK):
                    os.unlink(file.parent / name)
        self._unsaved.clear()

    def _recall(self, key: _Key, digest: str) -> Any:
        found = self._used.get(key) or self._log.known.get(key)
        if found is None or found[0] != digest or not digest or found[1] is None:
            return None
        self._used[key] = found
        return found[1]

    def _read_on(
        self, view: RunView, path: str, kind: type[LineReader[Reading]], bookmark: str
    ) -> Reading:
        """Continue from the bookmark, if the file still begins with the bytes before it."""
        saved, entry = self._state.read_local(bookmark), view.entries[path]
        afresh = bookmark, 0, "", kind(path)
        found = next((each for each, _ in self._records(saved) if each[0] == bookmark), afresh)
        _, start, digest, reader = found
        try:
            ends_with_line = _feed(reader, view.lines(path, after=(start, digest)))
        except OtherStartError:
            _, start, _, reader = afresh
            ends_with_line = _feed(reader, view.lines(path))
        # Moving it only after that much growth keeps its writes below the agent's own.
        is_due = start == 0 or entry.size - start >= len(saved)
        if self._is_writing and ends_with_line and is_due:
            parts = self._record((bookmark, entry.size, entry.blake3, reader))
            with suppress(OSError):
                disk.replace_file(self._state.local_file(bookmark), parts, durable=False)
        reading: Reading = reader.finish()
        return reading

    @cached_property
    def _log(self) -> _Log:
        data, known, ends = self._state.read_local(_LOG), _Known(), list[int]()
        for added, end in self._records(data):
            known |= added
            ends.append(end)
        is_whole = bool(ends) and ends[-1] == len(data)
        return _Log(
            known, is_whole and len(ends) < _MOST_RECORDS and len(data) < 2 * ends[0] + 2**16
        )

    @cached_property
    def _secret(self) -> bytes:
        """Other rules have another, and so has any copy of this `.runsync/`."""
        return blake3(_rules_version() + os.fsencode(self._state.identity())).digest()

    def _record(self, value: object) -> list[bytes]:
        body = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        return [blake3(body, key=self._secret).digest(), len(body).to_bytes(_LENGTH_SIZE), body]

    def _records(self, data: bytes) -> Iterator[tuple[Any, int]]:
        """Each value and where it ends, up to the first whose seal is wrong."""
        end = 0
        while end < len(data):
            seal, start = data[end : end + _SEAL_SIZE], end + _SEAL_SIZE + _LENGTH_SIZE
            end = start + int.from_bytes(data[start - _LENGTH_SIZE : start])
            if blake3(body := data[start:end], key=self._secret).digest() != seal:
                return
            try:
                value = _Values(io.BytesIO(body)).load()
            except pickle.UnpicklingError:
                return
            yield value, end


class _Values(pickle.Unpickler):
    """Builds only inert values, so that even a file with the right seal cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == array.__module__ and name in ("array", "_array_reconstructor"):
            return super().find_class(module, name)
        if module.startswith("manifests.agents.") and name.isidentifier():
            found = super().find_class(module, name)
            is_value = isinstance(found, type) and (is_dataclass(found) or issubclass(found, tuple))
            if is_value and found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is not part of a reading")


def _feed(reader: LineReader[object], lines: Iterator[bytes]) -> bool:
    """Returns whether there were lines, and the last was whole."""
    line = b""
    for line in lines:
        reader.add(line)
    return line.endswith(b"\n")


def _key(view: RunView, path: str, read: Callable[..., object]) -> _Key:
    """With the directory, because each nested run has paths of its own."""
    return sys.intern(f"{read.__module__} {read.__qualname__} {view.directory}"), path


def _bookmark_name(key: _Key) -> str:
    return _BOOKMARK + blake3(os.fsencode("\0".join(key))).hexdigest(16)


@cache
def _rules_version() -> bytes:
    """The hash of the code itself, because a version number can stay while the rules change."""
    hasher, top = blake3(sys.version.encode()), Path(manifests.__file__).parent
    for package in ("agents", "base", "contract", "directory"):
        for folder, folders, names in os.walk(top / package):
            folders[:] = sorted(name for name in folders if name != "__pycache__")
            for name in sorted(names):
                with open(f"{folder}/{name}", "rb", buffering=0) as source:
                    hasher.update(source.read())
    return hasher.digest()
