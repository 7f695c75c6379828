"""A machine whose clock is ahead misleads neither the monitoring, the retention nor --at."""

import os
import re
from datetime import UTC, datetime, timedelta

import pytest
from blake3 import blake3

import runsync
from tests.support.runs import add_history

pytestmark = pytest.mark.usefixtures("in_process")


def days_ago(days):
    return datetime.now(UTC) - timedelta(days=days)


def push_dated(run, store, claimed, received=None):
    """Push a snapshot that is dated `claimed`, and that the store received at `received`."""
    add_history(run)
    runsync.push(run, store)
    record = min(store.glob("log/*.json"))
    hashed = b"".join(record.read_bytes().splitlines(keepends=True)[:2])
    hashed = re.sub(rb'(?<="created":")[^"]+', f"{claimed:%Y-%m-%dT%H:%M:%SZ}".encode(), hashed)
    record.write_bytes(hashed + b',"blake3":"%s"}\n' % blake3(hashed).hexdigest().encode())
    os.utime(record, ((received or claimed).timestamp(),) * 2)


def kept(store):
    return [snapshot.number for snapshot in runsync.log(store).snapshots]


@pytest.mark.parametrize(("received", "code"), [(7, 1), (0, 0), (-900, 1)])
def test_max_age_goes_by_when_the_store_received_it(run, store, received, code):
    push_dated(run, store, days_ago(-900), days_ago(received))
    assert runsync.ls(store, max_age="2h").exit_code == code


def test_at_finds_it_where_it_belongs(run, store):
    push_dated(run, store, days_ago(5))
    push_dated(run, store, days_ago(-900), days_ago(3))
    chosen = [runsync.ls(store, at=days_ago(days)).runs[0].result.snapshot for days in (4, 2)]
    assert chosen == [1, 2]


def test_it_takes_no_day_from_another_and_does_not_stay_for_ever(run, store):
    push_dated(run, store, days_ago(3))
    push_dated(run, store, days_ago(-900), days_ago(2.5))
    push_dated(run, store, days_ago(-901), days_ago(1.5))
    push_dated(run, store, days_ago(0))
    runsync.prune(store, keep_daily=2)
    assert kept(store) == [4, 3, 2, 1]
    runsync.prune(store, keep_within="2d")
    assert kept(store) == [4, 3]
