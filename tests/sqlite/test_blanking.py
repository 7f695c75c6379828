import random
import sqlite3
from contextlib import closing

import pytest

from manifests.sqlite.blanking import find_blanks
from manifests.sqlite.header import content_hash
from manifests.sqlite.health import connect_immutable
from manifests.sqlite.structure.pages import Pages
from tests.support.runs import query

KEY = "sk-0123456"
SCHEMA = """
CREATE TABLE items (body); CREATE INDEX by_body ON items (body);
CREATE TABLE Logins (name PRIMARY KEY, value); CREATE INDEX by_value ON Logins (value);
CREATE TABLE pairs (name PRIMARY KEY, value) WITHOUT ROWID;
"""
EVERYTHING = "SELECT rowid, body FROM items UNION ALL SELECT * FROM pairs"


def blanked(file, name="copy"):
    with (
        closing(connect_immutable(file)) as database,
        file.open("rb") as source,
        file.with_name(name).open("wb") as target,
    ):
        find_blanks(["logins"], database, Pages(source)).write(source, target)
    return file.with_name(name)


def identity(file):
    with file.open("rb") as stream:
        return content_hash(stream)


def churn(file, rounds, *, history=True):
    """Writes and deletes rows of every size, so that pages pass from one table to another."""
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        database.executescript("PRAGMA secure_delete=OFF; PRAGMA synchronous=OFF")
        for _ in range(rounds):
            size, name = int(2 ** random.uniform(0, 17)), random.randrange(8)
            login = (name, KEY * (size // 10 + 1))
            database.execute("INSERT OR REPLACE INTO logins VALUES (?, ?)", login)
            if history:
                body = random.randbytes(int(2 ** random.uniform(0, 14)))
                database.execute("INSERT INTO items VALUES (?)", [body])
                database.execute("INSERT OR REPLACE INTO pairs VALUES (?, ?)", [name, body])
                database.execute("DELETE FROM items WHERE rowid = ?", [random.randrange(rounds)])


@pytest.mark.parametrize("page_size", [512, 4096, 65536])
@pytest.mark.parametrize("vacuum", ["NONE", "INCREMENTAL", "FULL"])
def test_the_copy_is_sound_and_has_every_other_row_but_no_byte_of_a_login(
    tmp_path, page_size, vacuum
):
    with closing(sqlite3.connect(file := tmp_path / "original")) as database:
        database.executescript(
            f"PRAGMA page_size={page_size}; PRAGMA auto_vacuum={vacuum};{SCHEMA}"
        )
    churn(file, 150)
    copy = blanked(file)
    assert KEY.encode() in file.read_bytes()
    assert KEY.encode() not in copy.read_bytes()
    assert query(copy, "PRAGMA integrity_check") == [("ok",)]
    assert query(copy, "SELECT * FROM logins") == []
    assert query(copy, EVERYTHING) == query(file, EVERYTHING)
    assert identity(blanked(copy, "again")) == identity(copy)
    if vacuum != "FULL":  # which moves other pages when a login shrinks
        churn(file, 20, history=False)
        assert identity(blanked(file, "later")) == identity(copy)
    churn(copy, 30)
    assert query(copy, "PRAGMA integrity_check") == [("ok",)]
