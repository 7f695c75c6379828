"""Measurements that involve no other tool. Each yields (what, figure, unit, target)."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import runsync
from benchmarks.busy_writer import busy_writer
from benchmarks.checkpoints import checkpoint_history
from benchmarks.copies import copy_history, copy_session, copy_typical
from benchmarks.homes import homes
from benchmarks.rig import HERE, RUNSYNC, program, workloads
from benchmarks.sessions import sessions
from benchmarks.transfers import medians
from tests.support.runs import add_history, small_run, strix_run


def _compare(rounds, *measurements):
    """Medians of interleaved runs."""
    samples = [[measure() for measure in measurements] for _ in range(rounds)]
    return [medians(column) for column in zip(*samples, strict=True)]


def _runsync(rig, *words, network="loopback", **options):
    return rig.measure([RUNSYNC, *words], network, **options)


def _fresh_push(rig, run, *flags, url=None, **options):
    shutil.rmtree(run / ".runsync", ignore_errors=True)
    return _runsync(rig, "push", run, url or rig.server.new_url(), *flags, **options)


def _fresh_pull(rig, url, **options):
    shutil.rmtree(rig.folder / "work/copy", ignore_errors=True)
    return _runsync(rig, "pull", url, rig.folder / "work/copy", then_sync=True, **options)


def local(rig, rounds):
    blobs = rig.fresh_run("blobs")
    strix = strix_run(rig.folder / "work")
    _runsync(rig, "manifest", blobs)
    imports, check, hashing, verify = _compare(
        5 * rounds,
        lambda: rig.measure([sys.executable, "-c", "import click; from pydantic import BaseModel"]),
        lambda: _runsync(rig, "check", strix),
        lambda: rig.measure([program("b3sum"), *filter(os.path.isfile, blobs.iterdir())]),
        lambda: _runsync(rig, "verify", blobs),
    )
    yield "Importing click and pydantic's `BaseModel`", imports.seconds, "s", None
    yield "`check` of the Strix fixture", check.seconds, "s", 2 * imports.seconds
    yield "`b3sum` of blobs", hashing.seconds, "s", None
    yield "`verify DIR` of blobs", verify.seconds, "s", check.seconds + 3 * hashing.seconds


def live(rig, rounds):
    run = rig.fresh_run("session")
    writer = [sys.executable, HERE / "workloads.py", "live", run]
    peaks = []
    with subprocess.Popen(writer, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        for network in ("link", "loopback"):
            push, step = _compare(
                rounds,
                lambda network=network: _fresh_push(rig, run, network=network),
                lambda network=network: _runsync(rig, "push", run, network=network),
            )
            peaks += [push.peak_mb, step.peak_mb]
            yield f"Push of session under a live writer, {network}", push.seconds, "s", None
            yield f"The next push under that writer, {network}", step.seconds, "s", None
        process.stdin.close()
    yield "Peak memory under that writer", max(peaks), "MB", 250


def update(rig, rounds):
    run, url = rig.fresh_run("session"), rig.server.new_url()
    _fresh_push(rig, run, url=url)
    older = rig.folder / "work/older"
    _runsync(rig, "pull", url, older)

    def catch_up():
        workloads("step", run)
        _runsync(rig, "push", run)
        return _runsync(rig, "pull", url, older, network="link", then_sync=True)

    pull, fresh = _compare(rounds, catch_up, lambda: _fresh_pull(rig, url, network="link"))
    what = "Pull of one session step onto the older copy, link"
    yield what, pull.seconds, "s", 0.4 * fresh.seconds
    yield "Received by that pull", pull.received_mb, "MB", None


def encryption(rig, rounds):
    run, options = rig.fresh_run("session"), {"network": "link", "RUNSYNC_PASSWORD": "benchmark"}
    plain, sealed = _compare(
        rounds,
        lambda: _fresh_push(rig, run, **options),
        lambda: _fresh_push(rig, run, "--encrypt", **options),
    )
    yield "Push of session with `--encrypt`, link", sealed.seconds, "s", 1.15 * plain.seconds
    yield "Peak memory of that push", sealed.peak_mb, "MB", 250


def history(rig, rounds):
    run, url = rig.fresh_run("typical"), rig.server.new_url()
    store = runsync.StoreOptions(endpoint_url=rig.endpoint("loopback"))
    for _ in range(500):
        _work_a_little(run)
        runsync.push(run, url, store=store)
    twin = shutil.copytree(run, run.with_name("twin"))
    _fresh_push(rig, twin, url=(twin_url := rig.server.new_url()))

    def small_push(directory, to):
        _work_a_little(directory)
        return _runsync(rig, "push", directory, to, network="link")

    pull, first_pull, push, first_push = _compare(
        rounds,
        lambda: _fresh_pull(rig, url, network="link"),
        lambda: _fresh_pull(rig, twin_url, network="link"),
        lambda: small_push(run, url),
        lambda: small_push(twin, twin_url),
    )
    yield "Push of typical after 500 small ones, link", push.seconds, "s", 1.5 * first_push.seconds
    yield "Fresh pull after those 500, link", pull.seconds, "s", 1.5 * first_pull.seconds


def _work_a_little(run):
    with closing(sqlite3.connect(run / "session.db")) as database, database:
        copy = "SELECT NULL, session, body FROM items WHERE id = (SELECT max(id) / 2 FROM items)"
        database.execute(f"INSERT INTO items {copy}")
    with (run / "events.jsonl").open("a") as log:
        log.write(f'{{"event": "{os.urandom(100).hex()}"}}\n')


def large_backup(rig, _rounds):
    root, prefix = rig.fresh_run("blobs").with_name("runs"), rig.server.new_url()
    for blob in list(root.with_name("run").glob("*.bin")):
        os.renames(blob, root / blob.stem / blob.name)
    backup = _runsync(rig, "backup", root, prefix, network="link")
    restore = _runsync(rig, "restore", prefix, root.with_name("copies"), network="link")
    yield "Peak memory of a `backup` of four 250 MB runs, link", backup.peak_mb, "MB", 250
    yield "Peak memory of their `restore`, link", restore.peak_mb, "MB", 250


def fleet(rig, rounds):
    rig.clear()
    root, prefix = rig.folder / "work/runs", rig.server.new_url()
    for number in range(1000):
        add_history(small_run(root / str(number)))
    _runsync(rig, "backup", root, prefix)
    backup, listing = _compare(
        rounds, lambda: _runsync(rig, "backup", root, prefix), lambda: _runsync(rig, "ls", prefix)
    )
    push, one = _compare(
        5 * rounds,
        lambda: _runsync(rig, "push", root / "7", f"{prefix}/7"),
        lambda: _runsync(rig, "ls", f"{prefix}/7"),
    )
    yield "`backup` of 1,000 unchanged small runs", backup.seconds, "s", 100 * push.seconds
    yield "`ls` of those runs", listing.seconds, "s", 100 * one.seconds


def many_files(rig, rounds):
    def push_and_pull(shape):
        run, url = rig.fresh_run(shape), rig.server.new_url()
        push = _fresh_push(rig, run, url=url)
        workloads("step", run)
        return push, _runsync(rig, "push", run), _fresh_pull(rig, url)

    few = [
        medians(samples) for samples in zip(*map(push_and_pull, ["files"] * rounds), strict=True)
    ]
    many = push_and_pull("many-files")
    for name, small, large in zip(("Push", "Step", "Pull"), few, many, strict=True):
        yield f"{name} of 200,000 files", large.seconds, "s", 12 * small.seconds
    yield "Peak memory at 200,000 files", max(sample.peak_mb for sample in many), "MB", 500
    shutil.rmtree(rig.folder / "many-files")


def large_database(rig, _rounds):
    run, url = rig.fresh_run("session"), rig.server.new_url()
    with closing(sqlite3.connect(run / "session.db", isolation_level=None)) as database:
        database.executescript("PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF")
        (rows,) = database.execute("SELECT max(id) FROM items").fetchone()
        while (run / "session.db").stat().st_size < 5e9:
            again = "SELECT NULL, session, hex(randomblob(8)) || body FROM items WHERE id <= ?"
            database.execute(f"INSERT INTO items {again}", (rows,))
    push, pull = _fresh_push(rig, run, url=url), _fresh_pull(rig, url)
    yield "Push of a 5 GB database", push.seconds, "s", None
    yield "Pull of that database", pull.seconds, "s", None
    yield "Peak memory on that database", max(push.peak_mb, pull.peak_mb), "MB", 250


MEASUREMENTS = {
    measure.__name__.replace("_", "-"): measure
    for measure in (
        local,
        live,
        busy_writer,
        update,
        encryption,
        history,
        checkpoint_history,
        large_backup,
        copy_typical,
        copy_session,
        copy_history,
        fleet,
        many_files,
        large_database,
        sessions,
        homes,
    )
}
