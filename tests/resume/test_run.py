"""`runsync run`, and the same from Python."""

import asyncio
import json
import os
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import ThreadingHTTPServer

import pytest
import yaml

import runsync
from runsync._cli.main import cli as group
from tests.agents.test_real_strix import Acknowledged, load_in_strix
from tests.real_agents import make_crush_run
from tests.support import cli, tools
from tests.support.cli import wait_until
from tests.support.runs import REAL_AGENTS, add_history, items, query, small_run, unpack

STEP = 'mkdir -p job; echo "$0 $RUNSYNC_RESUMED" >> job/steps'


def snapshots(url):
    with suppress(runsync.NotFoundError):
        return runsync.log(url).snapshots
    return []


def run_script(folder, url, script, *options, code=0):
    return cli.runsync("run", "job", url, *options, "--", "sh", "-c", script, cwd=folder, code=code)


@contextmanager
def started(*arguments, **options):
    command = cli.command_line("run", *arguments)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def test_the_same_line_starts_and_then_carries_on_elsewhere(tmp_path, store):
    resume = ["--resume", shlex.join(["sh", "-c", STEP, "resumed-{name}"])]
    assert "Starting a new run" in run_script(tmp_path, store, STEP, *resume).stderr
    (tmp_path / "b").mkdir()
    second = run_script(tmp_path / "b", store, STEP, *resume)
    assert second.stderr.startswith("Resuming from snapshot 1, saved ")
    assert "Saved: snapshot 2" in second.stderr
    run_script(tmp_path, store, STEP + "; exit 7", "--cleanup", code=7)
    assert runsync.cat(store, "steps").content == b"sh 0\nresumed-job 1\nsh 1\n"
    assert len(snapshots(store)) == 3
    run_script(tmp_path, store, STEP, "--cleanup")
    assert [snapshot.number for snapshot in snapshots(store)] == [4]


def test_a_local_run_that_is_ahead_is_kept(pushed, store):
    add_history(pushed)
    with runsync.run(pushed, store) as job:
        assert (job.start.source, items(pushed)) == ("local", 25)
    assert job.result.final.snapshot == 2


def test_the_agent_does_not_start_on_a_bad_run(tmp_path, store):
    job = small_run(tmp_path / "job")
    runsync.push(job, store)
    (job / "session.db").write_bytes(b"")
    runsync.push(job)
    assert "--fallback" in run_script(tmp_path, store, "touch started", code=1).stderr
    runsync.pull(store, tmp_path / "other", fallback=True)
    add_history(tmp_path / "other")
    runsync.push(tmp_path / "other")
    (job / "index.json").write_text("{}")
    run_script(tmp_path, store, "touch started", "--or-fresh", code=3)
    assert not (tmp_path / "started").exists()


def test_the_agent_does_not_start_without_its_store(run, s3_url, proxy, impatient):
    proxy.fail("reset")
    with pytest.raises(runsync.UnavailableError), runsync.run(run, s3_url):
        pytest.fail("started")


@pytest.mark.parametrize("pushed_broken", [True, False])
def test_fallback_goes_back_and_says_what_is_lost(pushed, store, pushed_broken):
    (pushed / "session.db").write_bytes(b"")
    if pushed_broken:
        runsync.push(pushed)
    with runsync.run(pushed, store, fallback=True) as job:
        assert (job.start.snapshot, items(pushed)) == (1, 20)
        assert job.start.lost
        add_history(pushed)
    assert snapshots(store)[0].verdict == "resumable"


@pytest.mark.parametrize("inside", [False, True], ids=["renamed", "working directory"])
def test_or_fresh_sets_the_old_files_aside(run, store, monkeypatch, inside):
    (run / "session.db").write_bytes((run / "session.db").read_bytes()[:1000])
    runsync.push(run, store)
    monkeypatch.chdir(run if inside else run.parent)
    with runsync.run(run, store, or_fresh=True) as job:
        assert not job.resumed
        assert not (run / "notes").exists()
        small_run(run, 2)
    assert os.path.exists(job.start.lost[1].rpartition(" in ")[2] + "/notes/plan.md")
    assert [s.verdict for s in snapshots(store)] == ["resumable", "not-resumable"]


def test_a_bad_state_is_stored_aside_and_fails_the_end(tmp_path, store):
    runsync.push(small_run(tmp_path / "job"), store)
    done = run_script(tmp_path, store, ": > job/session.db", code=1)
    assert "Not saved" in done.stderr
    assert [snapshot.verdict for snapshot in snapshots(store)] == ["resumable", "not-resumable"]


def test_an_idle_run_costs_no_requests(run, s3_url, proxy):
    with runsync.run(run, s3_url, every=None, keep_last=2) as job:
        for _ in range(3):
            add_history(run)
            assert job.checkpoint().outcome == "pushed"
        time.sleep(0.05)  # past the clock tick in which a write could hide
        job.checkpoint()
        before = len(proxy.requests)
        assert [job.checkpoint().outcome for _ in range(5)] == ["unchanged"] * 5
        assert len(proxy.requests) == before
    assert len(snapshots(s3_url)) == 2


def test_a_store_outage_does_not_disturb_the_agent(run, s3_url, proxy, impatient, caplog):
    with runsync.run(run, s3_url, every=0.1) as job:
        wait_until(lambda: snapshots(s3_url))
        proxy.fail("reset")
        add_history(run)
        wait_until(lambda: "Checkpoint failed" in caplog.text)
        proxy.fail(None)
        wait_until(lambda: runsync.cat(s3_url, "index.json").content == b'{"items": 25}')
    assert job.result.failed
    assert job.result.exit_code == 0


def test_another_machines_push_overtakes_the_job(pushed, store, tmp_path):
    job = runsync.run(pushed, store, every=None)
    job.begin()
    runsync.push(small_run(tmp_path / "rival"), store, force=True)
    add_history(pushed)
    assert job.checkpoint().outcome == "stopped"
    assert job.finish(succeeded=True).exit_code == 3
    assert (items(pushed), len(snapshots(store))) == (25, 3)


def test_checkpoints_block_no_event_loop_and_keep_the_callers_locks(run, store):
    async def agent():
        async with runsync.run(run, store, every=None) as job:
            with closing(sqlite3.connect(run / "session.db", isolation_level=None)) as database:
                database.execute("INSERT INTO items (body) VALUES (1)")
                pushing, turns = asyncio.create_task(job.acheckpoint()), 0
                while not pushing.done():
                    turns += 1
                    await asyncio.sleep(0)
                probe = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); "
                probe += "c.execute('SELECT * FROM items').fetchall(); c.close()"
                subprocess.run([sys.executable, "-c", probe, run / "session.db"], check=True)
                assert (run / "session.db-wal").exists()
                return turns, pushing.result().outcome

    turns, outcome = asyncio.run(agent())
    assert turns > 3
    assert outcome == "pushed"


def test_with_no_command_it_checkpoints_until_stopped(run, store):
    with started(run, store, "--every", "0.2s", "--json") as process:
        wait_until(lambda: snapshots(store))
        add_history(run)
        process.terminate()
        result = json.load(process.stdout)
        assert process.wait() == 0
    assert result["final"]["snapshot"] == 2


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
def test_a_deaf_agent_is_killed_after_the_grace_and_its_work_saved(tmp_path, store, stop):
    script = (
        "mkdir job; trap 'echo heard > job/signal' TERM HUP; echo up; while :; do sleep 0.05; done"
    )
    with started("job", store, "--grace", "1s", "--", "sh", "-c", script, cwd=tmp_path) as process:
        process.stdout.readline()
        process.send_signal(stop)
        assert process.wait() == 128 + signal.SIGKILL
    assert runsync.cat(store, "signal").content == b"heard\n"


def test_ctrl_c_reaches_the_agent_once_and_the_password_not_at_all(tmp_path, store):
    agent = (
        "import os, signal, time\n"
        "signal.signal(signal.SIGINT, lambda *_: heard.append(1)); heard = []\n"
        "print('ready', flush=True)\n"
        "while not heard: time.sleep(0.01)\n"
        "time.sleep(0.8); os.mkdir('job')\n"
        "open('job/report', 'w').write(f\"{len(heard)} {os.environ.get('RUNSYNC_PASSWORD')}\")"
    )
    command = cli.command_line("run", "job", store, "--", sys.executable, "-c", agent)
    with cli.Terminal(command, {"RUNSYNC_PASSWORD": "secret"}, tmp_path) as terminal:
        terminal.expect(b"ready")
        terminal.type(b"\x03")
        assert terminal.finish() == 0
    assert runsync.cat(store, "report").content == b"1 None"


def test_a_mistake_in_resume_shows_at_the_first_start(tmp_path, store):
    done = run_script(tmp_path, store, "touch started", "--resume", "no-such-agent x", code=2)
    assert "no-such-agent" in done.stderr
    assert not (tmp_path / "started").exists()


def test_real_strix_survives_sigkill_and_loses_nothing_to_sigterm(agents_python, s3_url, tmp_path):
    def line(name):
        writer = [agents_python, REAL_AGENTS / "make_strix_run.py", ".", "--live", "--name", name]
        options = ["--every", "0.5s", "--resume", "echo resuming {name}"]
        return ["strix_runs/*", f"{s3_url}-{name}", *options, "--", *writer]

    def stop_and_run_again(name, stop):
        with started(*line(name), cwd=tmp_path) as process:
            acknowledged = Acknowledged(process.stdout)
            wait_until(lambda: acknowledged.pid and snapshots(f"{s3_url}-{name}"))
            # Two more snapshots: the second began after this moment, so it holds all of these.
            due, seen = dict(acknowledged.items), snapshots(f"{s3_url}-{name}")[0].number
            wait_until(lambda: snapshots(f"{s3_url}-{name}")[0].number >= seen + 2)
            stop(process)
            process.wait()
            acknowledged.listener.join()
        shutil.rmtree(tmp_path / "strix_runs")
        assert cli.runsync("run", *line(name), cwd=tmp_path).stdout == f"resuming {name}\n"
        agents = load_in_strix(agents_python, tmp_path / "strix_runs" / name)["agents"]
        return {agent: found["items"] for agent, found in agents.items()}, due, acknowledged.items

    back, due, _ = stop_and_run_again("killed", lambda p: os.killpg(p.pid, signal.SIGKILL))
    assert all(back[agent] >= count for agent, count in due.items())
    back, _, everything = stop_and_run_again("stopped", lambda p: p.terminate())
    assert all(back[agent] >= count for agent, count in everything.items())


def test_real_crushs_tui_works_under_run(tmp_path, store):
    crush = tools.need(tools.find("crush"), "Crush")
    project = unpack("crush-clean", tmp_path) / "project"
    (project / ".crush/init").touch()

    def is_stored():
        runsync.pull(store, tmp_path / "copy")
        count = "SELECT count(*) FROM messages WHERE parts LIKE '%typed-under-run%'"
        return query(tmp_path / "copy/crush.db", count) == [(1,)]

    with ThreadingHTTPServer(("127.0.0.1", 0), make_crush_run.Mock) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        environment = make_crush_run.environment(str(tmp_path / "home"), model.server_port)
        command = cli.command_line("run", ".crush", store, "--every", "0.5s", "--", crush)
        with cli.Terminal(command, environment, project) as terminal:
            terminal.expect(b"ctrl+")
            terminal.type(b"typed-under-run")
            shown = len(terminal.screen)
            wait_until(lambda: len(terminal.read()) > shown)
            terminal.type(b"\r")
            terminal.expect(b"Done.")
            wait_until(lambda: terminal.read() and snapshots(store) and is_stored())
            during = terminal.read()
            terminal.type(b"\x03")
            terminal.expect(b"quit?")
            terminal.type(b"y")
            assert terminal.finish() == 0
        model.shutdown()
    assert b"snapshot" not in during.partition(b"\x1b[?1049h")[2]
    assert b"Saved: " in terminal.screen


def test_the_agents_sdk_example_moves_between_directories(agents_python, tmp_path, store):
    def chat(where, *prompts):
        command = [
            agents_python,
            REAL_AGENTS / "scripted_chat.py",
            tmp_path / where,
            store,
            *prompts,
        ]
        environment = {**os.environ, "PYTHONPATH": str(tools.PROJECT)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    assert chat("laptop", "one", "two") == ["Starting", "heard one", "heard one + two"]
    assert chat("server", "three") == ["Resuming", "heard one + two + three"]


def test_the_kubernetes_job_is_a_valid_command_with_time_for_the_final_push():
    job = yaml.safe_load((tools.PROJECT / "examples/kubernetes-job.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    _, verb, *arguments = pod["containers"][0]["command"]
    flags = group.get_command(None, verb).make_context(verb, arguments).params
    assert flags["words"] == ("agent", "--name=job1")
    assert flags["grace"].total_seconds() < pod["terminationGracePeriodSeconds"]


def test_the_final_push_outlasts_a_short_outage(run, s3_url, proxy, impatient):
    job = runsync.run(run, s3_url, every=None)
    job.begin()
    proxy.fail("reset")
    result = job.finish(succeeded=True, tell=lambda _notice: proxy.fail(None))
    assert (result.failed, result.final.snapshot, result.exit_code) == (1, 1, 0)


def test_a_failed_final_push_is_not_hidden_by_sys_exit(run, s3_url, proxy, impatient):
    def agent():
        with runsync.run(run, s3_url, every=None, retry_for=0.1):
            proxy.fail("reset")
            sys.exit(0)

    with pytest.raises(runsync.UnavailableError):
        agent()


@pytest.mark.parametrize("ending", ["exit", ":"], ids=["obliging", "deaf"])
def test_an_agent_behind_a_wrapper_is_stopped_before_the_final_push(tmp_path, store, ending):
    agent = f"mkdir job; trap 'sleep 0.3; echo heard >> job/signal; {ending}' TERM; echo up; "
    agent += "while :; do sleep 0.05; done"
    wrapper = ["sh", "-c", shlex.join(["sh", "-c", agent]) + "; echo done"]
    with started("job", store, "--grace", "2s", "--", *wrapper, cwd=tmp_path) as process:
        process.stdout.readline()
        process.terminate()
        process.communicate(timeout=60)  # the pipes close with the last process
    assert runsync.cat(store, "signal").content == b"heard\n"


def test_the_same_line_starts_no_second_agent(tmp_path, store):
    with runsync.run(small_run(tmp_path / "job"), store, every=None):
        assert "in use" in run_script(tmp_path, store, "touch started", code=3).stderr
    assert not (tmp_path / "started").exists()
    run_script(tmp_path, store, "true")


def test_a_log_in_the_directory_is_no_run_to_resume(tmp_path, store):
    run_script(tmp_path, store, STEP, "--log", "job/run.log", code=2)
    (tmp_path / "job").mkdir()
    with (tmp_path / "job/output").open("w") as output:
        line = cli.command_line("run", "job", store, "--", "sh", "-c", STEP)
        subprocess.run(line, cwd=tmp_path, stdout=output, check=True)
    assert runsync.cat(store, "steps").content == b"sh 0\n"


def test_a_prune_that_fails_on_the_way_is_reported(pushed, store):
    (first,) = (store / "log").iterdir()
    add_history(pushed)
    runsync.push(pushed)
    first.write_text("damaged")
    line = ["run", pushed, store, "-q", "--keep-last", "1", "--", "touch", pushed / "new"]
    assert "Not pruned: " in cli.runsync(*line).stderr
