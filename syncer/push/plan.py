"""Decide what a push should do. No I/O."""

from typing import Literal, NamedTuple

from manifests.base.errors import ConflictError
from manifests.base.text import command
from manifests.model.manifest import Manifest
from manifests.model.report import stored_verdict
from syncer.format.head import Head
from syncer.format.records import AsideReason, within
from syncer.push.assumed import Assumed
from syncer.push.preflight import Preflight
from syncer.repository.pack_writer import Budget
from syncer.tracking.relation import Ancestry, has_changed, relate
from syncer.tracking.takeover import Claim, place

Action = Literal["commit", "heal", "unchanged", "behind", "diverged", "capture-again"]


class PushRequest(NamedTuple):
    force: bool = False
    dry_run: bool = False
    encrypt: bool = False
    only_resumable: bool = False  # store nothing unless the snapshot would be resumable
    mid_run: bool = False  # neither the first checkpoint of a `run` nor its last
    budget: Budget | None = None  # shared with the other pushes of a backup
    claim: Claim | None = None  # of the job whose checkpoint this is


def aside_reason(claim: Claim | None, found: Preflight, now: Manifest) -> AsideReason | None:
    """Why a job's snapshot must not become the newest. A run's first one has to."""
    head = found.repository.head
    if claim is None or head.newest is None:
        return None
    if stored_verdict(now.header) != "resumable":
        return "not-resumable"
    return "overtaken" if place(claim, head, found.ancestry) == "aside" else None


def plan_checkpoint(
    claim: Claim, assumed: Assumed, found: Preflight, before: Manifest | None, now: Manifest
) -> Action:
    """A job is never refused: its work follows the newest snapshot, replaces it, or goes aside."""
    head, position, parent = found.repository.head, found.ancestry.position, assumed.parent
    if aside_reason(claim, found, now) is None:
        force = place(claim, head, found.ancestry) != "next"
        return plan_push(assumed, found, before, now, force=force)
    is_stored = (
        position is not None
        and within(head.kept, position.record)
        and parent is not None
        and parent.snapshot.id == position.id
        and parent.contents.packs.keys() <= found.usable.keys()
    )
    changed = has_changed(head, found.ancestry, before, now)
    return "unchanged" if is_stored and not changed else "commit"


def plan_push(
    assumed: Assumed, found: Preflight, before: Manifest | None, now: Manifest, *, force: bool
) -> Action:
    """`before` is the manifest at the directory's position."""
    head, ancestry, parent = found.repository.head, found.ancestry, assumed.parent
    newest, is_current = head.newest, ancestry.status == "current"
    changed = has_changed(head, ancestry, before, now)
    if parent and newest and parent.snapshot.id == newest.id:
        intact = parent.contents.packs.keys() <= found.usable.keys() and not head.is_damaged(newest)
    elif assumed.from_cache and is_current and not changed:
        # The preflight confirmed another snapshot's packs, so the newest may need healing.
        return "capture-again"
    else:
        intact = False
    return decide(head, ancestry, changed=changed, intact=intact, force=force)


def decide(head: Head, ancestry: Ancestry, *, changed: bool, intact: bool, force: bool) -> Action:
    """`intact`: every pack of the newest snapshot was confirmed."""
    relation = relate(head, ancestry, changed=changed)
    if relation == "up-to-date":
        return "unchanged" if intact else "heal"
    return relation if (relation == "behind" or relation == "diverged") and not force else "commit"


def diverged_error(head: Head, ancestry: Ancestry, url: str, directory: object) -> ConflictError:
    newest, position = head.newest, ancestry.position
    if head.unreadable or newest is None:
        cause = f"its record {head.number} is damaged, and may be somebody's newer work"
    elif ancestry.status == "lost":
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
