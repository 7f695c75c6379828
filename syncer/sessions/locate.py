"""Resolve what the user typed to one session, in a home on this machine or in a snapshot."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeAlias

from manifests.agents import table
from manifests.base.errors import (
    NotFoundError,
    NotResumableError,
    RunsyncError,
    UsageError,
    explained,
)
from manifests.base.findings import Finding
from manifests.base.progress import Meter
from manifests.base.text import command
from manifests.contract.transfer import Home
from manifests.sessions.extracts import judge
from manifests.sessions.faults import losses
from manifests.sessions.homes import AgentHome, sessions_in
from manifests.sessions.ids import matching
from manifests.system.machine import host_name
from manifests.system.scratch import Scratch

if TYPE_CHECKING:
    from syncer.repository.history import At
    from syncer.repository.remote import Remote

Source: TypeAlias = "list[AgentHome] | Remote"

_MOST_CANDIDATES = 5


class Located(NamedTuple):
    agent: str
    home: Home
    session: str  # the whole id
    user_home: str  # of the user who had the session
    host: str
    url: str | None = None  # of the stored run, if `home` is a scratch copy of its snapshot
    snapshot: int | None = None
    losses: Sequence[Finding] = ()  # which only the snapshot's own verdict records


@contextmanager
def locate(wanted: str, source: Source, at: "At | None", meter: Meter) -> Iterator[Located]:
    """`wanted` is an id, or a unique start or end of one. The home is readable within the block."""
    if not (wanted := wanted.strip().lstrip(".…")):
        raise UsageError("The session's id is empty", "List the ids with runsync sessions")
    if not isinstance(source, list):
        with _in_store(wanted, source, at, meter) as located:
            yield located
    elif at is not None:
        raise UsageError("--at chooses a snapshot of a stored run", "Name it with --from URL.")
    else:
        yield _in_homes(wanted, source)


def _in_homes(wanted: str, homes: Sequence[AgentHome]) -> Located:
    errors: list[tuple[str, RunsyncError]] = []
    holders: dict[str, list[AgentHome]] = {}
    # A run that moves whole must be judged to learn its ids, so those are tried last.
    for moves in (True, False):
        for each in (home for home in homes if table.moves_sessions(home.agent) == moves):
            try:
                for session in _ids(each):
                    holders.setdefault(session, []).append(each)
            except Exception as error:
                errors.append((str(each.path), explained(error)))
        if ids := matching(holders, wanted):
            break
    found = [(session, each) for session in ids for each in holders[session]]
    if not found:
        _refuse_missing(wanted, errors, "runsync sessions, or name its home or backup with --from")
    if len(found) > 1 and len(ids) == 1:
        places = ", ".join(str(each.path) for _, each in found[:_MOST_CANDIDATES])
        raise UsageError(
            f"Session {ids[0]} is in {len(found):,} homes: {places}",
            "Name the one to take it from with --from DIR.",
        )
    if len(found) > 1:
        _refuse_ambiguous(wanted, [(session, str(each.path)) for session, each in found])
    session, holder = found[0]
    if not table.moves_sessions(holder.agent):
        _refuse_whole(session, holder.agent, command("runsync", "push", holder.path, "URL"))
    return Located(holder.agent, holder.home, session, os.path.expanduser("~"), host_name())


def _ids(each: AgentHome) -> list[str]:
    if table.moves_sessions(each.agent):
        return table.transfer(each.agent).ids(each.home)
    return [session.id for session in sessions_in(judge(each.agent, each.home).header)]


@contextmanager
def _in_store(wanted: str, prefix: "Remote", at: "At | None", meter: Meter) -> Iterator[Located]:
    from syncer.sessions.stored import stored_sessions
    from syncer.sessions.stored_files import Unpacker

    stored = stored_sessions(prefix, at, meter)
    ids = matching({each.session.id for each in stored.sessions}, wanted)
    found = [each for each in stored.sessions if each.session.id in ids]
    if not found:
        _refuse_missing(
            wanted, stored.errors, command("runsync", "sessions", prefix.store.as_typed)
        )
    if len({(each.session.id, each.origin.agent) for each in found}) > 1:
        _refuse_ambiguous(wanted, [(each.session.id, each.repository.url) for each in found])
    # A session that was moved is in the backups of several machines.
    chosen = max(found, key=lambda each: each.row.time)
    session, url, snapshot = chosen.session.id, chosen.repository.store.as_typed, chosen.snapshot
    if not table.moves_sessions(chosen.origin.agent):
        _refuse_whole(session, chosen.origin.agent, command("runsync", "pull", url, "DIR"))
    if (sound := chosen.last_resumable) and sound is not snapshot:
        raise NotResumableError(
            f"Session {session} is not resumable in snapshot {snapshot.number} of {url}",
            f"Take the last resumable copy with {command('--from', url, '--at', sound.number)}",
        )
    for place, error in stored.errors:
        meter.tell(f"{place} may hold a later copy, and was not searched whole: {error.message}")
    if len(found) > 1:
        meter.tell(f"{len(found)} runs hold this session. The copy that was used last is in {url}")
    for other in (each for each in found if each.session.updated != chosen.session.updated):
        take = command("--from", other.repository.store.as_typed)
        meter.tell(f"Another copy differs, and may have gone on by itself. Take it with {take}")
    with Scratch() as scratch:
        home, origin = Unpacker(scratch, meter).unpack(chosen.repository, snapshot), chosen.origin
        lost = losses(session, chosen.findings)
        yield Located(
            origin.agent, home, session, origin.user_home, origin.host, url, snapshot.number, lost
        )


def _refuse_missing(wanted: str, errors: list[tuple[str, RunsyncError]], listing: str) -> NoReturn:
    if errors:
        place, error = errors[0]
        message = f"No session {wanted} was found, and {place} cannot be read: {error.message}"
        error.message = message
        raise error
    raise NotFoundError(
        f"No session's id starts or ends with {wanted}", f"List the ids with {listing}"
    )


def _refuse_ambiguous(wanted: str, candidates: list[tuple[str, str]]) -> NoReturn:
    by_place: dict[str, list[str]] = {}
    for session, place in candidates[:_MOST_CANDIDATES]:
        by_place.setdefault(place, []).append(session)
    listed = "; ".join(f"{', '.join(ids)} in {place}" for place, ids in by_place.items())
    more = "; and more" if candidates[_MOST_CANDIDATES:] else ""
    raise UsageError(
        f"{wanted} fits {len(candidates):,} sessions: {listed}{more}",
        "Give more of the id, or name the home or the run with --from.",
    )


def _refuse_whole(session: str, agent: str, instead: str) -> NoReturn:
    raise UsageError(
        f"{session} belongs to a run of {agent}, which moves only as a whole", f"Use {instead}"
    )
