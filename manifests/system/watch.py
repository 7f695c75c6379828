"""Detect changes to a run by `stat` alone. No file is opened, so no SQLite lock can be lost."""

import stat
from pathlib import Path
from typing import NamedTuple

from manifests.model.manifest import Manifest
from manifests.model.paths import parent_of, split_root
from manifests.system.scan import scan

# A timestamp further in the future than this comes from a wrong clock, not a recent write.
_CLOCK_SKEW_NS = 60 * 10**9


class Fingerprint(NamedTuple):
    stats: int
    wal_databases: tuple[Path, ...]  # a commit to one of these can end without changing a stat


class Watch(NamedTuple):
    """The paths to watch: the directory and its attached files, less the excluded ones."""

    excludes: tuple[str, ...] = ()
    attached: tuple[tuple[str, str, tuple[str, ...]], ...] = ()  # root, location, paths

    @classmethod
    def of(cls, manifest: Manifest) -> "Watch":
        roots = manifest.header.roots
        tops: dict[str, list[str]] = {root: [] for root in roots}
        for path in manifest.entries if roots else ():
            root, below = split_root(path)
            if root and parent_of(path) is None:
                tops[root].append(below)
        attached = tuple((root, place, tuple(tops[root])) for root, place in roots.items())
        return cls(tuple(manifest.header.excludes), attached)

    def fingerprint(self, directory: Path) -> Fingerprint | None:
        """A hash of all stats. None if a write is so recent that another might not change them."""
        listing = scan(directory, self.excludes)
        for root, location, paths in self.attached:
            listing.add_attached(root, Path(location), paths)
        watched = {
            # As root, SQLite sets the owner of each WAL that it opens, which changes the ctime.
            path: found._replace(ctime_ns=found.mtime_ns) if path.endswith("-wal") else found
            for path, found in listing.stats.items()
            if not path.endswith("-shm")  # mere readers change these
        }
        # Ignore folder times, which runsync changes.
        stats = tuple(
            (path, file_stat.mode if stat.S_ISDIR(file_stat.mode) else file_stat)
            for path, file_stat in watched.items()
        )
        is_fresh = any(
            listing.started_ns < file_stat.settled_at_ns < listing.started_ns + _CLOCK_SKEW_NS
            for file_stat in watched.values()
        )
        places = {"": directory} | {root: Path(location) for root, location, _ in self.attached}
        with_wal = (split_root(p.removesuffix("-wal")) for p in watched if p.endswith("-wal"))
        databases = tuple(places[root] / below for root, below in with_wal)
        return None if is_fresh else Fingerprint(hash(stats), databases)
