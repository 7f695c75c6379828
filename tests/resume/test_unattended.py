"""A job that nobody watches is never silently unsaved."""

import json
import mmap
import signal
import subprocess
import sys
import threading

import pytest

import runsync
from manifests.system.scan import stat_of
from runsync._api.arguments import open_remote
from runsync._api.run import notices, thinning
from syncer.format.jobs import job_state
from syncer.repository.repository import open_repository
from tests.resume.test_run import run_script, snapshots, started
from tests.resume.test_takeover import begin, notes, work
from tests.support.cli import wait_until
from tests.support.faults import intercept
from tests.support.runs import items, small_run, tree

pytestmark = pytest.mark.usefixtures("in_process")

PROGRAM = """
import asyncio, os, signal, sys, time, runsync
{before}
def work(job):
    job.directory.mkdir()
    (job.directory / "progress").write_text("an hour of work")
    print("working", flush=True)
{block}
"""
BLOCK = """
with runsync.run("job", "store", every=3600) as job:
    work(job)
    while not os.path.exists("job/heard"):
        time.sleep(0.01)
"""
ASYNC_BLOCK = """
async def main():
    async with runsync.run("job", "store", every=3600) as job:
        work(job)
        await asyncio.sleep(600)
asyncio.run(main())
"""


def state_of(store):
    found = job_state(open_repository(open_remote(store, None)).head)
    return found and found.state


def warned(caplog):
    return [each.message.split(":")[0] for each in caplog.records if each.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("handler", "block", "code"),
    [
        (None, BLOCK, -signal.SIGTERM),
        (None, ASYNC_BLOCK, -signal.SIGTERM),
        ("os._exit(9)", BLOCK, 9),
        ("open('job/heard', 'w').close()", BLOCK, 0),
    ],
    ids=["no handler", "asyncio", "abrupt handler", "graceful handler"],
)
def test_the_context_manager_saves_on_sigterm(tmp_path, store, handler, block, code):
    before = f"signal.signal(signal.SIGTERM, lambda *_: {handler})" if handler else ""
    command = [sys.executable, "-c", PROGRAM.format(before=before, block=block)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as program:
        assert program.stdout.readline()
        program.terminate()
        assert program.wait(90) == code
    assert notes(store) == "an hour of work"
    assert state_of(store) == ("running" if code == 9 else "failed")


def test_the_block_gives_the_programs_handlers_back(run, store):
    before = signal.getsignal(signal.SIGTERM)
    with runsync.run(run, store, every=None):
        assert signal.getsignal(signal.SIGTERM) != before
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_block_outside_the_main_thread_warns_that_sigterm_does_not_save(run, store, caplog):
    def program():
        with runsync.run(run, store, every=None):
            pass

    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        (thread := threading.Thread(target=program)).start()
        thread.join()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert "outside the main thread" in caplog.text
    assert state_of(store) == "finished"


def test_the_log_says_how_a_job_ended(pushed, store):
    assert state_of(store) is None
    job = begin(pushed, store)
    assert state_of(store) == "running"
    job.finish(succeeded=False, agent_exit_code=7)
    assert (state_of(store), runsync.ls(store, max_age="1ms").exit_code) == ("failed", 1)
    begin(pushed, store).finish(succeeded=True)
    assert runsync.ls(store, max_age="1ms").exit_code == 0
    runsync.prune(store, keep_last=1)
    assert (state_of(store), len(snapshots(store))) == ("finished", 1)
    (pushed / "notes/more").touch()
    assert runsync.push(pushed).snapshot == 2
    assert state_of(store) is None


def test_the_agents_exit_code_does_not_hide_unsaved_work(tmp_path):
    small_run(tmp_path / "job")
    script = "echo more > job/more; mv runs unmounted; touch runs; exit 1"
    done = run_script(tmp_path, "runs/job", script, "--retry-for", "0s", code=4)
    assert "The agent's own exit code was 1" in done.stderr


def test_nor_does_that_of_a_program(run, store, caplog):
    def program():
        with runsync.run(run, store, every=None, retry_for=0):
            store.rename(store.with_name("unmounted"))
            store.touch()
            sys.exit(1)

    with pytest.raises(SystemExit) as ended:
        program()
    assert ended.value.code not in (0, 1)
    assert "Not saved" in caplog.text


@pytest.mark.parametrize(("own", "code"), [(1, 5), (5, 4)])
def test_nor_that_the_directory_has_gone(tmp_path, own, code):
    small_run(tmp_path / "job")
    run_script(tmp_path, "store", f"echo more > job/more; mv job failed; exit {own}", code=code)


def test_a_program_that_fails_before_it_writes_is_told_so(tmp_path, store, caplog):
    with pytest.raises(SystemExit, match="7"), runsync.run(tmp_path / "typo", store, every=None):
        sys.exit(7)
    assert warned(caplog) == ["Not saved"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_writes_through_a_mapping_are_saved(run, store):
    (run / "progress").write_text("step 0")
    job = begin(run, store)
    with (run / "progress").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        for step in ("step 1", "step 2"):
            mapped[:] = step.encode()
            wait_until(lambda: not stat_of(run / "progress").is_fresh())
            assert (job.checkpoint().saved, notes(store)) == (True, step)
        mapped[:] = b"step 3"
    assert (job.finish(succeeded=True).exit_code, notes(store)) == (0, "step 3")


def test_a_new_run_follows_its_neighbours_encryption(run, tmp_path, monkeypatch):
    monkeypatch.setenv("RUNSYNC_PASSWORD", "a password for tests")
    runsync.push(run, tmp_path / "runs/first", encrypt=True)
    for url, is_encrypted in (("runs/second", True), ("others/third", False)):
        with runsync.run(tmp_path / url.replace("/", "-"), tmp_path / url, every=None) as job:
            work(job, "a secret")
        assert runsync.log(tmp_path / url).encrypted == is_encrypted
    monkeypatch.setenv("RUNSYNC_PASSWORD", "a mistyped password")
    with pytest.raises(runsync.UsageError, match="wrong"):
        begin(tmp_path / "fourth", tmp_path / "runs/fourth")


def test_a_job_that_will_be_stored_in_clear_says_so(run, tmp_path, monkeypatch):
    def warnings(url):
        job = begin(tmp_path / url.replace("/", "-"), tmp_path / url)
        return [found.message for found in job.start.findings if found.code == "not-encrypted"]

    password = runsync.StoreOptions(password="a password for tests")
    runsync.push(run, tmp_path / "runs/first", encrypt=True, store=password)
    assert warnings("runs/second") == ["the run is not encrypted, although the runs beside it are"]
    assert warnings("others/third") == []
    quiet = run_script(tmp_path, "runs/quiet", "mkdir job; echo work > job/notes", "-q")
    assert "[not-encrypted]" in quiet.stderr
    monkeypatch.setenv("RUNSYNC_PASSWORD", password.password)
    assert warnings("others/fourth") == ["the run is not encrypted, although a password is set"]
    assert warnings("runs/fifth") == []


def test_jobs_that_start_together_do_not_hide_an_encrypted_neighbour(run, tmp_path, monkeypatch):
    monkeypatch.setenv("RUNSYNC_PASSWORD", "a password for tests")
    runsync.push(run, tmp_path / "runs/first", encrypt=True)
    names = [f"job{number}" for number in range(10)]
    jobs = [begin(tmp_path / name, tmp_path / "runs" / name) for name in names]
    assert [job.start.encrypted for job in jobs] == [True] * len(names)


def test_a_skipped_checkpoint_shows_in_the_jobs_output(pushed, store):
    script = ': > "$RUNSYNC_DIR/session.db"; read line'
    with started(pushed, store, "-q", "--every", "0.1s", "--", "sh", "-c", script) as process:
        assert process.stderr.readline().startswith(b"runsync: Checkpoint skipped: ")


def test_each_cause_is_reported_once(pushed, store, caplog):
    job, good = begin(pushed, store), (pushed / "session.db").read_bytes()
    for content in (b"", b"", good, b"", good):
        (pushed / "session.db").write_bytes(content)
        assert job.checkpoint().saved == bool(content)
    assert warned(caplog) == ["Checkpoint skipped", "Checkpoints are being stored again"]


def test_a_directory_that_is_gone_is_reported(pushed, store, caplog):
    job = begin(pushed, store)
    assert job.checkpoint().saved
    moved = pushed.rename(pushed.with_name("moved"))
    assert not job.checkpoint().saved
    moved.rename(pushed)
    assert job.checkpoint().saved
    assert warned(caplog) == ["Checkpoint skipped", "Checkpoints are being stored again"]


def test_a_long_gap_is_reported_whatever_was_said_before(tmp_path, store, caplog, monkeypatch):
    job = begin(tmp_path / "late", store)
    assert [job.checkpoint().outcome for _ in range(2)] == ["waiting"] * 2
    assert not warned(caplog)
    monkeypatch.setattr(notices, "_SILENT_SECONDS", 0)
    job.checkpoint()
    database = small_run(tmp_path / "late") / "session.db"
    good = database.read_bytes()
    for content in (good, b"", good, b"", b"", b""):
        database.write_bytes(content)
        job.checkpoint()
    gap, again = "No checkpoint for 0 minutes", "Checkpoints are being stored again"
    assert warned(caplog) == [gap, again, "Checkpoint skipped", again, gap]


def test_a_final_state_that_is_not_resumable_is_stored_aside(pushed, store, tmp_path):
    job = begin(pushed, store, cleanup=True)
    (pushed / "report.md").write_text("the findings")
    (pushed / "session.db").unlink()
    result = job.finish(succeeded=True)
    assert (result.exit_code, result.final.stored_as, state_of(store)) == (1, 2, "failed")
    assert runsync.cat(store, "report.md", at=2).content == b"the findings"

    elsewhere = begin(tmp_path / "elsewhere", store, cleanup=True)
    assert (elsewhere.start.snapshot, items(tmp_path / "elsewhere")) == (1, 20)
    assert elsewhere.finish(succeeded=True).exit_code == 0
    assert [(s.verdict, s.aside) for s in snapshots(store)] == [
        ("resumable", None),
        ("not-resumable", "not-resumable"),
    ]


@pytest.mark.parametrize("place", ["second", "sec*"])
def test_a_job_that_never_was_resumable_is_stored_and_started_anew(run, store, tmp_path, place):
    job = begin(run, store, attach=True)
    (run / "session.db").write_bytes((run / "session.db").read_bytes()[:1000])
    assert job.finish(succeeded=True).exit_code == 1
    with runsync.run(tmp_path / place, store, every=None, cleanup=True) as again:
        assert not again.resumed
        small_run(tmp_path / "second")
    assert [s.verdict for s in snapshots(store)] == ["resumable", "not-resumable"]


def test_json_is_kept_apart_from_the_agents_output(tmp_path, store):
    small_run(tmp_path / "job")
    done = run_script(tmp_path, store, "echo thinking", "--json")
    assert json.loads(done.stdout)["final"]["snapshot"] == 1
    assert "thinking" in done.stderr


def test_a_dry_run_changes_and_starts_nothing(pushed, store, tmp_path):
    before = tree(tmp_path)
    done = run_script(tmp_path, store, "touch started", "--dry-run", "--resume", "echo {name}")
    assert "Resuming from snapshot 1" in done.stdout
    assert "echo job" in done.stdout
    assert tree(tmp_path) == before

    (pushed / "session.db").write_bytes((pushed / "session.db").read_bytes()[:1000])
    before = tree(tmp_path)
    for url, source in ((store, "store"), (tmp_path / "empty", "fresh")):
        with runsync.run(pushed, url, or_fresh=True, dry_run=True) as job:
            assert (job.start.source, bool(job.start.lost)) == (source, True)
            job.checkpoint()
    assert tree(tmp_path) == before


def test_thinning_follows_the_rules_and_delays_no_checkpoint(tmp_path, store, monkeypatch):
    pruning, may_delete = threading.Event(), threading.Event()

    def hold_deletes(method, args, proceed):
        if method == "delete" and "/packs/" in "".join(args[0]):
            pruning.set()
            assert may_delete.wait(90)
        return proceed()

    intercept(monkeypatch, hold_deletes)
    with runsync.run(tmp_path / "job", store, every=None, keep_last=2, keep_daily=7) as job:
        for step in range(12):
            work(job, str(step))
            assert job.checkpoint().outcome == "pushed"
            assert step < 7 or pruning.wait(90)
        assert len(snapshots(store)) < 12
        may_delete.set()
    assert [notes(store, each.number) for each in snapshots(store)][:2] == ["11", "10"]
    assert len(snapshots(store)) <= 3  # with yesterday's, if midnight passed


@pytest.mark.parametrize("most_kept", [1, 1800, 300_000])
def test_thinning_reads_a_few_snapshots_for_each_checkpoint(most_kept):
    kept = since = read = 0
    for _ in range(week := 7 * 24 * 1800):
        since += 1
        if thinning.is_due(since, since * 1000, kept):
            read, kept, since = read + kept + since, min(kept + since, most_kept), 0
    assert read <= 3.1 * week


def test_a_prune_that_loses_a_race_reads_only_what_is_new(pushed, store, monkeypatch):
    job, reads = begin(pushed, store), []
    for step in range(6):
        work(job, str(step))
        job.checkpoint()
    races = iter(["one", "two"])

    def race(method, args, proceed):
        reads.extend(args[:1] * (method == "read"))
        if method == "create" and b'"kind":"prune"' in args[1] and (text := next(races, None)):
            work(job, text)
            job.checkpoint()
        return proceed()

    intercept(monkeypatch, race)
    assert runsync.prune(store, keep_last=1).runs[0].result.kept == [9, 8, 7]
    assert reads.count(str(max(store.glob("log/*")))) == 1
    assert runsync.scrub(store).exit_code == 0
