"""status, diff and push never disagree, and none takes a damaged store for a sound one."""

import pytest

import runsync
from tests.support import cli
from tests.support.runs import add_history, blocking, copy_run, flip_bit, packs

pytestmark = pytest.mark.usefixtures("in_process")


def test_a_damaged_newest_record_is_no_success(pushed, store):
    add_history(pushed)
    runsync.push(pushed)
    flip_bit(min((store / "log").iterdir()))
    status = runsync.status(pushed)
    assert (status.state, status.exit_code, blocking(status)) == ("ahead", 1, {"record-damaged"})
    for read in (lambda: runsync.diff(pushed), lambda: runsync.cat(store, "index.json")):
        with pytest.raises(runsync.NotResumableError, match="newest record"):
            read()
    assert runsync.push(pushed).outcome == "pushed"
    assert runsync.status(pushed).exit_code == 0


def test_a_lost_pack_is_no_success(pushed, store):
    packs(store)[0].unlink()
    status = runsync.status(pushed)
    assert (status.state, status.exit_code) == ("ahead", 1)
    assert runsync.push(pushed).outcome == "healed"


def test_an_identical_copy_is_up_to_date(pushed, store, tmp_path):
    copy = copy_run(pushed, tmp_path / "copy", ".runsync")
    status = runsync.status(copy, store)
    assert (status.state, status.snapshot, status.changes) == ("up-to-date", 1, [])
    assert runsync.push(copy, store).outcome == "unchanged"


def test_a_run_that_lost_its_database_is_not_advised_to_push(pushed):
    (pushed / "session.db").unlink()
    said = cli.runsync("status", pushed).output
    assert "NOT resumable" in said
    assert "runsync check" in said
    assert "runsync push" not in said
