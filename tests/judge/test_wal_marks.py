"""A WAL that is cut after a manifest was made, in a database with no counter that would fall."""

import os

import pytest

import runsync
from tests.support.runs import blocking, crash_after, execute

pytestmark = pytest.mark.usefixtures("in_process")

STEP = "UPDATE progress SET step = step + 1;"


@pytest.fixture
def database(tmp_path):
    (tmp_path / "run").mkdir()
    database = tmp_path / "run/steps.db"
    execute(database, "PRAGMA journal_mode=WAL; CREATE TABLE progress AS SELECT 0 AS step")
    crash_after(database, STEP * 4)
    database.with_name("steps.db-shm").unlink()
    runsync.manifest(database.parent)
    return database


def test_a_cut_wal_blocks(database):
    wal = database.with_name("steps.db-wal")
    os.truncate(wal, wal.stat().st_size - 100)
    assert blocking(runsync.check(database.parent)) == {"wal-damaged"}


@pytest.mark.parametrize("first", ["", "PRAGMA wal_checkpoint(RESTART);"], ids=["longer", "new"])
def test_a_wal_that_grew_or_began_again_passes(database, first):
    crash_after(database, first + STEP)
    assert runsync.check(database.parent).findings == []
