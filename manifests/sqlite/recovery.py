"""Apply a crashed database's WAL or journal to a private copy, and detect lost commits."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from manifests.base.findings import Finding, finding
from manifests.model.manifest import DatabaseState
from manifests.sqlite import wal
from manifests.sqlite.header import DatabaseHeader, content_hash
from manifests.sqlite.health import describe, examine, raise_if_disk_error, rollback_reason, uri
from manifests.sqlite.schema import load_readable_schema


def recover(
    copy: Path, path: str, index: wal.WalIndex | None, *, deep: bool
) -> tuple[DatabaseState, wal.WalExtent | None]:
    """Recover `copy` in place, and return its state with any problem found."""
    log = Path(f"{copy}-wal")
    survey = wal.survey(log) if log.exists() else None
    state_before, hash_before = None, ""
    if survey:
        with copy.open("rb") as stream:
            hash_before = content_hash(stream)
        with suppress(sqlite3.Error, UnicodeError):  # unreadable alone after a cut-off checkpoint
            state_before = describe(copy)
    try:
        frames = _open_and_checkpoint(copy)
    except (sqlite3.Error, UnicodeError) as error:
        raise_if_disk_error(error, copy)
        failure = finding("database-corrupt", f"cannot be recovered: {error}", path)
        return DatabaseState(problem=failure), None
    state = examine(copy, path, deep=deep)
    problem = state.problem
    if survey and (lost := wal.loss(survey, index, frames)):
        problem = finding("wal-damaged", lost, f"{path}-wal")
    elif not problem and state_before and (rollback := rollback_reason(state_before, state)):
        problem = finding("wal-stale", f"would roll the database back: {rollback}", f"{path}-wal")
    without_wal = hash_before if frames > 0 else ""
    extent = wal.WalExtent(survey.salt, frames) if survey and survey.salt else None
    return state.model_copy(update={"problem": problem, "without_wal": without_wal}), extent


def missing_wal(file: Path, path: str, index: wal.WalIndex | None) -> Finding | None:
    """Detect a lost WAL: the `-shm` file records commits that never reached the database."""
    if index and index.frames > index.checkpointed:
        pages = DatabaseHeader.read(file).pages
        if 0 < pages < index.pages:
            message = f"has {pages} pages, but its -shm file knows of {index.pages}"
            return finding("wal-missing", f"{message}: the -wal file was left behind", path)
        # Only warn, because the -shm file may be left over from an older copy.
        message = "has no -wal file, but its -shm file knows of commits in one"
        return finding("wal-missing", message, path, severity="warns")
    return None


def _open_and_checkpoint(copy: Path) -> int:
    """Returns how many frames of the WAL were valid."""
    with closing(sqlite3.connect(uri(copy, "mode=rw"), uri=True)) as connection:
        load_readable_schema(connection)  # the first read replays the log; no row is written
        connection.execute("PRAGMA synchronous=OFF")
        return int(connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()[1])
