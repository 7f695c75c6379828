"""What format 1 stored opens in every later version. Never regenerate the fixture.

It holds one history twice, plain and encrypted, each with the directory that pushed it:
1, pruned; 2, with an attached root; 3, not resumable; 4, found damaged by a scrub; 5, which healed
that; and 6. `unfinished` is a pull of 6 that stopped halfway.
"""

import fsspec
import pytest

import runsync
from tests.support.runs import blocking, query, tree, unpack

pytestmark = pytest.mark.usefixtures("in_process")

NAME = "app-example-com_1a2b"


@pytest.fixture
def frozen(tmp_path):
    folder, memory = unpack("format-1", tmp_path / "frozen"), fsspec.filesystem("memory")
    for kind in ("plain", "encrypted"):
        memory.put(f"{folder}/{kind}/store/", f"/format-1/{kind}", recursive=True)
    yield folder
    memory.rm("/format-1", recursive=True)


@pytest.fixture(params=["plain", "encrypted"])
def kind(request, frozen, monkeypatch):
    if request.param == "encrypted":
        monkeypatch.setenv("RUNSYNC_PASSWORD", "format one")
    return frozen / request.param


def contents(run):
    """But for the database, whose WAL a pull folds in."""
    return {path: seen for path, seen in tree(run, times=False).items() if "agents.db" not in path}


def history(run):
    return query(run / ".state/agents.db", "SELECT * FROM agent_messages")


def test_the_newest_snapshot_restores_whole(kind, tmp_path):
    pulled = runsync.pull(kind / "store", copy := tmp_path / NAME)
    assert (pulled.snapshot, pulled.resumable, pulled.host) == (6, True, "laptop")
    assert contents(copy) == contents(kind / "run")
    assert len(history(copy)) == 33
    assert history(copy) == history(kind / "run")


def test_the_log_keeps_its_verdicts_prunes_and_scrubs(kind, tmp_path):
    listed = {each.number: each.verdict for each in runsync.log(kind / "store").snapshots}
    assert sorted(listed) == [2, 3, 4, 5, 6]
    assert sorted(number for number in listed if listed[number] == "resumable") == [2, 5, 6]
    assert "database-missing" in blocking(runsync.verify(kind / "store", at=3))
    with pytest.raises(runsync.NotResumableError):
        runsync.pull(kind / "store", tmp_path / NAME, at=4)


def test_an_attached_root_goes_to_its_place_here(kind, tmp_path, scratch_home):
    assert runsync.pull(kind / "store", tmp_path / NAME, at=2).resumable
    assert (scratch_home / "tmp/strix_repos" / NAME / "repo/app.py").read_text() == "print()\n"


def test_the_directory_verifies_and_pushes_on_from_its_position(kind, tmp_path):
    run, url = kind / "run", f"memory://format-1/{kind.name}"
    assert runsync.verify(run).resumable
    assert runsync.status(run, url).state == "up-to-date"
    (run / "notes/last.txt").write_text("more\n")
    assert runsync.push(run, url).snapshot == 7
    assert runsync.prune(url, keep_last=1, grace=0).exit_code == 0
    assert runsync.pull(url, tmp_path / NAME).resumable
    assert contents(tmp_path / NAME) == contents(run)


def test_the_directory_still_notices_a_lost_wal(kind):
    (kind / "run/.state/agents.db-wal").unlink()
    assert blocking(runsync.verify(kind / "run"))
    assert not runsync.check(kind / "run").resumable


def test_an_unfinished_pull_is_finished(frozen):
    run = frozen / "unfinished"
    assert runsync.status(run, "memory://format-1/plain").state == "unfinished-pull"
    assert runsync.pull("memory://format-1/plain", run).resumable
    assert contents(run) == contents(frozen / "plain/run")
