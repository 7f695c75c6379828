"""Which of two jobs owns a run, and so where a job's next snapshot goes. No I/O."""

from typing import Literal, NamedTuple

from syncer.format.head import Head
from syncer.format.records import Job, Rank, Snapshot
from syncer.tracking.relation import Ancestry

# "next": it follows the newest snapshot. "over": it replaces an earlier job's as the newest.
Placing = Literal["next", "over", "aside"]


class Claim(NamedTuple):
    """A job, and what it has learned. Once overtaken it stays so, whatever the log says later."""

    job: Job
    is_overtaken: bool = False


def place(claim: Claim, head: Head, ancestry: Ancestry) -> Placing:
    if claim.is_overtaken or has_later_job(head, claim.job):
        return "aside"
    if ancestry.status == "current" or head.number == 0:
        return "next"
    # After a fork or a damaged record, not even the newest snapshot's own directory is current.
    own = ancestry.position.id if ancestry.position else None
    may_replace = all(s.id == own or is_not_later(s, claim.job) for s in head.rivals)
    return "over" if may_replace else "aside"


def next_rank(head: Head, job_id: str) -> Rank:
    """A copy of a run numbers its records anew, so its jobs may rank above its last record."""
    return max([head.next_number, *(rank[0] + 1 for rank in _ranks(head))]), 0, job_id


def has_later_job(head: Head, job: Job) -> bool:
    return any(rank > job.rank for rank in _ranks(head))


def _ranks(head: Head) -> list[Rank]:
    """An older runsync drops the record's `job`, but leaves the newest snapshot's."""
    ranks = [head.job.rank if head.job else None, *(snapshot.job for snapshot in head.rivals)]
    return [rank for rank in ranks if rank]


def is_not_later(snapshot: Snapshot, job: Job) -> bool:
    """Whether it is this job's own, or that of a job which started earlier."""
    return snapshot.job is not None and snapshot.job <= job.rank


def has_run(head: Head) -> bool:
    """A job that left nothing resumable has left nothing to resume, though its files are stored."""
    newest = head.newest
    is_only_a_failed_job = newest and newest.job and newest.verdict != "resumable"
    return bool(head.unreadable) or (head.number > 0 and not is_only_a_failed_job)
