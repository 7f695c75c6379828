"""Keep this machine logged in when a pull replaces a database that holds its logins."""

import hashlib
import os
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
from manifests.sqlite.health import connect_immutable, quoted
from manifests.system import disk
from manifests.system.files import hash_prefix
from manifests.system.scratch import Scratch


class LocalLogins:
    """This machine's login rows.

    A pull removes a database before it renames the new one into place. So it first saves the rows
    in the run's state folder, where the next pull finds them if this one is killed in between.
    """

    def __init__(self, local: RunView, state_folder: Path) -> None:
        self._local, self._folder = local, state_folder / "logins"

    def read(self, path: str, tables: Collection[str]) -> tuple[Logins, Path]:
        """The rows, and the file that they came from."""
        logins, saved = _local_logins(self._local, path, tables), self._saved(path)
        if logins or not saved.is_file():
            return logins, self._local.location(path)
        with closing(connect_immutable(saved)) as database:
            return read_logins(database, tables), saved

    def save(self, path: str, tables: Collection[str]) -> None:
        if not (logins := _local_logins(self._local, path, tables)):
            return
        with closing(sqlite3.connect(":memory:")) as database:
            for table, rows in logins.items():
                columns = ", ".join(map(quoted, rows[0]))
                database.execute(f"CREATE TABLE {quoted(table)} ({columns})")
            with database:
                add_logins(database, logins)
            disk.make_folders(self._folder)
            disk.replace_file(self._saved(path), [database.serialize()])

    def discard(self) -> None:
        disk.remove_tree(self._folder)

    def _saved(self, path: str) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(path)).hexdigest()


def keep_logins(
    edits: Adaptation, local: LocalLogins, path: str, tables: Collection[str], scratch: Scratch
) -> None:
    """Add the local logins to a staged database, and give it the entry that a capture would."""
    logins, source = local.read(path, tables)
    if logins:
        try:
            with edits.database(path) as database:
                add_logins(database, logins)
        except sqlite3.Error as error:
            raise ConflictError(
                f"Not pulled: the logins in {source} do not fit the snapshot's database: {error}",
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
