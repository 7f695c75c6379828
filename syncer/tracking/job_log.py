"""Write to a run's log that a job has started, and how it ended."""

import os
from datetime import UTC, datetime

from manifests.system.machine import host_name
from syncer.format.records import Job, JobStatus, Rank
from syncer.repository.remote import COMMIT_ROUNDS, Remote
from syncer.repository.repository import Repository, open_repository
from syncer.repository.tickets import delete_tickets, list_tickets, take_ticket
from syncer.tracking.takeover import Claim, has_later_job, is_not_later, next_rank


def new_job(rank: Rank | None = None, record: int = 0) -> Job:
    """Without a rank, it is one that every other job overtakes."""
    now, rank = datetime.now(UTC), rank or (0, 0, os.urandom(16).hex())
    return Job(
        rank=rank, record=record, state="running", host=host_name(), started=now, updated=now
    )


def record_start(repository: Repository) -> tuple[Job, Repository]:
    """Overtake every job that started earlier. Returns the job, and the run as it then is."""
    job_id = os.urandom(16).hex()
    if repository.head.number == 0:
        job = new_job(take_ticket(repository.store, job_id))
        if (repository := repository.refreshed()).head.number == 0:
            return job, repository
        discard_tickets(repository.remote, job)
    for _ in range(COMMIT_ROUNDS):
        head = repository.head
        job = new_job(next_rank(head, job_id), head.next_number)
        # A record would hide that the head is damaged or forked, so the first snapshot says it.
        if head.unreadable or len(head.rivals) != 1:
            return job, repository
        if after := repository.append(head.with_job(job)):
            return job, after
        repository = repository.refreshed()
    raise repository.remote.too_busy()


def settle_fork_of_jobs(repository: Repository) -> Repository:
    """Two jobs that raced, and were killed, need nobody to choose: the later starter has won."""
    head = repository.head
    if len(head.rivals) < 2 or head.unreadable or not all(each.job for each in head.rivals):
        return repository
    return repository.append(head.next_record("prune")) or repository.refreshed()


def heed_tickets(remote: Remote, claim: Claim) -> Claim:
    """Before its first snapshot, a job with a ticket must look for later ones."""
    if claim.is_overtaken or not has_ticket(claim.job):
        return claim
    return Claim(claim.job, any(rank > claim.job.rank for rank in list_tickets(remote.store)))


def has_ticket(job: Job) -> bool:
    return job.rank[1] > 0


def discard_tickets(remote: Remote, job: Job) -> None:
    """Call this once the log has a record, which then tells earlier jobs all that they need."""
    if has_ticket(job):
        delete_tickets(remote.store, lambda rank: rank <= job.rank)


def record_end(remote: Remote, job: Job, state: JobStatus, snapshot_id: str | None) -> None:
    """Only the run's owner says how it ended. `snapshot_id` is that of its last checkpoint."""
    for _ in range(COMMIT_ROUNDS):
        repository = open_repository(remote)
        head, newest = repository.head, repository.head.newest
        if newest is None:
            return delete_tickets(remote.store, lambda rank: rank == job.rank)
        is_own = newest.record < job.record or newest.id == snapshot_id
        if has_later_job(head, job) or not (is_own or is_not_later(newest, job)):
            return None
        if head.unreadable or len(head.rivals) > 1:
            return None
        if repository.append(head.with_job(job.model_copy(update={"state": state}))):
            return None
    raise remote.too_busy()
