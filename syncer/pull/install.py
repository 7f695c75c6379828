"""Move staged files into a directory that already exists, one rename at a time."""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from manifests.capture.git import Repositories
from manifests.model.compare import RESTORED_MODE_BITS
from manifests.model.manifest import Entry
from manifests.model.paths import SIDECARS, split_root
from manifests.system import disk, room
from syncer.pull.placement import Placement
from syncer.pull.staging import Staging, apply_metadata
from syncer.pull.target import kept_name


@dataclass
class Installer:
    """Every step is idempotent, so the next pull can finish an interrupted one."""

    placement: Placement
    staging: Staging
    local: Mapping[str, Entry]
    replaced: Path  # where local changes are set aside
    is_shared: Callable[[str], bool]  # a folder that other programs use too keeps its mode
    is_index: Callable[[str], bool]
    _touched: set[Path] = field(default_factory=set)
    _old_modes: dict[Path, int] = field(default_factory=dict)  # of folders made writable

    def install(self, aside: Collection[str], remove: Collection[str], *, attached: bool) -> None:
        """Install either the files under attached roots, or the run's own."""

        def selected(paths: Iterable[str]) -> list[str]:
            return [path for path in paths if bool(split_root(path)[0]) == attached]

        for path in sorted(selected(aside)):
            self._set_aside(path)
        git_part = Repositories(self.placement.entries).part
        removals = sorted(selected(remove), reverse=True)
        for path in (path for path in removals if git_part(path) != "objects"):
            self._remove(path)
        entries = [self.placement.entries[path] for path in selected(self.placement.entries)]
        folders = sorted((e for e in entries if e.kind == "directory"), key=lambda e: e.path)
        for entry in folders:
            self._make_folder(entry.path)
        files = [entry for entry in entries if entry.kind != "directory"]
        # Databases and indexes go last, so that they never refer to a file that is not there yet.
        # For the same reason a repository's refs follow its new objects, and old objects go last.
        files.sort(key=lambda e: git_part(e.path) == "refs")
        for entry in sorted(files, key=lambda e: (self.is_index(e.path), e.kind == "database")):
            if entry.path in self.staging.staged:
                self._put(entry)
            elif entry.has_bytes and self._metadata_differs(entry):
                apply_metadata(self.placement.location(entry.path), entry)
        for path in (path for path in removals if git_part(path) == "objects"):
            self._remove(path)
        for folder, mode in self._old_modes.items():
            with suppress(FileNotFoundError, NotADirectoryError):
                folder.chmod(mode)
        for entry in reversed(folders):
            place = self.placement.location(entry.path)
            is_stale = place in self._touched or self._metadata_differs(entry)
            if is_stale and not (self.is_shared(entry.path) and entry.path in self.local):
                apply_metadata(place, entry)
        self._flush()

    def _metadata_differs(self, entry: Entry) -> bool:
        here = self.local.get(entry.path)
        if here is None or here.mtime_ns != entry.mtime_ns:
            return True
        return bool((here.mode ^ entry.mode) & RESTORED_MODE_BITS)

    def _writable(self, path: str) -> Path:
        """The path's location. Its folder is made writable until the install ends."""
        place = self.placement.location(path)
        folder = place.parent
        if folder not in self._touched:
            if root := split_root(path)[0]:
                disk.make_folders(self.placement.roots[root])
            self._touched.add(folder)
            if folder.is_dir() and not os.access(folder, os.W_OK):
                self._old_modes[folder] = stat.S_IMODE(folder.stat().st_mode)
                folder.chmod(self._old_modes[folder] | stat.S_IRWXU)
        return place

    def _sidecars(self, path: str, incoming: Entry | None = None) -> Iterable[str]:
        kinds = {entry.kind for entry in (self.local.get(path), incoming) if entry}
        return [path + end for end in SIDECARS] if "database" in kinds else []

    def _set_aside(self, path: str) -> None:
        for each in (path, *self._sidecars(path)):
            if os.path.lexists(self.placement.location(each)):
                kept = self.replaced / kept_name(each)
                disk.make_folders(kept.parent)
                _move(self._writable(each), kept)
                self._touched.add(kept.parent)

    def _remove(self, path: str) -> None:
        """Remove a database before its WAL: a database left alone would pass for older work."""
        for each in (path, *self._sidecars(path)):
            if not os.path.lexists(self.placement.location(each)):
                continue
            place = self._writable(each)
            if not _is_folder(place):
                place.unlink()
            else:
                with suppress(OSError):  # the folder still holds files that must stay
                    place.rmdir()

    def _make_folder(self, path: str) -> None:
        if not _is_folder(self.placement.location(path)):
            self._remove(path)
            place = self._writable(path)
            place.mkdir(0o700)
            disk.hand_over(place, place.parent)
            self._touched.add(place)

    def _put(self, entry: Entry) -> None:
        place = self._writable(entry.path)
        if patch := self.staging.patches.pop(entry.path, None):
            patch.install(lambda: apply_metadata(place, entry))
            return
        sidecars = [self.placement.location(path) for path in self._sidecars(entry.path, entry)]
        if any(map(os.path.lexists, sidecars)) or _is_folder(place):
            self._remove(entry.path)
            for sidecar in sidecars:
                sidecar.unlink(missing_ok=True)
            # SQLite would replay an old WAL into the new database, so make its removal durable.
            disk.flush_path(place.parent)
        _move(Path(self.staging.location(entry.path)), place)

    def _flush(self) -> None:
        folders = [folder for folder in self._touched if os.access(folder, os.R_OK)]
        disk.flush_all(folders, {folder.stat().st_dev: folder for folder in folders}.values())


def _is_folder(place: Path) -> bool:
    return place.is_dir() and not place.is_symlink()


def _move(source: Path, target: Path) -> None:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        if _is_folder(source):
            shutil.move(source, target)
            return
        temporary = target.with_name(f".{target.name[:40]}{disk.TEMPORARY_SUFFIX}")
        temporary.unlink(missing_ok=True)
        remedy = "Free some space there, then run the command again."
        room.require_room(target.parent, source.lstat().st_size, "The pull", remedy)
        try:
            shutil.copy2(source, temporary, follow_symlinks=False)
            if not temporary.is_symlink():
                disk.flush_path(temporary)
            disk.hand_over(temporary, target.parent)
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
        source.unlink()
