"""Log what goes wrong during a job: as a warning once for each cause, and then as information."""

import logging
import re
import time
from collections.abc import Iterable

from manifests.base.errors import RunsyncError
from manifests.base.findings import Finding
from manifests.base.text import printable

logger = logging.getLogger("runsync")

# Messages with one cause differ in their counts, times, and the random names of packs.
_VARYING = re.compile(r"[0-9a-f]{8,}|[0-9]+")
_CODES_SHOWN = 3
_SILENT_SECONDS = 300
# These only warn, but mean that a snapshot lacks something or may hold it torn.
_GAPS = ("database-busy", "database-withheld", "repository-incomplete", "file-unstable")


class Notices:
    def __init__(self) -> None:
        self._causes: set[tuple[object, ...]] = set()
        self._owes_relief = False
        self._unsaved_since: float | None = None

    def trouble(self, what: str, error: RunsyncError) -> None:
        cause = what, _VARYING.sub("", error.message), *sorted(_codes(error))
        is_new = cause not in self._causes
        self._causes.add(cause)
        logger.log(logging.WARNING if is_new else logging.INFO, "%s", described(what, error))
        self._owes_relief |= is_new and what in ("Checkpoint skipped", "Checkpoint failed")

    def gaps(self, findings: Iterable[Finding]) -> None:
        for found in findings:
            if found.code in _GAPS and (cause := (found.code, found.path)) not in self._causes:
                self._causes.add(cause)
                gap = f"{found.path}: {found.message} [{found.code}]"
                logger.warning("Checkpoint incomplete: %s", printable(gap))

    def still_unsaved(self, error: RunsyncError) -> None:
        """Warn of a long gap that no warning covers: a late DIR, or a cause that has come back."""
        if self._unsaved_since is None:
            self._unsaved_since = time.monotonic()
        elif not self._owes_relief and time.monotonic() - self._unsaved_since >= _SILENT_SECONDS:
            self._owes_relief = True
            what = f"No checkpoint for {_SILENT_SECONDS // 60} minutes"
            logger.warning("%s", described(what, error))

    def relief(self) -> None:
        """Say that the work is safe again, if a warning has said that it was not."""
        self._unsaved_since = None
        if self._owes_relief:
            self._owes_relief = False
            logger.warning("Checkpoints are being stored again")


def described(what: str, error: RunsyncError) -> str:
    codes = "".join(f" [{code}]" for code in _codes(error)[:_CODES_SHOWN])
    return printable(f"{what}: {error.message}{codes}")


def _codes(error: RunsyncError) -> list[str]:
    return list(dict.fromkeys(found.code for found in error.findings))
