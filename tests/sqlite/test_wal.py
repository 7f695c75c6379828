import sqlite3
from contextlib import closing

import pytest

from manifests.sqlite import wal
from tests.support.runs import execute, query


@pytest.mark.parametrize("page_size", [512, 4096, 65536])
@pytest.mark.parametrize("filling", ["randomblob(5000000)", "1"])
def test_sqlite_accepts_a_commit_that_runsync_wrote(tmp_path, page_size, filling):
    old, new = tmp_path / "old.db", tmp_path / "new.db"
    start = f"PRAGMA page_size={page_size}; PRAGMA journal_mode=WAL; CREATE TABLE t (body);"
    execute(old, start)
    execute(new, f"{start} INSERT INTO t VALUES ({filling})")
    data = new.read_bytes()
    pages = {at // page_size: data[at : at + page_size] for at in range(0, len(data), page_size)}
    (tmp_path / "old.db-wal").write_bytes(b"".join(wal.one_commit(pages, page_size, len(pages))))
    with closing(sqlite3.connect(old)) as database:
        assert database.execute("SELECT * FROM t").fetchall() == query(new, "SELECT * FROM t")
