"""Whether a stored run is running, finished, failed or stale, from its head alone."""

from datetime import timedelta
from typing import Literal

from syncer.format.head import Head
from syncer.format.jobs import job_state
from syncer.repository.dates import Dates

RunState = Literal["running", "finished", "failed", "stale"]

# For the state alone. Only a maximum age that the user gave changes the exit code.
STALE_AFTER = timedelta(hours=1)


def run_state(head: Head, max_age: timedelta | None, dates: Dates) -> RunState:
    """A killed job cannot say so, and plain pushes have no job, so both are judged by age."""
    job = job_state(head)
    is_recent = _is_recent(head, STALE_AFTER if max_age is None else max_age, dates)
    if job and job.state == "failed" and not _job_finished_the_work(head):
        return "failed"
    if job and job.state == "running" and is_recent:
        return "running"
    if _is_finished(head):
        return "finished"
    return "running" if is_recent else "stale"


def is_too_old(head: Head, max_age: timedelta, dates: Dates) -> bool:
    return not (_is_finished(head) or _is_recent(head, max_age, dates))


def _is_finished(head: Head) -> bool:
    if (resumable := head.resumable) is None:
        return False
    if (job := job_state(head)) and job.state == "finished":
        return True
    # A finished run may have been resumed since, so the newest snapshot must be finished too.
    return resumable.finished and (head.newest or resumable).finished


def _job_finished_the_work(head: Head) -> bool:
    """Strix exits 2 after a complete scan with findings, so the files outweigh the exit code."""
    job, newest = head.job, head.newest
    if job is None or newest is None or newest.job != job.rank:
        return False
    is_final_state = newest.number == head.last_snapshot  # nothing was stored aside after it
    return is_final_state and newest.finished and newest == head.resumable


def _is_recent(head: Head, max_age: timedelta, dates: Dates) -> bool:
    if (resumable := head.resumable) is None or dates.is_unknown(resumable):
        return False
    return dates.now - dates.saved(resumable) <= max_age
