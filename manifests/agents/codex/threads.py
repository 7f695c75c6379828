"""Follow each thread from the file that Codex would open back through its bases."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping

from manifests.agents.codex.databases import Position
from manifests.agents.codex.index import Row, rollout_of
from manifests.agents.codex.rollout import Fault, Name, Rollout
from manifests.base.codes import RESTORE
from manifests.base.findings import Finding, finding
from manifests.base.text import as_fact, count

_AT_END = 2**63


class Thread:
    """`files` are by path, with the newest segment first."""

    def __init__(self, id: str, files: dict[str, Rollout], row: Row | None) -> None:
        self.id, self.files, self.row = id, files, row
        # The file that Codex opens: the one in the index, or else the newest segment.
        path = rollout_of(row, files) if row else next(iter(files), None)
        self.head = files[path] if path else None


def newest_first(paths: list[str]) -> list[str]:
    """Segment ids sort by time. Among copies of one segment, Codex prefers one in `sessions/`."""
    if len(paths) < 2:
        return paths
    return sorted(
        paths,
        key=lambda p: (Name.of(p).segment, not p.startswith("archived"), not p.endswith(".zst")),
        reverse=True,
    )


def check_lineage(thread: str, head: Rollout, by_key: Mapping[str, Rollout]) -> Iterator[Finding]:
    """Only the part of a base that the thread continues counts: the rest was undone or forked."""
    rollout, end, seen = head, _AT_END, {head.path}
    has_turns = is_compacted = False
    while True:
        if problem := _header_problem(rollout):
            yield finding("history-damaged", problem, rollout.path, session=thread)
            return
        earlier = bisect_left(rollout.compactions, end)
        compaction = rollout.compactions[earlier - 1] if earlier else 0
        if rollout.faults:
            faults = (fault for fault in rollout.faults if fault.offset < end)
            yield from _report(thread, rollout, faults, _AT_END if is_compacted else compaction)
        is_compacted |= compaction > 0
        has_turns |= rollout.first_turn is not None and rollout.first_turn < end
        if (wanted := rollout.base) is None:
            break
        base = by_key.get(wanted.key)
        if base is None or base.path in seen:
            message = f"continues the rollout {as_fact(wanted.key, 40)}, which is not here"
            yield finding("transcript-missing", message, rollout.path, session=thread)
            return
        if base.id and not base.holds(wanted):
            message = f"is shorter or longer than when the thread {thread} branched from it"
            yield finding("history-damaged", message, base.path, session=thread)
            return
        seen.add(base.path)
        rollout, end = base, wanted.offset
    if not has_turns:
        yield _without_turns(thread, head)


def _header_problem(rollout: Rollout) -> str | None:
    if not rollout.id:
        return "does not begin with a session header"
    return None if rollout.id == Name.of(rollout.path).thread else "has another session's header"


def _report(
    thread: str, rollout: Rollout, faults: Iterator[Fault], compaction: int
) -> Iterator[Finding]:
    """The first fault of each kind. The model gets nothing from before the last compaction."""
    found: dict[tuple[str, bool], Finding] = {}
    for offset, code, message in faults:
        is_replaced = 0 < offset < compaction
        if not is_replaced:
            each = finding(code, message, rollout.path, session=thread)
        elif code == "history-damaged":
            message += ", in a part that a summary has replaced"
            each = finding("session-inconsistent", message, rollout.path, session=thread)
        else:
            continue
        found.setdefault((code, is_replaced), each)
    yield from found.values()


def _without_turns(thread: str, head: Rollout) -> Finding:
    if head.unknown:
        message = f"holds no turn that runsync can read, and {head.unknown}"
        return finding("session-unchecked", message, head.path, session=thread)
    if Name.of(head.path).segment:
        message, remedy = "was reverted to before its first turn", "Expect it to resume empty."
        return finding("history-not-started", message, head.path, session=thread, remedy=remedy)
    message = "holds no turn, so a resume would start empty"
    return finding("history-missing", message, head.path, session=thread)


def check_row(thread: Thread, head: Rollout, index: str) -> Iterator[Finding]:
    if thread.row is None:
        message = f"is not in {index}, so Codex's picker may not offer it"
        remedy = "Resume it by its id."
        yield finding("session-inconsistent", message, head.path, session=thread.id, remedy=remedy)
        return
    segment = Name.of(head.path).segment
    newer = [each for path, each in thread.files.items() if Name.of(path).segment > segment]
    if not newer:
        return
    skipped = next((each for each in newer if each.roles), newer[0])
    message = f"sends Codex to the thread as it was before a revert, not to {skipped.path}"
    remedy = f"Restore {index} with its -wal file, or move it away, and Codex makes a new one."
    found = finding("index-stale", message, index, session=thread.id, remedy=remedy)
    # If the revert has no turns, or the user has since gone on without it, this is the thread.
    is_lost = skipped.roles and (skipped.time or 0) >= (head.time or 0)
    yield found if is_lost else found.as_warning()


def check_position(thread: str, head: Rollout, read: Position, database: str) -> Iterator[Finding]:
    """The history database is written after the rollout, so it is ahead only after a loss."""
    lost = read.ordinal - head.next_ordinal if head.next_ordinal is not None else 0
    move = f"move {database} away, and Codex makes a new one."
    if lost > 0:
        message = f"lacks its last {count(lost, 'entry', 'entries')}, which {database} has seen"
        remedy = f"{RESTORE} To go on without them, {move}"
        yield finding("transcript-behind", message, head.path, session=thread, remedy=remedy)
    elif read.offset > head.size:
        message = f"is shorter than {database} recorded, so Codex may not show new turns"
        remedy = f"Before you resume, {move}"
        yield finding("session-inconsistent", message, head.path, session=thread, remedy=remedy)
