"""What every backend must do."""

import errno
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import runsync
from syncer.stores.address import Address
from syncer.stores.base import KeyExistsError, MissingKeyError
from syncer.stores.options import StoreOptions
from syncer.stores.s3 import process as s3_process
from syncer.stores.store import Store
from tests.support.faults import intercept
from tests.support.runs import add_history, small_run, tree


def open_store(url):
    return Store(Address.parse(url), StoreOptions())


def assert_racers_lose_nothing(url, folder, monkeypatch):
    """Where writes cannot be conditional: two racers both write record 2, then both stop."""
    runsync.push(small_run(folder / "first"), url)
    racers = [folder / "a", folder / "b"]
    for rows, racer in enumerate(racers, 1):
        runsync.pull(url, racer)
        add_history(racer, rows)
    together = threading.Barrier(2, timeout=60)

    def commit_together(method, args, proceed):
        if method != "write" or "/log/" not in args[0]:
            return proceed()
        together.wait()
        proceed()
        return together.wait()

    def push(racer):
        with pytest.raises(runsync.ConflictError, match="forked"):
            runsync.push(racer)

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        intercept(patch, commit_together)
        list(pool.map(push, racers))

    with pytest.raises(runsync.ConflictError, match="forked"):
        runsync.pull(url, folder / "after")
    with pytest.raises(runsync.ConflictError, match="forked"):
        runsync.prune(url, keep_last=1, grace=0)
    rivals = [snapshot for snapshot in runsync.log(url).snapshots if snapshot.number == 2]
    for rival in rivals:
        runsync.pull(url, folder / rival.id, at=rival.id)
    saved = [tree(folder / rival.id) for rival in rivals]
    assert [tree(racer) in saved for racer in racers] == [True, True]

    assert runsync.push(racers[0], force=True).resumable
    runsync.pull(url, folder / "after")
    assert tree(folder / "after") == tree(racers[0])


class Contract:
    """Subclasses supply the `store` fixture."""

    def test_reads_exact_ranges(self, store):
        store.write("packs/a", b"0123456789", bulk=True)
        assert store.read("packs/a", 0, 10) == b"0123456789"
        assert store.read("packs/a", 3, 4) == b"3456"
        assert store.read("packs/a", 8, 100) == b"89"
        assert store.read("packs/a", 10, 5) == b""

    def test_replace_writes_a_new_key_or_one_in_use(self, store):
        for data in (b"the longer first", b"second"):
            store.replace("packs/a", data)
            assert store.read("packs/a", 0, 100) == data
        assert [found.name for found in store.objects("packs")] == ["a"]

    def test_read_back_is_bounded_and_agrees_with_listing_and_stat(self, store):
        store.write("packs/a", b"x" * 300_000, bulk=True)
        data, tag = store.read_back("packs/a", 300_001)
        (listed,) = store.objects("packs")
        assert data == b"x" * 300_000
        assert listed[:3] == store.stat("packs/a")[:3] == ("a", 300_000, tag)
        assert store.read_back("packs/a", 5)[0] == b"xxxxx"

    def test_absence_is_told_apart(self, store):
        assert (store.objects("log"), store.children(), store.stat("log/a")) == ([], [], None)
        with pytest.raises(MissingKeyError):
            store.read("log/a", 0, 1)
        with pytest.raises(MissingKeyError):
            store.read_back("log/a", 1)

    def test_listings_are_sorted_limited_and_fresh(self, store):
        for name in ("3", "10", "2-b", "2-a"):
            store.write(f"log/{name}", b"r")
        store.write("probe", b"p")
        assert [found.name for found in store.objects("log")] == ["10", "2-a", "2-b", "3"]
        assert [found.name for found in store.objects("log", limit=2)] == ["10", "2-a"]
        assert [found.name for found in store.objects("log", "2-")] == ["2-a", "2-b"]
        assert store.children() == ["log/", "probe"]
        store.write("log/0", b"r")
        assert store.objects("log", limit=1)[0].name == "0"

    def test_delete_is_literal_and_repeatable(self, store):
        store.write("packs/r1", b"1", bulk=True)
        store.write("packs/r[1]", b"2", bulk=True)
        for _ in range(2):
            store.delete(["packs/r[1]"])
        assert [found.name for found in store.objects("packs")] == ["r1"]


class CreateOnlyContract(Contract):
    def test_create_keeps_the_first_value(self, store):
        store.create("log/k", b"first")
        with pytest.raises(KeyExistsError):
            store.create("log/k", b"second")
        assert store.read("log/k", 0, 100) == b"first"

    def test_one_of_many_racing_creates_wins(self, store):
        def race(number):
            with suppress(KeyExistsError):
                store.create("log/k", b"%d" % number)
                return b"%d" % number

        with ThreadPoolExecutor(8) as pool:
            winners = [winner for winner in pool.map(race, range(8)) if winner]
        assert winners == [store.read("log/k", 0, 100)]


class TestBuiltInBackends(CreateOnlyContract):
    @pytest.fixture
    def store(self, any_url):
        return open_store(f"{any_url}/odd name #1?%2F")


@pytest.mark.skipif(sys.platform != "linux", reason="S3 has its own process only on Linux")
class TestS3InItsOwnProcess(CreateOnlyContract):
    @pytest.fixture
    def store(self, s3_url, monkeypatch):
        monkeypatch.setattr(s3_process, "started", s3_process.S3Process())
        return open_store(s3_url)


class Elsewhere(LocalFileSystem):
    """Stands for any fsspec filesystem that runsync has no code for."""

    def __init__(self, **options):
        Path.home().joinpath("elsewhere.key").stat()
        super().__init__(**options)


class TestOtherFilesystems(Contract):
    @pytest.fixture
    def url(self, scratch_home, tmp_path, monkeypatch):
        fsspec.register_implementation("elsewhere", Elsewhere, clobber=True)
        (scratch_home / "elsewhere.key").touch()
        monkeypatch.chdir(tmp_path)
        return "elsewhere://store"

    @pytest.fixture
    def store(self, url):
        return open_store(url)

    def test_racers_lose_nothing(self, url, tmp_path, in_process, monkeypatch):
        assert_racers_lose_nothing(url, tmp_path, monkeypatch)

    def test_an_absent_key_file_is_not_an_absent_run(self, url, scratch_home, in_process):
        (scratch_home / "elsewhere.key").unlink()
        with pytest.raises(runsync.UnavailableError, match="cannot be opened"):
            runsync.log(url)


def test_s3_listings_go_on_past_one_page(s3_url, monkeypatch):
    monkeypatch.setattr("syncer.stores.s3.backend._PAGE", 3)
    store = open_store(s3_url)
    keys = [f"packs/{number:02}" for number in range(10)]
    for key in keys:
        store.write(key, b"p", bulk=True)
    assert len(store.objects("packs")) == 10
    store.delete(keys)
    assert store.objects("packs") == []


def test_a_store_copied_to_a_disk_without_hard_links_takes_pushes(pushed, in_process, monkeypatch):
    def link(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    add_history(pushed)
    assert runsync.push(pushed).snapshot == 2
