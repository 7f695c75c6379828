"""The edits that a pull makes to a staged run so that it works on this machine."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from manifests.base.documents import Model, Text
from manifests.base.errors import UnavailableError
from manifests.contract.agent import Destination
from manifests.contract.view import RunView
from manifests.model.manifest import Header
from manifests.sqlite.header import content_hash, keeping_newest_writer
from manifests.sqlite.health import uri
from manifests.sqlite.schema import SchemaTooNewError, writable
from manifests.system.files import hash_prefix


class Adapted(Model):
    """One change that a pull made so that the run works on this machine."""

    path: Text
    change: Text


@dataclass
class Adaptation:
    """Edits go to staged copies and update `view`; the destination is not touched.

    `header` is the snapshot's. `stage` returns a path's staged copy, and creates it if needed.
    """

    view: RunView
    header: Header
    to: Destination
    stage: Callable[[str], Path]
    notes: list[Adapted] = field(default_factory=list)
    # Called once the files are installed. Each returns the changes that it made outside the run.
    afterwards: list[Callable[[], list[Adapted]]] = field(default_factory=list)

    def note(self, path: str, change: str) -> None:
        self.notes.append(Adapted(path=path, change=change))

    def write(self, path: str, data: bytes) -> None:
        with self._editing(path) as file:
            file.write_bytes(data)

    @contextmanager
    def database(self, path: str) -> Iterator[sqlite3.Connection]:
        """A transaction on the staged database. It costs a copy and a hash, so open it to write."""
        self.view.close()
        try:
            with (
                self._editing(path) as file,
                keeping_newest_writer(file),
                closing(sqlite3.connect(uri(file, "mode=rw"), uri=True)) as connection,
                writable(connection),
                connection,
            ):
                yield connection
        except SchemaTooNewError as error:
            raise UnavailableError(
                f"{path} must be edited for this machine, but SQLite {sqlite3.sqlite_version} "
                f"cannot read its {error}",
                "Use a Python with a newer SQLite, and run the command again.",
            ) from None

    def relink(self, path: str, target: str) -> None:
        self.view.entries[path] = replace(self.view.entries[path], target=target)

    def touch(self, path: str, mtime_ns: int) -> None:
        os.utime(self.stage(path), ns=(mtime_ns, mtime_ns))
        self.view.entries[path] = replace(self.view.entries[path], mtime_ns=mtime_ns)

    @contextmanager
    def _editing(self, path: str) -> Iterator[Path]:
        file, entry = self.stage(path), self.view.entries[path]
        file.chmod(0o600)
        yield file
        with file.open("rb") as edited:
            size = os.fstat(edited.fileno()).st_size
            digest = hash_prefix(edited.fileno(), size)
            content = content_hash(edited) if entry.kind == "database" else ""
        self.view.entries[path] = replace(entry, size=size, blake3=digest, content=content)
        file.chmod(entry.mode & 0o777)
        os.utime(file, ns=(entry.mtime_ns, entry.mtime_ns))
