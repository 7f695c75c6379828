"""What the log says of the jobs of `runsync run`: which one owns the run, and how it ended."""

from datetime import datetime
from typing import Literal, NamedTuple

from syncer.format.head import Head


class JobState(NamedTuple):
    """The times are by the job's own clock. `updated` is that of its last record.

    A job that was killed stays `running`, and an idle one writes nothing.
    """

    state: Literal["running", "finished", "failed"]
    host: str
    started: datetime
    updated: datetime

    @property
    def ended(self) -> datetime | None:
        return None if self.state == "running" else self.updated


def job_state(head: Head) -> JobState | None:
    """None if no job speaks for the newest snapshot, as after a plain push."""
    job, newest = head.job, head.newest
    if job is None or newest is None or head.unreadable:
        return None
    if job.state == "detached" or newest.record > job.record:
        return None
    return JobState(job.state, job.host, job.started, job.updated)
