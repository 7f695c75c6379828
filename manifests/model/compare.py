"""Differences between two sets of entries, by content."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from manifests.base.findings import Finding, finding
from manifests.model.manifest import Entry, Manifest
from manifests.model.paths import parents_of, sidecar_owner

Change = Literal["added", "removed", "modified", "mode"]
# setuid and setgid are not compared: a pull never restores them, and folders can inherit setgid.
RESTORED_MODE_BITS = 0o1777


class Difference(NamedTuple):
    path: str
    change: Change
    old: Entry | None
    new: Entry | None


def differences(old: Mapping[str, Entry], new: Mapping[str, Entry]) -> Iterator[Difference]:
    for path, entry in new.items():
        before = old.get(path)
        if before is entry:
            continue
        if before is None:
            yield Difference(path, "added", None, entry)
        elif before.identity != entry.identity:
            yield Difference(path, "modified", before, entry)
        elif (before.mode ^ entry.mode) & RESTORED_MODE_BITS and entry.kind != "link":
            yield Difference(path, "mode", before, entry)
    for path, before in old.items():
        if path not in new:
            yield Difference(path, "removed", before, None)


def local_changes(position: Manifest, local: Manifest) -> Iterator[Difference]:
    """Changes since the last push or pull. What the rules leave out does not count as removed."""
    has_same_excludes = position.header.excludes == local.header.excludes
    reasons = ("login", "excluded") if has_same_excludes else ("login",)
    kept = {left.path for left in local.header.left_out if left.reason in reasons}
    return (
        change
        for change in differences(position.entries, local.entries)
        if kept.isdisjoint((change.path, *parents_of(change.path)))
    )


def mismatches(recorded: Manifest, actual: Manifest) -> Iterator[Finding]:
    """A finding for each difference between a copy and its manifest."""
    parents_of_missing = {
        parent
        for path, entry in recorded.entries.items()
        if entry.kind != "directory" and path not in actual.entries
        for parent in parents_of(path)
    }
    for path, change, old, new in differences(recorded.entries, actual.entries):
        if change == "modified" and old and new:
            yield finding("file-changed", _what_changed(old, new), path)
        elif change == "removed" and old and path not in parents_of_missing:
            is_disposable = old.kind == "directory" or path.endswith("-shm")
            missing = finding("file-missing", "is in the manifest but not here", path)
            yield missing.as_warning() if is_disposable else missing
        elif change == "added" and sidecar_owner(path) not in recorded.entries:
            yield finding("file-added", "is not in the manifest", path)
        elif change == "mode" and old and new:
            yield finding("mode-changed", f"has mode {new.mode:o}, not {old.mode:o}", path)


def _what_changed(old: Entry, new: Entry) -> str:
    if old.kind != new.kind:
        return f"was a {old.kind} and is now a {new.kind}"
    if old.kind == "database":
        return (
            "holds other commits than the manifest: it or its -wal was changed, cut or left behind"
        )
    if old.kind == "link":
        return f"points to {new.target}, not {old.target}"
    if old.size != new.size:
        return f"has {new.size:,} bytes, not {old.size:,}"
    return "has the recorded size but other content"
