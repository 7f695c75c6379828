"""Notice that a run has changed, from `stat` alone. It opens no file, so any process may do it."""

import stat
from dataclasses import dataclass
from pathlib import Path

from manifests.model.manifest import Manifest
from manifests.model.paths import parent_of, split_root
from manifests.system.scan import Listing, exclusion

# Further ahead than this, a time is from a wrong clock rather than a fresh write.
_CLOCK_SKEW_NS = 60 * 10**9


@dataclass(frozen=True)
class Watch:
    """What belongs to a run besides its directory, and what does not."""

    excludes: tuple[str, ...] = ()
    attached: tuple[tuple[str, str, tuple[str, ...]], ...] = ()  # root, location, paths

    @classmethod
    def of(cls, manifest: Manifest) -> "Watch":
        tops: dict[str, list[str]] = {root: [] for root in manifest.header.roots}
        for path in manifest.entries if tops else ():
            root, below = split_root(path)
            if root and parent_of(path) is None:
                tops[root].append(below)
        attached = (
            (root, place, tuple(tops[root])) for root, place in manifest.header.roots.items()
        )
        return cls(tuple(manifest.header.excludes), tuple(attached))

    def fingerprint(self, directory: Path) -> int | None:
        """None when a write is so fresh that the next might leave no trace."""
        listing = Listing(exclusion(self.excludes))
        listing.add_tree(directory)
        listing.excluded = None
        for root, location, paths in self.attached:
            listing.add_attached(root, Path(location), paths)
        # Readers touch a database's -shm file, and runsync's state touches the folder.
        stats = tuple(
            (path, file_stat.mode if stat.S_ISDIR(file_stat.mode) else file_stat)
            for path, file_stat in listing.stats.items()
            if not path.endswith("-shm")
        )
        is_fresh = any(
            listing.started_ns < file_stat.settled_at_ns < listing.started_ns + _CLOCK_SKEW_NS
            for file_stat in listing.stats.values()
        )
        return None if is_fresh else hash(stats)
