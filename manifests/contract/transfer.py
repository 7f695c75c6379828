"""What runsync asks of an agent in order to find one session and move it to another home."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Literal, NamedTuple

from manifests.base.findings import Finding

# added: it was not there. extended: it replaced a copy that it carries on. unchanged: it was
# there already. older: the copy there carries it on. forked: both went on, so it has a new id.
MergeOutcome = Literal["added", "extended", "unchanged", "older", "forked"]


class Home(NamedTuple):
    """An agent's folder of sessions. A copy's files still record paths below `origin`."""

    path: Path
    origin: Path


class Arrival(NamedTuple):
    """Where a session is imported to."""

    home: Path  # it may not exist yet, and the agent may be running other sessions in it
    project: Path
    dry_run: bool


class Merged(NamedTuple):
    outcome: MergeOutcome
    session: str  # its id in the home
    resume_command: str  # enters the project, and overrides whatever `permissions` names
    permissions: tuple[str, ...] = ()  # what the session itself allows the agent to do
    notes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()  # what it needs of the home's settings, and does not find
    stays_in: str | None = None  # the project of a copy that was here, if that is another one


class SessionTransfer(ABC):
    """`TRANSFER` in an agent's transfer.py. Only `merge` writes anything in a home.

    A session here is one that a user resumes. Its sub-agents belong to it, and are not listed.
    """

    @abstractmethod
    def versions(self, home: Home) -> dict[str, str]:
        """Each session's id, newest first, with a token that changes whenever the session does.

        Every command calls this, so it takes only `stat` calls or one query, and reads no history.
        """

    def ids(self, home: Home) -> list[str]:
        """In any order, for an agent that finds them faster without their tokens."""
        return list(self.versions(home))

    @abstractmethod
    def search(self, home: Home, text: str) -> set[str]:
        """The sessions whose conversation has `text` in any case. Keys and ids do not count."""

    @abstractmethod
    def extract(self, home: Home, session: str, into: Path) -> None:
        """Fill the empty folder `into` with a home that has this session, whole, and nothing else.

        The agent may be writing. The result keeps the recorded paths, passes the agent's rules as
        a copy of `home.origin`, and costs time by the size of the session, not of the home.
        """

    @abstractmethod
    def home_for(self, project: Path) -> Path:
        """Where this machine's agent looks for the sessions of `project`."""

    @abstractmethod
    def merge(self, incoming: Home, session: str, to: Arrival) -> Merged:
        """Add the session of an extracted home, which may come from a stranger and may be edited.

        Only that session's own files and rows are written, and a kill leaves it whole or absent.
        Raises ConflictError rather than change a session that is open, or may be.
        """
