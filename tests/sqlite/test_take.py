"""Each state of a database gives its own kind of image, and callers need no file behind it."""

import io
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from manifests.contract.view import RunView
from manifests.model.manifest import Entry
from manifests.sqlite.image import Copied, DatabaseImage, InPlace, Recovered, Unusable
from manifests.sqlite.take import Leeway, pin, take
from manifests.system.scan import stat_of
from manifests.system.scratch import Scratch
from tests.support.runs import crash_after, execute, flip_bit

INSERT = "INSERT INTO items VALUES (1);"


@pytest.fixture
def database(tmp_path):
    file = tmp_path / "session.db"
    execute(file, f"PRAGMA journal_mode=WAL; CREATE TABLE items (body); {INSERT}")
    while stat_of(file).is_fresh():
        time.sleep(0.01)
    return file


@pytest.fixture
def taken(database, tmp_path):
    with Scratch(tmp_path) as scratch:

        def take_with(**leeway):
            pinned = pin("session.db", database, scratch, lambda: None, leeway=Leeway(**leeway))
            return take(pinned, deep=False)

        yield take_with


def rows(image):
    with closing(image.connect()) as connection:
        return connection.execute("SELECT count(*) FROM items").fetchone()[0]


def test_an_idle_database_is_read_in_place_until_it_changes(database, taken):
    image = taken()
    assert (type(image), rows(image), image.is_cacheable()) == (InPlace, 1, True)
    assert image.is_still_valid()
    execute(database, INSERT)
    assert not image.is_still_valid()


def test_a_copy_outlasts_a_change(database, taken):
    image = taken(unlocked=False)
    execute(database, INSERT)
    assert (type(image), rows(image), image.is_cacheable()) == (Copied, 1, False)
    assert image.is_still_valid()


def test_a_database_in_use_is_backed_up_with_its_wal(database, taken):
    code = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.executescript(sys.argv[2]); "
    words = [sys.executable, "-c", code + "print(flush=True); sys.stdin.read()", database, INSERT]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        image = taken()
    assert (type(image), rows(image), image.original.live) == (Copied, 2, True)


def test_a_crashed_database_is_recovered(database, taken):
    crash_after(database, INSERT)
    image = taken()
    assert (type(image), rows(image)) == (Recovered, 2)
    assert image.examine(deep=False).without_wal


def test_a_damaged_wal_makes_the_database_unusable(database, taken):
    crash_after(database, INSERT)
    flip_bit(database.with_name("session.db-wal"), 17)
    unusable = taken()
    assert (type(unusable), unusable.state.problem.code) == (Unusable, "wal-damaged")


def test_a_view_reads_an_image_that_is_not_a_file(tmp_path):
    connection = sqlite3.connect(":memory:")
    connection.executescript(f"CREATE TABLE items (body); {INSERT}")
    data = connection.serialize()

    class InMemory(DatabaseImage):
        def open(self):
            return io.BytesIO(data)

        def connect(self):
            return connection

    entries = {"d": Entry("d", "database", 0o600, 0, len(data))}
    view = RunView(tmp_path, entries, source=None, images={"d": InMemory(None, None)})
    with closing(view):
        assert view.read("d") == data
        assert view.database("d").execute("SELECT body FROM items").fetchall() == [(1,)]
