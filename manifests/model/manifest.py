"""The manifest: every path of a run, and what is known about the run."""

from dataclasses import dataclass
from datetime import datetime
from operator import attrgetter, countOf
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from manifests.base.documents import Model, StoredDict, StoredList, Text
from manifests.base.findings import Fact, Finding, Session

FORMAT = 1
GENERIC = "generic"  # the agent of a run that no rules fit
NO_CHECKS = "checks"  # a fact that is present only if the rules file has no rule that can block
CHUNK_SIZE = 256 * 1024

Kind = Literal["file", "database", "directory", "link"]
Size = Annotated[int, Field(ge=0, lt=2**63)]
Time = Annotated[datetime, AwareDatetime]


# A slotted dataclass is smaller and faster than a model, and a run can have a million entries.
@dataclass(slots=True)
class Entry:
    """One file, database, folder or link. Under an attached root, `path` is `ROOT://path`."""

    path: Text
    kind: Kind
    mode: Annotated[int, Field(ge=0, le=0o7777)]
    mtime_ns: Annotated[int, Field(gt=-(2**63), lt=2**63)]
    size: Size = 0
    blake3: str = ""
    content: str = ""
    target: Text = ""

    @property
    def has_bytes(self) -> bool:
        return self.kind in ("file", "database")

    @property
    def identity(self) -> str:
        """Equal for equal content, whatever the mode, the mtime or a database's counters."""
        return self.content or self.blake3 or f"{self.kind}:{self.target}"


class DatabaseState(Model):
    """A database's health and growth counters, which later captures compare to detect rollback."""

    pages: int = 0
    schema_cookie: int = 0
    shrinks: bool = False
    has_rows: bool = False
    sequences: StoredDict[Text, int] = {}
    without_wal: str = ""
    problem: Finding | None = None

    @property
    def is_sound(self) -> bool:
        return self.problem is None or self.problem.severity == "warns"


class LeftOut(Model):
    path: Text
    reason: Literal["excluded", "login", "special", "vanished", "unreadable", "runsync"]


class Header(Model):
    """Everything in a manifest but its entries."""

    format: int = FORMAT
    created: Time
    host: Text
    os: Text
    directory: Text
    home: Text
    mode: Annotated[int, Field(ge=0, le=0o7777)]
    agent: Text
    live: bool = False
    finished: bool = False
    checks_skipped: bool = False
    facts: StoredDict[str, Fact] = {}
    findings: StoredList[Finding] = []
    sessions: StoredList[Session] = []
    databases: StoredDict[Text, DatabaseState] = {}
    marks: StoredDict[Text, int] = {}
    roots: StoredDict[str, Text] = {}
    workdirs: StoredDict[Text, Text] = {}
    commits: StoredDict[Text, Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")]] = {}
    moved: StoredList[tuple[Text, Text]] = []
    excludes: StoredList[Text] = []
    left_out: StoredList[LeftOut] = []


@dataclass(frozen=True)
class Manifest:
    header: Header
    entries: dict[str, Entry]

    def equals_but_for_its_date(self, other: "Manifest") -> bool:
        redated = self.header.model_copy(update={"created": other.header.created})
        has_same_entries = list(self.entries.values()) == list(other.entries.values())
        return has_same_entries and redated == other.header

    @property
    def size(self) -> int:
        return sum(map(attrgetter("size"), self.entries.values()))

    @property
    def files(self) -> int:
        kinds = map(attrgetter("kind"), self.entries.values())
        return len(self.entries) - countOf(kinds, "directory")
