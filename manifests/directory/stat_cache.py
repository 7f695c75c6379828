"""Which files are known not to have changed since they were last hashed."""

import stat
from array import array
from dataclasses import dataclass, field

from manifests.model.manifest import DatabaseState, Entry, Manifest
from manifests.system.processes import mapped_inodes
from manifests.system.scan import FileStat


class MappedFiles:
    """Finds the files that can change without their stat, by a write to a dirty mapped page."""

    def __init__(self) -> None:
        self._inodes: set[int] | None = None
        self.any_found = False

    def includes(self, file_stat: FileStat) -> bool:
        """Ask before the file is read. A later mapping changes the mtime as it writes."""
        if self._inodes is None:
            self._inodes = mapped_inodes()
        self.any_found |= (is_mapped := file_stat.inode in self._inodes)
        return is_mapped


@dataclass
class StatCache:
    entries: dict[str, Entry] = field(default_factory=dict)
    keys: dict[str, int] = field(default_factory=dict)
    databases: dict[str, DatabaseState] = field(default_factory=dict)

    def lookup(self, path: str, file_stat: FileStat) -> Entry | None:
        if self.keys.get(path) != hash(file_stat):
            return None
        entry = self.entries[path]
        recorded = (entry.size, entry.mtime_ns, entry.mode)
        actual = (file_stat.size, file_stat.mtime_ns, stat.S_IMODE(file_stat.mode))
        return entry if recorded == actual else None

    def remember(self, entry: Entry, file_stat: FileStat, scan_started_ns: int) -> None:
        # A second write within one clock tick leaves the stat unchanged, so a file changed
        # this recently must be hashed again next time.
        if file_stat.settled_at_ns < scan_started_ns:
            self.entries[entry.path] = entry
            self.keys[entry.path] = hash(file_stat)

    def remember_dated(self, entry: Entry, file_stat: FileStat | None) -> None:
        """For a file that was just given `entry`'s mtime. If that is past, any write changes it."""
        if file_stat and not file_stat._replace(ctime_ns=entry.mtime_ns).is_fresh():
            self.entries[entry.path] = entry
            self.keys[entry.path] = hash(file_stat)

    def still_true_of(self, manifest: Manifest) -> "StatCache":
        """The cache reduced to the files whose entries and states in `manifest` are unchanged."""
        states = manifest.header.databases
        same = {
            path: self.keys[path]
            for path, entry in self.entries.items()
            if entry == manifest.entries.get(path)
            if entry.kind == "file" or self.databases.get(path) == states.get(path)
        }
        return StatCache(dict(manifest.entries), same)

    def to_bytes(self, manifest: Manifest) -> bytes:
        """One key for each of the manifest's entries, in their order."""
        return array("q", (self.keys.get(path, 0) for path in manifest.entries)).tobytes()

    @classmethod
    def from_bytes(cls, data: bytes, manifest: Manifest) -> "StatCache":
        if len(data) != 8 * len(manifest.entries):
            return cls()
        pairs = zip(manifest.entries, array("q", data), strict=True)
        keys = {path: key for path, key in pairs if key}
        return cls(manifest.entries, keys, manifest.header.databases)
