"""export and import: one session, by way of a store, a file or a stream."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple

from manifests.base.errors import (
    ConflictError,
    NotFoundError,
    NotResumableError,
    UnavailableError,
    UsageError,
    disk_errors_explained,
)
from manifests.base.progress import Meter, OnProgress
from manifests.base.text import command
from manifests.system import disk
from manifests.system.scratch import Scratch
from runsync._api.arguments import StrPath, is_stored_run, local_path, open_remote, run_options
from runsync._api.lookalikes import (
    expand,
    is_session_file,
    refuse_document_lookalike,
    refuse_server_lookalike,
)
from runsync._api.session_sources import session_source
from runsync._process.isolation import isolated
from syncer.format import bundle
from syncer.repository.keys import WrongPasswordError
from syncer.repository.remote import Remote
from syncer.sessions import exporting, importing
from syncer.sessions.exporting import Earlier, ExportRequest, ExportResult
from syncer.sessions.importing import ImportRequest, ImportResult
from syncer.sessions.locate import locate
from syncer.sessions.parcel import on_disk
from syncer.stores.address import Address, is_url
from syncer.stores.named import NamedStore
from syncer.stores.options import StoreOptions
from syncer.stores.storage_options import takes_storage_options


class _Spool(NamedTuple):
    """A temporary store that stands for a file or a stream, which the worker cannot be given."""

    folder: Path
    name: str
    named: NamedStore | None = None  # the store on disk that the file is in

    def remote(self, store: StoreOptions) -> Remote:
        return on_disk(self.folder, self.name, store.with_named(self.named))


def export(
    session: str,
    destination: StrPath | BinaryIO,
    *,
    source: StrPath | None = None,
    at: int | str | datetime | None = None,
    with_changes: bool = False,
    encrypt: bool = False,
    accept: Sequence[str] = (),
    dry_run: bool = False,
    store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> ExportResult:
    """Take one session, with all that it needs, from a home or from a backup (`source`).

    `destination` is a store's URL, a file NAME.runsync, a binary stream, or "-" for stdout.
    Raises NotResumableError, or ConflictError if the destination holds something else.
    """
    request = ExportRequest(with_changes, encrypt, _checked(accept), dry_run)
    store = store or StoreOptions()
    with disk_errors_explained(), Scratch() as scratch:

        def to(place: str | _Spool, replaced: _Spool | None = None) -> ExportResult:
            return _export(session, place, replaced, source, at, request, store, progress=progress)

        if not isinstance(destination, str | os.PathLike) or destination == "-":
            stream = _standard_output() if isinstance(destination, str) else destination
            result = to(spool := _Spool(scratch.new_file(), "the output"))
            if not dry_run:
                _send(spool, stream)
            return result
        text, named = expand(destination)
        if not is_session_file(text):
            refuse_document_lookalike(text)
            return to(os.fspath(destination))
        file = _file_to_write(text)
        replaced = _earlier_file(file, named, scratch)
        result = to(spool := _Spool(scratch.new_file(), str(file), named), replaced)
        if not dry_run:
            disk.replace_file(file, bundle.pack(spool.folder))
        return result


def import_(
    source: StrPath | BinaryIO,
    *,
    project: StrPath | None = None,
    into: StrPath | None = None,
    with_changes: bool = False,
    at: int | str | datetime | None = None,
    accept: Sequence[str] = (),
    dry_run: bool = False,
    store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> ImportResult:
    """Verify an exported session, judge it, and add it to this machine's home, or to `into`.

    `source` is a store's URL, a file, a binary stream, or "-" for stdin. Raises NotResumableError
    or ConflictError with nothing written.
    """
    with disk_errors_explained(), Scratch() as scratch:
        folders = (None if each is None else local_path(each) for each in (project, into))
        request = ImportRequest(
            next(folders), next(folders), with_changes, at, _checked(accept), dry_run
        )
        place = _received(source, scratch)
        return _import(place, request, store or StoreOptions(), progress=progress)


@isolated
def _export(
    session: str,
    place: str | _Spool,
    replaced: _Spool | None,
    source: StrPath | None,
    at: int | str | datetime | None,
    request: ExportRequest,
    store: StoreOptions,
    *,
    progress: OnProgress | None = None,
) -> ExportResult:
    # One set of options serves both ends, so each end takes only those that are meant for it.
    is_shared = takes_storage_options(_address(place))
    homes = session_source(source, _for(source, store) if source and is_shared else store)
    meter = Meter(progress)
    own = store if isinstance(homes, list) else _for(place, store)
    named = (place if isinstance(place, _Spool) else expand(place)).named
    if not isinstance(homes, list) and not (request.encrypt or (named and named.encrypt)):
        own = replace(own, password=None, password_file=None)
    remote = _remote(place, own)
    earlier = _earlier(replaced, _for(replaced, store)) if replaced else None
    with locate(session, homes, at, meter) as found:
        return exporting.export(found, remote, request, meter, earlier)


@isolated
def _import(
    place: str | _Spool,
    request: ImportRequest,
    store: StoreOptions,
    *,
    progress: OnProgress | None = None,
) -> ImportResult:
    return importing.import_session(_remote(place, store), request, Meter(progress))


def _checked(accept: Sequence[str]) -> Sequence[str]:
    return run_options({"accept": accept}).accept


def _remote(place: str | _Spool, store: StoreOptions) -> Remote:
    return place.remote(store) if isinstance(place, _Spool) else open_remote(place, store)


def _address(place: "StrPath | _Spool") -> Address:
    return Address.parse(place.folder if isinstance(place, _Spool) else expand(place).url)


def _for(place: "StrPath | _Spool", store: StoreOptions) -> StoreOptions:
    if (address := _address(place)).service == "s3://":
        return store
    return StoreOptions(
        password=store.password,
        password_file=store.password_file,
        limit_rate=store.limit_rate,
        storage_options=store.storage_options if takes_storage_options(address) else None,
    )


def _standard_output() -> BinaryIO:
    if sys.stdout is None or sys.stdout.isatty():
        raise UsageError(
            "An export is binary, and the output is a terminal or is closed",
            "Pipe it, as in `| ssh HOST runsync import -`, or give a file NAME.runsync.",
        )
    sys.stdout.flush()
    return sys.stdout.buffer


def _send(spool: _Spool, stream: BinaryIO) -> None:
    try:
        for part in bundle.pack(spool.folder):
            left = memoryview(part)
            while left:  # an unbuffered stream may take only some of it
                left = left[stream.write(left) :]
        stream.flush()
    except BrokenPipeError:
        raise UnavailableError(
            "The receiving command ended before it had read the export",
            "Fix what that command reports, then run both again.",
        ) from None


def _file_to_write(text: str) -> Path:
    refuse_server_lookalike(text)
    file = Path(Address.parse(text).path)
    if not file.parent.is_dir():
        raise UsageError(f"There is no folder {file.parent}", "Create it, or check the path.")
    return file


def _earlier_file(file: Path, named: NamedStore | None, scratch: Scratch) -> _Spool | None:
    """An empty file, such as mktemp makes, holds nothing to lose."""
    if not file.exists() or (file.is_file() and file.stat().st_size == 0):
        return None
    spool = _Spool(scratch.new_file(), str(file), named)
    with _not_overwritten(spool.name):
        if not file.is_file():
            raise NotResumableError(f"{file} is not a file")
        with file.open("rb") as stream:
            bundle.unpack(stream, spool.name, spool.folder)
    return spool


def _earlier(spool: _Spool, store: StoreOptions) -> Earlier | None:
    with _not_overwritten(spool.name):
        return exporting.earlier_export(spool.remote(store))


@contextmanager
def _not_overwritten(name: str) -> Iterator[None]:
    try:
        yield
    except (NotResumableError, WrongPasswordError) as error:
        raise ConflictError(
            f"Not exported: {name} exists, and may hold something else. {error.message}",
            "Remove it, or give another name.",
        ) from None


def _received(source: StrPath | BinaryIO, scratch: Scratch) -> str | _Spool:
    if not isinstance(source, str | os.PathLike):
        return _spooled(source, "The input", scratch)
    if source == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise UsageError(
                "The input is a terminal or is closed, but an export is expected",
                "Pipe one in, as in `runsync export ID - | ssh HOST runsync import -`.",
            )
        return _spooled(sys.stdin.buffer, "The input", scratch)
    text, named = expand(source)
    path = os.path.expanduser(text)
    if (named or is_url(text)) and not is_session_file(text):
        return os.fspath(source)
    if is_session_file(text) and not os.path.exists(path := Address.parse(text).path):
        refuse_server_lookalike(text)
        raise NotFoundError(f"There is no file {text}", "Check the path.")
    if os.path.isdir(path) and not is_stored_run(f"{path}/"):
        raise UsageError(
            f"{text} is a folder, not an exported session",
            "If it is an agent's home or a backup: "
            f"{command('runsync', 'export', 'ID', '-', '--from', text)} | runsync import -",
        )
    if os.path.isdir(path) or not os.path.exists(path):
        return text
    with open(path, "rb") as stream:
        return _spooled(stream, text, scratch)._replace(named=named)


def _spooled(stream: BinaryIO, name: str, scratch: Scratch) -> _Spool:
    bundle.unpack(stream, name, folder := scratch.new_file())
    return _Spool(folder, name)
