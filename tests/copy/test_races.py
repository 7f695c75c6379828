"""Something else happens to either store, at each step of a copy in turn."""

import shutil
import threading
from contextlib import suppress
from itertools import count

import pytest

import runsync
from syncer.stores.base import CreateUnsupportedError
from tests.support.copies import NEW, listed, new_password, numbers, only, push_versions
from tests.support.faults import intercept
from tests.support.runs import add_history, small_run

# A race for the destination is decided at these calls.
_STEPS = ("create", "write", "replace")


class World:
    """`store` has snapshots 2 to 5. `dest` has 1 and 2, unless its copy is to be the first."""

    def __init__(self, folder, *, first, rekeyed):
        self.run, self.store, self.dest = small_run(folder / "run"), folder / "a", folder / "b"
        self.folder, self.key = folder, NEW if rekeyed else None
        self.file = new_password(folder) if rekeyed else None
        push_versions(self.run, self.store, 2)
        if first:
            small_run(folder / "other")
        else:
            self.copy()
            runsync.pull(self.dest, folder / "other", store=self.key)
        push_versions(self.run, self.store, 3)
        runsync.prune(self.store, keep_last=4)

    def copy(self):
        return only(runsync.copy(self.store, self.dest, new_password_file=self.file))

    def push_and_prune_source(self):
        push_versions(self.run, self.store, 1)
        runsync.prune(self.store, keep_last=1, grace=0)

    def prune_destination(self):
        with suppress(runsync.NotFoundError):
            for _ in range(2):  # without create-only writes, only the second one deletes
                only(runsync.prune(self.dest, keep_last=1, grace=0, store=self.key))

    def push_and_copy(self):
        push_versions(self.run, self.store, 1)
        assert self.copy().exit_code == 0

    def push_to_destination(self):
        add_history(self.folder / "other")
        with suppress(runsync.ConflictError):
            return runsync.push(self.folder / "other", self.dest, store=self.key).snapshot_id
        return None

    def assert_sound(self):
        scrub = only(runsync.scrub(self.dest, dry_run=True, store=self.key))
        assert (scrub.findings, scrub.damaged_packs) == ([], [])
        found = numbers(self.dest, self.key)
        assert found == sorted(set(found), reverse=True)


def interleavings(folder, monkeypatch, action, *, first=False, rekeyed=False, create_only=True):
    """Yields the world, the copy's result or conflict, and what `action` returned."""
    steps = ("read",) if action == World.push_and_prune_source else _STEPS
    lock, plan = threading.Lock(), {"steps": None}

    def answer(method, _, proceed):
        if method == "create" and not create_only:
            raise CreateUnsupportedError
        with lock:
            is_now = method in steps and plan["steps"] and next(plan["steps"]) == plan["point"]
        if is_now:
            plan["acted"] = action(world)
        return proceed()

    intercept(monkeypatch, answer)
    world = World(folder / "world", first=first, rekeyed=rekeyed)
    shutil.copytree(world.folder, folder / "start")
    for point in count():
        plan.update(steps=count(), point=point)
        try:
            outcome = world.copy()
        except runsync.ConflictError as error:
            outcome = error
        plan["steps"] = None
        if "acted" not in plan:
            assert point > 6
            return
        yield world, outcome, plan.pop("acted")
        shutil.rmtree(world.folder)
        shutil.copytree(folder / "start", world.folder)


@pytest.mark.parametrize(
    ("action", "options"),
    [
        (World.push_and_prune_source, {"first": True}),
        (World.prune_destination, {}),
        (World.prune_destination, {"rekeyed": True, "create_only": False}),
        (World.push_and_copy, {"rekeyed": True}),
    ],
)
def test_a_copy_ends_whole(tmp_path, monkeypatch, action, options):
    for world, result, _ in interleavings(tmp_path, monkeypatch, action, **options):
        assert (result.exit_code, result.snapshot >= 5) == (0, True)
        world.assert_sound()
        world.copy()
        assert listed(world.dest, world.key)[0] == listed(world.store)[0]
        if action == World.push_and_copy:
            assert set(listed(world.dest, world.key)) >= set(listed(world.store))


@pytest.mark.parametrize("options", [{}, {"first": True}])
def test_a_push_to_the_destination_is_never_hidden(tmp_path, monkeypatch, options):
    winners = set()
    for world, outcome, pushed in interleavings(
        tmp_path, monkeypatch, World.push_to_destination, **options
    ):
        assert isinstance(outcome, runsync.ConflictError) == (pushed is not None)
        assert listed(world.dest, world.key)[0][1] == (pushed or listed(world.store)[0][1])
        world.assert_sound()
        winners.add(pushed is None)
    assert winners == {True, False}
