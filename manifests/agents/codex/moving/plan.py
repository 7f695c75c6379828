"""Add a session to a home: compare the two copies file by file, and write only what is new.

An import changes no length before the end of a rollout, because bases and the history database
go by byte offsets. It replaces ids with others of the same length, and appends one entry.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, count, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3

from manifests.agents.codex.moving.survey import File, Survey
from manifests.agents.codex.rollout import SETTINGS_EVENT, SHELF, Name, base_of, parents_in
from manifests.agents.kit.detection import UUID
from manifests.agents.kit.json_values import as_dict, as_text
from manifests.agents.kit.transcripts import parse_entry
from manifests.base.errors import NotResumableError
from manifests.contract.transfer import MergeOutcome

_ID = re.compile(UUID.encode())
_BASE = re.compile(rb'"history_base":\s*\{[^{}]*\}')
# In lower case only, since Codex would take an id in capitals for that of another thread.
_PLAIN_NAME = re.compile(
    r"rollout-(?P<time>(\d{4})-(\d\d)-(\d\d)T\d\d-\d\d-\d\d)-[-_0-9a-f]+\.jsonl", re.ASCII
)


class Renaming(NamedTuple):
    ids: Mapping[str, str]

    def id(self, old: str) -> str:
        return self.ids.get(old, old)

    def name(self, old: Name) -> Name:
        return Name(*map(self.id, old))

    def data(self, data: bytes) -> bytes:
        return _ID.sub(lambda old: self.id(old[0].decode()).encode(), data) if self.ids else data

    def value(self, value: Any) -> Any:
        return self.data(value.encode()).decode() if type(value) is str else value


class Overlap(NamedTuple):
    """How two copies of a rollout compare."""

    shared: int  # bytes
    has_more_here: bool
    has_more_there: bool
    went_on_here: bool  # with anything but settings, which an import or a resume may append
    went_on_there: bool


@dataclass
class Piece:
    """A rollout that arrives."""

    source: File
    renaming: Renaming
    here: File | None = None
    overlap: Overlap | None = None
    base_key: str = ""  # the key that its base has here, if that differs

    @property
    def name(self) -> Name:
        return self.renaming.name(self.source.name)

    @property
    def is_written(self) -> bool:
        if self.overlap is None:
            return True
        return self.overlap.has_more_there and not self.overlap.went_on_here

    def lines(self) -> Iterator[bytes]:
        """As it will be here. A header that is here stays, as it has the base's key here."""
        if self.here and not self.is_written:
            return self.here.lines()
        lines = map(self.renaming.data, self.source.lines())
        header = next(lines, b"")
        if self.here:
            header = next(self.here.lines(), header)
        elif self.base_key:
            header = _BASE.sub(lambda base: _ID.sub(self.base_key.encode(), base[0]), header)
        return chain([header], lines)

    def path_in(self, home: Path, *, on_shelf: bool) -> Path:
        found = _PLAIN_NAME.fullmatch(os.path.basename(self.source.path))
        assert found, "`_admit` has checked the name"
        folder = SHELF if on_shelf else "/".join(("sessions", *found.groups()[1:]))
        return home / folder / f"rollout-{found['time']}-{'_'.join(filter(None, self.name))}.jsonl"


class Plan(NamedTuple):
    outcome: MergeOutcome
    session: str
    renaming: Renaming
    own: list[Piece]
    bases: list[Piece]  # those to add


def plan_merge(there: Survey, session: str, here: Survey) -> Plan:
    """Try the session's own ids, and then those of its forks."""
    files = _admit(there, session, here)
    ids = {each for file in files for each in file.name if each}
    renaming, forks = Renaming({}), count(1)
    while True:
        own = [Piece(file, renaming) for file in files]
        if outcome := _compare(own, renaming.id(session), here):
            break
        renaming = Renaming(_shifted(ids, f"{session} {next(forks)}".encode()))
    if outcome == "added" and renaming.ids:
        outcome = "forked"
    bases = [] if outcome in ("older", "unchanged") else _place_bases(own, there, here)
    family = {piece.name.thread for piece in own}
    for piece in (*own, *bases):
        _confirm(piece, family)
    return Plan(outcome, renaming.id(session), renaming, own, bases)


def _admit(there: Survey, session: str, here: Survey) -> list[File]:
    """The session's own files. Refuse any that would make Codex read or join another session."""
    family, parts = there.family(session), there.parts(session)
    for file in parts:
        header, base = file.header(), file.base()
        if not _PLAIN_NAME.fullmatch(os.path.basename(file.path)):
            raise _refusal(file, "has a name that Codex would not give it")
        if there.by_key[file.name.key] != file or (
            file.name.segment and file.name.segment in there.threads
        ):
            raise _refusal(file, "has the id of another rollout")
        is_loose = header.get("history_base") is not None and not (
            base and base.key in there.by_key
        )
        if is_loose and (base is None or _is_taken(base.key, here)):
            raise _refusal(file, "continues a rollout that the export does not hold")
    if session in there.parents or there.head(session) is None:
        raise NotResumableError(f"Not imported: the files do not hold the session {session}")
    return there.files_of(family)


def _confirm(piece: Piece, family: set[str]) -> None:
    """Check the header as it will be written, since JSON can spell an id so that it is missed."""
    if piece.here or not piece.source.header():
        return
    header = as_dict(as_dict(parse_entry(next(piece.lines()))).get("payload"))
    base, sent = base_of(header), piece.source.base()
    if header.get("id") != piece.name.thread:
        raise _refusal(piece.source, "has another session's header")
    if piece.name.thread in family and not family >= set(parents_in(header)):
        raise _refusal(piece.source, "is a sub-agent of another session")
    if sent and (base and base.key) != (piece.base_key or piece.renaming.id(sent.key)):
        raise _refusal(piece.source, "names its base in a way that runsync does not know")


def _refusal(file: File, problem: str) -> NotResumableError:
    message = f"Not imported: {os.path.basename(file.path)} {problem}"
    return NotResumableError(message, "Nothing was written. Export the session again.")


def _is_taken(name: str, here: Survey) -> bool:
    plain = name.lower()
    is_odd = re.fullmatch(UUID, name) is None  # Codex also reads other spellings of a UUID
    return is_odd or plain in here.by_key or plain in here.threads or plain in here.rows


def _shifted(ids: Iterable[str], seed: bytes) -> dict[str, str]:
    """New ids that always follow from the seed, and that keep the order of segments."""
    shift = int.from_bytes(blake3(seed).digest(6)) | 1
    return {old: f"{old[:24]}{(int(old[24:], 16) + shift) % 2**48:012x}" for old in ids}


def _compare(own: list[Piece], session: str, here: Survey) -> MergeOutcome | None:
    """None if both sides went on, or if another session here has one of the ids."""
    family = here.family(session)
    files = {file.name: file for file in here.files_of(family)}
    known = {*family, *(name.key for name in files)}
    ids = {each for piece in own for each in piece.name if each}
    if session in here.parents or any(_is_taken(each, here) for each in ids - known):
        return None
    went_on_there = False
    for piece in own:
        if (file := files.pop(piece.name, None)) is None:
            if piece.name.key in here.by_key:
                return None
            went_on_there = True
            continue
        overlap = _overlap(file, piece)
        if overlap.has_more_here and overlap.has_more_there and not overlap.went_on_here:
            overlap = overlap._replace(went_on_here=_is_continued(file, overlap.shared, here))
        piece.here, piece.overlap = file, overlap
        went_on_there |= overlap.went_on_there
    went_on_here = bool(files) or any(p.overlap.went_on_here for p in own if p.overlap)
    if went_on_here and went_on_there:
        return None
    if here.is_mere_base(session) or here.head(session) is None:
        # What is here is a base, or was left by a kill. Another segment would hide this copy.
        return None if any(name.thread == session for name in files) else "added"
    if went_on_here:
        return "older"
    return "extended" if went_on_there else "unchanged"


def _overlap(here: File, piece: Piece, end: int | None = None) -> Overlap:
    ours, theirs = here.lines_before(end), map(piece.renaming.data, piece.source.lines_before(end))
    shared = 0
    for mine, other in zip_longest(ours, theirs, fillvalue=b""):
        if mine != other and (shared or not _is_same_header(mine, other)):
            return Overlap(
                shared,
                bool(mine),
                bool(other),
                any(map(_is_work, chain([mine], ours))),
                any(map(_is_work, chain([other], theirs))),
            )
        shared += len(mine)
    return Overlap(shared, False, False, False, False)


def _is_same_header(*lines: bytes) -> bool:
    """Each machine may keep the base under an id of its own."""

    def without_base(line: bytes) -> bytes:
        base = as_dict(as_dict((parse_entry(line) or {}).get("payload")).get("history_base"))
        return _ID.sub(b"-" * 36, line) if as_text(base.get("thread_id")) else line

    return len(set(map(without_base, lines))) == 1


def _is_work(line: bytes) -> bool:
    entry = parse_entry(line) or {}
    return bool(line.strip()) and as_dict(entry.get("payload")).get("type") != SETTINGS_EVENT


def _is_continued(file: File, offset: int, here: Survey) -> bool:
    """Whether a fork here starts after `offset`, so that those bytes must stay."""
    bases = filter(None, map(File.base, here.by_key.values()))
    return any(base.key == file.name.key and base.offset > offset for base in bases)


def _place_bases(own: list[Piece], there: Survey, here: Survey) -> list[Piece]:
    """Use a base that is here if it has the same bytes, and otherwise add a copy. Never edit it."""
    own_keys = {piece.source.name.key for piece in own}
    keys: dict[str, str] = {}
    added: list[Piece] = []
    pending = [piece for piece in own if piece.here is None]
    for piece in pending:
        base = piece.source.base()
        if base is None or base.key in own_keys or base.key not in there.by_key:
            continue
        if base.key not in keys:
            placed = _place_base(there.by_key[base.key], base.offset, here)
            keys[base.key] = placed.name.key
            if placed.here is None:
                added.append(placed)
                pending.append(placed)
        piece.base_key = keys[base.key]
    return added[::-1]


def _place_base(file: File, used: int, here: Survey) -> Piece:
    size, digest = 0, blake3()
    for line in file.lines():
        size += len(line)
        digest.update(line)
    for number in count():
        seed = digest.digest() + bytes([number % 256])
        ids = _shifted(filter(None, file.name), seed) if number else {}
        piece = Piece(file, Renaming(ids))
        if not any(_is_taken(each, here) for each in piece.name if each):
            break
        found = here.by_key.get(piece.name.key)
        if (
            found
            and found.name == piece.name
            and used <= size == _overlap(found, piece, size).shared
        ):
            piece.here = found
            break
    return piece
