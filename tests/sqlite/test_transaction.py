"""A live WAL database is read in place, and every image is what SQLite itself sees."""

import hashlib
import os
import sqlite3
from contextlib import closing, contextmanager

import pytest

from manifests.sqlite import locks
from manifests.sqlite.header import read_head
from manifests.sqlite.image import Copied, Guarded, Recovered, Unusable
from manifests.sqlite.take import Leeway, pin, take
from manifests.sqlite.transaction import InTransaction
from manifests.system.scratch import Scratch
from tests.support.runs import crash_after, execute, flip_bit
from tests.support.wal_writer import UPHEAVALS, grow, is_self_consistent, wal_writer

pytestmark = pytest.mark.skipif(not locks.CAN_HOLD, reason="needs open file description locks")

INSERT = "INSERT INTO items (body) VALUES (randomblob(9000))"
REWRITE = "UPDATE items SET body = randomblob(length(body))"
CHECKPOINT = "PRAGMA wal_checkpoint(PASSIVE)"
STATES = {
    "empty wal": ["PRAGMA wal_checkpoint(TRUNCATE)"],
    "all checkpointed": [REWRITE, CHECKPOINT],
    "none checkpointed": [REWRITE, INSERT],
    "restarted": [REWRITE, CHECKPOINT, INSERT],
    "shrunk": ["DELETE FROM items WHERE id > 3", "VACUUM"],
    "rolled back": [INSERT, "PRAGMA cache_size=2", "BEGIN", REWRITE, "ROLLBACK"],
}


@pytest.fixture(params=[4096])
def database(tmp_path, request):
    file = tmp_path / "session.db"
    schema = "CREATE TABLE items (id INTEGER PRIMARY KEY, body); CREATE INDEX i ON items (id, id)"
    settings = f"PRAGMA synchronous=OFF; PRAGMA page_size={request.param}; PRAGMA journal_mode=WAL"
    execute(file, f"{settings}; {schema}; {grow(0.3)}")
    return file


@contextmanager
def held(database, **leeway):
    with Scratch(database.parent) as scratch:
        how = Leeway(unlocked=False, hold=True, **leeway)
        yield take(pin("session.db", database, scratch, lambda: None, leeway=how), deep=False)


def pages(image):
    with image.open() as stream:
        return hashlib.sha256(b"".join(iter(lambda: stream.read(70_001), b""))).hexdigest()


@pytest.mark.parametrize("state", STATES)
def test_an_image_keeps_its_commit_through_checkpoints_restarts_and_vacuum(database, state):
    with wal_writer(database) as tell:
        tell(*STATES[state])
        for upheaval in UPHEAVALS:
            expected = tell("pages")
            with held(database) as image:
                for end in ("", "-shm"):  # drops the locks of this process's SQLite
                    read_head(f"{database}{end}")
                tell(upheaval, REWRITE, upheaval, INSERT, CHECKPOINT, REWRITE)
                assert (type(image), image.is_still_valid()) == (InTransaction, True)
                assert pages(image) == expected
                assert hashlib.sha256(image.connect().serialize()).hexdigest() == expected
                assert image.examine(deep=True).problem is None
                assert not list(database.parent.glob("runsync-scratch-*"))
            assert tell("PRAGMA wal_checkpoint(TRUNCATE)") == "[(0, 0, 0)]"
            tell(*STATES[state])


@pytest.mark.parametrize("database", [512, 65536], indirect=True)
def test_a_partly_checkpointed_wal_with_any_page_size(database):
    with wal_writer(database) as tell, wal_writer(database) as reader:
        tell(REWRITE)
        reader("BEGIN", "SELECT count(*) FROM items")
        tell("UPDATE items SET body = randomblob(10000) WHERE id % 2", INSERT, CHECKPOINT)
        expected = tell("pages")
        with held(database) as image:
            reader("COMMIT")
            tell(CHECKPOINT, REWRITE)
            assert pages(image) == expected
            assert hashlib.sha256(image.as_file().read_bytes()).hexdigest() == expected


@pytest.mark.parametrize("how", ["stay", "reconnect"])
def test_every_image_of_a_random_writer_is_a_committed_state(database, how):
    with wal_writer(database) as tell:
        tell(f"random 1 {how}")
        for _ in range(15):
            with held(database, rejoin=True) as image, closing(image.connect()) as connection:
                is_consistent, seen = is_self_consistent(connection), connection.serialize()
                with image.open() as stream:
                    is_same = stream.read() == seen
                assert (is_consistent and is_same) or type(image) is Guarded
                assert type(image) is Guarded or image.examine(deep=False).problem is None


def test_checkpoints_can_be_let_pass_at_the_price_of_the_image(database):
    with wal_writer(database) as tell:
        tell(INSERT)
        with held(database) as image:
            tell(grow(1))
            assert 10**6 < image.wal_growth() < 2 * 10**6
            assert tell("PRAGMA wal_checkpoint(TRUNCATE)").startswith("[(1,")
            image.let_checkpoints_pass()
            assert tell("PRAGMA wal_checkpoint(TRUNCATE)") == "[(0, 0, 0)]"
            assert not image.is_still_valid()


def test_a_write_that_ignores_the_locks_is_noticed(database):
    with wal_writer(database), held(database) as image:
        os.truncate(database, 8192)
        assert not image.is_still_valid()


def test_a_wal_that_does_not_match_its_index_is_left_to_sqlite(database):
    with wal_writer(database) as tell:
        tell(INSERT)
        with open(f"{database}-wal", "r+b") as wal:
            os.pwrite(wal.fileno(), bytes(8), 40)  # the first frame's salt
        with held(database) as image:
            assert type(image) is Copied


def test_a_writer_can_come_and_go_under_a_closed_database(database):
    execute(database, grow(1))
    before = database.read_bytes()
    with held(database) as image:
        with wal_writer(database) as tell:
            tell(REWRITE)
        assert (type(image), image.is_still_valid()) == (Guarded, True)
        assert pages(image) == hashlib.sha256(before).hexdigest()
    with wal_writer(database) as tell:
        tell("close")
    assert [file.name for file in database.parent.glob("session.db*")] == ["session.db"]


@pytest.mark.parametrize(("rejoin", "kind"), [(False, Recovered), (True, InTransaction)])
def test_a_wal_that_nobody_has_open_is_joined_only_with_leave(database, rejoin, kind):
    crash_after(database, INSERT)
    with held(database, rejoin=rejoin) as image, closing(image.connect()) as connection:
        assert (type(image), image.original.live) == (kind, False)
        assert connection.execute("SELECT count(*) FROM items").fetchone() == (31,)


@pytest.mark.parametrize("offset", [17, 3000, -1])
def test_a_damaged_wal_is_never_joined(database, offset):
    crash_after(database, INSERT)
    flip_bit(database.with_name("session.db-wal"), offset)
    index = read_head(f"{database}-shm", 136)
    with held(database, rejoin=True) as image:
        assert (type(image), image.state.problem.code) == (Unusable, "wal-damaged")
    assert read_head(f"{database}-shm", 136) == index


def test_a_released_image_lends_no_connection(database):
    with wal_writer(database), held(database) as image:
        image.release()
        with pytest.raises(sqlite3.Error):
            image.connect()


@pytest.mark.parametrize("check", [True, False])
def test_a_main_file_that_was_cut_short_under_its_wal_is_corrupt(database, check):
    with wal_writer(database) as tell:
        tell("PRAGMA user_version=1")
        os.truncate(database, database.stat().st_size - 100)
        with held(database) as image:
            assert "is cut short" in image.examine(deep=False, check=check).problem.message
