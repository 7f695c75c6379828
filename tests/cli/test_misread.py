"""Ordinary input does what was meant, or is refused with the right spelling."""

import json
import os
import shlex
import subprocess
import sys
import tomllib
from datetime import timedelta

import click
import pytest

import runsync
from manifests.base import extras
from runsync._api.durations import duration
from runsync._cli import main
from tests.support import cli, tools
from tests.support.runs import small_run

C_LOCALE = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


@pytest.fixture
def here(tmp_path, monkeypatch, in_process):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def refusal(here, capsys):
    def refusal(*words):
        assert main.run([words[0], "--json", *words[1:]]) == 2
        error = json.loads(capsys.readouterr().out)["error"]
        return f"{error['message']} {error['remedy']}"

    return refusal


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("devbox:runs/job", "'sftp://devbox/~/runs/job'"),
        ("me@10.0.0.5:/srv/job", "sftp://me@10.0.0.5/srv/job"),
        ("[::1]:~/job", "sftp://[::1]/~/job"),
        ("me:hunter2@devbox:job", "sftp://me@devbox/~/job"),
        ("gs:/box/job", "gs://box/job"),
        ("s3//box/job", "s3://box/job"),
        ("file://devbox/runs", "sftp://devbox/runs"),
        ("file://localhost/srv/job", "file:///srv/job"),
        (" memory://box/job", "Give memory://box/job "),
        ("memory://box/job ", "Give memory://box/job "),
        ('"memory://me:hunter2@box/job"', "box/job"),
        ("store\r", "Give store "),
        ("-", "./-"),
        ("$(STORE)/job", "Define that variable"),
        ("runs/$NAME-1", "Define that variable"),
        ("memory://box/job-${run}", "Define that variable"),
        (r"C:\runs\job", "/mnt/c/runs/job"),
        ("d:/runs", "/mnt/d/runs"),
        (r"..\runs", "Give ../runs "),
        (r"\\nas\runs", "mounted"),
        ("bug.zip", "bug.zip/"),
        ("out/Bug.TAR.GZ", "out/Bug.TAR.GZ/"),
        ("memory://box/bug.tgz", "memory://box/bug.tgz/"),
    ],
)
def test_a_server_or_an_archive_never_becomes_a_folder(here, run, typed, advice):
    with pytest.raises(runsync.UsageError) as refused:
        runsync.push(run, typed)
    assert advice in refused.value.remedy
    assert "hunter2" not in refused.value.message + refused.value.remedy
    assert os.listdir(here) == ["run"]


@pytest.mark.parametrize("name", ["devbox:job", "bug.zip"])
def test_every_command_refuses_them(pushed, refusal, here, name):
    for line in (
        *("push run X", "pull X copy", "pull store X", "status run X", "verify X", "check X"),
        *("log X", "ls X", "cat X a", "diff run X", "backup . X", "restore X to", "restore . X"),
        *("scrub X", "prune X --keep-last 1", "rm X --yes", "run run X", "run X store"),
    ):
        said = refusal(*line.replace("X", name).split())
        assert "would be a local path" in said or "names an archive" in said, line
    assert sorted(os.listdir(here)) == ["run", "store"]


@pytest.mark.parametrize(
    ("name", "spelled"),
    [
        ("box:a/b", "./box:a/b"),
        ("b.zip", "b.zip/"),
        ("file://box/a", "box/a"),
        ("-", "./-"),
        (" s3://a", "./ s3://a"),
        (r"C:\a", r"./C:\a"),
    ],
)
def test_a_store_that_has_such_a_name_opens(here, run, name, spelled, monkeypatch):
    with runsync.run(run, spelled, every=None):
        pass
    assert runsync.verify(name).resumable
    assert runsync.push(run, name).snapshot == 1
    (here / "elsewhere").mkdir()
    monkeypatch.chdir(here / "elsewhere")
    assert runsync.pull(here / name.removeprefix("file://")).resumable


def test_a_timestamp_is_no_host_and_a_run_may_have_any_name(here):
    small_run(here / "root/a.zip")
    assert runsync.backup("root", "at-2026-03-01T14:00").exit_code == 0
    assert runsync.restore("at-2026-03-01T14:00", "back").exit_code == 0


@pytest.mark.parametrize("name", main.cli.list_commands(None))
def test_no_option_drops_a_value_silently(refusal, name):
    for option in main.cli.get_command(None, name).params:
        if isinstance(option, click.Option) and not (option.is_flag or option.multiple):
            words = [option.opts[0], "1", f"{option.opts[-1]}=2"]
            assert f"{option.opts[-1]} was given 2 times" in refusal(name, *words)


def test_repeats_that_lose_nothing_are_taken(here, run, refusal):
    for name in "ab":
        (run / name).touch()
        (here / f"{name}.list").write_text(name)
    lists = ["--exclude-from", "a.list", "--exclude-from", "b.list"]
    assert main.run(["push", "run", "store", "-q", "-q", "--jobs=1", "--jobs=1", *lists]) == 0
    stored = runsync.ls("store", files=True).runs[0].result.entries
    assert not {"a", "b"} & {entry.path for entry in stored}
    cli.runsync("run", "run", "store", "--", "true", "--every=1", "--every=2")
    assert "both /b and /c" in refusal("check", "run", "--map", "/a=/b", "--map", "/a/=/c")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("stauts", "status"), ("psuh", "push"), ("sl", "ls"), ("PULL", "pull"), ("list", "ls")],
)
def test_a_mistyped_command_gets_a_suggestion(refusal, typed, meant):
    assert f"Did you mean {meant}?" in refusal(typed)


def test_names_with_accents_match_in_the_c_locale(here, run):
    for name in ("privé.txt", "clé.txt", "état.txt"):
        (run / os.fsdecode(name.encode())).touch()
    (here / "excludes").write_bytes("privé.txt\n".encode())
    (here / "rules.toml").write_bytes('required = ["état.txt"]\nlogins = ["clé.txt"]'.encode())
    options = ["--exclude-from", "excludes", "--agent", "rules.toml"]
    pushed = cli.runsync_json("push", run, "store", *options, env=C_LOCALE)
    assert {left["path"] for left in pushed["left_out"]} >= {"privé.txt", "clé.txt"}


def test_the_api_takes_durations_as_the_command_spells_them(pushed, store, in_process):
    assert duration("1h30m", "every") == duration(5400, "every") == timedelta(minutes=90)
    assert runsync.ls(store, max_age="2h").exit_code == 0
    assert runsync.prune(store, keep_within="7d", grace="0").exit_code == 0
    for wrong in ("30", "soon", "-5s", float("nan"), float("inf"), [30]):
        with pytest.raises(runsync.UsageError, match="not a duration"):
            runsync.run(pushed, store, every=wrong)


@pytest.mark.parametrize("text", ["", "\ufeff\r\n", "# to do\n", "required = []\n", 'name = "x"'])
def test_a_rules_file_without_a_rule_is_refused(here, run, text):
    (here / "rules.toml").write_bytes(text.encode())
    with pytest.raises(runsync.UsageError, match=r"declares no rule|name"):
        runsync.check(run, agent="rules.toml")


def test_a_remembered_rules_file_that_was_emptied_is_refused(here, run):
    (here / "rules.toml").write_text('required = ["session.db"]')
    runsync.push(run, "store", agent="rules.toml")
    (here / "rules.toml").write_text("")
    with pytest.raises(runsync.UsageError, match="declares no rule"):
        runsync.push(run)
    assert runsync.push(run, agent="generic").resumable


def test_the_advice_for_an_extra_suits_the_installation(tmp_path, monkeypatch):
    project = tomllib.loads((tools.PROJECT / "pyproject.toml").read_text())["project"]
    declared = {k: v for k, v in project["optional-dependencies"].items() if k != "dev"}
    assert declared == {extra: [package] for extra, package in extras.EXTRAS.items()}

    def advice():
        return shlex.split(extras.missing_extra("x", "sftp").remedy.partition(": ")[2])[:-1]

    monkeypatch.setattr(extras, "find_spec", lambda _: True)
    assert advice() == [sys.executable, "-m", "pip", "install"]
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    assert advice() == ["uv", "pip", "install", "--python", sys.executable]
    (tmp_path / "pipx_metadata.json").touch()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert advice() == ["pipx", "inject", tmp_path.name]


def test_windows_gets_one_line_that_names_wsl(monkeypatch):
    code = "import sys; sys.modules['fcntl'] = None; from runsync.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "WSL" in done.stderr) == (2, 1, True)
    monkeypatch.setitem(sys.modules, "fcntl", None)
    with pytest.raises(ImportError, match="WSL"):
        runsync.push  # noqa: B018


def test_make_finds_a_recent_python_or_says_so(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    for name in ("python", "python3", *(f"python3.{minor}" for minor in range(11, 16))):
        (tmp_path / name).write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / name).chmod(0o755)

    def make(*options):
        command = ["make", "-f", tools.PROJECT / "Makefile", *options, ".venv/installed"]
        path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return subprocess.run(command, cwd=tmp_path, env=path, capture_output=True, text=True)

    assert "needs Python 3.11 or newer" in make().stderr
    (tmp_path / "python3.12").write_text("#!/bin/sh\n")
    assert "python3.12 -m venv" in make("-n").stdout
