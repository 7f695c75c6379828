"""List a run's paths without opening a file."""

import os
import re
import stat
import time
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from manifests.base.errors import UsageError
from manifests.base.findings import Finding, finding
from manifests.model.manifest import LeftOut
from manifests.model.paths import STATE_FOLDER, under_root

# Two writes within one tick of the filesystem's clock leave the same timestamps.
FINE_TICK_NS = 20_000_000
COARSE_TICK_NS = 2_000_000_000

Excluded = Callable[[str, bool], bool]


class FileStat(NamedTuple):
    """The fields of `stat` that any write changes, unless it comes before `settled_at_ns`."""

    mode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileStat":
        return cls(
            status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
        )

    @property
    def settled_at_ns(self) -> int:
        """The end of the clock tick of the last change. Whole seconds imply a coarse clock."""
        return self.ctime_ns + (FINE_TICK_NS if self.ctime_ns % 10**9 else COARSE_TICK_NS)

    def is_fresh(self) -> bool:
        return time.time_ns() < self.settled_at_ns


def stat_of(path: Path | str) -> FileStat | None:
    try:
        return FileStat.of(os.lstat(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def exclusion(patterns: Sequence[str]) -> Excluded | None:
    """A test of (path, is a folder) against gitignore patterns."""
    if not patterns:
        return None
    from pathspec import GitIgnoreSpec

    try:
        spec = GitIgnoreSpec.from_lines(patterns)
    except (ValueError, re.error) as error:
        raise UsageError(f"Bad --exclude pattern: {error}", "Write it as in .gitignore.") from None
    return lambda path, is_folder: spec.match_file(path + "/" if is_folder else path)


@dataclass
class Listing:
    """The paths found, each folder before its contents."""

    excluded: Excluded | None = None
    wanted: Container[str] = ()
    stats: dict[str, FileStat] = field(default_factory=dict)
    left_out: list[LeftOut] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    started_ns: int = field(default_factory=time.time_ns)

    def add_tree(self, folder: Path | str, prefix: str = "") -> None:
        pending = [(str(folder), prefix)]
        while pending:
            place, prefix = pending.pop()
            try:
                with os.scandir(place) as found:
                    children = sorted([(child.name, child.path) for child in found])
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                self.unreadable(prefix.rstrip("/") or ".", error)
                continue
            folders = [
                (full, f"{prefix}{name}/")
                for name, full in children
                if self._add(prefix + name, name, full)
            ]
            pending.extend(reversed(folders))

    def add_attached(self, root: str, location: Path, paths: Iterable[str]) -> None:
        """Add `paths` below an attached root, with their parent folders and their contents."""
        self.excluded = None  # exclude patterns apply only to the run's own directory
        for path in sorted(set(paths)):
            parts = path.split("/")
            for depth, name in enumerate(parts, 1):
                below = "/".join(parts[:depth])
                key = under_root(root, below)
                if key in self.stats:
                    if not stat.S_ISDIR(self.stats[key].mode):
                        break
                elif not self._add(key, name, str(location / below)):
                    break
                elif depth == len(parts):
                    self.add_tree(location / below, key + "/")

    def unreadable(self, path: str, error: OSError) -> None:
        self.left_out.append(LeftOut(path=path, reason="unreadable"))
        self.findings.append(finding("file-unreadable", f"cannot be read: {error.strerror}", path))

    def _add(self, path: str, name: str, full: str) -> bool:
        """List one path, or note why it is left out. Returns whether it is a folder to enter."""
        if name == STATE_FOLDER:
            if path != name:
                self.left_out.append(LeftOut(path=path, reason="runsync"))
            return False
        try:
            file_stat = FileStat.of(os.lstat(full))
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            self.unreadable(path, error)
            return False
        kind = stat.S_IFMT(file_stat.mode)
        is_folder = kind == stat.S_IFDIR
        if self.excluded and path not in self.wanted and self.excluded(path, is_folder):
            self.left_out.append(LeftOut(path=path, reason="excluded"))
            return False
        if kind not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            self.left_out.append(LeftOut(path=path, reason="special"))
            return False
        self.stats[path] = file_stat
        return is_folder


def scan(directory: Path, excludes: Sequence[str], wanted: Container[str] = ()) -> Listing:
    listing = Listing(exclusion(excludes), wanted)
    listing.add_tree(directory)
    return listing
