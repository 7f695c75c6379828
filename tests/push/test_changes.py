"""A push sends the changed parts of a file, and every snapshot still comes back whole."""

import random
import shutil

import pytest

import runsync
from manifests.model.manifest import CHUNK_SIZE
from syncer.push import repack
from syncer.repository import pack_reader
from tests.support.chat import pulled, rows_of
from tests.support.faults import intercept
from tests.support.runs import execute, flip_bit, packs, tree

pytestmark = pytest.mark.usefixtures("in_process")

# One changed row touches at most a few slices, and its whole block would be 262,144 bytes.
LITTLE = 100_000


@pytest.fixture
def spliced(chat, store):
    """`chat`, whose newest snapshot has most blocks in several chunks."""
    runsync.push(chat.run, store)
    chat.edit(12)
    runsync.push(chat.run)
    return chat


def test_every_snapshot_of_a_changing_database_is_whole(chat, store, monkeypatch):
    monkeypatch.setattr(repack, "_MOST_TINY_PACKS", 3)
    monkeypatch.setenv("RUNSYNC_PASSWORD", "a long password")
    upheavals = {
        4: "PRAGMA wal_checkpoint(TRUNCATE)",
        7: "DELETE FROM messages WHERE id > 450; VACUUM",
        10: "DELETE FROM messages WHERE id % 9 = 0",
    }
    states = {}
    for turn in range(13):
        chat.edit(2)
        chat.add(turn + 1)
        chat.execute(upheavals.get(turn, ""))
        states[runsync.push(chat.run, store, encrypt=True).snapshot] = rows_of(chat.run)
    assert {number: rows_of(pulled(store, at=number)) for number in states} == states
    runsync.prune(store, keep_last=1, grace=0)
    assert len(packs(store)) <= 6
    assert runsync.scrub(store).exit_code == 0
    assert rows_of(pulled(store)) == states[13]


def test_a_changed_row_costs_its_slices_to_push_and_to_pull(spliced, store):
    copy = pulled(store)
    spliced.edit()
    assert runsync.push(spliced.run).bytes_sent < LITTLE
    assert runsync.pull(store, copy).bytes_received < LITTLE
    assert rows_of(copy) == rows_of(spliced.run)


def test_a_pulled_copy_reuses_the_chunks_and_learns_the_slices(spliced, store):
    copy = pulled(store)
    for row, most in (100, 3 * CHUNK_SIZE), (400, LITTLE):
        execute(copy / "chat.db", f"UPDATE messages SET body = randomblob(3000) WHERE id = {row}")
        assert runsync.push(copy).bytes_sent < most
    assert rows_of(pulled(store)) == rows_of(copy)


def test_a_copied_database_is_not_sent_again(spliced, store):
    copy = pulled(store)
    shutil.copy(copy / "chat.db", copy / "chat.bak")
    execute(copy / "chat.db", "INSERT INTO messages VALUES (NULL, 'more')")
    assert runsync.push(copy).bytes_sent < 2 * CHUNK_SIZE
    assert tree(pulled(store)) == tree(copy)


@pytest.mark.parametrize("size", [80_000, CHUNK_SIZE - 2000, 3 * CHUNK_SIZE + 80_000])
def test_a_transcript_that_grew_costs_its_growth(tmp_path, store, size):
    (run := tmp_path / "run").mkdir()
    sent = []
    for growth in (size, *[5000] * 11):
        with (run / "chat.jsonl").open("ab") as transcript:
            transcript.write(random.randbytes(growth - 1) + b"\n")
        sent.append(runsync.push(run, store).bytes_sent)
    assert max(sent[1:8]) < 12_000
    assert sum(sent[1:]) < 11 * 15_000  # its small chunks are joined now and then
    assert tree(pulled(store)) == tree(run)


def test_a_pull_fetches_scattered_slices_together(spliced, store, monkeypatch):
    monkeypatch.setattr(pack_reader, "_BATCH_CONTENT", CHUNK_SIZE)
    patch, reads = packs(store)[-1].name, []

    def note(method, args, proceed):
        reads.append(method == "read" and args[0].endswith(patch))
        return proceed()

    intercept(monkeypatch, note)
    assert rows_of(pulled(store)) == rows_of(spliced.run)
    assert 0 < sum(reads) <= 4  # the manifest takes three


def stale(file, older):
    file.write_bytes(older)


def torn(file, _):
    file.write_bytes(file.read_bytes()[:-40])


def flipped(file, _):
    for offset in range(10, file.stat().st_size, 700):
        flip_bit(file, offset)


def lost(file, _):
    file.unlink()


@pytest.mark.parametrize(
    ("cache", "harm"),
    [
        *(("parts-*", harm) for harm in (stale, torn, flipped, lost)),
        *(("index-*", harm) for harm in (stale, torn)),
    ],
)
def test_a_harmed_cache_costs_only_bytes_and_mends(spliced, store, cache, harm):
    (file,) = (spliced.run / ".runsync/local").glob(cache)
    older = file.read_bytes()
    spliced.edit(3)
    runsync.push(spliced.run)
    harm(file, older)
    for _ in range(3):
        spliced.edit()
        sent = runsync.push(spliced.run).bytes_sent
    assert rows_of(pulled(store)) == rows_of(spliced.run)
    assert sent < LITTLE + CHUNK_SIZE * (harm is flipped)


@pytest.mark.parametrize(("rank", "edited"), [(0, False), (0, True), (-1, False)])
def test_a_push_heals_the_lost_pack_of_a_spliced_file(spliced, store, rank, edited):
    packs(store)[rank].unlink()
    spliced.edit(edited)
    assert runsync.push(spliced.run).outcome == ("pushed" if edited else "healed")
    assert rows_of(pulled(store)) == rows_of(spliced.run)


@pytest.mark.parametrize("was_encrypted", [False, True])
@pytest.mark.parametrize("as_job", [False, True])
def test_packs_that_outlived_their_log_are_not_reused_under_a_new_key(
    chat, store, monkeypatch, was_encrypted, as_job
):
    monkeypatch.setenv("RUNSYNC_PASSWORD", "a long password")
    runsync.push(chat.run, store, encrypt=was_encrypted)
    shutil.rmtree(store / "log")  # as an interrupted `rm` leaves it
    chat.edit()
    if as_job:
        with runsync.run(chat.run, store, every=None, attach=True, encrypt=True):
            pass
    else:
        runsync.push(chat.run, encrypt=True)
    assert rows_of(pulled(store)) == rows_of(chat.run)
    chat.edit()
    assert runsync.push(chat.run).bytes_sent < LITTLE


def test_scrub_finds_damage_in_a_range_of_an_older_frame(spliced, store):
    runsync.prune(store, keep_last=1, grace=0)
    for offset in range(0, 2**20, 20_000):
        flip_bit(packs(store)[0], offset, keep_times=True)
    assert runsync.scrub(store).runs[0].result.damaged_snapshots == [2]
    assert runsync.push(spliced.run).outcome == "healed"
    assert rows_of(pulled(store)) == rows_of(spliced.run)
