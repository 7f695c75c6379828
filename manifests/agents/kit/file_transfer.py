"""Move a session that consists of one transcript, and of folders that are named by its id."""

import filecmp
import json
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count, islice, takewhile
from operator import eq
from pathlib import Path
from typing import Any, Literal, NamedTuple

from manifests.agents.kit import session_files as files
from manifests.agents.kit.json_values import as_dict
from manifests.agents.kit.transcripts import parse_entry
from manifests.base.errors import ConflictError, NotFoundError, NotResumableError
from manifests.base.text import timestamp
from manifests.contract.transfer import Arrival, Home, Merged, MergeOutcome, SessionTransfer
from manifests.model.paths import REPLACED, STATE_FOLDER
from manifests.system.processes import Writer, writers_under

Entry = dict[str, Any]
# Only history can make two copies diverge. A label, such as a title, is worth an import by
# itself. Bookkeeping is what the agent writes when a session is merely opened.
Role = Literal["history", "label", "bookkeeping"]


class Copy(NamedTuple):
    """A session in one home. Its transcript need not exist yet."""

    home: Path
    transcript: Path
    id: str
    project: str


class Move(NamedTuple):
    source: Copy
    recorded: Copy  # the source, by the paths that its files record
    target: Copy


class _Line(NamedTuple):
    role: Role
    digest: bytes


@dataclass
class _Plan:
    outcome: MergeOutcome
    target: Copy
    writes: list[tuple[Path, Iterable[bytes]]] = field(default_factory=list)
    version: str = ""  # of the transcript that was here when the plan was made
    replaced: list[Path] = field(default_factory=list)  # files here that may hold edits


class FileTransfer(SessionTransfer):
    title: str
    moved_paths: re.Pattern[str] | None = None  # ends the part of a path that `moved` rewrites

    @abstractmethod
    def transcripts(
        self, home: Path, session: str = ""
    ) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
        """Each id with its transcript, then its sub-agents'. Given an id, others may be omitted."""

    @abstractmethod
    def own_folders(self, copy: Copy) -> list[Path]:
        """The folders that hold only this session's files."""

    @abstractmethod
    def project_of(self, home: Path, transcript: Path) -> str:
        """The project whose picker shows the transcript, or "" if that is unknown."""

    @abstractmethod
    def place_for(self, source: Copy, session: str, to: Arrival) -> Copy | None:
        """Where a session that is not here belongs. None if the id cannot be used there."""

    @abstractmethod
    def said_in(self, entry: Entry) -> Iterable[str]:
        """The entry's part of the conversation."""

    @abstractmethod
    def essence(self, entry: Entry) -> tuple[Role, object]:
        """The entry without what `moved` rewrites."""

    @abstractmethod
    def moved(self, entry: Entry, move: Move, *, is_sub_agent: bool) -> Entry:
        """The entry as the target needs it. It must name no session but the target."""

    @abstractmethod
    def processes_in(self, copy: Copy) -> Iterable[int]:
        """The agent's processes that may have the session open."""

    @abstractmethod
    def describe(self, outcome: MergeOutcome, source: Copy, target: Copy) -> Merged:
        """The resume command, and the permissions that it overrides."""

    def folder_pairs(self, move: Move) -> list[tuple[Path, Path]]:
        """Where each of the source's folders goes."""
        return list(zip(self.own_folders(move.source), self.own_folders(move.target), strict=True))

    def register(self, target: Copy) -> None:
        """Tell the agent of a project that may be new to it."""

    def last_lines(self, move: Move) -> Iterable[bytes]:
        """What an import appends to the transcript."""
        return ()

    def lines_of(self, transcript: Path) -> Iterator[bytes]:
        return files.whole_lines(transcript)

    def rank(self, transcript: Path) -> tuple[int, ...]:
        """Of several copies the longest counts, as it does in the agent's rules."""
        return (transcript.stat().st_size,)

    def versions(self, home: Home) -> dict[str, str]:
        tokens: dict[str, str] = {}
        times: dict[str, int] = {}
        for session, entries in self.transcripts(home.path):
            with suppress(FileNotFoundError):
                stats = [entry.stat(follow_symlinks=False) for entry in entries]
                times[session] = max(stats[0].st_mtime_ns, times.get(session, 0))
                tokens[session] = tokens.get(session, "") + "".join(map(_version, stats))
        return {key: tokens[key] for key in sorted(times, key=times.__getitem__, reverse=True)}

    def search(self, home: Home, text: str) -> set[str]:
        search = files.TextSearch(text, self.said_in)
        return {
            session
            for session, entries in self.transcripts(home.path)
            if any(e.is_file(follow_symlinks=False) and search.is_in_file(e.path) for e in entries)
        }

    def find(self, home: Path, session: str) -> Copy | None:
        copies = [found[0] for key, found in self.transcripts(home, session) if key == session]
        if not copies:
            return None
        transcript = max(sorted(map(Path, copies)), key=self.rank)
        return Copy(home, transcript, session, self.project_of(home, transcript))

    def locate(self, source: Copy, session: str, to: Arrival) -> Copy | None:
        return self.find(to.home, session) or self.place_for(source, session, to)

    def extract(self, home: Home, session: str, into: Path) -> None:
        self.copy_out(self._require(home.path, session), into)

    def copy_out(self, copy: Copy, into: Path) -> None:
        """The transcript goes first, so every file that it names exists by the time it is taken."""
        files.copy_out(copy.transcript, into / copy.transcript.relative_to(copy.home))
        for file in _files_in(*self.own_folders(copy)):
            target = into / file.relative_to(copy.home)
            if not file.is_symlink():
                with suppress(FileNotFoundError):
                    files.copy_out(file, target)
            elif file.suffix in ("", ".jsonl"):  # it may hide a sub-agent, so the rules must see it
                target.parent.mkdir(0o700, parents=True, exist_ok=True)
                target.symlink_to(file.readlink())

    def merge(self, incoming: Home, session: str, to: Arrival) -> Merged:
        source = self._require(incoming.path, session)
        transcript = incoming.origin / source.transcript.relative_to(incoming.path)
        recorded = source._replace(home=incoming.origin, transcript=transcript)
        with nullcontext() if to.dry_run else files.importing_into(to.home):
            plan, notes = self._choose(source, recorded, to)
            self._refuse_if_open(plan)
            aside = to.home / STATE_FOLDER / REPLACED / timestamp()
            kept = [(aside / f.relative_to(to.home), files.blocks_of(f)) for f in plan.replaced]
            if kept and not (ignore := to.home / STATE_FOLDER / ".gitignore").exists():
                kept.append((ignore, iter([b"*\n"])))
            if plan.writes and not to.dry_run:
                self.register(plan.target)
                files.add_files([*kept, *plan.writes], partial(self._refuse_if_open, plan))
                for file in _files_in(*self.own_folders(plan.target)):
                    os.utime(file, follow_symlinks=False)  # a cleanup may go by the mtime
        if plan.replaced:
            name = plan.replaced[0].name
            notes.append(f"the session's files that differ here, such as {name}, go to {aside}")
        merged = self.describe(plan.outcome, source, plan.target)
        stays_in = None if _is_in_project(plan.target, to) else plan.target.project
        return merged._replace(notes=(*notes, *merged.notes), stays_in=stays_in)

    def _require(self, home: Path, session: str) -> Copy:
        if (copy := self.find(home, session)) is None:
            message = f"there is no {self.title} transcript of the session {session} in {home}"
            raise NotFoundError(message, "List the sessions with `runsync sessions`.")
        return copy

    def _choose(self, source: Copy, recorded: Copy, to: Arrival) -> tuple[_Plan, list[str]]:
        """Try the session's own id, and then those of its forks."""
        notes: list[str] = []
        stranded: list[_Plan] = []  # copies whose project is missing, so they cannot be resumed
        has_diverged = False
        for number in count():
            session = files.fork_id(source.id, number) if number else source.id
            if (target := self.locate(source, session, to)) is None:
                notes.append(f"the id {session} cannot be used here")
            elif (plan := self._plan(Move(source, recorded, target))).outcome == "forked":
                has_diverged = True
            elif os.path.isdir(target.project) or _is_in_project(target, to):
                break
            else:
                stranded.append(plan)
        # Adding the older copy would have the user resume without the later turns.
        if plan.writes and (later := next((p for p in stranded if p.outcome == "older"), None)):
            return later, []
        if has_diverged and plan.outcome == "added":
            plan.outcome = "forked"
        notes += (f"the project of the copy {p.target.id} is missing here" for p in stranded)
        return plan, notes

    def _plan(self, move: Move) -> _Plan:
        source, _, target = move
        _refuse_links(target.transcript, target.transcript)
        version = _version(target.transcript.stat()) if target.transcript.exists() else ""
        edit = partial(self.moved, move=move, is_sub_agent=False)
        outcome, lines = self._joined(source.transcript, target.transcript, edit)
        if outcome == "extended" and target.transcript.suffix != ".jsonl":
            outcome = "forked"  # lines cannot be added to a JSON document
        if outcome in ("older", "forked"):
            return _Plan(outcome, target)
        writes: list[tuple[Path, Iterable[bytes]]] = []
        pairs, replaced = self.folder_pairs(move), []
        for file, theirs, ours in ((file, *pair) for pair in pairs for file in _files_in(pair[0])):
            place = ours / file.relative_to(theirs)
            _refuse_links(file, file)
            _refuse_links(place, ours)
            if file.suffix == ".jsonl":
                edit = partial(self.moved, move=move, is_sub_agent=True)
                part_outcome, part = self._joined(file, place, edit)
                if part_outcome == "forked":
                    return _Plan("forked", target)
                writes += [(place, part)] if part_outcome in ("added", "extended") else []
            elif not place.exists():
                writes.append((place, files.blocks_of(file)))
            elif outcome != "unchanged" and not filecmp.cmp(file, place, shallow=False):
                writes.append((place, files.blocks_of(file)))
                replaced.append(place)
        if outcome != "unchanged":
            writes.append((target.transcript, chain(lines, self.last_lines(move))))
        elif writes:
            outcome = "extended"
        return _Plan(outcome, target, writes, version, replaced)

    def _joined(
        self, incoming: Path, here: Path, edit: Callable[[Entry], Entry]
    ) -> tuple[MergeOutcome, Iterable[bytes]]:
        """The lines that are here stay as they are, so a title that was given here is kept."""
        lines = self.lines_of(incoming)
        if not here.exists():
            return "added", (_edited(line, edit) for line in lines)
        outcome, known = _compare(self._outline(here), self._outline(incoming))
        added = (_edited(line, edit) for line in islice(lines, known, None))
        return outcome, chain(self.lines_of(here), added)

    def _outline(self, transcript: Path) -> list[_Line]:
        outline = []
        for line in self.lines_of(transcript):
            role: Role = "bookkeeping" if line.isspace() else "history"
            essence: object = _inert(line).decode(errors="replace")
            if (entry := parse_entry(line)) is not None:
                role, essence = self.essence(entry)
            outline.append(_Line(role, files.digest_of(essence, self.moved_paths)))
        return outline

    def _refuse_if_open(self, plan: _Plan) -> None:
        if not (plan.version and plan.writes):
            return
        target, remedy = plan.target, f"Quit {self.title} there, then import it again."
        name = target.transcript.name
        writers = [w for w in writers_under(target.transcript.parent.resolve()) if w.path == name]
        writers += [Writer(pid, name) for pid in self.processes_in(target)]
        if writers:
            message = f"the session {target.id} may be open in {writers[0]}, in {target.project}"
            raise ConflictError(message, remedy)
        if _version(target.transcript.stat()) != plan.version:
            raise ConflictError(f"the session {target.id} changed during the import", remedy)


def _files_in(*folders: Path) -> Iterator[Path]:
    """Files and links, without the agent's locks."""
    for folder in folders:
        if folder.is_symlink():
            yield folder
            continue
        for entry in files.files_below(folder):
            if (entry.is_symlink() or entry.is_file()) and entry.name != ".lock":
                yield Path(entry)


def _compare(here: list[_Line], incoming: list[_Line]) -> tuple[MergeOutcome, int]:
    """The outcome, and how many of the incoming lines are here already."""
    ours, theirs = (
        [number for number, line in enumerate(lines) if line.role == "history"]
        for lines in (here, incoming)
    )
    outcome = files.relation((here[n] for n in ours), (incoming[n] for n in theirs))
    if outcome in ("older", "forked"):
        return outcome, 0
    start = theirs[len(ours) - 1] + 1 if ours else 0
    our_end, their_end = here[ours[-1] + 1 if ours else 0 :], incoming[start:]
    if any(line.role != "bookkeeping" for line in {*their_end} - {*our_end}):
        outcome = "extended"
    shared = takewhile(bool, map(eq, our_end, their_end))
    return outcome, start + sum(shared)


def _edited(line: bytes, edit: Callable[[Entry], Entry]) -> bytes:
    if parse_entry(line) is None:
        return _inert(line)
    entry = exact_entry(line)
    edited = edit(entry)
    return line if edited == entry and b"\r" not in line.rstrip() else as_line(edited)


def _inert(line: bytes) -> bytes:
    """Node.js also ends a line at a carriage return, so one could hide an entry from `moved`."""
    return line.replace(b"\r", b"\v")


def exact_entry(data: bytes) -> Entry:
    """Unlike `parse_entry`, this gives an entry that can be written out again."""
    try:
        as_line(entry := as_dict(json.loads(data.decode(errors="replace"))))
    except (ValueError, RecursionError):
        message = "the session has an entry that no agent writes, so it cannot be rewritten"
        raise NotResumableError(message, "Export it again from its own home.") from None
    return entry


def as_line(entry: Entry) -> bytes:
    text = json.dumps(entry, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace") + b"\n"


def with_text_replaced(entry: Entry, old: str, new: str) -> Entry:
    text = json.dumps(entry)
    replaced: Entry = json.loads(text.replace(json.dumps(old)[1:-1], json.dumps(new)[1:-1]))
    return replaced


def _is_in_project(copy: Copy, to: Arrival) -> bool:
    return bool(copy.project) and os.path.realpath(copy.project) == os.path.realpath(to.project)


def _version(stat: os.stat_result) -> str:
    return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns} "


def _refuse_links(file: Path, top: Path) -> None:
    """The folders above `top` hold other sessions too, and the user may have linked them."""
    for place in (file, *file.parents):
        if place.is_relative_to(top) and place.is_symlink():
            message = f"{place} is a link, and an import follows none among a session's files"
            raise ConflictError(message, "Put what it points to in its place, then try again.")
