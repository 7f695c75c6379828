"""A private copy of a database and its logs, which is brought up to date until it is exact."""

import os
import stat
import time
from contextlib import suppress
from pathlib import Path

from manifests.system.disk import open_private, opened
from manifests.system.files import read_fully
from manifests.system.scan import FileStat, stat_of
from manifests.system.scratch import Scratch

_LOGS = ("-wal", "-journal")
_BLOCK = 2**18  # small enough for both sides of a comparison to stay in the processor's cache


def logs_of(database: Path) -> dict[str, FileStat]:
    """The WAL and the rollback journal, if they exist and are not empty."""
    stats = {end: stat_of(f"{database}{end}") for end in _LOGS}
    return {end: log for end, log in stats.items() if log and log.size and stat.S_ISREG(log.mode)}


class Draft:
    """Comparing is faster than writing, so each update after the first fits a shorter pause."""

    def __init__(self, source: Path, scratch: Scratch) -> None:
        self._source, self.scratch = source, scratch
        self._file: Path | None = None

    @property
    def file(self) -> Path:
        if self._file is None:
            # A recovery adds a log's pages to the copy, so each log counts twice.
            logs = sum(log.size for log in logs_of(self._source).values())
            self._file = self.scratch.new_file(self._source.lstat().st_size + 2 * logs)
        return self._file

    @property
    def has_logs(self) -> bool:
        return bool(logs_of(self.file))

    def update(self, descriptor: int, deadline: float = float("inf")) -> bool:
        """Copy from `descriptor`, the source's. False if `time.monotonic` passed the deadline."""
        if not _match(descriptor, self.file, deadline):
            return False
        logs = logs_of(self._source)
        for end in _LOGS:
            (copy := Path(f"{self.file}{end}")).unlink(missing_ok=True)
            if end in logs:
                # A writer that rolls back deletes its journal.
                with suppress(FileNotFoundError), opened(f"{self._source}{end}") as log:
                    if not _match(log, copy, deadline):
                        return False
        return True

    def clear(self) -> None:
        for end in ("", *_LOGS) if self._file else ():
            Path(f"{self._file}{end}").unlink(missing_ok=True)


def _match(source: int, target: Path, deadline: float) -> bool:
    """Write the blocks that differ."""
    with open(open_private(target, os.O_RDWR), "r+b") as copy:
        size = os.fstat(source).st_size
        for offset in range(0, size, _BLOCK):
            if time.monotonic() > deadline:
                return False
            block = read_fully(source, _BLOCK, offset)
            if block != os.pread(copy.fileno(), _BLOCK, offset):
                copy.seek(offset)
                copy.write(block)
        copy.truncate(size)
    return True
