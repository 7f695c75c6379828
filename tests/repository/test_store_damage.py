"""Wrong bytes in a store never pass for a resumable run."""

import random

import pytest

import runsync
from tests.support import cli
from tests.support.faults import intercept
from tests.support.proxy import flipped
from tests.support.runs import add_history, blocking, flip_bit, packs, tree


def keeps_wrong_bytes(method, args, proceed):
    return proceed(args[0], flipped(args[1])) if method == "write" else proceed()


def keeps_chunk_framing(method, args, proceed):
    return proceed(args[0], args[1] + b"\r\n0\r\n\r\n") if method == "write" else proceed()


def returns_wrong_bytes(method, args, proceed):
    answer = proceed()
    return (flipped(answer[0]), answer[1]) if method == "read_back" else answer


def keeps_nothing(method, args, proceed):
    return None if method == "write" else proceed()


def garbles_records(method, args, proceed):
    return proceed(args[0], flipped(args[1])) if method == "create" else proceed()


@pytest.mark.parametrize(
    "fault",
    [keeps_wrong_bytes, keeps_chunk_framing, returns_wrong_bytes, keeps_nothing, garbles_records],
)
def test_a_bad_store_never_gets_a_mark(run, any_url, in_process, monkeypatch, fault):
    with monkeypatch.context() as patch:
        intercept(patch, fault)
        with pytest.raises(runsync.NotResumableError, match="does not return the bytes"):
            runsync.push(run, any_url)
    with pytest.raises((runsync.NotFoundError, runsync.NotResumableError)):
        runsync.pull(any_url, run.parent / "copy", fallback=True)
    assert runsync.push(run, any_url).resumable


def test_one_spoiled_upload_is_sent_again(run, store, in_process, monkeypatch):
    (run / "big").write_bytes(random.randbytes(3_000_000))
    spoiled = []

    def spoil_once(method, args, proceed):
        if method != "write" or spoiled:
            return proceed()
        spoiled.append(args[0])
        return keeps_wrong_bytes(method, args, proceed)

    intercept(monkeypatch, spoil_once)
    assert runsync.push(run, store).resumable
    assert spoiled
    assert runsync.verify(store).resumable


@pytest.fixture(params=["flipped", "missing"])
def damaged(request, run, store):
    """Snapshot 2 adds `big`, one of whose packs is damaged. `older` is at snapshot 1."""
    runsync.push(run, store)
    runsync.pull(store, run.parent / "older")
    (run / "big").write_bytes(random.randbytes(2_000_000))
    add_history(run)
    runsync.push(run)
    pack = packs(store)[0]
    flip_bit(pack) if request.param == "flipped" else pack.unlink()
    return request.param


def test_verify_and_pull_name_the_files_and_leave_the_destination(damaged, run, store):
    before, listing = tree(run.parent / "older"), sorted(run.parent.iterdir())
    for arguments in (["verify"], ["pull", "older"], ["pull", "new/deep"]):
        done = cli.runsync(arguments[0], store, *arguments[1:], cwd=run.parent, code=1)
        assert "big: has bytes in pack" in done.output
    assert tree(run.parent / "older") == before
    assert runsync.verify(run.parent / "older").resumable
    assert sorted(run.parent.iterdir()) == listing


def test_quick_verify_sees_only_what_a_listing_shows(damaged, store):
    assert runsync.verify(store, quick=True).resumable == (damaged == "flipped")


def test_the_next_push_from_a_good_copy_heals(damaged, run, store):
    result = runsync.push(run)
    assert (result.outcome, result.snapshot) == ("healed", 3)
    runsync.pull(store, run.parent / "copy")
    assert tree(run.parent / "copy") == tree(run)


def test_fallback_passes_over_a_damaged_snapshot(damaged, run, store):
    result = runsync.pull(store, run.parent / "copy", fallback=True)
    assert (result.snapshot, result.instead_of, result.resumable) == (1, 2, True)


def test_fallback_does_not_overwrite_the_only_good_copy(damaged, run, store):
    before = tree(run)
    assert runsync.pull(store, run, fallback=True).snapshot == 2
    for pack in packs(store)[:-1]:  # all of snapshot 2, its manifest included
        pack.unlink()
    with pytest.raises(runsync.ConflictError):
        runsync.pull(store, run, fallback=True)
    assert tree(run) == before


def test_salvage_takes_what_is_intact_and_marks_nothing(damaged, run, store):
    copy = run.parent / "copy"
    result = runsync.pull(store, copy, salvage=True)
    assert (result.exit_code, result.salvaged) == (1, True)
    assert (copy / "session.db").read_bytes() == (run / "session.db").read_bytes()
    assert not (copy / "big").exists()
    assert blocking(runsync.verify(copy)) == {"file-missing", "run-salvaged"}
    with pytest.raises(runsync.ConflictError):
        runsync.push(copy)


def test_a_damaged_record_is_reported_and_healed(pushed, store):
    add_history(pushed)
    runsync.push(pushed)
    flip_bit(min((store / "log").iterdir()))
    assert blocking(runsync.verify(store)) == {"record-damaged"}
    assert runsync.log(store).damaged_records == [2]
    with pytest.raises(runsync.NotResumableError):
        runsync.pull(store, pushed.parent / "copy")
    assert runsync.pull(store, pushed.parent / "copy", fallback=True).snapshot == 1
    assert runsync.push(pushed).snapshot == 3
    assert runsync.verify(store).resumable


def test_a_run_that_fails_its_rules_is_stored_but_not_marked(pushed, store):
    (pushed / "session.db").write_bytes(b"")
    (pushed / "notes/plan.md").write_text("worth saving")
    assert runsync.push(pushed).exit_code == 1
    assert [s.verdict for s in runsync.log(store).snapshots] == ["not-resumable", "resumable"]
    with pytest.raises(runsync.NotResumableError) as refusal:
        runsync.pull(store, pushed.parent / "copy")
    assert "Snapshot 1 was resumable" in refusal.value.remedy

    assert runsync.pull(store, pushed.parent / "copy", fallback=True).snapshot == 1
    add_history(pushed.parent / "copy")
    assert runsync.push(pushed.parent / "copy").snapshot == 3
    runsync.pull(store, pushed.parent / "notes", at=2, salvage=True)
    assert (pushed.parent / "notes/notes/plan.md").read_text() == "worth saving"


def test_an_interrupted_push_reuses_what_it_had_sent(run, store, in_process, monkeypatch):
    (run / "big").write_bytes(random.randbytes(8_000_000))

    def expire_at_the_commit(method, args, proceed):
        if method == "create" and "/log/" in args[0]:
            raise runsync.UnavailableError("the credentials expired")
        return proceed()

    with monkeypatch.context() as patch:
        intercept(patch, expire_at_the_commit)
        with pytest.raises(runsync.UnavailableError):
            runsync.push(run, store)
    assert runsync.push(run, store).bytes_sent < 1_100_000
    assert runsync.verify(store).resumable
