"""A pull discards only what the store's current history has. The rest stays, or is set aside."""

from pathlib import Path

import pytest

import runsync
from syncer.format.lineage import descends_from, lineage_after
from syncer.format.records import Lineage
from tests.support.runs import add_history, items, warning
from tests.support.transcripts import NEWER, OLDER, claude_session
from tests.support.values import head_of

pytestmark = pytest.mark.usefixtures("in_process")

THIRD = "33333333-3333-4333-8333-333333333333"


@pytest.fixture
def homes(tmp_path, store):
    """Both have OLDER. The laptop has pushed NEWER too, which the desktop has not pulled."""
    laptop, desktop = (tmp_path / name / ".claude" for name in ("laptop", "desktop"))
    claude_session(laptop, tmp_path, OLDER)
    runsync.push(laptop, store)
    runsync.pull(store, desktop)
    newer = claude_session(laptop, tmp_path, NEWER)
    runsync.push(laptop)
    return laptop, desktop, newer


def test_naming_one_session_does_not_roll_back_the_others(homes, store):
    laptop, _, newer = homes
    with pytest.raises(runsync.ConflictError, match="would lose work"):
        runsync.pull(store, laptop, at=1, session=OLDER)
    assert newer.exists()


def test_a_rollback_sets_aside_the_sessions_that_it_drops(homes, store):
    laptop, _, newer = homes
    result = runsync.pull(store, laptop, at=1)
    assert "work-set-aside" in warning(result)
    assert not newer.exists()
    assert Path(result.set_aside_in, newer.relative_to(laptop)).exists()


@pytest.mark.parametrize("pruned", [False, True])
def test_a_session_that_a_forced_push_left_out_stays_and_goes_back(homes, store, tmp_path, pruned):
    laptop, desktop, _ = homes
    claude_session(desktop, tmp_path, THIRD)
    runsync.push(desktop, force=True)
    if pruned:
        runsync.prune(store, keep_last=1)
    assert runsync.pull(store, laptop).set_aside == []
    assert {each.id for each in runsync.push(laptop).sessions} == {OLDER, NEWER, THIRD}


def test_a_database_that_a_forced_push_replaced_is_set_aside(pushed, store, tmp_path):
    runsync.pull(store, other := tmp_path / "other")
    ours = add_history(pushed, 7)
    runsync.push(pushed)
    add_history(other, 9)
    runsync.push(other, force=True)
    add_history(other, 1)
    runsync.push(other)  # a later, plain push still does not carry our work on
    result = runsync.pull(store, pushed)
    assert "work-set-aside" in warning(result)
    assert (items(pushed), items(Path(result.set_aside_in))) == (items(other), ours)


def test_ordinary_progress_sets_nothing_aside_until_a_prune_leaves_the_only_copy(
    pushed, store, tmp_path
):
    runsync.pull(store, other := tmp_path / "other")
    runsync.pull(store, late := tmp_path / "late")
    add_history(other)
    (other / "notes/plan.md").unlink()
    runsync.push(other)
    assert runsync.pull(store, pushed).set_aside == []
    runsync.prune(store, keep_last=1)
    assert runsync.pull(store, late).set_aside == ["notes/plan.md"]


@pytest.mark.parametrize(
    ("base", "head", "overridden"),
    [
        ("a", head_of("a"), []),
        ("a", head_of("a", unreadable=(3,)), [(3, 3)]),
        ("a", head_of("a", "b"), [(2, 2)]),
        (None, head_of("a"), [(1, 2)]),
    ],
)
def test_lineage(base, head, overridden):
    assert lineage_after(base and head.records[base].newest, head).overridden == overridden


def test_nothing_is_known_of_snapshots_from_before_the_lineage():
    old = head_of("a").newest
    new = old.model_copy(update={"lineage": Lineage(since=2, overridden=[(3, 4)])})
    assert [descends_from(new, record) for record in (1, 2, 3, 5)] == [None, True, False, True]
    assert descends_from(old, 1) is None
