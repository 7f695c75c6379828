"""Run the rules again on a snapshot's bytes, because a verdict from the store is untrusted."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from manifests.base.findings import waive, with_verdicts
from manifests.contract.agent import Agent
from manifests.contract.view import RunView
from manifests.judge.rules import judge_bytes
from manifests.model.manifest import DatabaseState, Entry, Header
from manifests.system.machine import PathMap


def origin_view(
    header: Header,
    entries: dict[str, Entry],
    source: Callable[[Entry], Path],
    databases: dict[str, DatabaseState],
) -> RunView:
    """A view of the snapshot at the paths that it had on the machine that pushed it."""
    roots = {root: Path(location) for root, location in header.roots.items()}
    moved = PathMap.of(header.moved)
    return RunView(
        Path(header.directory),
        entries,
        source,
        moved,
        roots,
        databases,
        header.left_out,
        on_disk=False,
    )


def database_states(
    header: Header, entries: Mapping[str, Entry], examined: Mapping[str, DatabaseState]
) -> dict[str, DatabaseState]:
    """Keep problems found at the source, such as a damaged WAL: the stored copy hides them."""
    stored = {path: state for path, state in header.databases.items() if path in entries}
    states = {path: state for path, state in stored.items() if state.problem}
    for path, state in examined.items():
        before = stored.get(path, state)
        carried = {"problem": state.problem or before.problem, "without_wal": before.without_wal}
        states[path] = state.model_copy(update=carried)
    return states


def rejudged(header: Header, agent: Agent, view: RunView, accept: Sequence[str]) -> Header:
    """`header` with fresh findings, plus the stored ones that the rules did not find again."""
    now = judge_bytes(agent, view, None)
    accepted = [*accept, *(found.code for found in header.findings if found.accepted)]
    again = {(found.code, found.path, found.session) for found in now.findings}
    again_in_session = {(found.code, found.session) for found in now.findings if found.session}
    carried = [
        found
        for found in header.findings
        if (found.code, found.path, found.session) not in again
        and (found.code, found.session) not in again_in_session
        and found.code != "rules-unavailable"  # true only of the machine that pushed
    ]
    findings = waive([*now.findings, *carried], accepted)
    judged = {
        "agent": agent.name,
        "findings": findings,
        "databases": view.databases,
        "sessions": with_verdicts(now.sessions or header.sessions, findings),
        "facts": now.facts or header.facts,
        "marks": {name: max(n, header.marks.get(name, n)) for name, n in now.marks.items()},
        "workdirs": {**now.workdirs, **header.workdirs},
    }
    return header.model_copy(update=judged)
