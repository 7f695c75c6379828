"""Jobs on one bucket, each replaced at random with overlap, beside a running prune and copy."""

import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle, pairwise

import runsync
from benchmarks.rig import RUNSYNC
from tests.support.cli import wait_until
from tests.support.runs import query

JOBS, REPLACEMENTS, PATIENCE = 20, 2, 600

# It prints each step once that is committed, and ends only when its pod is told to complete.
_AGENT = """
import os, signal, sqlite3, sys, time
pod, stopped = sys.argv[1], []
signal.signal(signal.SIGTERM, lambda *_: stopped.append(143))
os.makedirs("job", exist_ok=True)
database = sqlite3.connect("job/session.db", isolation_level=None)
database.execute("PRAGMA journal_mode=WAL")
database.execute("CREATE TABLE IF NOT EXISTS steps (n INTEGER PRIMARY KEY, pod, body)")
while not stopped:
    is_last = os.path.exists("complete")
    row = database.execute("INSERT INTO steps (pod, body) VALUES (?, randomblob(2000))", [pod])
    os.write(1, b"step %d\\n" % row.lastrowid)
    if is_last:
        break
    time.sleep(0.5)
sys.exit(*stopped[:1])
"""
_PUSHED = re.compile(r"Pushed snapshot (\d+)")


class Pod:
    """One `runsync run` with a disk of its own. Its log and its agent share one file, in order."""

    def __init__(self, folder, url):
        self.folder, self.url, self.name = folder, url, folder.name
        folder.mkdir(parents=True)
        self.output = folder / "output"
        options = ["--every", "3s", "--grace", "2m", "--keep-last", "4", "--log", self.output]
        agent = [sys.executable, "-S", "-c", _AGENT, self.name]
        with self.output.open("ab") as output:
            self.process = subprocess.Popen(
                [RUNSYNC, "run", "job", url, *options, "--", *agent],
                cwd=folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.due = set()  # the steps that were reported as stored

    @property
    def said(self):
        return self.output.read_text()

    def steps(self, text):
        return {(int(n), self.name) for n in re.findall(r"^step (\d+)$", text, re.MULTILINE)}

    def await_work(self):
        wait_until(lambda: self.steps(self.said) or self.process.poll() is not None, PATIENCE)
        assert self.process.poll() is None, self.said

    def end(self, *codes):
        assert self.process.wait(PATIENCE) in codes, self.said
        self.due = self.steps(self.said)

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def note_last_checkpoint(self):
        """A checkpoint began after the one before was reported, so it has the steps until then."""
        said = self.said
        reports = list(_PUSHED.finditer(said))
        if reports[1:]:
            self.due = self.steps(said[: reports[-2].start()])
        for report in reports[-1:]:
            with suppress(runsync.NotFoundError, runsync.ConflictError):  # pruned meanwhile
                self.due |= steps_in(self.url, int(report[1]), self.folder)


def steps_in(url, at, folder):
    (file := folder / "stored.db").write_bytes(runsync.cat(url, "session.db", at=at).content)
    return set(query(file, "SELECT n, pod FROM steps"))


def run_job(folder, url, chance):
    """Returns the job's pods, the last of which completed it."""
    pods = [Pod(folder / "pod0", url)]
    try:
        pods[0].await_work()
        for number in range(1, REPLACEMENTS + 1):
            time.sleep(chance.uniform(0, 12))
            old = pods[-1]
            pods.append(new := Pod(folder / f"pod{number}", url))
            if chance.random() < 0.7:  # otherwise the old pod stops while the new one starts
                new.await_work()
            time.sleep(chance.uniform(0, 6))
            if chance.random() < 0.5:
                old.process.terminate()
                old.end(3, 128 + signal.SIGTERM)
            else:
                old.kill()
                old.note_last_checkpoint()
            new.await_work()
        (pods[-1].folder / "complete").touch()
        pods[-1].end(0)
    finally:
        for pod in pods:
            pod.kill()
    return pods


def check_job(url, pods, folder):
    """The counts of reported steps that no snapshot holds, and of jobs that are not complete."""
    log = runsync.log(url).snapshots
    stored = [steps_in(url, snapshot.id, folder) for snapshot in log]
    lost = set().union(*(pod.due for pod in pods)).difference(*stored)
    numbers = sorted(n for n, _ in stored[0])
    is_complete = (
        pods[-1].due <= stored[0]
        and all(b == a + 1 for a, b in pairwise([0, *numbers]))
        and runsync.ls(url).runs[0].result.state == "finished"
        and runsync.verify(url).resumable
    )
    if lost or not is_complete:
        print(url, "lost", sorted(lost), *(pod.said for pod in pods), sep="\n")
    return Counter(
        lost=len(lost), incomplete=not is_complete, aside=sum(bool(s.aside) for s in log)
    )


def repeat(operation, names, is_over):
    """Count the exit codes. A process for each would spend its share of the CPU on starting."""
    codes = Counter()
    for name in cycle(random.sample(names, len(names))):
        if is_over.wait(0.1):
            break
        try:
            codes[operation(name).exit_code] += 1
        except runsync.NotFoundError:  # the job has stored nothing yet
            continue
        except runsync.RunsyncError as error:
            codes[error.exit_code] += 1
            print(name, error.message)
    return codes


def fleet(rig, jobs=JOBS):
    folder, prefix, copy = rig.folder / "fleet", rig.server.new_url(), rig.server.new_url()
    names, is_over = [f"job{number}" for number in range(jobs)], threading.Event()
    with ThreadPoolExecutor(jobs + 2) as pool:
        operations = (
            lambda name: runsync.prune(f"{prefix}/{name}", keep_last=2),
            lambda name: runsync.copy(f"{prefix}/{name}", f"{copy}/{name}"),
        )
        upkeep = [pool.submit(repeat, operation, names, is_over) for operation in operations]
        running = {
            name: pool.submit(run_job, folder / name, f"{prefix}/{name}", random.Random(seed))
            for name, seed in zip(names, random.sample(range(10**6), jobs), strict=True)
        }
        try:
            pods = {name: job.result() for name, job in running.items()}
        finally:
            is_over.set()
        codes = [each.result() for each in upkeep]
    assert runsync.copy(prefix, copy).exit_code == 0
    found, in_copy = (
        sum((check_job(f"{place}/{name}", pods[name], folder) for name in names), Counter())
        for place in (prefix, copy)
    )
    found += Counter(lost=in_copy["lost"], incomplete=in_copy["incomplete"])
    every_pod = [pod for each in pods.values() for pod in each]
    ended = Counter(pod.process.returncode for pod in every_pod)
    killed, reports = ended[-signal.SIGKILL], sum(len(_PUSHED.findall(p.said)) for p in every_pod)
    failed = sum(n for each in codes for code, n in each.items() if code)
    assert all(each[0] for each in codes), "no prune or no copy ran beside the jobs"
    yield "Jobs", jobs, "", None
    yield "Pods replaced by SIGTERM", jobs * REPLACEMENTS - killed, "", None
    yield "Pods replaced by SIGKILL", killed, "", None
    yield "Checkpoints reported as stored", reports, "", None
    yield "Snapshots stored aside, and still kept", found["aside"], "", None
    yield "Prunes beside them", codes[0][0], "", None
    yield "Copies beside them", codes[1][0], "", None
    yield "Prunes and copies that failed", failed, "", 0
    yield "Jobs that did not end complete, in the store or its copy", found["incomplete"], "", 0
    yield "Steps of a reported checkpoint that either has lost", found["lost"], "", 0
