"""Move staged files into a directory that already exists, one rename at a time."""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from manifests.model.compare import RESTORED_MODE_BITS
from manifests.model.manifest import Entry
from manifests.model.paths import SIDECARS, split_root
from manifests.system import disk
from syncer.pull.placement import Placement
from syncer.pull.staging import Staging, apply_metadata
from syncer.pull.target import kept_name

_FEW_FOLDERS = 32


@dataclass
class Installer:
    """Every step can be repeated, so the next pull can finish what a crash cut short."""

    placement: Placement
    staging: Staging
    local: Mapping[str, Entry]
    replaced: Path  # where files that were changed here are kept
    _touched: set[Path] = field(default_factory=set)
    _opened: dict[Path, int] = field(default_factory=dict)  # read-only folders, with their modes

    def install(
        self,
        target: Mapping[str, Entry],
        aside: Collection[str],
        remove: Collection[str],
        goes_last: Callable[[str], bool],
        is_shared: Callable[[str], bool],
    ) -> None:
        """`is_shared` names folders that are not the run's alone, whose modes stay as they are."""
        for path in sorted(aside):
            self._set_aside(path)
        for path in sorted(remove, reverse=True):
            self._clear(path)
        folders = sorted((e for e in target.values() if e.kind == "directory"), key=_by_path)
        for entry in folders:
            self._make_folder(entry.path)
        files = [entry for entry in target.values() if entry.kind != "directory"]
        for entry in sorted(files, key=lambda e: (goes_last(e.path), e.kind == "database")):
            if entry.path in self.staging.staged:
                self._put(entry)
            elif entry.has_bytes and self._metadata_differs(entry):
                apply_metadata(self.placement.location(entry.path), entry)
        for folder, mode in self._opened.items():
            with suppress(FileNotFoundError, NotADirectoryError):
                folder.chmod(mode)
        for entry in reversed(folders):
            place = self.placement.location(entry.path)
            is_due = place in self._touched or self._metadata_differs(entry)
            if is_due and not (is_shared(entry.path) and entry.path in self.local):
                apply_metadata(place, entry)
        self._flush()

    def _metadata_differs(self, entry: Entry) -> bool:
        here = self.local.get(entry.path)
        if here is None or here.mtime_ns != entry.mtime_ns:
            return True
        return bool((here.mode ^ entry.mode) & RESTORED_MODE_BITS)

    def _writable(self, path: str) -> Path:
        """The path's location, in a folder that we may change."""
        place = self.placement.location(path)
        folder = place.parent
        if folder not in self._touched:
            if root := split_root(path)[0]:
                disk.make_folders(self.placement.roots[root])
            self._touched.add(folder)
            if folder.is_dir() and not os.access(folder, os.W_OK):
                self._opened[folder] = stat.S_IMODE(folder.stat().st_mode)
                folder.chmod(self._opened[folder] | stat.S_IRWXU)
        return place

    def _sidecars(self, path: str, coming: Entry | None = None) -> Iterable[str]:
        kinds = {entry.kind for entry in (self.local.get(path), coming) if entry}
        return [path + end for end in SIDECARS] if "database" in kinds else []

    def _set_aside(self, path: str) -> None:
        for each in (path, *self._sidecars(path)):
            if os.path.lexists(self.placement.location(each)):
                kept = self.replaced / kept_name(each)
                disk.make_folders(kept.parent)
                _move(self._writable(each), kept)
                self._touched.add(kept.parent)

    def _clear(self, path: str) -> None:
        """A database goes before its sidecars: without its WAL it would pass for older work."""
        for each in (path, *self._sidecars(path)):
            if not os.path.lexists(self.placement.location(each)):
                continue
            place = self._writable(each)
            if not _is_folder(place):
                place.unlink()
            else:
                with suppress(OSError):  # it holds something that is not ours
                    place.rmdir()

    def _make_folder(self, path: str) -> None:
        if not _is_folder(self.placement.location(path)):
            self._clear(path)
            place = self._writable(path)
            place.mkdir(0o700)
            disk.hand_over(place, place.parent)
            self._touched.add(place)

    def _put(self, entry: Entry) -> None:
        place = self._writable(entry.path)
        sidecars = [self.placement.location(path) for path in self._sidecars(entry.path, entry)]
        if any(map(os.path.lexists, sidecars)) or _is_folder(place):
            self._clear(entry.path)
            for sidecar in sidecars:
                sidecar.unlink(missing_ok=True)
            # An old WAL must never meet the new database, not even after a power cut.
            disk.flush_path(place.parent)
        _move(Path(self.staging.location(entry.path)), place)

    def _flush(self) -> None:
        folders = [folder for folder in self._touched if os.access(folder, os.R_OK)]
        if len(folders) > _FEW_FOLDERS:
            for folder in {folder.stat().st_dev: folder for folder in folders}.values():
                disk.flush_filesystem(folder)
        else:
            for folder in folders:
                disk.flush_path(folder)


def _by_path(entry: Entry) -> str:
    return entry.path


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
        try:
            shutil.copy2(source, temporary, follow_symlinks=False)
            if not temporary.is_symlink():
                disk.flush_path(temporary)
            disk.hand_over(temporary, target.parent)
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
        source.unlink()
