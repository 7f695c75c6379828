"""What an operator sees: the states and totals of ls, metrics, and the alert rules."""

import os
import re
import shutil
import subprocess
import tomllib
from datetime import timedelta

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import runsync
from runsync._cli.main import cli as commands
from syncer.inspect import run_state
from tests.support import cli
from tests.support.runs import flip_bit, packs, small_run, strix_run
from tests.support.tools import PROJECT

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def fleet(tmp_path, store):
    def job(name):
        started = runsync.run(small_run(tmp_path / name), store / name, every=None)
        started.begin()
        started.checkpoint()
        return started

    job("done").finish(succeeded=True, agent_exit_code=0)
    job("crashed").finish(succeeded=False, agent_exit_code=7)
    runsync.push(small_run(tmp_path / "plain"), store / "plain")
    runsync.push(strix_run(tmp_path / "a", "completed"), store / "app-example-com_1a2b")
    working = job("working")
    yield store
    working.finish(succeeded=True)


def states(result):
    return {run.name: (run.result.state, run.exit_code) for run in result.runs}


def samples(file):
    families = text_string_to_metric_families(file.read_text())
    return {
        (
            each.name.removeprefix("runsync_"),
            *filter(None, map(each.labels.get, ("run", "state"))),
        ): each.value
        for family in families
        for each in family.samples
    }


def test_states_and_totals(fleet, tmp_path, monkeypatch):
    listed = runsync.ls(fleet)
    finished = {"done": ("finished", 0), "app-example-com_1a2b": ("finished", 0)}
    running = dict.fromkeys(("plain", "working"), ("running", 0))
    assert states(listed) == {**finished, **running, "crashed": ("failed", 0)}
    objects = [*fleet.glob("*/log/*"), *fleet.glob("*/packs/*")]
    assert listed.totals.stored_bytes == sum(each.stat().st_size for each in objects)
    stale = dict.fromkeys(running, ("stale", 1))
    assert states(runsync.ls(fleet, max_age=0)) == {**finished, **stale, "crashed": ("failed", 1)}

    output = cli.runsync("ls", fleet, env={"COLUMNS": "80"}).stdout
    assert max(map(len, output.splitlines())) <= 80
    assert re.search(r"^crashed +failed +intact +\d+ s ago +[\d.]+ kB", output, re.M)
    assert re.search(r"^5 runs: 2 running, 2 finished, 1 failed; .* stored$", output, re.M)

    (tmp_path / "done/more").write_text("work after the job")
    runsync.push(tmp_path / "done")
    monkeypatch.setattr(run_state, "STALE_AFTER", timedelta(0))
    assert states(runsync.ls(fleet))["done"] == ("stale", 0)


@pytest.mark.parametrize("is_uploading", [False, True])
def test_a_job_with_no_snapshot_is_listed_and_fails_no_other_command(
    run, store, tmp_path, is_uploading
):
    runsync.push(run, store / "saved")
    job = runsync.run(tmp_path / "new", store / "new", every=None)
    job.begin()
    if is_uploading:
        shutil.copytree(store / "saved/packs", store / "new/packs")
        shutil.copy(store / "saved/probe", store / "new")

    listed = runsync.ls(store, max_age="1h")
    assert (listed.exit_code, listed.totals.running, list(states(listed))) == (0, 2, ["saved"])
    assert [(each.name, each.state) for each in listed.unsaved] == [("new", "running")]
    assert runsync.scrub(store).exit_code == runsync.copy(store, tmp_path / "copy").exit_code == 0
    with pytest.raises(runsync.NotFoundError, match="has stored no snapshot"):
        runsync.ls(store / "new")

    os.utime(next(store.glob("new/log/start-*")), (0, 0))
    file = tmp_path / "ls.prom"
    output = cli.runsync("ls", store, "--max-age", "1h", "-q", "--metrics", file, code=1).stdout
    assert re.search(r"^new +stale +no snapshot +never", output, re.M)
    assert samples(file)["run_state", "new", "stale"] == 1
    assert runsync.ls(store).exit_code == 0
    job.finish(succeeded=False)


def test_a_complete_scan_is_finished_though_strix_exits_2_for_its_findings(tmp_path, store):
    scans = {which: strix_run(tmp_path / which, which) for which in ("completed", "interrupted")}

    def states_after_exit_2():
        for which, scan in scans.items():
            job = runsync.run(scan, store / which, every=None)
            job.begin()
            assert job.finish(succeeded=False, agent_exit_code=2).exit_code == 2
        return [run.result.state for run in runsync.ls(store).runs]

    assert states_after_exit_2() == ["finished", "failed"]
    assert states_after_exit_2() == ["failed", "failed"]  # these jobs did no work


def test_a_run_costs_four_requests(run, s3_url, proxy):
    for name in "abc":
        runsync.push(run, f"{s3_url}/{name}")
    before = len(proxy.requests)
    assert runsync.ls(s3_url).totals.runs == 3
    assert len(proxy.requests) - before == 1 + 3 * 4


def test_each_command_writes_its_metrics(tmp_path, store):
    names = ['say "hi"\\\n} 1', "\x1b", "\\x1b"]
    for name in names:
        small_run(tmp_path / "root" / name)
    files = {command: tmp_path / f"{command}.prom" for command in ("backup", "scrub", "ls")}
    runsync.backup(tmp_path / "root", store, metrics=files["backup"])
    flip_bit(packs(store / names[0])[0])
    runsync.scrub(store, metrics=files["scrub"])
    cli.runsync("ls", store, "--metrics", files["ls"], code=1)

    backup, scrub, listed = map(samples, files.values())
    assert (backup["command_exit_code",], backup["run_resumable", names[0]]) == (0, 1)
    assert (scrub["command_exit_code",], scrub["run_damaged_packs", names[0]]) == (1, 1)
    damaged = {key[1]: value for key, value in listed.items() if key[0] == "run_damaged"}
    assert damaged == {names[0]: 1, "\\x1b": 0, "\\x1b'": 0}
    assert listed["run_state", "\\x1b", "running"] == 1
    assert sorted(tmp_path.glob("*.prom*")) == sorted(files.values())
    used = re.findall(r"runsync_(\w+)", (PROJECT / "examples/alerts.yml").read_text())
    assert set(used) <= {key[0] for key in (*backup, *scrub, *listed)}
    if shutil.which("promtool"):
        for file in files.values():
            subprocess.run(["promtool", "check", "metrics"], input=file.read_bytes(), check=True)


def test_a_command_that_fails_replaces_its_last_success(pushed, store, tmp_path):
    runsync.ls(store, metrics=(file := tmp_path / "ls.prom"))
    with pytest.raises(runsync.UsageError):
        runsync.ls("s3://me:hunter2@bucket", metrics=file)
    assert samples(file)["command_exit_code",] == 2
    assert "hunter2" not in file.read_text()
    assert "run=" not in file.read_text()


def test_a_bad_metrics_file_stops_no_backup_and_hides_no_failure(run, store, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(runsync.UnavailableError, match="not a regular file"):
        runsync.backup(tmp_path, store, glob="run", metrics=pipe)
    assert runsync.verify(store / "run").resumable
    assert runsync.ls(store, max_age=0, metrics=tmp_path / "no/folder").exit_code == 1
    with pytest.raises(runsync.UsageError, match="dry run"):
        runsync.scrub(store, dry_run=True, metrics=tmp_path / "file")


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool; conda-forge has none")
def test_the_alert_rules_pass_their_own_tests():
    for words in (["check", "rules", "alerts.yml"], ["test", "rules", "alerts.test.yml"]):
        subprocess.run(["promtool", *words], cwd=PROJECT / "examples", check=True)


def test_the_deployment_is_a_valid_command_with_time_for_the_final_push():
    deployment = yaml.safe_load((PROJECT / "examples/kubernetes-deployment.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    _, verb, *arguments = pod["containers"][0]["command"]
    flags = commands.get_command(None, verb).make_context(verb, arguments).params
    assert flags["words"] == ("agent", "--name=agent1")
    assert flags["grace"].total_seconds() < pod["terminationGracePeriodSeconds"]


def test_the_dockerfile_copies_every_package():
    copied = re.findall(
        r"^COPY (?!--)(.+) \S+$", (PROJECT / "examples/Dockerfile").read_text(), re.M
    )
    names = set(" ".join(copied).split())
    assert all((PROJECT / name).exists() for name in names)
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    assert names >= set(project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"])
