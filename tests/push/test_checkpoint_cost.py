"""What a checkpoint asks of the store does not grow with the history, and it misses no damage."""

import os
import time
from pathlib import Path

import pytest

import runsync
from syncer.format.pack_names import pack_names
from syncer.repository.confirm import find_packs
from syncer.stores.address import Address
from syncer.stores.options import StoreOptions
from syncer.stores.store import Store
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
        (job.directory / "notes/plan.md").write_text(os.urandom(8).hex())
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


@pytest.mark.parametrize("dead_lasting_packs", [0, 40])
def test_the_packs_in_use_are_found_among_many(s3_url, calls, dead_lasting_packs):
    store = Store(Address.parse(s3_url), StoreOptions())
    brief = [next(pack_names(record)) for record in range(4050, 4150)]
    lasting = [[*zip(range(2), pack_names(n), strict=False)][1][1] for n in range(4100, 4144)]
    wanted = {next(pack_names(0)), *lasting[:4], *brief[-10:], os.urandom(16).hex()}
    lost = brief[-3]
    for name in {*wanted, *brief[30:], *lasting[4 : 4 + dead_lasting_packs]} - {lost}:
        store.write(f"packs/{name}", b"pack")
    calls.clear()
    assert find_packs(store, wanted, 4150).keys() == wanted - {lost}
    assert len(calls) <= 5
    assert (
        sum(len(found) for method, _, found in calls if method == "objects")
        < 70 + dead_lasting_packs
    )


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
