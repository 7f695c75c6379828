"""Copy, search, compare and add the files of single sessions, in a home that may be in use."""

import fcntl
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

from blake3 import blake3

from manifests.agents.kit.transcripts import is_half_written, parse_entry
from manifests.contract.view import MAX_DOCUMENT_SIZE, TooLargeError
from manifests.system.disk import TEMPORARY_SUFFIX, flush_path, make_folders, opened, write_new
from manifests.system.files import OPEN_FLAGS, read_fully
from manifests.system.text_search import may_hold

Relation = Literal["unchanged", "extended", "older", "forked"]

_BLOCK = 2**20
STAGED = f".import{TEMPORARY_SUFFIX}"
_NEVER_ESCAPED = re.compile(r"[ !#-%(-.0-;=?-\[\]-~]+")  # by any JSON writer that agents use
_SHORTEST_ANCHOR = 3
# The values of these keys are ids, kinds or encoded bytes, which nobody said.
_NOT_SAID = re.compile(r"type|role|id|.*(?:_id|Id)|.*[sS]ignature|data|media_type|mimeType")


def open_plain(file: Path | str) -> BinaryIO:
    return open(os.open(file, OPEN_FLAGS), "rb")


def first_bytes(file: str, size: int) -> bytes:
    """Empty if the file was deleted meanwhile."""
    with suppress(FileNotFoundError), opened(file, OPEN_FLAGS) as descriptor:
        return read_fully(descriptor, min(size, os.fstat(descriptor).st_size), 0)
    return b""


def blocks_of(file: Path) -> Iterator[bytes]:
    with open_plain(file) as source:
        yield from iter(lambda: source.read(_BLOCK), b"")


def whole_lines(file: Path) -> Iterator[bytes]:
    """The lines that the file has now, each with its newline. Half a last line is left out."""
    with open_plain(file) as source:
        left = os.fstat(source.fileno()).st_size
        while left > 0 and (line := source.readline(MAX_DOCUMENT_SIZE + 1)):
            if len(line) > MAX_DOCUMENT_SIZE:
                raise TooLargeError(f"a line of {file} is over {MAX_DOCUMENT_SIZE:,} bytes")
            left -= len(line)
            if not line.endswith(b"\n"):
                if parse_entry(line) is not None or not is_half_written(line):
                    yield line + b"\n"
                return
            yield line


def entries_of(file: Path) -> Iterator[dict[str, Any]]:
    return (entry for line in whole_lines(file) if (entry := parse_entry(line)) is not None)


def copy_out(source: Path, target: Path) -> None:
    """Copy a file with its mtime. A transcript may be growing, so only whole lines are taken."""
    mtime_ns = source.lstat().st_mtime_ns
    target.parent.mkdir(0o700, parents=True, exist_ok=True)
    parts = whole_lines(source) if source.suffix == ".jsonl" else blocks_of(source)
    write_new(target, parts, durable=False)
    os.utime(target, ns=(mtime_ns, mtime_ns))


def listed(folder: Path | str) -> list[os.DirEntry[str]]:
    """A folder's entries, or none if there is no such folder."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        return list(entries)
    return []


def files_below(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    """Everything but the folders themselves. No link below `folder` is followed."""
    pending = [folder]
    while pending:
        for entry in listed(pending.pop()):
            if entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)
            elif not entry.name.endswith(TEMPORARY_SUFFIX):
                yield entry


def strings_in(value: object) -> Iterator[str]:
    """The text in a message's content, without its keys and ids."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            pending += (item for key, item in value.items() if not _NOT_SAID.fullmatch(key))


class TextSearch:
    """Find text in any case. Only the lines whose bytes could hold it are parsed."""

    def __init__(self, text: str, said_in: Callable[[dict[str, Any]], Iterable[str]]) -> None:
        self._text, self._said_in = text.casefold(), said_in
        anchor = max(_NEVER_ESCAPED.findall(text), key=len, default="")
        self._anchor: bytes = anchor.lower().encode()
        self._pattern = None
        if len(anchor) < min(_SHORTEST_ANCHOR, len(text)):
            self._pattern = re.compile(b"".join(map(_spellings, text)))

    def is_in_entry(self, data: bytes) -> bool:
        entry = parse_entry(data) or {}
        return any(self._text in said.casefold() for said in self._said_in(entry))

    def is_in_lines(self, block: bytes) -> bool:
        if self._pattern is None and not may_hold(block, self._anchor):
            return False
        lowered, end = block.lower(), 0
        while end < len(block) and (hit := self._find(lowered, end)) >= 0:
            start, end = block.rfind(b"\n", 0, hit) + 1, block.find(b"\n", hit) + 1 or len(block)
            if self.is_in_entry(block[start:end]):
                return True
        return False

    def is_in_file(self, file: Path | str) -> bool:
        """A `.json` file is one entry. A file that was deleted meanwhile has nothing."""
        with suppress(FileNotFoundError), open_plain(file) as source:
            if os.fspath(file).endswith(".json"):
                return self.is_in_entry(source.read(MAX_DOCUMENT_SIZE))
            while block := source.read(_BLOCK):
                if self.is_in_lines(block + source.readline(MAX_DOCUMENT_SIZE)):
                    return True
        return False

    def _find(self, lowered: bytes, start: int) -> int:
        if self._pattern is None:
            return lowered.find(self._anchor, start)
        found = self._pattern.search(lowered, start)
        return found.start() if found else -1


def _spellings(character: str) -> bytes:
    """A pattern for one character in JSON whose ASCII letters were put in lower case."""
    cases = {character, character.lower(), character.upper(), f"a{character}".lower()[1:]}
    forms = {form for case in cases for form in (case, json.dumps(case)[1:-1])}
    forms |= {f"\\u{ord(character):04x}"}
    spelled = {re.escape(form.encode(errors="replace").lower()) for form in forms}
    return b"(?:%b)" % b"|".join(sorted(spelled))


def digest_of(value: object, moved_paths: re.Pattern[str] | None = None) -> bytes:
    """Identify an entry. A path is ignored up to the end of the part that `moved_paths` finds."""
    text = json.dumps(value, ensure_ascii=False)
    if moved_paths:
        *before, last = moved_paths.split(text)
        starts = (piece[: max(piece.rfind('"'), piece.rfind("\\n")) + 1] for piece in before)
        text = "/".join([*starts, last])
    return blake3(text.encode(errors="surrogatepass")).digest(16)


def relation(here: Iterable[object], incoming: Iterable[object]) -> Relation:
    """What `incoming` is to the history that is here. Each has one value, not None, per entry."""
    theirs = iter(incoming)
    for ours in here:
        if (other := next(theirs, None)) != ours:
            return "older" if other is None else "forked"
    return "unchanged" if next(theirs, None) is None else "extended"


def fork_id(session: str, number: int) -> str:
    """The id of a session's nth fork. It is always the same, so a repeated import finds it."""
    digest = blake3(f"{session} fork {number}".encode(errors="replace")).digest(16)
    return str(uuid.UUID(bytes=digest, version=4))


@contextmanager
def importing_into(home: Path) -> Iterator[None]:
    """Make the home if need be, and wait for other imports. The agent does not use this lock."""
    make_folders(home)
    with opened(home, os.O_DIRECTORY) as descriptor:
        with suppress(OSError):  # some network filesystems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def staged_name(name: str) -> str:
    """A name that no agent takes for a transcript, so none lists or deletes half a file."""
    return f".{blake3(os.fsencode(name)).hexdigest(8)}-{name.partition('.')[0][-20:]}{STAGED}"


def add_files(
    files: Sequence[tuple[Path, Iterable[bytes]]], check: Callable[[], None] = lambda: None
) -> None:
    """Write all the files aside, call `check`, and then rename them into place in order.

    Call it inside `importing_into`, with the file that makes the session visible last.
    """
    folders = dict.fromkeys(target.parent for target, _ in files)
    for folder in folders:
        make_folders(folder)
        for left_by_a_kill in (entry for entry in listed(folder) if entry.name.endswith(STAGED)):
            os.unlink(left_by_a_kill)
    staged = {target: target.with_name(staged_name(target.name)) for target, _ in files}
    try:
        for target, parts in files:
            write_new(staged[target], parts)
        check()
    except BaseException:
        for file in staged.values():
            file.unlink(missing_ok=True)
        raise
    for batch in (files[:-1], files[-1:]):
        for target, _ in batch:
            os.replace(staged[target], target)
        for folder in {target.parent for target, _ in batch}:
            flush_path(folder)
