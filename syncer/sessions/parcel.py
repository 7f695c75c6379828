"""An exported session as a stored run: a small home, a label, and perhaps the project's changes."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from manifests.agents import table
from manifests.base.documents import Model
from manifests.base.errors import NotResumableError, UnavailableError, UsageError
from manifests.base.progress import Meter
from manifests.base.text import command
from manifests.base.workers import usable_cores
from manifests.model.encoding import parse, require_known_format
from manifests.model.manifest import FORMAT, Entry, Manifest
from manifests.model.paths import is_plain_relative
from manifests.sessions.git import Checkout, Name
from manifests.sessions.git_changes import Changes
from manifests.system import disk
from manifests.system.scratch import Scratch
from syncer.format.records import Snapshot
from syncer.format.stored_manifest import read_manifest, read_root
from syncer.repository.assembly import Assembly
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository
from syncer.stores.address import Address
from syncer.stores.options import StoreOptions
from syncer.stores.store import Store

LABEL = "runsync-session.label"
PACK = "runsync-changes.pack"
MAX_PATHS = 50_000
MAX_SIZE = 4 * 2**30
MAX_LABEL_SIZE = 2**17
MAX_ROOT_SIZE = 4 * 2**20
MAX_STREAM_SIZE = 16 * 2**20


class Label(Model):
    """Says which session the files are, and where it was."""

    format: int = FORMAT
    agent: Name
    session: Annotated[Name, Field(min_length=1)]
    home: Name
    project: Name = ""
    project_under_home: Name | None = None
    git: Checkout | None = None
    changes: Changes | None = None
    has_unsent_work: bool = False


class Parcel(NamedTuple):
    """A snapshot of an export, whose manifest is within the limits. All of it is untrusted."""

    repository: Repository
    label: Label
    manifest: Manifest
    assembly: Assembly


class NotAnExportError(UsageError):
    """The stored run is a whole home, or another run."""


def on_disk(folder: Path, name: str, options: StoreOptions) -> Remote:
    """The temporary store behind a file or a stream. Messages call it `name`."""
    if options.s3:
        raise UsageError(f"S3 options do not apply to {name}", "Drop them, or use s3://")
    store = Store(Address.parse(folder), options)
    store.url = name
    return Remote(store)


def excess(paths: int, size: int) -> str | None:
    if paths > MAX_PATHS:
        return f"has {paths:,} files, and an export holds at most {MAX_PATHS:,}"
    if size > MAX_SIZE:
        return f"has {size:,} bytes, and an export holds at most {MAX_SIZE:,}"
    return None


def open_parcel(repository: Repository, snapshot: Snapshot, meter: Meter) -> Parcel:
    url, reader = repository.store.as_typed, repository.pack_reader(usable_cores())
    if sum(chunk.size for chunk in snapshot.root) > MAX_ROOT_SIZE:
        raise _too_large(url, "has too large a manifest")
    root = read_root(snapshot, reader.read)
    if max(sum(c.size for c in stream) for stream in (root.entries, root.chunks)) > MAX_STREAM_SIZE:
        raise _too_large(url, "has too large a manifest")
    manifest, index = read_manifest(snapshot, reader.read)
    if (entry := manifest.entries.get(LABEL)) is None:
        raise NotAnExportError(
            f"{url} holds a whole run, not one exported session",
            f"Take one session with {command('runsync', 'export', 'ID', '-', '--from', url)} | "
            f"runsync import -, or all of it with {command('runsync', 'pull', url, 'DIR')}",
        )
    if problem := excess(len(manifest.entries), manifest.size):
        raise _too_large(url, problem)
    for each in manifest.entries.values():
        if each.kind == "link" or "://" in each.path:
            raise refusal(url, f"has a link or a file outside the home: {each.path}")
    assembly = Assembly(index.contents, reader, meter)
    return Parcel(repository, _read_label(url, entry, assembly), manifest, assembly)


def _read_label(url: str, entry: Entry, assembly: Assembly) -> Label:
    if entry.kind != "file" or entry.size > MAX_LABEL_SIZE:
        raise refusal(url, "has no valid label")
    document = b"".join(block for _, data in assembly.files([entry]) for block in data)
    _refuse_damage(url, assembly)
    try:
        require_known_format(document, url)
        label = parse(Label, document)
    except ValueError:
        raise refusal(url, "has no valid label") from None
    if not (label.home.startswith("/") and is_plain_relative(label.home[1:])):
        raise refusal(url, "names a home that cannot exist")
    if any("\0" in (text or "") for text in (label.session, *dict(label.git or {}).values())):
        raise refusal(url, "has no valid label")
    if not table.moves_sessions(label.agent):
        raise UsageError(
            f"{url} holds a session of {label.agent[:40]}, which this runsync cannot import",
            "Upgrade runsync.",
        )
    return label


@contextmanager
def unpacked(parcel: Parcel, meter: Meter) -> Iterator[tuple[Path, Path]]:
    """The home and the git pack, which may not exist, as private files in a scratch folder."""
    url, manifest = parcel.repository.url, parcel.manifest
    with Scratch() as scratch:
        (folder := scratch.new_file().resolve()).mkdir(0o700)
        # The session is extracted from these files once more, so there are two copies for a time.
        if shutil.disk_usage(folder).free < 2 * manifest.size:
            raise UnavailableError(
                f"{url} holds {manifest.size:,} bytes, and the temp folder lacks room for that",
                "Set TMPDIR to a folder with twice that much free space.",
            )
        home, pack = folder / "home" / Path(parcel.label.home).name, folder / PACK
        entries = [e for e in manifest.entries.values() if e.has_bytes and e.path != LABEL]
        meter.start("Verifying", sum(entry.size for entry in entries))
        try:
            home.mkdir(0o700, parents=True)
            for entry in manifest.entries.values():
                if entry.kind == "directory":
                    (home / entry.path).mkdir(0o700, parents=True, exist_ok=True)
            for entry, data in parcel.assembly.files(entries):
                _write(pack if entry.path == PACK else home / entry.path, entry, data)
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EILSEQ):
                raise refusal(url, "has a file name that cannot be used here") from None
            raise
        _refuse_damage(url, parcel.assembly)
        yield home, pack


def _write(file: Path, entry: Entry, data: Iterator[bytes]) -> None:
    disk.write_new(file, data, durable=False)
    file.chmod(0o600 | entry.mode & 0o100)
    os.utime(file, ns=(entry.mtime_ns, entry.mtime_ns))


def refusal(url: str, problem: str) -> NotResumableError:
    return NotResumableError(f"{url} {problem}", "Nothing was written. Export the session again.")


def _too_large(url: str, problem: str) -> NotResumableError:
    return NotResumableError(
        f"{url} {problem}", "Nothing was written. A whole home moves with push and pull."
    )


def _refuse_damage(url: str, assembly: Assembly) -> None:
    if assembly.damaged:
        remedy = "Nothing was written. Export the session again."
        raise NotResumableError(f"{url} is damaged", remedy, list(assembly.damaged.values()))
