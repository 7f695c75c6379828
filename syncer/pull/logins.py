"""Keep this machine logged in when a pull replaces a database that holds its logins."""

import sqlite3
from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from manifests.base.errors import ConflictError
from manifests.capture.login_rows import (
    Logins,
    add_logins,
    is_without_logins,
    read_logins,
    write_without_logins,
)
from manifests.contract.adaptation import Adaptation
from manifests.contract.view import RunView
from manifests.model.manifest import Entry
from manifests.sqlite.header import content_hash
from manifests.sqlite.health import connect_immutable
from manifests.system.files import hash_prefix
from manifests.system.scratch import Scratch


def keep_logins(
    edits: Adaptation, local: RunView, path: str, tables: Collection[str], scratch: Scratch
) -> None:
    """Add the local logins to a staged database, and give it the entry that a capture would."""
    if logins := _local_logins(local, path, tables):
        try:
            with edits.database(path) as database:
                add_logins(database, logins)
        except sqlite3.Error as error:
            raise ConflictError(
                f"Not pulled: the logins in {local.location(path)} do not fit the snapshot's "
                f"database: {error}",
                "Move that file and its -wal and -shm away, pull again, and log in again.",
            ) from None
        edits.note(path, "this machine's logins kept")
    if is_without_logins(edits.header, path):
        entries = edits.view.entries
        entries[path] = _as_captured(entries[path], edits.stage(path), tables, scratch)


def _local_logins(local: RunView, path: str, tables: Collection[str]) -> Logins:
    """A damaged database may give none. It is a local change, so the pull sets it aside."""
    if path in local.databases:
        image = local.images.get(path)
        with (
            suppress(sqlite3.Error),
            closing(image.connect() if image else connect_immutable(local.location(path))) as here,
        ):
            return read_logins(here, tables)
    return {}


def _as_captured(entry: Entry, file: Path, tables: Collection[str], scratch: Scratch) -> Entry:
    copy = scratch.new_file(entry.size)
    with file.open("rb") as source, closing(connect_immutable(file)) as database:
        if not write_without_logins(tables, database, source, copy):
            return entry
    with copy.open("rb") as opened:
        size = copy.stat().st_size
        digest = hash_prefix(opened.fileno(), size)
        return replace(entry, size=size, blake3=digest, content=content_hash(opened))
