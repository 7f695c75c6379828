"""Azure and GCS, through a stand-in that behaves as adlfs and gcsfs do on their emulators."""

import io
import sys
import threading
import time
from importlib import import_module
from urllib.parse import urlsplit

import pytest
from fsspec import AbstractFileSystem

import runsync
from syncer.stores import store as stores
from tests.stores.test_store_contract import CreateOnlyContract, open_store
from tests.support.runs import add_history, small_run

REGISTRY = import_module("fsspec.registry")._registry


class Buckets(AbstractFileSystem):
    """Flat objects in buckets, which `rmdir` deletes. It inherits the `mv` that expands globs."""

    protocol = ("az", "abfs", "abfss", "gs")
    buckets, objects, lock = set(), {}, threading.Lock()

    def ls(self, path, detail=True):
        below = {
            k.removeprefix(f"{path}/"): k for k in list(self.objects) if k.startswith(f"{path}/")
        }
        if not below and path not in self.buckets:
            raise FileNotFoundError(path)
        return [self.info(f"{path}/{name}") for name in {rest.split("/")[0] for rest in below}]

    def info(self, path):
        if path in self.objects:
            data, written = self.objects[path]
            return {"name": path, "type": "file", "size": len(data), "mtime": written}
        self.ls(path)
        return {"name": path, "type": "directory", "size": 0}

    def pipe_file(self, path, value, mode="overwrite"):
        if path.partition("/")[0] not in self.buckets:
            raise FileNotFoundError(path)
        with self.lock:
            if mode == "create" and path in self.objects:
                raise FileExistsError(path)
            self.objects[path] = bytes(value), time.time()
        urlsplit(f"//{path.partition('/')[2]}")  # as adlfs does, which raises for a name with [

    def open(self, path, mode, **_):
        self.info(path)
        return io.BytesIO(self.objects[path][0])

    def rm_file(self, path):
        if self.objects.pop(path, None) is None:
            raise FileNotFoundError(path)

    def rmdir(self, path):
        self.buckets.discard(path)


class StatusError(Exception):
    def __init__(self, **status):
        vars(self).update(status)


class ClientAuthenticationError(Exception):
    pass


@pytest.fixture(autouse=True)
def cloud(monkeypatch):
    monkeypatch.setattr(Buckets, "buckets", {"box"})
    monkeypatch.setattr(Buckets, "objects", {})
    for scheme in Buckets.protocol:
        monkeypatch.setitem(REGISTRY, scheme, Buckets)
    yield
    stores._connection.cache_clear()


class TestContract(CreateOnlyContract):
    @pytest.fixture(params=["gs://box", "abfs://box@account.dfs.core.windows.net"])
    def store(self, request):
        return open_store(f"{request.param}/odd name [1]?")


def test_commits_are_create_only_unless_the_server_ignores_that(run, in_process, monkeypatch):
    runsync.push(run, "az://box/a[1]")
    assert "box/a[1]/log/999999999998.json" in Buckets.objects
    honest = Buckets.pipe_file
    monkeypatch.setattr(Buckets, "pipe_file", lambda fs, key, data, **_: honest(fs, key, data))
    add_history(run)
    assert runsync.push(run).snapshot == 2
    assert any(key.startswith("box/a[1]/log/999999999997-") for key in Buckets.objects)


@pytest.mark.parametrize(("scheme", "noun"), [("az", "container"), ("gs", "bucket")])
def test_a_missing_bucket_is_not_a_missing_run(scheme, noun, run, tmp_path, in_process):
    url, there = f"{scheme}://typo/run", tmp_path / "there"
    for attempt in (
        lambda: runsync.pull(url, there),
        lambda: runsync.push(run, url),
        lambda: runsync.ls(f"{scheme}://typo"),
        runsync.run(there, url).begin,
    ):
        with pytest.raises(runsync.UnavailableError, match=f"has no {noun} typo"):
            attempt()
    with pytest.raises(runsync.NotFoundError):
        runsync.pull(f"{scheme}://box/run", there)


@pytest.mark.parametrize("url", ["gs://box", "abfss://box@account.dfs.core.windows.net"])
def test_rm_leaves_the_bucket(url, run, in_process):
    assert runsync.push(run, url).url == url
    runsync.rm(url)
    assert (Buckets.buckets, Buckets.objects) == ({"box"}, {})


@pytest.mark.parametrize(
    ("error", "tries", "words"),
    [
        (OSError("Forbidden: b/box/o\nno storage.objects.list"), 1, "access was denied"),
        (StatusError(code=401), 1, "access was denied"),
        (StatusError(status_code=403), 1, "access was denied"),
        (ClientAuthenticationError("no credential"), 1, "access was denied"),
        (StatusError(status_code=400), 1, "StatusError"),
        (StatusError(code=429), 7, "tried 7 times"),
        (StatusError(status_code=503), 7, "tried 7 times"),
    ],
)
def test_only_a_passing_fault_is_tried_again(error, tries, words, impatient, monkeypatch):
    seen = []

    def ls(*_, **__):
        seen.append(error)
        raise error

    monkeypatch.setattr(Buckets, "ls", ls)
    with pytest.raises(runsync.UnavailableError, match=words):
        open_store("gs://box/run").children()
    assert len(seen) == tries


def test_the_apis_requests_overlap(tmp_path, monkeypatch):
    for name in "ab":
        small_run(tmp_path / "root" / name)
    together, write, met = threading.Barrier(2, timeout=30), Buckets.pipe_file, set()

    def pipe_file(fs, key, data, **options):
        if "/packs/" in key and (name := key.split("/")[1]) not in met:
            together.wait()
            met.add(name)
        write(fs, key, data, **options)

    monkeypatch.setattr(Buckets, "pipe_file", pipe_file)
    assert runsync.backup(tmp_path / "root", "gs://box").exit_code == 0
    assert met == {"a", "b"}


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("abfs://box:hunter2@account.dfs.core.windows.net/run", "login"),
        ("abfs://hunter2@box/run", "login"),
        ("gs://hunter2:@account.dfs.core.windows.net/run", "login"),
        ("az://box/run#1", "has a #"),
    ],
)
def test_an_address_that_would_leak_or_be_cut_is_refused(url, words):
    with pytest.raises(runsync.UsageError, match=words) as refused:
        runsync.log(url)
    assert "hunter2" not in refused.value.message


@pytest.mark.parametrize(
    ("scheme", "package"), [("az", "adlfs"), ("abfss", "adlfs"), ("gs", "gcsfs")]
)
def test_without_the_extra_the_error_names_its_package(scheme, package, monkeypatch):
    monkeypatch.delitem(REGISTRY, scheme)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(runsync.UsageError, match="extra") as refused:
        runsync.log(f"{scheme}://box/run")
    assert f"{package}>=" in refused.value.remedy
