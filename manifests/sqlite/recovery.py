"""Fold a crashed database's sidecars into a private copy of it."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from manifests.base.findings import Finding, finding
from manifests.model.manifest import DatabaseState
from manifests.sqlite import wal
from manifests.sqlite.header import DatabaseHeader, content_hash
from manifests.sqlite.health import describe, examine, raise_if_disk_trouble, rollback_reason, uri


def recover(copy: Path, path: str, index: wal.WalIndex | None, *, deep: bool) -> DatabaseState:
    """Recover `copy` in place, and say what became of it."""
    log = Path(f"{copy}-wal")
    survey = wal.survey(log) if log.exists() else None
    bare_state, bare_hash = None, ""
    if survey:
        bare_hash = content_hash(copy)
        with suppress(sqlite3.Error, UnicodeError):  # mid-checkpoint it means nothing alone
            bare_state = describe(copy)
    try:
        frames = _open_and_checkpoint(copy)
    except (sqlite3.Error, UnicodeError) as error:
        if isinstance(error, sqlite3.Error):
            raise_if_disk_trouble(error, copy)
        return DatabaseState(
            problem=finding("database-corrupt", f"cannot be recovered: {error}", path)
        )
    state = examine(copy, path, deep=deep)
    problem = state.problem
    if survey and (lost := wal.loss(survey, index, frames)):
        problem = finding("wal-damaged", lost, f"{path}-wal")
    elif not problem and bare_state and (rollback := rollback_reason(bare_state, state)):
        problem = finding("wal-stale", f"would roll the database back: {rollback}", f"{path}-wal")
    without_wal = bare_hash if frames > 0 else ""
    return state.model_copy(update={"problem": problem, "without_wal": without_wal})


def missing_wal(file: Path, path: str, index: wal.WalIndex | None) -> Finding | None:
    """For a database without a WAL: its `-shm` may remember pages that it does not have."""
    if index and index.frames > index.checkpointed:
        pages = DatabaseHeader.read(file).pages
        if 0 < pages < index.pages:
            message = f"has {pages} pages, but its -shm file knows of {index.pages}"
            return finding("wal-missing", f"{message}: the -wal file was left behind", path)
        # The -shm file may as well be left over from an older copy.
        message = "has no -wal file, but its -shm file knows of commits in one"
        return finding("wal-missing", message, path, severity="warns")
    return None


def _open_and_checkpoint(copy: Path) -> int:
    """Returns how many frames of the WAL were valid."""
    with closing(sqlite3.connect(uri(copy, "mode=rw"), uri=True)) as connection:
        connection.execute("PRAGMA synchronous=OFF")
        connection.execute("SELECT count(*) FROM sqlite_master").fetchone()
        return int(connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()[1])
