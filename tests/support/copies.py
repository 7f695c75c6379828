"""A run with a history, and what a copy of it must hold."""

import random
import tempfile
from pathlib import Path

import runsync
from syncer.stores.base import CreateUnsupportedError
from tests.support.faults import intercept
from tests.support.runs import add_history, tree

OLD, NEW = (runsync.StoreOptions(password=words) for words in ("the old one", "a new one"))


def only(result):
    (run,) = result.runs
    assert run.error is None, run.error
    return run.result


def push_versions(run, url, versions, size=3000, **options):
    """Returns each version's files by the number of its snapshot."""
    pushed = {}
    for _ in range(versions):
        add_history(run)
        (run / "big").write_bytes(random.randbytes(size))
        pushed[runsync.push(run, url, **options).snapshot] = tree(run, times=False)
    return pushed


def listed(url, store=None):
    return [(s.number, s.id, s.verdict) for s in runsync.log(url, store=store).snapshots]


def numbers(url, store=None):
    return [number for number, *_ in listed(url, store)]


def assert_holds(url, versions, store=None):
    """Every one of these snapshots restores byte for byte, and a scrub finds nothing."""
    for number, files in versions.items():
        with tempfile.TemporaryDirectory() as scratch:
            assert runsync.pull(url, Path(scratch, "run"), at=number, store=store).resumable
            assert tree(Path(scratch, "run"), times=False) == files
    scrub = only(runsync.scrub(url, store=store, dry_run=True))
    assert (scrub.findings, scrub.damaged_packs) == ([], [])


def new_password(folder):
    (folder / "new-password").write_text(f"{NEW.password}\n")
    return folder / "new-password"


def without_create_only_writes(monkeypatch):
    def answer(method, _, proceed):
        if method == "create":
            raise CreateUnsupportedError
        return proceed()

    intercept(monkeypatch, answer)


def calls_made(monkeypatch):
    """A list that gains each store call as (method, key)."""
    calls = []
    intercept(monkeypatch, lambda method, args, go: calls.append((method, str(args[0]))) or go())
    return calls
