"""Passing faults are ridden out. Lasting ones never pass for absence, damage or success."""

from dataclasses import replace

import pytest

import runsync
from syncer.stores import store as stores
from tests.support.proxy import Page
from tests.support.runs import add_history, tree

pytestmark = pytest.mark.usefixtures("impatient")

LISTING, PACK, RECORD = "list-type", "/packs/", "/log/"
FAILURES = {
    "reset": "reset",
    "lost reply": "lose reply",
    "500": Page(500),
    "503": (503, "SlowDown"),
    "409": (409, "ConditionalRequestConflict"),
}
BAD_REPLIES = {
    "cut": "cut",
    "shortened": lambda body: body[: len(body) // 2],
    "gateway's 404": Page(404, b""),
    "gateway's 200": Page(200),
}
FAULTS = {**FAILURES, **BAD_REPLIES, "flip up": "flip up", "flip down": "flip down"}


@pytest.fixture(autouse=True)
def few_tries(impatient, monkeypatch):
    monkeypatch.setattr(stores, "retry_policy", replace(stores.retry_policy, attempts=3))


@pytest.fixture
def url(proxy, s3_url, run):
    """A stored run, behind the proxy."""
    runsync.push(run, s3_url)
    return s3_url


def inject(proxy, fault, method, path, times=None):
    proxy.requests.clear()
    proxy.fail(fault, times=times, method=method, path=path)


def outcome(proxy, call, *arguments):
    """The exit code, after which the network is mended."""
    try:
        code = call(*arguments).exit_code
    except runsync.RunsyncError as error:
        code = error.exit_code
    assert proxy.faults_met
    proxy.fail(None)
    return code


def requests_spoiled_by(name):
    writes = [("PUT", PACK), ("PUT", RECORD)] * (name in (*FAILURES, "flip up"))
    reads = [("GET", PACK), ("GET", RECORD)] * (name != "flip up")
    return writes + reads + [("GET", LISTING)] * ("flip" not in name)


def inject_once_each(proxy, name):
    """Returns the kinds of request that have not met the fault yet."""
    waiting = dict.fromkeys(requests_spoiled_by(name), FAULTS[name])

    def fault(method, path):
        kind = next((part for part in (LISTING, PACK, RECORD) if part in path), None)
        return waiting.pop((method, kind), None)

    proxy.fault = fault
    return waiting


@pytest.mark.parametrize("name", FAULTS)
def test_a_passing_fault_is_ridden_out(proxy, url, run, tmp_path, name):
    add_history(run)
    waiting = inject_once_each(proxy, name)
    assert runsync.push(run).resumable
    assert not waiting
    waiting = inject_once_each(proxy, name)
    pulled = runsync.pull(url, tmp_path / "back")
    assert all(method == "PUT" for method, _ in waiting)
    assert tree(tmp_path / "back") == tree(run)
    assert pulled.snapshot == 2, "a commit that is sent twice must land once"


@pytest.mark.parametrize("name", [*FAILURES, *BAD_REPLIES])
def test_a_lasting_fault_gives_exit_4_and_harms_nothing(proxy, url, run, tmp_path, name):
    for method, path in requests_spoiled_by(name):
        calls = [(runsync.push, run), (runsync.pull, url, tmp_path / "back")]
        for call in calls[: 1 + (method == "GET")]:
            add_history(run)
            inject(proxy, FAULTS[name], method, path)
            code = outcome(proxy, *call)
            # A commit whose every reply is lost may still be found to have landed.
            assert code == 4 or (code, name, path) == (0, "lost reply", RECORD), (method, path)
    assert not (tmp_path / "back").exists()
    assert runsync.push(run).resumable
    assert runsync.pull(url, tmp_path / "back").resumable
    assert tree(tmp_path / "back") == tree(run)


@pytest.mark.parametrize("fault", ["drip", "silence"])
def test_a_stalled_transfer_is_given_up_and_tried_again(proxy, url, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(
        stores, "retry_policy", replace(stores.retry_policy, call_seconds=0.5, attempts=9)
    )
    inject(proxy, fault, "GET", PACK, times=1)
    assert outcome(proxy, runsync.pull, url, tmp_path / "back") == 0
    monkeypatch.setattr(stores, "retry_policy", replace(stores.retry_policy, attempts=1))
    inject(proxy, fault, None, "")
    assert outcome(proxy, runsync.pull, url, tmp_path / "never") == 4


@pytest.mark.parametrize(
    ("fault", "method", "path"),
    [
        ("flip up", "PUT", PACK),
        ("flip up", "PUT", RECORD),
        ("flip down", "GET", PACK),
        ("keep framing", "PUT", PACK),
    ],
)
def test_bytes_that_never_match_are_never_marked(proxy, url, run, fault, method, path):
    add_history(run)
    inject(proxy, fault, method, path)
    assert outcome(proxy, runsync.push, run) in (1, 4)
    assert [found.number for found in runsync.log(url).snapshots] == [1]
    assert runsync.verify(url).resumable


@pytest.mark.parametrize("path", [PACK, RECORD])
def test_a_line_that_always_flips_is_not_damage(proxy, url, tmp_path, path):
    for call in (
        (runsync.pull, url, tmp_path / "back"),
        (runsync.verify, url),
        (runsync.scrub, url),
    ):
        inject(proxy, "flip down", "GET", path)
        assert outcome(proxy, *call) == 4
    assert runsync.verify(url).resumable


@pytest.mark.parametrize(
    ("sent", "received"),
    [
        (b"7.json<", b"7.kson<"),
        (b"7.json<", b"8.json<"),
        (b"run/log/999999999997", b"run/lof/999999999997"),
        (b"Size>", b"Sizd>"),
    ],
)
def test_a_garbled_listing_never_hides_the_newest_snapshot(proxy, url, run, sent, received):
    add_history(run)
    runsync.push(run)
    inject(proxy, lambda body: body.replace(sent, received, 2), "GET", LISTING, times=1)
    assert [found.number for found in runsync.log(url).snapshots] == [2, 1]
    assert proxy.faults_met
