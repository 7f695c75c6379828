"""Describe and judge a home's sessions, reading only those that changed since the last listing."""

from collections.abc import Collection, Iterable, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from blake3 import blake3

from manifests.agents import table
from manifests.base.errors import NotResumableError, RunsyncError
from manifests.base.findings import Session, verdict_of, with_verdicts
from manifests.base.progress import Meter
from manifests.contract.transfer import Home
from manifests.directory.state import State
from manifests.model.manifest import Header
from manifests.sessions.cache import Known, SessionCache
from manifests.sessions.extracts import extract, judge
from manifests.sessions.faults import has_damaged_database, may_lack_history
from manifests.sessions.homes import AgentHome, sessions_in
from manifests.system.scan import scan
from manifests.system.scratch import Scratch

# To extract and judge one session costs about as much as 40 sessions in a judgement of all.
_COST_OF_ONE_ALONE = 40
_ALWAYS_ALONE = 4


class Described(NamedTuple):
    sessions: list[Session]  # with their verdicts
    skipped: int  # older sessions that were not read
    ids: Collection[str]  # of every session in the home


def search(agent: str, home: Home, text: str) -> set[str]:
    if table.moves_sessions(agent):
        return table.transfer(agent).search(home, text)
    return table.recorded(agent).search(home.path, text)


def describe(
    each: AgentHome, cache: SessionCache, meter: Meter, grep: str | None, newest: int | None
) -> Described:
    """With `newest`, the result has at least that many of the newest, and may lack the others."""
    moves = table.moves_sessions(each.agent)
    versions = table.transfer(each.agent).versions(each.home) if moves else {}
    if not versions:  # the folder may also be only a part of a home, such as one project's
        whole = _describe_run(each, cache)
        hits = search(each.agent, each.home, grep) if grep and whole else None
        return Described(
            [s for s in whole if hits is None or s.id in hits], 0, [s.id for s in whole]
        )
    hits = search(each.agent, each.home, grep) if grep else None
    wanted = [session for session in versions if hits is None or session in hits]
    reader = _Reader(each, versions, cache, meter)
    if newest is not None:
        while stale := reader.stale(first := list(islice(reader.listable(wanted), newest))):
            reader.learn(stale)
    # Copying a home can reorder its files' times, and then any unread session may be the newest.
    if newest is None or not _is_newest_first(reader.sessions(first)):
        reader.learn(reader.stale(wanted))
    reader.save()
    return Described(reader.sessions(wanted), len(reader.stale(wanted)), versions)


def _is_newest_first(sessions: Sequence[Session]) -> bool:
    times = [session.updated for session in sessions if session.updated]
    return all(later >= earlier for later, earlier in pairwise(times))


class _Reader:
    def __init__(
        self, each: AgentHome, versions: dict[str, str], cache: SessionCache, meter: Meter
    ) -> None:
        self._each, self._versions, self._cache, self._meter = each, versions, cache, meter
        self._state = State(each.path)
        self._is_in_doubt = has_damaged_database(each.home)
        self._known: Known = {
            session: (token, described)
            for session, (token, described) in ({} if self._is_in_doubt else cache.read()).items()
            if session in versions and token == self._token(session, described)
        }
        self._should_save = False

    def _token(self, session: str, described: Session | None) -> str:
        """A push that accepts a loss changes the baseline, and so can lift a bad verdict."""
        is_bad = described is not None and described.verdict != "resumable"
        return self._versions[session] + (f" {self._state.ledger.baseline}" if is_bad else "")

    def stale(self, ids: Iterable[str]) -> list[str]:
        return [session for session in ids if session not in self._known]

    def listable(self, ids: Iterable[str]) -> Iterable[str]:
        return (each for each in ids if each not in self._known or self._known[each][1])

    def sessions(self, ids: Iterable[str]) -> list[Session]:
        return [found for each in ids if (found := self._known.get(each, ("", None))[1])]

    def learn(self, ids: Sequence[str]) -> None:
        if not ids:
            return
        are_few = len(ids) <= max(_ALWAYS_ALONE, len(self._versions) // _COST_OF_ONE_ALONE)
        if self._is_in_doubt or not are_few or (found := self._judge_alone(ids)) is None:
            self._meter.start(f"Reading {self._each.path}")
            header = judge(self._each.agent, self._each.home).header
            found, ids = _with_verdicts(header), list(self._versions)
            # No session's token would show that a fault of the whole home was repaired.
            self._should_save = not has_shared_fault(header)
            if not found:
                _refuse_unreadable(self._each, header)
        else:
            self._should_save = True
        by_id = {session.id: session for session in found}
        self._known |= {each: (self._token(each, by_id.get(each)), by_id.get(each)) for each in ids}

    def _judge_alone(self, ids: Sequence[str]) -> list[Session] | None:
        """None if a session has a fault, or seems to have lost history: the whole home tells."""
        agent, found = self._each.agent, []
        baseline = self._state.baseline()
        self._meter.start("Reading", len(ids), "sessions")
        for session in ids:
            with Scratch() as scratch:
                try:
                    alone = extract(agent, self._each.home, session, scratch.new_file())
                except (RunsyncError, OSError):
                    return None
                header = judge(agent, alone).header
                own = [each for each in _with_verdicts(header) if each.id == session]
                described = own[0] if own else Session(id=session)
                is_in_doubt = may_lack_history(self._each.home, alone, described, baseline)
            if is_in_doubt or has_shared_fault(header):
                return None
            found += own
            self._meter.advance(1)
        return found

    def save(self) -> None:
        if self._should_save:
            self._cache.write(self._known)


def _describe_run(each: AgentHome, cache: SessionCache) -> list[Session]:
    """For a run that has no token for each session: any change to a file renews them all."""
    stats = scan(each.path, ()).stats
    token = blake3(ascii(stats).encode()).hexdigest(16)
    if (known := cache.read()) and all(was == token for was, _ in known.values()):
        return [session for _, session in known.values() if session]
    manifest = judge(each.agent, each.home)
    header = manifest.header
    found = with_verdicts(sessions_in(header, lambda: manifest.entries), header.findings)
    if not found:
        _refuse_unreadable(each, header)
    # The token does not cover files outside the run, whose return could lift a bad verdict too.
    elif not header.roots and all(session.verdict == "resumable" for session in found):
        cache.write({session.id: (token, session) for session in found})
    return found


def _with_verdicts(header: Header) -> list[Session]:
    return with_verdicts(header.sessions, header.findings)


def has_shared_fault(header: Header) -> bool:
    """A home that merely has no session yet has no fault."""
    shared = (f for f in header.findings if not f.session)
    return verdict_of(f for f in shared if f.code not in ("no-session", "run-empty")) != "resumable"


def _refuse_unreadable(each: AgentHome, header: Header) -> None:
    if has_shared_fault(header):
        raise NotResumableError(f"No session in {each.path} can be read", "", header.findings)
