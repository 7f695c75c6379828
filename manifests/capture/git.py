"""Take each git repository in a run consistently, without git: its refs first, then its objects.

Git writes an object before anything that points to it, and never edits one. So the objects listed
after the refs were read hold all that those refs need, unless a gc deleted some meanwhile.
"""

import os
import re
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Literal

from manifests.base.findings import Finding, finding
from manifests.model.manifest import LeftOut
from manifests.model.paths import parents_of
from manifests.system.scan import FileStat, Listing

if TYPE_CHECKING:
    from manifests.capture.collect import Collector

Part = Literal["temporary", "refs", "objects"]
Stats = dict[str, FileStat]

_ROUNDS = 20
_EXACT_ROUNDS = 5  # after these, refs may come from different moments; each is still whole
_PAUSE_SECONDS = 0.01
# Only git's own names, because a bare repository can hold a user's files, such as `Cargo.lock`.
_ADMIN = r"(?:worktrees/[^/]+/)?"
_FILES = r"(?:[A-Z_]*HEAD|AUTO_MERGE|MERGE_\w+|index|config(?:\.worktree)?|packed-refs|shallow)"
_FOLDERS = r"(?:refs|logs|reftable|rebase-apply|rebase-merge|sequencer)"
_PARTS = (
    rf"(?P<temporary>{_ADMIN}(?:(?:{_FILES}|gc\.(?:log|pid)|next-index-\d+|{_FOLDERS}/.+)\.lock"
    r"|packed-refs\.new|gc\.pid|index\.stash\.\d+(?:\.lock)?|info/refs_\w{6})"
    r"|objects/(?:.+\.lock|(?:.+/)?(?:tmp_|\.tmp-|incoming-).+|info/packs_\w{6}))"
    # The commit graph and the multi-pack index point to objects, as refs do.
    rf"|(?P<refs>{_ADMIN}(?:{_FILES}|{_FOLDERS}(?:/.+)?|sharedindex\.\w+|gitdir|commondir|locked)"
    r"|worktrees(?:/[^/]+)?|objects/(?:info(?:/.+)?|pack/multi-pack-index.*))"
    r"|(?P<objects>objects(?:/.+)?|lfs(?:/objects(?:/.+)?)?)"
)
_ESSENTIAL = (
    r"objects(?:/[0-9a-f]{2}(?:/.+)?|/pack(?:/.+\.(?:pack|idx))?)?"
    r"|(?:refs|reftable|lfs)(?:/.+)?|packed-refs"
)
# The folders of objects through which the pointers among them are reached.
_ABOVE_REFS = ("objects", "objects/pack")


class Repositories:
    """The `.git` folders, bare repositories and submodules among some paths."""

    def __init__(self, paths: Collection[str]) -> None:
        beside_head = (path.removesuffix("HEAD") for path in paths if path.endswith("HEAD"))
        self.prefixes = {
            prefix
            for prefix in beside_head
            if prefix[-1:] in ("", "/") and f"{prefix}objects" in paths and f"{prefix}refs" in paths
        }

    def locate(self, path: str) -> tuple[str, Part] | None:
        """The repository's prefix and the part, for a path that git rewrites as it works."""
        end = len(path) if self.prefixes else -1
        while end >= 0:
            end = path.rfind("/", 0, end)
            if (prefix := path[: end + 1]) in self.prefixes:
                part = _part(path[end + 1 :])
                return (prefix, part) if part else None
        return None

    def part(self, path: str) -> Part | None:
        found = self.locate(path)
        return found[1] if found else None

    def without(self, paths: Iterable[str]) -> list[str]:
        return [p for p in paths if not self.locate(p)] if self.prefixes else list(paths)


@lru_cache(maxsize=2**14)
def _part(path: str) -> Part | None:
    found = re.fullmatch(_PARTS, path, re.DOTALL)
    parts: tuple[Part, ...] = ("temporary", "refs", "objects")
    return next(part for part in parts if found[part]) if found else None


def broken_by_excludes(listing: Listing) -> Iterator[Finding]:
    """A warning for each repository that is stored without something that git cannot remake."""
    excluded = [left.path for left in listing.left_out if left.reason == "excluded"]
    repositories = Repositories({*listing.stats, *excluded} if excluded else ())
    lost: dict[str, str] = {}
    for path in excluded:
        prefix, part = repositories.locate(path) or ("", "temporary")
        if part != "temporary" and re.fullmatch(_ESSENTIAL, path.removeprefix(prefix)):
            lost.setdefault(prefix, path.removeprefix(prefix))
    for prefix, name in lost.items():
        if f"{prefix}HEAD" in listing.stats:
            message = f"an exclude drops {name}, so the copy of this git repository is broken"
            yield finding("repository-incomplete", message, prefix[:-1] or ".")


def collect_with_repositories(collector: "Collector", paths: Collection[str]) -> None:
    """Collect `paths`. Repositories go last, because a database or transcript may name a commit."""
    listing = collector.listing
    repositories = Repositories(listing.stats)
    collector.collect(repositories.without(paths))
    scanned: dict[str, Stats] = {}
    for path in paths if repositories.prefixes else ():
        if found := repositories.locate(path):
            scanned.setdefault(found[0], {})[path] = listing.stats[path]

    def borrowers_first(prefix: str) -> tuple[bool, str]:
        return f"{prefix}objects/info/alternates" not in listing.stats, prefix

    for prefix in sorted(scanned, key=borrowers_first):
        if not _Taking(collector, prefix, scanned[prefix]).take():
            message = "kept changing, so the copy of this git repository may lack refs or objects"
            listing.findings.append(finding("repository-moving", message, prefix[:-1] or "."))


class _Taking:
    """One repository. Each round reads only what differs from the round before."""

    def __init__(self, collector: "Collector", prefix: str, scanned: Stats) -> None:
        self._collector, self._listing, self._prefix = collector, collector.listing, prefix
        self._folder = collector.location(prefix)
        self._known: dict[Part, Stats] = {"temporary": {}, "refs": {}, "objects": {}}
        for path, file_stat in scanned.items():
            self._known[self._part_of(path) or "refs"][path] = file_stat

    def take(self) -> bool:
        """Whether some round saw the same refs throughout, and lost no object to a gc."""
        self._leave_out_temporary_files()
        before = self._known["objects"]
        for number in range(_ROUNDS):
            if number:
                time.sleep(_PAUSE_SECONDS * (number // 2))
                before = self._list("objects")
            is_in_gc = os.path.lexists(self._folder / "gc.pid")
            refs = self._list_refs(is_in_gc)
            has_refs = self._read("refs", refs)
            again = self._list_refs(is_in_gc)
            is_still = _files(again) == _files(refs)
            if number >= _EXACT_ROUNDS:
                is_still = _files(again).keys() == _files(refs).keys()
            objects = self._list("objects")
            has_objects = self._read("objects", objects)
            if has_refs and is_still and has_objects and _files(before).keys() <= objects.keys():
                return True
        return False

    def _leave_out_temporary_files(self) -> None:
        """A copied lock would stop every git command that needs it."""
        temporary = self._known["temporary"]
        self._collector.collect([path for path in temporary if path in self._listing.wanted])
        for path in temporary:
            if path not in self._listing.wanted:
                del self._listing.stats[path]
                self._listing.left_out.append(LeftOut(path=path, reason="excluded"))

    def _list_refs(self, is_in_gc: bool) -> Stats:
        """A gc deletes commits before it rewrites the commit graph, a cache that lists them."""
        refs, graph = self._list("refs"), f"{self._prefix}objects/info/commit-graph"
        stale = [
            p for p in refs if is_in_gc and p.startswith(graph) and p not in self._listing.wanted
        ]
        return {path: was for path, was in refs.items() if path not in stale}

    def _list(self, part: Part) -> Stats:
        """Names are sorted, so loose objects are listed before the pack that may replace them."""
        excluded, wanted = self._listing.excluded, self._listing.wanted

        def is_skipped(path: str, is_folder: bool) -> bool:
            leads_on = part == "refs" and path[len(self._prefix) :] in _ABOVE_REFS
            if self._part_of(path) != part and not leads_on:
                return True
            return excluded is not None and path not in wanted and excluded(path, is_folder)

        fresh = Listing(is_skipped)
        fresh.add_tree(self._folder, self._prefix)
        self._listing.findings += [f for f in fresh.findings if f not in self._listing.findings]
        found = {path: was for path, was in fresh.stats.items() if self._part_of(path) == part}
        is_login = self._collector.agent.is_login
        return {p: was for p, was in found.items() if p in self._listing.stats or not is_login(p)}

    def _read(self, part: Part, listed: Stats) -> bool:
        """Make the part's entries those of `listed`. Returns False if a file vanished first."""
        collector, listing, known = self._collector, self._listing, self._known[part]
        self._forget(
            {p for p, was in known.items() if not _is_same_kind(was, listed.get(p))}, known
        )
        collector.change_seen |= _files(listed) != _files(known)
        unreadable = {left.path for left in listing.left_out if left.reason == "unreadable"}
        unread = [
            path
            for path, now in listed.items()
            if (path not in collector.entries and (path not in unreadable or _is_folder(now)))
            or (path in collector.entries and _differs(part, known.get(path), now))
        ]
        self._known[part] = listed
        for path in unread:
            collector.entries.pop(path, None)
            listing.stats[path] = listed[path]
        already = len(listing.left_out)
        collector.collect(unread)
        added = listing.left_out[already:]
        listing.left_out[already:] = [left for left in added if left.reason != "vanished"]
        return all(left.reason != "vanished" for left in added)

    def _forget(self, gone: set[str], known: Stats) -> None:
        """A folder that is gone, such as a removed worktree's, takes all its files with it."""
        stats = self._listing.stats
        if any(_is_folder(known[path]) for path in gone):
            gone = gone | {path for path in stats if not gone.isdisjoint(parents_of(path))}
        for path in gone:
            stats.pop(path, None)
            self._collector.entries.pop(path, None)

    def _part_of(self, path: str) -> Part | None:
        return _part(path[len(self._prefix) :])


def _is_folder(file_stat: FileStat) -> bool:
    return stat.S_ISDIR(file_stat.mode)


def _files(stats: Stats) -> Stats:
    return {path: file_stat for path, file_stat in stats.items() if not _is_folder(file_stat)}


def _is_same_kind(was: FileStat, now: FileStat | None) -> bool:
    return now is not None and stat.S_IFMT(was.mode) == stat.S_IFMT(now.mode)


def _differs(part: Part, was: FileStat | None, now: FileStat) -> bool:
    """An object is named after its content, and git touches its mtime whenever it is reused."""
    return was is None or (was.size != now.size if part == "objects" else was != now)
