"""What runsync asks of an agent's rules. The defaults suit a run of an unknown agent."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from manifests.base.findings import Fact, Finding, Session, finding
from manifests.contract.view import RunView
from manifests.model.manifest import Header, Manifest
from manifests.model.paths import DATABASE_SUFFIXES, is_near_top
from manifests.system.machine import PathMap

if TYPE_CHECKING:
    from manifests.contract.adaptation import Adaptation

GENERIC = "generic"


@dataclass
class Inspection:
    """What the rules learned from a run's bytes."""

    findings: list[Finding] = field(default_factory=list)
    facts: dict[str, Fact] = field(default_factory=dict)
    sessions: list[Session] = field(default_factory=list)  # the most recent first
    marks: dict[str, int] = field(default_factory=dict)  # for `compare`, next time
    workdirs: dict[str, str] = field(default_factory=dict)  # folder or role -> an outside path
    finished: bool = False


class Attachment(NamedTuple):
    """Files or folders outside the run that belong to it."""

    root: str
    location: Path
    paths: list[str]


class Destination(NamedTuple):
    """Where a pull is going."""

    directory: Path
    asked: PathMap  # the user's --map alone
    move: PathMap  # recorded paths to this machine's: --map, the directory and the home
    # Recorded paths to where the directory has had them so far. An earlier snapshot had a say
    # in these, so they never place an attached root.
    settled: PathMap = PathMap()

    def as_before(self, *spellings: str) -> str | None:
        """Where the directory has had a recorded path, unless --map names it or that is gone."""
        if any(map(self.asked.covers, spellings)):
            return None
        places = (self.asked(self.settled(path)) for path in spellings if self.settled.covers(path))
        return next(filter(os.path.exists, places), None)


class Agent:
    name = GENERIC
    # The directory also holds other people's or programs' files, which a pull leaves alone.
    shares_directory = False
    # Attached roots that belong to the run alone, so that a file added there is a local change.
    own_roots: tuple[str, ...] = ()
    # What the agent itself would make of a missing session database, after a semicolon.
    without_database = ""

    @staticmethod
    def recognises(directory: Path, paths: Collection[str]) -> bool:
        """One of `signs`, for an agent that can be told by its files."""
        return False

    def own_folder(self, directory: Path) -> str | None:
        """Where its state is, if the rest of `directory` is the user's project."""
        return None

    # Capturing

    def is_index(self, path: str) -> bool:
        """Rewritten as the agent works: read in one go just before the databases, pulled last."""
        return "/" not in path and path.endswith(".json")

    def follows_databases(self, path: str) -> bool:
        """Pointed to by the indexes or databases, so listed and read after them."""
        return False

    def is_login(self, path: str) -> bool:
        return path.rpartition("/")[2] == ".credentials.json"

    def needs(self, path: str) -> bool:
        """Whether excluding this file would break a resume. Session databases are implied."""
        return False

    def is_session_database(self, path: str) -> bool:
        """Asked of SQLite files, and of empty files named like one."""
        return is_near_top(path)

    def required_databases(self, view: RunView) -> list[str]:
        return []

    def attachments(self, view: RunView) -> list[Attachment]:
        return []

    # Judging

    def inspect(self, view: RunView) -> Inspection:
        """Judge the bytes alone: the answer must be the same on every machine."""
        return Inspection()

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        """History that went backwards since the last resumable manifest."""
        return []

    def inspect_origin(self, view: RunView) -> list[Finding]:
        """What only the capturing machine can see, and a snapshot must remember."""
        return []

    def commits(self, view: RunView, earlier: Mapping[str, str]) -> dict[str, str]:
        """By session, the git commit that its work rests on, in a repository outside the run."""
        return {}

    def inspect_machine(self, view: RunView, header: Header) -> list[Finding]:
        """What depends on this machine: outside paths, write access, locks."""
        return []

    def installed_version(self) -> str | None:
        return None

    def resume_command(self, directory: Path, header: Header, session: str | None) -> str | None:
        return None

    # Pulling

    def root_location(self, root: str, origin: str, to: Destination) -> Path | None:
        """Where this machine keeps an attached root. `origin` is the store's word: distrust it."""
        return None

    def admits(self, root: str, path: str, *, is_folder: bool, is_link: bool) -> bool:
        """Whether a pull may write `path` below an attached root."""
        return False

    def moved_workdir(self, cwd: str, header: Header, to: Destination) -> str:
        """Where one of `header.workdirs` is on this machine."""
        return to.move(cwd)

    def counterparts(self, stored: Manifest, local: Manifest) -> Iterable[tuple[str, str]]:
        """Pairs of keys in the two manifests' `workdirs` that mean the same place."""
        return [(key, key) for key in stored.header.workdirs]

    def renaming(self, header: Header, to: Destination) -> Callable[[str], str] | None:
        """New names for paths that spell out a place, such as a provider's project folder."""
        return None

    def adapt(self, adaptation: "Adaptation") -> None:
        """Edit the staged copy so that it works at its destination."""


def is_named_like_database(path: str) -> bool:
    return path.endswith(DATABASE_SUFFIXES)


def load_json(view: RunView, path: str, shape: type, findings: list[Finding]) -> Any:
    """The document if it is there and a `shape`; else None, with a finding if it is bad."""
    if not view.has_file(path):
        return None
    try:
        document = view.json(path)
    except ValueError as error:
        findings.append(finding("json-invalid", f"is not valid JSON: {error}", path))
        return None
    if not isinstance(document, shape):
        expected = "an array" if shape is list else "an object"
        findings.append(finding("json-invalid", f"does not hold {expected}", path))
        return None
    return document


def as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def dicts_in(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_path(value: object) -> str:
    """An absolute path that the system calls will take, or ""."""
    text = as_text(value)
    with suppress(UnicodeError):
        if os.fsencode(text).startswith(b"/") and "\0" not in text:
            return text
    return ""


def as_count(value: object) -> int:
    return value if isinstance(value, int) and 0 <= value < 2**63 else 0


def matches_any(patterns: Iterable[str]) -> Callable[[str], bool]:
    fullmatch = re.compile("|".join(patterns), re.DOTALL).fullmatch
    return lambda path: fullmatch(path) is not None
