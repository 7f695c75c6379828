"""What a checkpoint asks of the store does not grow with the history, and it misses no damage."""

import random
import subprocess
import sys
import time
from bisect import bisect_left
from itertools import islice
from pathlib import Path

import pytest

import runsync
from syncer.format.pack_names import pack_names
from syncer.repository.confirm import find_packs
from syncer.stores.address import Address
from syncer.stores.base import Stored
from tests.support.chat import pulled, rows_of
from tests.support.faults import intercept
from tests.support.runs import flip_bit, packs

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def calls(monkeypatch):
    """Each call to the store: its method, its key and its answer."""
    seen = []

    def note(method, args, proceed):
        seen.append(call := [method, args[0], None])
        call[2] = proceed()
        return call[2]

    intercept(monkeypatch, note)
    return seen


def note_turns(job, turns):
    for _ in range(turns):
        (job.directory / "notes/plan.md").write_text(random.randbytes(8).hex())
        outcome = job.checkpoint().outcome
    return outcome


def test_a_checkpoint_makes_six_requests(run, s3_url, calls):
    with runsync.run(run, s3_url, every=None) as job:
        note_turns(job, 14)
        calls.clear()
        assert note_turns(job, 1) == "pushed"
        methods = ["objects", "objects", "write", "read_back", "create", "read_back"]
        assert [method for method, *_ in calls] == methods


def test_a_checkpoint_does_not_list_the_log_on_disk(run, store, calls):
    with runsync.run(run, store, every=None) as job:
        note_turns(job, 3)
        calls.clear()
        assert note_turns(job, 1) == "pushed"
        assert ["objects", f"{store}/log"] not in [call[:2] for call in calls]


def test_a_checkpoint_still_notices_a_lost_pack_and_a_damaged_record(run, store, calls):
    job = runsync.run(run, store, every=None)
    job.begin()
    note_turns(job, 3)
    packs(store)[0].unlink()
    assert note_turns(job, 1) == "pushed"
    pulled(store)
    flip_bit(record := min((store / "log").iterdir()))
    calls.clear()
    note_turns(job, 1)
    assert ["read", str(record), record.read_bytes()] in calls
    job.finish(succeeded=False)


def test_a_checkpoint_still_notices_another_writer(run, any_url, tmp_path):
    job = runsync.run(run, any_url, every=None)
    job.begin()
    note_turns(job, 3)
    runsync.pull(any_url, other := tmp_path / "other")
    (other / "theirs").write_text("work")
    runsync.push(other, force=True)
    assert note_turns(job, 1) == "stopped"
    job.finish(succeeded=False)


class SortedPacks:
    """As S3 lists them. A real server would take minutes to be given so many."""

    address = Address.parse("s3://bucket/run")

    def __init__(self, names):
        self._names, self.requests, self.lines = sorted(names), 0, 0

    def objects(self, _folder, prefix, limit):
        first = bisect_left(self._names, prefix)
        names = [name for name in self._names[first : first + limit] if name.startswith(prefix)]
        self.requests, self.lines = self.requests + 1, self.lines + len(names)
        return [Stored(name, 1, "tag", 0) for name in names]

    def stat(self, key):
        return next(iter(self.objects("packs", key.removeprefix("packs/"), 1)), None)


@pytest.mark.parametrize(("records", "most_requests"), [(1000, 1), (4100, 3), (70_000, 5)])
def test_the_packs_in_use_are_found_among_a_long_history(records, most_requests):
    brief = [next(pack_names(record)) for record in range(1, records)]
    lasting = [next(islice(pack_names(record), 1, 2)) for record in range(0, records, 1000)]
    wanted, lost = {*lasting[::2], *brief[-20:]}, brief[-3]
    store = SortedPacks({*brief, *lasting} - {lost})
    assert find_packs(store, wanted, records).keys() == wanted - {lost}
    assert store.requests <= most_requests
    assert store.lines < 4 * len(wanted) + 50


def test_packs_with_random_names_are_found_too():
    names = [random.Random(number).randbytes(16).hex() for number in range(20_000)]
    assert find_packs(SortedPacks(names[1:]), set(names[:200]), 20_000).keys() == {*names[1:200]}


def test_an_idle_writer_costs_no_read_no_write_and_no_request(chat, store, calls):
    def own_files():
        return {file: file.stat().st_mtime_ns for file in Path(chat.run, ".runsync").rglob("*")}

    with runsync.run(chat.run, store, every=None, attach=True) as job:
        chat.edit()
        assert job.checkpoint().outcome == "pushed"
        time.sleep(0.05)  # past the clock tick in which a write could hide
        job.checkpoint()
        calls.clear()
        before = own_files()
        for _ in range(3):
            chat.execute("SELECT count(*) FROM messages")
            assert job.checkpoint().outcome == "unchanged"
        assert (calls, own_files()) == ([], before)
    assert rows_of(pulled(store)) == rows_of(chat.run)


# It holds the write lock, and keeps the last commit from readers, as SQLite does during its fsync.
SLOW_COMMIT = """
import mmap, sqlite3, sys
database = sqlite3.connect(sys.argv[1], isolation_level=None)
database.execute("SELECT * FROM messages LIMIT 1").fetchall()
file = open(sys.argv[1] + "-shm", "r+b")
index = mmap.mmap(file.fileno(), 96)
before = index[:]
database.execute("INSERT INTO messages VALUES (NULL, 'the last turn')")
database.execute("BEGIN IMMEDIATE")
after, index[:] = index[:], before
input("written\\n")
index[:] = after
input("shown\\n")
"""


def test_a_commit_that_ends_after_a_checkpoint_is_not_taken_for_idleness(chat, store, calls):
    words = [sys.executable, "-c", SLOW_COMMIT, chat.run / "chat.db"]
    with (
        runsync.run(chat.run, store, every=None, attach=True) as job,
        subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer,
    ):
        assert writer.stdout.readline() == "written\n"
        time.sleep(0.05)
        assert job.checkpoint().outcome == "pushed"
        print(file=writer.stdin, flush=True)
        assert writer.stdout.readline() == "shown\n"
        assert job.checkpoint().outcome == "pushed"
        assert rows_of(pulled(store)) == rows_of(chat.run)
        calls.clear()  # a transaction that is merely open costs nothing
        assert (job.checkpoint().outcome, calls) == ("unchanged", [])
        writer.communicate("\n")
