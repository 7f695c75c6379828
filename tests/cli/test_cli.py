"""The command as people and scripts meet it."""

import os
import random
import subprocess
import sys

import pytest

import runsync
from runsync._cli.main import cli as group
from tests.support import cli
from tests.support.runs import add_history

COMMANDS = group.list_commands(None)


def test_the_main_job_through_s3(strix, s3_server, tmp_path):
    url, there = s3_server.new_url(), tmp_path / "b/strix_runs" / strix.name
    endpoint = ("--endpoint-url", s3_server.endpoint)
    pushed = cli.runsync("push", strix, url, *endpoint)
    assert pushed.stdout.startswith(f"Resumable: pushed snapshot 1 to {url}")
    for fact in ("https://app.example.com", "interrupted", "$0.15"):
        assert fact in pushed.stdout
    pulled = cli.runsync("pull", url, there, *endpoint)
    assert f"cd {tmp_path}/b && strix --resume={strix.name}" in pulled.stdout
    assert cli.runsync("status", there).stdout.startswith("Up to date")  # it remembers the endpoint
    assert "resumable" in cli.runsync("log", url, *endpoint).stdout
    assert "bytes not read" in cli.runsync("verify", url, "--quick", *endpoint).stdout
    assert pushed.stderr + pulled.stderr == ""
    assert "\x1b" not in pushed.stdout + pulled.stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_an_example_and_the_common_flags(name):
    command = group.get_command(None, name)
    assert "Example:" in command.help
    assert f"runsync {name} " in command.help
    assert {"--json", "-q", "-v"} <= {flag for param in command.params for flag in param.opts}


def test_version_and_help():
    assert cli.runsync("--version").stdout == f"runsync {runsync.__version__}\n"
    assert set(COMMANDS) <= set(cli.runsync("--help").stdout.split())


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["check", "nowhere"], 5, "no directory nowhere"),
        (["check", "run/index.json"], 2, "not a directory"),
        (["check", "run", "--agent", "skynet"], 2, "no agent called skynet"),
        (["check", "run", "--accept", "typo"], 2, "not a finding code"),
        (["check", "run", "--bogus"], 2, "--bogus"),
        (["check", "run", "--map", "relative=/x"], 2, "Cannot map"),
        (["push", "run"], 2, "no default URL"),
        (["push", "s3://runs/a", "run"], 2, "but a directory is expected"),
        (["push", "run", "run/store"], 2, "inside the run"),
        (["push", "run", "."], 2, "already holds other things"),
        (["push", "run", "s3:/runs/a"], 2, "would be a local path"),
        (["push", "run", "s3://runs/a//b"], 2, "empty, dotted"),
        (["push", "run", "s3://key:hunter2@runs/a"], 2, "login"),
        (["push", "run", "nosuch://a/b"], 2, "nosuch"),
        (["push", "run", "store", "--profile", "x"], 2, "do not apply"),
        (["push", "run", "s3://runs/a", "--profile", "absent"], 2, "absent"),
        (["pull", "store", "copy"], 5, "no run at"),
        (["pull", "store", "copy", "--at", "soon"], 2, "soon is not"),
    ],
)
def test_errors_are_json_too_and_name_cause_and_remedy(run, arguments, code, words):
    error = cli.runsync_json(*arguments, cwd=run.parent, code=code)["error"]
    assert words in error["message"]
    assert error["remedy"]
    assert "hunter2" not in str(error)


def test_json_is_the_api_result(pushed):
    assert cli.runsync_json("check", pushed) == runsync.check(pushed).model_dump(mode="json")


def test_quiet_speaks_only_of_trouble(run, store):
    assert cli.runsync("push", run, store, "-q").output == ""
    (run / "session.db").unlink()
    assert "database-missing" in cli.runsync("push", run, "-q", code=1).stdout


def test_names_cannot_drive_the_terminal_or_the_shell(tmp_path, strix, store):
    (strix / "\x1b]0;owned\x07\n.db").touch()
    runsync.push(strix, store)
    not_utf8 = "\udcff" if os.uname().sysname == "Linux" else ""  # macOS refuses such a name
    there = tmp_path / f"it's $(here)\n{not_utf8}/strix_runs/-x"
    output = cli.runsync("pull", store, there).stdout
    assert all(line.isprintable() for line in output.split("\n"))
    resume = output.split("Resume with: ")[1]
    shown = subprocess.run(
        ["bash", "-c", f'strix() {{ printf %s "$PWD/$1"; }}; {resume}'], capture_output=True
    )
    assert shown.stdout == bytes(there.parents[1] / "--resume=-x")


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_a_bar_with_bytes_and_rate_unless_no_color(run, store, no_color):
    runsync.push(run, store)
    (run / "big").write_bytes(random.randbytes(5_000_000))
    runsync.push(run)
    command = cli.command_line("pull", store, run.parent / "copy", "--limit-rate", "2.5M")
    with cli.Terminal(command, {"NO_COLOR": no_color}) as terminal:
        assert terminal.finish() == 0
    assert b"Files intact" in terminal.screen
    if no_color:
        assert b"\x1b" not in terminal.screen
    else:
        assert b"/5.0 MB" in terminal.screen


def test_local_commands_never_import_s3fs_or_fsspec(run, store):
    code = (
        "import sys; from runsync._cli.main import run\n"
        "here, store = sys.argv[1:]\n"
        "for line in (['check', here], ['manifest', here], ['verify', here], ['status', here],\n"
        "             ['push', here, store], ['pull', store, here]):\n"
        "    assert run(line) == 0\n"
        "assert not {'s3fs', 'fsspec', 'botocore', 'rich'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, run, store]).returncode == 0


def test_a_command_says_whom_it_waits_for(pushed, store):
    (pushed / "big").write_bytes(random.randbytes(2_000_000))
    add_history(pushed)
    slow = cli.command_line("push", pushed, "--limit-rate", "10K")
    with subprocess.Popen(slow) as holder:
        cli.wait_until(lambda: f"pid {holder.pid} " in (pushed / ".runsync/lock").read_text())
        with subprocess.Popen(cli.command_line("push", pushed), stderr=subprocess.PIPE) as waiter:
            notice = waiter.stderr.readline()
            holder.kill()
    assert f"pid {holder.pid}".encode() in notice
    assert waiter.returncode == 0


def test_the_api_reports_progress(run, store):
    seen = []
    result = runsync.push(run, store, progress=seen.append)
    assert runsync.Progress("Reading", result.size, result.size) in seen
