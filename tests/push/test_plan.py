"""What a push decides, and that `status` says the same."""

import time

import pytest

import runsync
from manifests.directory.state import Position
from syncer.format.chunk_map import ChunkMap
from syncer.format.frames import PackInfo
from syncer.format.head import Head
from syncer.format.stored_manifest import Index
from syncer.push.assumed import Assumed
from syncer.push.plan import decide, plan_push
from syncer.push.preflight import Preflight
from syncer.push.repack import packs_to_retire
from syncer.repository.repository import Repository
from syncer.tracking.relation import Ancestry, has_changed
from tests.support.faults import intercept
from tests.support.runs import add_history, flip_bit, warning
from tests.support.values import ancestry_in, head_of, manifest_of

MB = 2**20


@pytest.mark.parametrize(
    ("head", "status", "changed", "intact", "force", "action"),
    [
        (Head(), "unrelated", True, False, False, "commit"),
        (Head(), "lost", False, False, False, "commit"),
        (head_of("a"), "current", True, True, False, "commit"),
        (head_of("a"), "current", False, True, False, "unchanged"),
        (head_of("a"), "current", False, True, True, "unchanged"),
        (head_of("a"), "current", False, False, False, "heal"),
        (head_of("b"), "behind", False, True, False, "behind"),
        (head_of("b"), "behind", True, True, False, "diverged"),
        (head_of("b"), "behind", False, True, True, "commit"),
        (head_of("b", "c"), "behind", False, True, False, "diverged"),
        (head_of("b", unreadable=(3,)), "behind", False, True, False, "diverged"),
        (head_of("b"), "unrelated", True, False, False, "diverged"),
        (head_of("b"), "unrelated", True, False, True, "commit"),
        (head_of("b"), "lost", False, False, False, "diverged"),
    ],
)
def test_decide(head, status, changed, intact, force, action):
    ancestry = ancestry_in(status)
    assert decide(head, ancestry, changed=changed, intact=intact, force=force) == action


def planned(head, parent="a", usable=("pack",), from_cache=True, is_pending=False, blocked_by=None):
    """For a directory whose files have not changed since the snapshot "a"."""
    index = Index(head_of(parent).newest, None, ChunkMap(packs={"pack": None}))
    assumed = Assumed(index, [], None, False, from_cache)
    ancestry = ancestry_in("current")._replace(is_pending=is_pending)
    found = Preflight(Repository(None, head, None), ancestry, dict.fromkeys(usable), 0)
    manifest = manifest_of({"file": "1"}, blocked_by)
    return plan_push(assumed, found, manifest, manifest, force=False)


@pytest.mark.parametrize(
    ("situation", "action"),
    [
        ({}, "unchanged"),
        ({"usable": ()}, "heal"),
        ({"parent": "older"}, "capture-again"),
        ({"parent": "older", "from_cache": False}, "heal"),
        ({"blocked_by": "database-missing"}, "commit"),
        ({"is_pending": True}, "unchanged"),
    ],
)
def test_plan_push(situation, action):
    assert planned(head_of("a"), **situation) == action


def test_a_pending_commit_that_raced_a_prune_is_committed_again():
    (record,) = head_of("a").records.values()
    raced = Head({"ours": record, "the prune's": record})
    assert (planned(raced), planned(raced, is_pending=True)) == ("unchanged", "commit")


def test_a_position_that_passed_over_the_tip_is_committed_even_if_unchanged():
    position = Position(snapshot=1, record=1, id="a", manifest="", skipped="b")
    ancestry = Ancestry("current", position)
    assert decide(head_of("b"), ancestry, changed=False, intact=True, force=False) == "commit"


@pytest.mark.parametrize(
    ("now", "changed"),
    [
        (manifest_of({"a": "1"}), False),
        (manifest_of({"a": "1"}, host="elsewhere", facts={"turns": 2}), False),
        (manifest_of({"a": "2"}), True),
        (manifest_of({}), True),
        (manifest_of({"a": "1", "b": "1"}), True),
        (manifest_of({"a": "1"}, agent="strix"), True),
        (manifest_of({"a": "1"}, excludes=["*.log"]), True),
        (manifest_of({"a": "1"}, commits={"run": "abc"}), True),
        (manifest_of({"a": "1"}, blocked_by="database-missing"), True),
    ],
)
def test_has_changed(now, changed):
    place = head_of("a"), ancestry_in("behind")
    assert has_changed(*place, manifest_of({"a": "1"}), now) == changed
    assert has_changed(*place, None, now)


@pytest.mark.parametrize(
    ("packs", "retired"),
    [
        ({"half": (4 * MB, 50)}, set()),
        ({"mostly dead": (4 * MB, 49), "full": (4 * MB, 100)}, {"mostly dead"}),
        ({"unused": (4 * MB, 0)}, set()),
        ({str(n): (MB - 1, 1) for n in range(24)}, set()),
        ({str(n): (MB - 1, 100) for n in range(25)}, set(map(str, range(25)))),
    ],
)
def test_packs_to_retire(packs, retired):
    live = {name: percent for name, (_, percent) in packs.items()}
    infos = {name: PackInfo(size, "tag", 100) for name, (size, _) in packs.items()}
    assert packs_to_retire(live, infos) == retired


def test_a_skipped_push_waits_to_learn_that_the_store_is_encrypted(
    run, store, in_process, monkeypatch
):
    monkeypatch.setenv("RUNSYNC_PASSWORD", "a few words")
    runsync.push(run, store, encrypt=True)
    (run / "session.db").unlink()
    (run / "index.json").unlink()

    def answer_late(method, args, proceed):
        time.sleep(0.1)
        return proceed()

    intercept(monkeypatch, answer_late)
    result = runsync.push(run, store, only_resumable=True)
    assert (result.outcome, result.encrypted) == ("skipped", True)
    assert "not-encrypted" not in warning(result)


@pytest.mark.usefixtures("in_process")
class TestBesideStatus:
    @pytest.fixture
    def behind(self, pushed, store, tmp_path):
        runsync.pull(store, tmp_path / "other")
        add_history(tmp_path / "other")
        runsync.push(tmp_path / "other")
        return pushed

    def test_behind_a_damaged_record(self, behind, store):
        flip_bit(min((store / "log").iterdir()))
        assert runsync.status(behind).state == "diverged"
        with pytest.raises(runsync.ConflictError):
            runsync.push(behind)

    def test_behind_with_files_only_removed(self, behind):
        (behind / "notes" / "plan.md").unlink()
        assert runsync.status(behind).state == "diverged"
        with pytest.raises(runsync.ConflictError):
            runsync.push(behind)

    def test_only_the_excludes_changed(self, pushed):
        runsync.manifest(pushed, exclude=["*.none"])
        assert runsync.status(pushed).state == "ahead"
        assert runsync.push(pushed).outcome == "pushed"

    def test_after_a_fallback(self, pushed, store, tmp_path):
        (pushed / "session.db").unlink()
        assert not runsync.push(pushed).resumable
        runsync.pull(store, tmp_path / "other", fallback=True)
        assert runsync.status(tmp_path / "other").state == "ahead"
        assert runsync.push(tmp_path / "other").outcome == "pushed"
