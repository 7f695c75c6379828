"""List the sessions of stored runs. Only a search needs more than their manifests."""

from itertools import groupby

from manifests.agents import table
from manifests.base.errors import explained
from manifests.base.progress import Meter
from manifests.sessions.describe import search
from manifests.sessions.selection import Found, Query
from manifests.system.scratch import Scratch
from syncer.repository.history import At
from syncer.repository.remote import Remote
from syncer.sessions.stored import StoredSession, stored_sessions
from syncer.sessions.stored_files import Unpacker


def in_store(prefix: Remote, at: At | None, query: Query, meter: Meter) -> Found:
    stored = stored_sessions(prefix, at, meter)
    wanted = [each for each in stored.sessions if query.wants(each.row)]
    found = Found([], 0, {each.session.id for each in stored.sessions}, stored.errors)
    if not query.grep:
        return found._replace(rows=[each.row for each in wanted])
    for url, run in groupby(wanted, lambda each: each.repository.url):
        with Scratch() as scratch:
            unpacker = Unpacker(scratch, meter)
            for _, same in groupby(run, lambda each: each.snapshot.id):
                try:
                    hits = _with_text(list(same), query.grep, unpacker)
                except Exception as error:
                    found.errors.append((url, explained(error)))
                else:
                    found.rows.extend(each.row for each in hits)
    return found


def _with_text(same: list[StoredSession], text: str, unpacker: Unpacker) -> list[StoredSession]:
    """`same` are the sessions of one snapshot."""
    if (agent := same[0].origin.agent) not in table.AGENTS:
        return []
    hits = search(agent, unpacker.unpack(same[0].repository, same[0].snapshot), text)
    return [each for each in same if each.session.id in hits]
