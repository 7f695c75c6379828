"""Rules for agents whose home holds one transcript file per session."""

import os
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

from manifests.agents.kit.detection import matches
from manifests.agents.kit.provider import Provider
from manifests.agents.kit.sessions import links_to_sessions
from manifests.agents.kit.transcripts import Transcript, as_time
from manifests.base.findings import Fact, Finding, Session, finding
from manifests.base.text import as_fact, count
from manifests.contract.agent import Agent, Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Manifest
from manifests.model.paths import MAX_PATH_LENGTH
from manifests.system.machine import is_read_only

Rank = tuple[bool, float, int]  # whether a plain resume could pick it, its last time, its mtime


class FoundSessions(NamedTuple):
    """The sessions in a run, by id."""

    read: dict[str, list[Transcript]]
    ranked: dict[str, tuple[Rank, Session]]  # the sessions to list, with their sort keys


class ProviderHome(Agent):
    provider: Provider
    shares_directory = True

    def locate(self, view: RunView) -> dict[str, list[str]]:
        """Each session's transcripts. Copying a project's folder by hand leaves two."""
        found: dict[str, list[str]] = {}
        for path, entry in view.entries.items():
            is_transcript = entry.has_bytes and self.is_transcript(path)
            if is_transcript and (session := self.provider.id_in(view, path)):
                found.setdefault(session, []).append(path)
        return found

    def is_transcript(self, path: str) -> bool:
        return bool(self.provider.id_in_name(path))

    def is_append_only(self, path: str) -> bool:
        return path.endswith(".jsonl")

    def is_index(self, path: str) -> bool:
        return False

    def is_session_database(self, path: str) -> bool:
        return False

    def needs(self, path: str) -> bool:
        return path == f"{self.provider.store_name}/" or self.is_transcript(path)

    def can_hold_sessions(self, folder: str) -> bool:
        store, depth = self.provider.store_name, self.provider.depth
        return matches(rf"(?:archived_)?{store}(?:/[^/]+){{0,{depth}}}", folder)

    def inspect_origin(self, view: RunView) -> list[Finding]:
        return links_to_sessions(view, self, self.can_hold_sessions)

    def inspect(self, view: RunView) -> Inspection:
        inspection, ranked = Inspection(), dict[str, tuple[Rank, Session]]()
        read: dict[str, list[Transcript]] = {}
        for session, paths in self.locate(view).items():
            read[session] = [self.provider.read(view, p) for p in paths if p.endswith(".jsonl")]
            if not read[session]:
                continue
            longest = max(read[session], key=lambda transcript: transcript.entries)
            inspection.marks[session] = longest.entries
            if self.holds_conversation(longest):
                rank = self._rank(view, longest)
                ranked[session] = rank, self._session(view, session, longest, rank)
                for transcript in read[session]:
                    inspection.findings += self._check(session, transcript)
                inspection.findings += _copies_beside(session, longest, read[session])
        self.inspect_other_files(view, inspection, FoundSessions(read, ranked))
        newest_first = sorted(ranked.values(), key=lambda pair: (pair[0], pair[1].id), reverse=True)
        inspection.sessions = [session for _, session in newest_first]
        inspection.facts = self._facts(inspection.sessions, read)
        if not ranked:
            message = f"there is no {self.provider.title} session here"
            inspection.findings.append(finding("no-session", message))
        return inspection

    def holds_conversation(self, transcript: Transcript) -> bool:
        return True

    def inspect_other_files(
        self, view: RunView, inspection: Inspection, found: FoundSessions
    ) -> None:
        """Check the files other than transcripts, and add sessions that only those files name."""

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        located, earlier = cache(partial(self.locate, view)), before.header.sessions
        findings = []
        for session in earlier:
            reached = before.header.marks.get(session.id, 0)
            if (entries := now.marks.get(session.id, reached)) < reached:
                message = cut_short(reached, entries)
                path = located()[session.id][0]
                findings.append(finding("history-rolled-back", message, path, session=session.id))
                _keep_listed(now.sessions, session, was_newest=session is earlier[0])
        listed = {session.id for session in now.sessions}
        if gone := [s.id for s in earlier if s.id not in listed and s.id not in located()]:
            more = f" and {count(len(gone) - 1, 'other')}" if gone[1:] else ""
            findings.append(finding("session-gone", f"no longer here: session {gone[0]}{more}"))
        return findings

    def _rank(self, view: RunView, transcript: Transcript) -> Rank:
        mtime_ns = view.entries[transcript.path].mtime_ns
        return not transcript.is_set_aside, transcript.time or mtime_ns / 1e9, mtime_ns

    def _session(self, view: RunView, session: str, transcript: Transcript, rank: Rank) -> Session:
        cwds, folder = list(transcript.cwds), view.folder_name(transcript.path)
        fitting = cwds[1:] and [cwd for cwd in cwds if self.provider.is_folder_for(folder, cwd)]
        return Session(
            id=session,
            title=transcript.title,
            items=transcript.entries,
            project=as_fact(next(iter(fitting or cwds), ""), MAX_PATH_LENGTH),
            updated=as_time(rank[1]),
            size=view.entries[transcript.path].size,
        )

    def _check(self, session: str, transcript: Transcript) -> Iterator[Finding]:
        problems = list(transcript.damage())
        if transcript.id and transcript.id != session:
            problems.append(("history-damaged", "has the header of another session"))
        if not (transcript.roles or transcript.id == "" or transcript.is_format_unknown):
            problems.append(("history-missing", "holds no turn, so it would resume with none"))
        for code, message in problems:
            yield finding(code, message, transcript.path, session=session)

    def _facts(self, sessions: list[Session], read: dict[str, list[Transcript]]) -> dict[str, Fact]:
        facts: dict[str, Fact] = {"provider": self.provider.name, "sessions": len(sessions)}
        newest = read.get(sessions[0].id) if sessions else None
        if newest and newest[0].version:
            facts["version"] = newest[0].version
        return facts


def _copies_beside(session: str, longest: Transcript, copies: list[Transcript]) -> list[Finding]:
    """A second copy may hold turns that the longest lacks. `conflict_copies` reports a syncer's."""
    message = "is a second copy of the session, and only the longest is resumed"
    return [
        finding("transcript-ignored", message, copy.path, session=session)
        for copy in copies
        if copy is not longest and os.path.dirname(copy.path) == os.path.dirname(longest.path)
        if "conflict" not in (os.path.basename(copy.path) + os.path.basename(longest.path)).lower()
    ]


def cut_short(reached: int, now: int) -> str:
    return f"was cut short: it had {count(reached, 'entry', 'entries')} and has {now:,}"


def needs_pull(message: str, path: str | None = None, session: str | None = None) -> Finding:
    """The warning for a run that was moved by hand, and will work once a pull applies --map."""
    remedy = "Push it with the same --map and pull it before you resume."
    return finding("run-moved", message, path, session=session, remedy=remedy, severity="warns")


def check_writable(view: RunView, path: str, session: str) -> list[Finding]:
    """A resume appends to the transcript, and a fork writes beside it."""
    file = view.location(path)
    return [
        finding("not-writable", f"{place} is read-only for this user", path, session=session)
        for place in (file.parent, file)
        if is_read_only(place)
    ][:1]


def _keep_listed(sessions: list[Session], cut: Session, *, was_newest: bool) -> None:
    """A session that lost turns keeps its place in the list, so that its finding still blocks."""
    place = next((n for n, session in enumerate(sessions) if session.id == cut.id), None)
    if place is None:
        sessions.append(cut.model_copy(update={"items": 0}))
    if was_newest:
        sessions.insert(0, sessions.pop(-1 if place is None else place))
