"""The staging area, where a pull writes and checks files before it installs them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from manifests.base.workers import Pool
from manifests.contract.view import RunView
from manifests.model.compare import RESTORED_MODE_BITS
from manifests.model.manifest import CHUNK_SIZE, DatabaseState, Entry
from manifests.model.paths import split_root
from manifests.sqlite.health import examine
from manifests.sqlite.image import Original
from manifests.system import disk, room
from manifests.system.scan import FileStat
from syncer.pull.patch import Patch, most_worth_patching
from syncer.pull.source import Source

_ZEROS = bytes(CHUNK_SIZE)
_FLUSH_STEP = 8 * 2**20
_NO_ROOM = "Free some space, or pull to another disk."
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW

Owner = tuple[int, int] | None


def owner_for(folder: Path) -> Owner:
    """When root pulls into a user's folder, the user must own the files to resume from them."""
    status = folder.stat()
    return (status.st_uid, status.st_gid) if os.geteuid() == 0 and status.st_uid != 0 else None


@dataclass
class Staging:
    """The run's files go under `tree`; those of attached roots under `attached`/ROOT."""

    tree: Path
    attached: Path
    owner: Owner = None
    staged: set[str] = field(default_factory=set)
    patches: dict[str, Patch] = field(default_factory=dict)  # staged, but not at their `location`
    relinked: dict[str, FileStat] = field(default_factory=dict)  # a patch changes the file's ctime
    _folders: set[str] = field(default_factory=set)

    def location(self, path: str) -> str:
        if "://" not in path:
            return f"{self.tree!s}/{path}"
        return "/".join((str(self.attached), *split_root(path)))

    def whole(self, path: str) -> Path:
        """A staged file that may be read and edited. A patch is turned into one."""
        if patch := self.patches.get(path):
            room.require_room(self.tree, patch.entry.size, "The pull", _NO_ROOM)
            self.write(patch.entry, patch.blocks())
            del self.patches[path]
        return Path(self.location(path))

    def patch(
        self, entry: Entry, original: Original, source: Source, local: RunView, *, deep: bool
    ) -> DatabaseState | None:
        """Stage only a database's changed pages. None if it must be written whole after all."""
        most = most_worth_patching(entry)
        if not (most and room.has_room(self.tree, 2 * most)):
            return None
        if (changes := source.changes(entry, local, most)) is None:
            return None
        patch = Patch(entry, original, self.tree.with_name(f"patch-{len(self.relinked)}"), changes)
        del changes
        is_staged = patch.stage()
        self.relinked[entry.path] = patch.file_stat
        if not is_staged:
            return None
        with Pool(1) as pool:
            checked = pool.submit(patch.examine, deep=deep)
            if not patch.matches_hash() or checked.result().problem:
                return None
        self.patches[entry.path] = patch
        self.staged.add(entry.path)
        return checked.result()

    def refuse_if_too_large(self, entries: Sequence[Entry], source: Source) -> None:
        """Refuse before writing, because filling the disk would harm other programs."""
        if not room.has_room(self.tree, sum(entry.size for entry in entries)):
            room.require_room(self.tree, source.size_without_holes(entries), "The pull", _NO_ROOM)

    def fill(
        self, entries: Sequence[Entry], source: Source, local: RunView, *, deep: bool
    ) -> dict[str, DatabaseState]:
        """Write the intact files. Databases come first, to be checked while the rest download."""
        ordered = sorted(entries, key=lambda entry: entry.kind != "database")
        checks: dict[str, Future[DatabaseState]] = {}
        with Pool(1) as pool:
            for entry, data in source.files(ordered, local):
                file = self.write(entry, data)
                if entry.path in source.damaged:
                    self.staged.discard(entry.path)
                    os.unlink(file)
                elif entry.kind == "database":
                    checks[entry.path] = pool.submit(examine, Path(file), entry.path, deep=deep)
            return {path: check.result() for path, check in checks.items()}

    def write(self, entry: Entry, data: Iterable[bytes]) -> str:
        file = self._make_parents(entry.path)
        descriptor = os.open(file, _CREATE, 0o600)
        try:
            size = flushed = 0
            has_hole = False
            for piece in data:
                if len(piece) == CHUNK_SIZE and piece == _ZEROS:
                    has_hole = True
                else:
                    _write_all(descriptor, piece, size)
                size += len(piece)
                if size - flushed >= _FLUSH_STEP:
                    disk.start_flush(descriptor, flushed, size - flushed)
                    flushed = size
            if has_hole:
                os.ftruncate(descriptor, size)
            apply_metadata(descriptor, entry, self.owner)
        except OSError as error:
            error.filename = error.filename or file
            raise
        finally:
            os.close(descriptor)
        self.staged.add(entry.path)
        return file

    def copy_in(self, entry: Entry, source: Path) -> None:
        room.require_room(self.tree, entry.size, "The pull", _NO_ROOM)
        with source.open("rb") as file:
            self.write(entry, iter(lambda: file.read(CHUNK_SIZE), b""))

    def link(self, entry: Entry) -> None:
        place = self._make_parents(entry.path)
        os.symlink(entry.target, place)
        os.utime(place, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
        if self.owner:
            os.chown(place, *self.owner, follow_symlinks=False)
        self.staged.add(entry.path)

    def complete_tree(self, entries: Mapping[str, Entry]) -> None:
        """Create every folder with its mode and mtime, for a tree that is published whole."""
        folders = [e for e in entries.values() if e.kind == "directory" and "://" not in e.path]
        for entry in folders:
            self._make_folder(self.location(entry.path))
        for entry in sorted(folders, key=lambda entry: entry.path, reverse=True):
            apply_metadata(self.location(entry.path), entry, self.owner)

    def flush(self) -> None:
        files = self.staged - self.patches.keys()  # a patch's log was flushed as it was written
        disk.flush_all([*map(self.location, files), *self._folders], [self.tree])

    def _make_parents(self, path: str) -> str:
        place = self.location(path)
        if (folder := place.rpartition("/")[0]) not in self._folders:
            self._make_folder(folder)
        return place

    def _make_folder(self, folder: str) -> None:
        missing = []
        while folder not in self._folders and not os.path.isdir(folder):
            missing.append(folder)
            folder = folder.rpartition("/")[0]
        self._folders.add(folder)
        for folder in reversed(missing):
            os.mkdir(folder, 0o700)
            if self.owner:
                os.chown(folder, *self.owner)
            self._folders.add(folder)


def apply_metadata(target: int | str | Path, entry: Entry, owner: Owner = None) -> None:
    if owner:
        os.chown(target, *owner)
    os.chmod(target, entry.mode & RESTORED_MODE_BITS)
    os.utime(target, ns=(entry.mtime_ns, entry.mtime_ns))


def _write_all(descriptor: int, data: bytes, offset: int) -> None:
    written = os.pwrite(descriptor, data, offset)
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)
