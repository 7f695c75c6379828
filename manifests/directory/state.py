"""`.runsync/`: a run's manifest, its positions in stores, and its settings for this machine."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

from blake3 import blake3
from pydantic import Field

from manifests.base.documents import Model, StoredDict, StoredList, Text
from manifests.base.errors import NotResumableError, UnavailableError
from manifests.base.progress import Meter
from manifests.base.text import command
from manifests.directory.stat_cache import StatCache
from manifests.model.encoding import (
    MAX_LINE,
    Document,
    decode_manifest,
    encode_manifest,
    parse,
    require_known_format,
)
from manifests.model.manifest import FORMAT, Manifest
from manifests.model.paths import STATE_FOLDER
from manifests.model.report import stored_verdict
from manifests.system import disk
from manifests.system.files import OPEN_FLAGS
from manifests.system.machine import host_name, is_read_only, machine_id
from manifests.system.scan import stat_of

MANIFEST, STAGING = "manifest.jsonl", "staging"
_MANIFESTS, _LEDGER, _JOURNAL, _LOCAL = "manifests", "state.json", "journal.json", "local"
_SETTINGS, _STAT_CACHE = "settings.json", "stat-cache"
_PLACE = {"host", "machine", "stamp", "directory"}

ManifestId = Annotated[str, Field(pattern=r"^[0-9a-f]*$")]


class Position(Model):
    """The snapshot that a directory descends from, and the manifest of its files at that time."""

    snapshot: int
    record: int
    id: str
    manifest: ManifestId
    skipped: str = ""  # the unusable record that --fallback passed over; a push may follow it
    # This machine's settings that `manifest` lists, but of which the snapshot has no copy.
    kept: StoredList[Text] = []
    aside: bool = False  # the snapshot is stored aside, so no newer one carries its work on


class Ledger(Model):
    """The state that stays valid when the directory is copied elsewhere."""

    format: int = FORMAT
    baseline: ManifestId = ""  # the last resumable manifest
    positions: StoredDict[Text, Position] = {}
    pending: StoredDict[Text, Position] = {}  # commits whose outcome a crash may have hidden
    encrypted: bool = False
    # By URL: the exclude patterns that only a backup gave, and which apply to no other store.
    backup_excludes: StoredDict[Text, StoredList[Text]] = {}
    salvaged: Text = ""  # what a salvage lost; the files alone may show no sign of it


class Settings(Model):
    """Remembered options. They apply only on the machine and at the path where they were saved."""

    host: Text = ""
    machine: Text = ""
    stamp: Text = ""  # tells this `.runsync/` from a copy of it
    directory: Text = ""
    url: Text | None = None
    shorthand: Text | None = None  # `url` as NAME:PATH, if it was given so
    endpoint_url: Text | None = None
    profile: Text | None = None
    agent: Text | None = None  # as --agent named it: a built-in one, or a file
    rules: Text | None = None  # that file's text


def is_same_place(saved: Settings, here: Settings) -> bool:
    """Two of three signs must agree, because each can mislead alone.

    A Mac's host name follows the network, containers from one image can share a machine id, and
    several machines can mount one folder.
    """
    if saved.directory != here.directory:
        return False
    if not saved.machine:  # an earlier version saved only the host name
        return saved.host == here.host
    is_original = bool(saved.stamp) and saved.stamp == here.stamp
    return (saved.host == here.host) + (saved.machine == here.machine) + is_original >= 2


class Journal(Model):
    """An unfinished pull. `states` lists each `Entry.identity` that a path may have meanwhile."""

    url: Text
    states: StoredDict[Text, StoredList[Text]]
    replaced: Annotated[str, Field(pattern=r"^[0-9]{8}T[0-9.]+$")]  # its folder in `replaced/`
    as_typed: Text = ""  # only ever shown, in the command that finishes the pull


class State:
    """`folder` overrides where it is kept, for a directory that is still being staged."""

    def __init__(self, directory: Path, folder: Path | None = None) -> None:
        self.directory = directory
        self._own = folder or directory / STATE_FOLDER
        use_own = folder or _can_hold_state(self._own)
        self.folder = self._own if use_own else disk.cache_path("runs", directory)
        self._ledger: Ledger | None = None
        self._settings: Settings | None = None
        self._manifests: dict[bytes, Manifest] = {}

    @contextmanager
    def locked(self, meter: Meter, *, writing: bool) -> Iterator[None]:
        """Hold an flock, which a crash releases. A reader that finds no lock file creates none."""
        with ExitStack() as held:
            lock, descriptor = self.folder / "lock", None
            if writing:
                self._create()
                descriptor = disk.open_private(lock, os.O_RDWR)
            else:
                with suppress(OSError):
                    descriptor = os.open(lock, OPEN_FLAGS)
            if descriptor is not None:
                held.callback(os.close, descriptor)
                _wait_for_lock(descriptor, meter, writing)
                self.forget()
            if writing:
                self._remove_leftovers()
            yield

    def forget(self) -> None:
        """Drop the cached ledger and settings, which another command may have changed."""
        self._ledger = self._settings = None

    def holds_anything(self) -> bool:
        return any(self._find(name) for name in (MANIFEST, _LEDGER, _JOURNAL))

    @property
    def ledger(self) -> Ledger:
        self._ledger = self._ledger or self._read(_LEDGER, Ledger) or Ledger()
        return self._ledger

    @property
    def settings(self) -> Settings:
        self._settings = self._settings or self._saved_settings() or Settings()
        return self._settings

    def journal(self) -> Journal | None:
        return self._read(_JOURNAL, Journal)

    def manifest(self) -> Manifest | None:
        """The last manifest written. Raises if it is damaged, as nothing can then be verified."""
        if (file := self._find(MANIFEST)) is None:
            return None
        try:
            return self._load(file)
        except ValueError:
            raise NotResumableError(
                f"The manifest {file} is damaged",
                "Copy the run again; or, if you trust its files, run "
                f"{command('runsync', 'manifest', self.directory)}.",
            ) from None

    def intact_manifest(self) -> Manifest | None:
        with suppress(NotResumableError):
            return self.manifest()
        return None

    def baseline(self) -> Manifest | None:
        last = self.intact_manifest()
        if last and stored_verdict(last.header) == "resumable":
            return last
        return self.kept_manifest(self.ledger.baseline)

    def kept_manifest(self, manifest_id: str) -> Manifest | None:
        if file := self._find(f"{_MANIFESTS}/{manifest_id}.jsonl"):
            with suppress(ValueError):
                return self._load(file)
        return None

    def stat_cache(self) -> StatCache:
        manifest_id, _, keys = self.read_local(_STAT_CACHE).partition(b"\n")
        manifest = self.kept_manifest(manifest_id.decode()) if manifest_id.isalnum() else None
        return StatCache.from_bytes(keys, manifest) if manifest else StatCache()

    def read_local(self, name: str) -> bytes:
        """A cache's content; empty when it is absent, or was made elsewhere."""
        with suppress(OSError):
            if self.settings.host:
                return (self.folder / _LOCAL / name).read_bytes()
        return b""

    def identity(self) -> str:
        """Text that no copy of this `.runsync/` shares."""
        here = self._here()
        return f"{here.stamp} {here.directory}"

    def local_file(self, name: str) -> Path:
        """Where to write a cache."""
        if not self.settings.host:
            self.remember()
        disk.make_folders(self.folder / _LOCAL)  # the settings may be in a read-only `.runsync/`
        return self.folder / _LOCAL / name

    def remember(self, **settings: str | None) -> None:
        updated = self.settings.model_copy(
            update={**settings, **self._here().model_dump(include=_PLACE)}
        )
        if updated != self.settings:
            if not self.settings.host:
                disk.remove_tree(self.folder / _LOCAL)
            disk.make_folders(self.folder / _LOCAL)
            self._write(f"{_LOCAL}/{_SETTINGS}", updated)
            self._settings = updated

    def keep(self, manifest: Manifest) -> str:
        """Save a manifest, and return the id by which the ledger refers to it."""
        parts = encode_manifest(manifest)
        manifest_id = blake3(parts[-1]).hexdigest(16)
        disk.make_folders(self.folder / _MANIFESTS)
        disk.replace_file(self.folder / _MANIFESTS / f"{manifest_id}.jsonl", parts)
        return manifest_id

    def expect_commit(self, url: str, position: Position) -> None:
        self.update(pending={**self.ledger.pending, url: position})

    def adopt(
        self,
        manifest_id: str,
        manifest: Manifest,
        cache: StatCache | None = None,
        at: tuple[str, Position] | None = None,
    ) -> None:
        """Make a kept manifest the current one, and move to the position `at` a URL."""
        changes: dict[str, object] = {}
        if stored_verdict(manifest.header) == "resumable":
            changes.update(baseline=manifest_id, salvaged="")
        if at is not None:
            url, position = at
            changes["positions"] = {**self.ledger.positions, url: position}
            changes["pending"] = {u: p for u, p in self.ledger.pending.items() if u != url}
        self._link_current(self.folder / _MANIFESTS / f"{manifest_id}.jsonl")
        self.update(**changes)
        if cache is not None:
            parts = [manifest_id.encode(), b"\n", cache.to_bytes(manifest)]
            disk.replace_file(self.local_file(_STAT_CACHE), parts, durable=False)
        self._drop_unused_manifests(manifest_id)

    def forget_position(self, url: str) -> None:
        self.update(
            positions={u: p for u, p in self.ledger.positions.items() if u != url},
            pending={u: p for u, p in self.ledger.pending.items() if u != url},
        )

    def update(self, **changes: object) -> None:
        updated = self.ledger.model_copy(update=changes)
        if updated != self.ledger:
            self._write(_LEDGER, updated)
            self._ledger = updated

    def begin_pull(self, journal: Journal) -> None:
        self._write(_JOURNAL, journal)

    def end_pull(self) -> None:
        (self.folder / _JOURNAL).unlink(missing_ok=True)
        disk.flush_path(self.folder)

    def _create(self) -> None:
        for folder in (self.folder, self.folder / _MANIFESTS, self.folder / _LOCAL):
            if folder.is_symlink():
                raise UnavailableError(f"{folder} is a symbolic link", "Remove it.")
        disk.make_folders(self.folder)
        with suppress(FileExistsError):
            disk.write_new(self.folder / ".gitignore", [b"*\n"], durable=False)

    def _remove_leftovers(self) -> None:
        """Remove what a crashed command had half written."""
        disk.remove_tree(self.folder / STAGING)
        for folder in (self.folder, self.folder / _MANIFESTS, self.folder / _LOCAL):
            with suppress(FileNotFoundError):
                for name in os.listdir(folder):
                    if name.endswith(disk.TEMPORARY_SUFFIX):
                        os.unlink(folder / name)

    def _saved_settings(self) -> Settings | None:
        with suppress(UnavailableError):
            found = self._read(f"{_LOCAL}/{_SETTINGS}", Settings)
            if found and is_same_place(found, here := self._here()):
                # A named store can run a password command, so only the original may choose one.
                if found.shorthand and not (found.stamp and found.stamp == here.stamp):
                    return found.model_copy(update={"url": None, "shorthand": None})
                return found
        return None

    def _here(self) -> Settings:
        # No copy has the inode and ctime of this file, which is written only once.
        marker = stat_of(self.folder / ".gitignore")
        return Settings(
            host=host_name(),
            machine=machine_id(),
            stamp=f"{marker.inode}-{marker.ctime_ns}" if marker else "",
            directory=str(self.directory),
        )

    def _find(self, name: str) -> Path | None:
        """A read-only run can have state both in `.runsync/` and in the cache. Use the newer."""
        found = []
        for folder in {self.folder, self._own}:
            with suppress(OSError):
                # Only a regular file: reading a FIFO would block forever.
                if (folder / name).is_file() and os.access(folder / name, os.R_OK):
                    found.append(((folder / name).stat().st_mtime_ns, folder / name))
        return max(found)[1] if found else None

    def _read(self, name: str, model: type[Document]) -> Document | None:
        if (file := self._find(name)) is None:
            return None
        try:
            if file.stat().st_size > 4 * MAX_LINE:
                raise ValueError("it is too long")
            require_known_format(data := file.read_bytes(), str(file))
            return parse(model, data)
        except ValueError:
            raise UnavailableError(
                f"{file} is damaged", "Remove it; it holds none of the agent's work."
            ) from None

    def _write(self, name: str, document: Model) -> None:
        disk.replace_file(self.folder / name, [document.model_dump_json().encode(), b"\n"])

    def _load(self, file: Path) -> Manifest:
        """Several files often hold the same manifest, so cache it by its last line, the hash."""
        with file.open("rb") as opened:
            descriptor = opened.fileno()
            tail = os.pread(descriptor, 80, max(os.fstat(descriptor).st_size - 80, 0))
            if tail not in self._manifests:
                self._manifests[tail] = decode_manifest(opened)
        return self._manifests[tail]

    def _link_current(self, kept: Path) -> None:
        current = self.folder / MANIFEST
        with suppress(FileNotFoundError):
            if current.samefile(kept):
                return
        temporary = self.folder / (MANIFEST + disk.TEMPORARY_SUFFIX)
        temporary.unlink(missing_ok=True)
        try:
            os.link(kept, temporary)
        except OSError:  # a filesystem without hard links
            disk.write_new(temporary, [kept.read_bytes()])
        os.replace(temporary, current)

    def _drop_unused_manifests(self, current: str) -> None:
        positions = (*self.ledger.positions.values(), *self.ledger.pending.values())
        used = {current, self.ledger.baseline, *(position.manifest for position in positions)}
        for file in (self.folder / _MANIFESTS).iterdir():
            if file.name.removesuffix(".jsonl") not in used:
                file.unlink()


def _can_hold_state(folder: Path) -> bool:
    """A run can be read-only in part, such as only its files."""
    parts = (folder / name for name in ("lock", _MANIFESTS, _LOCAL))
    return _is_writable(folder) and not any(map(is_read_only, parts))


def _is_writable(folder: Path) -> bool:
    while not os.path.lexists(folder):
        folder = folder.parent
    return os.access(folder, os.W_OK | os.X_OK, effective_ids=True)


def _wait_for_lock(descriptor: int, meter: Meter, writing: bool) -> None:
    kind = fcntl.LOCK_EX if writing else fcntl.LOCK_SH
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        holder = os.pread(descriptor, 200, 0).decode(errors="replace").strip()
        meter.tell(f"Waiting for {holder or 'another runsync'}")
        fcntl.flock(descriptor, kind)
    except OSError:
        if writing:
            raise
    if writing:
        holder = f"{Path(sys.argv[0]).name} (pid {os.getpid()} on {host_name()})"
        os.pwrite(descriptor, holder.encode(errors="replace").ljust(200), 0)
