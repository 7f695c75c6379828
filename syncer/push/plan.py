"""What a push should do, given how the run and the store stand."""

from typing import Literal

from manifests.base.errors import ConflictError
from manifests.base.text import command
from manifests.model.compare import local_changes
from manifests.model.manifest import Manifest
from manifests.model.report import stored_verdict
from syncer.format.head import Head
from syncer.tracking.relation import Ancestry

Action = Literal["commit", "heal", "unchanged", "behind", "diverged"]


def has_changed(position: Manifest | None, now: Manifest) -> bool:
    if position is None or any(local_changes(position, now)):
        return True
    before, after = (
        (stored_verdict(header), header.agent, header.excludes, header.commits)
        for header in (position.header, now.header)
    )
    return before != after


def decide(head: Head, ancestry: Ancestry, *, changed: bool, intact: bool, force: bool) -> Action:
    """`intact`: every pack of the newest snapshot is confirmed."""
    if head.number == 0:
        return "commit"
    if ancestry.relation == "current" and ancestry.position is not None:
        if changed or ancestry.position.id != head.tip:
            return "commit"
        return "unchanged" if intact else "heal"
    if force:
        return "commit"
    is_healthy = len(head.rivals) == 1 and not head.unreadable
    return "behind" if ancestry.relation == "behind" and not changed and is_healthy else "diverged"


def diverged_error(head: Head, ancestry: Ancestry, url: str, directory: object) -> ConflictError:
    newest, position = head.newest, ancestry.position
    if head.unreadable or newest is None:
        cause = f"its record {head.number} is damaged, and may be somebody's newer work"
    elif ancestry.relation == "lost":
        cause = "it no longer holds the snapshot that this directory descends from"
    elif position is None:
        cause = f"it holds snapshot {newest.number} from {newest.host}, and this directory "
        cause += "does not descend from it"
    else:
        cause = f"{newest.host} pushed snapshot {newest.number}, and this directory has "
        cause += f"changed since snapshot {position.snapshot}"
    return ConflictError(
        f"Not pushed to {url}: {cause}",
        f"Compare with {command('runsync', 'diff', directory, url)}; then push --force to put "
        "yours on top (history keeps both), or pull --force to take theirs (yours is set aside).",
    )
