"""The errors that reach users, split by what the caller can do about them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from errno import EDQUOT, ENOSPC
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from manifests.base.findings import Finding


class ExitCode(IntEnum):
    OK = 0
    NOT_RESUMABLE = 1
    USAGE = 2
    CONFLICT = 3
    UNAVAILABLE = 4
    NOT_FOUND = 5


def worst(codes: Sequence[int]) -> int:
    """The exit code for several results: NOT_RESUMABLE if any has it, or else the highest."""
    return ExitCode.NOT_RESUMABLE if ExitCode.NOT_RESUMABLE in codes else max(codes, default=0)


class RunsyncError(Exception):
    """`message` names the thing and the cause; `remedy` says what to do next."""

    exit_code: ClassVar[ExitCode] = ExitCode.UNAVAILABLE
    code: ClassVar[str] = "unavailable"

    def __init__(self, message: str, remedy: str = "", findings: "Sequence[Finding]" = ()) -> None:
        super().__init__(message)
        self.message = message
        self.remedy = remedy
        self.findings = list(findings)


class NotResumableError(RunsyncError):
    """Damage, a mismatch or a blocking finding."""

    exit_code = ExitCode.NOT_RESUMABLE
    code = "not-resumable"


class UsageError(RunsyncError):
    """Wrong arguments or configuration, or a wrong password."""

    exit_code = ExitCode.USAGE
    code = "usage"


class ConflictError(RunsyncError):
    """Continuing would overwrite or roll back somebody's work."""

    exit_code = ExitCode.CONFLICT
    code = "conflict"


class UnavailableError(RunsyncError):
    """The network, the credentials or the disk failed, so the outcome is unknown."""


class NotFoundError(RunsyncError):
    """There is no such run, snapshot or file."""

    exit_code = ExitCode.NOT_FOUND
    code = "not-found"


def explained(error: Exception) -> RunsyncError:
    """Any exception as an error with a remedy, so that users see no traceback."""
    if isinstance(error, RunsyncError):
        return error
    if not isinstance(error, OSError):
        return UnavailableError(
            f"runsync met a fault of its own: {type(error).__name__}: {error}",
            "Set RUNSYNC_DEBUG=1 for the traceback, and report it.",
        )
    place = f"{error.filename}: " if isinstance(error.filename, str) else ""
    remedy = (
        "Free some space there and in the temp folder (TMPDIR), then run the command again."
        if error.errno in (ENOSPC, EDQUOT)
        else "Fix that, then run the command again."
    )
    return UnavailableError(f"{place}{error.strerror or error}", remedy)


def is_disk_full(error: RunsyncError) -> bool:
    return isinstance(error.__cause__, OSError) and error.__cause__.errno in (ENOSPC, EDQUOT)


@contextmanager
def disk_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise explained(error) from error
