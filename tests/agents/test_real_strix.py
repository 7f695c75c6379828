"""The main job, proven by Strix's own loader."""

import json
import subprocess
import threading
from contextlib import contextmanager

from tests.support import cli
from tests.support.runs import REAL_AGENTS


def load_in_strix(python, run):
    loader = [python, REAL_AGENTS / "resume_strix_run.py", run]
    loaded = json.loads(subprocess.run(loader, capture_output=True).stdout)
    assert loaded["accepted"], loaded
    return loaded


class Acknowledged:
    """The items per agent that a live Strix writer has reported as committed."""

    def __init__(self, stream):
        self.items, self.pid, self.commits = {}, None, 0
        self.listener = threading.Thread(target=self._listen, args=(stream,), daemon=True)
        self.listener.start()

    def _listen(self, stream):
        for line in stream:
            event = json.loads(line)
            if event["event"] == "commit":
                self.items[event["agent"]] = event["items"]
                self.commits += 1
            elif event["event"] == "ready":
                self.pid = event["pid"]


@contextmanager
def live_strix(python, base, *options):
    command = [
        python,
        REAL_AGENTS / "make_strix_run.py",
        base,
        "--live",
        "--name",
        "scan",
        *options,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            acknowledged = Acknowledged(process.stdout)
            cli.wait_until(lambda: acknowledged.pid)
            yield acknowledged
            assert process.poll() is None
        finally:
            process.kill()
            acknowledged.listener.join()


def test_an_interrupted_run_loads_the_same_after_s3(agents_python, strix, s3_url, tmp_path):
    there = tmp_path / "b/strix_runs" / strix.name
    cli.runsync("push", strix, s3_url)
    cli.runsync("pull", s3_url, there)
    loaded = load_in_strix(agents_python, there)
    assert loaded == load_in_strix(agents_python, strix)
    assert sorted(agent["items"] for agent in loaded["agents"].values()) == [7, 13, 13]


def test_a_live_run_arrives_with_every_acknowledged_item(agents_python, s3_url, tmp_path):
    run, there = tmp_path / "a/strix_runs/scan", tmp_path / "b/strix_runs/scan"
    with live_strix(agents_python, tmp_path / "a", "--spawn-every", "15") as acknowledged:
        for _ in range(4):
            before = dict(acknowledged.items)
            assert cli.runsync_json("push", run, s3_url)["outcome"] == "pushed"
    cli.runsync("pull", s3_url, there)
    agents = load_in_strix(agents_python, there)["agents"]
    assert len(before) > 3
    for agent, items in before.items():
        assert agents[agent]["items"] >= items
