"""What macOS, Windows, git and iCloud leave in a copy, or in place of a file."""

import pytest

import runsync
from tests.support.runs import blocking, execute, tree, unpack

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def database(tmp_path):
    database = unpack("openai-agents", tmp_path) / "openai-agents/sessions.db"
    execute(database, "PRAGMA wal_checkpoint(TRUNCATE)")
    return database


def add_litter(run, size):
    for path in list(run.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7".ljust(size, b"\0"))
    for name in (".DS_Store", "Thumbs.db"):
        (run / name).write_bytes(b"\1" * 1024)


@pytest.mark.parametrize("size", [163, 4096], ids=["tar", "FAT"])
def test_metadata_files_change_no_verdict_and_still_travel(strix, database, tmp_path, size):
    for run in (strix, database.parent):
        clean = runsync.check(run).findings
        add_litter(run, size)
        assert runsync.check(run).findings == clean
    assert runsync.push(strix, tmp_path / "store").resumable
    runsync.pull(tmp_path / "store", there := tmp_path / "there/strix_runs" / strix.name)
    assert {"._run.json", ".DS_Store"} <= tree(there).keys()


def test_metadata_files_alone_are_an_empty_run(database):
    add_litter(database.parent, 163)
    database.unlink()
    assert blocking(runsync.check(database.parent)) == {"run-empty"}


@pytest.mark.parametrize(
    ("name", "content", "tool"),
    [
        ("sessions.db", "version https://git-lfs.github.com/spec/v1\nsize 4096\n", "git-lfs"),
        ("sessions.db", "/annex/objects/SHA256E-s4096--5e.db\n", "git-annex"),
        (".sessions.db.icloud", "bplist00", "iCloud"),
    ],
)
def test_a_placeholder_for_a_database_blocks(database, name, content, tool):
    database.unlink()
    database.with_name(name).write_text(content)
    found = runsync.check(database.parent).findings[0]
    assert (found.severity, found.message) == ("blocks", f"is only a placeholder of {tool}")
