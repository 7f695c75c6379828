"""Slips that would cost data or secrecy are refused, and say what to do."""

import os
import subprocess

import pytest

import runsync
from tests.support import cli
from tests.support.runs import add_history, flip_bit, packs, small_run, tree, unpack, warning

PASSWORD = runsync.StoreOptions(password="a few plain words")


def test_a_password_without_encrypt_stores_nothing_in_clear(run, store):
    with pytest.raises(runsync.UsageError, match="would be stored unencrypted"):
        runsync.push(run, store, store=PASSWORD)
    assert not list(store.glob("packs/*"))


def test_a_password_in_the_environment_draws_a_warning(run, store, monkeypatch):
    monkeypatch.setenv("RUNSYNC_PASSWORD", "a few plain words")
    assert "not-encrypted" in warning(runsync.push(run, store))
    assert "not-encrypted" in warning(runsync.verify(store))


def test_a_new_run_beside_encrypted_ones_is_encrypted(tmp_path, store):
    small_run(tmp_path / "root/old")
    runsync.backup(tmp_path / "root", store, encrypt=True, store=PASSWORD)
    small_run(tmp_path / "root/new")
    runs = runsync.backup(tmp_path / "root", store, store=PASSWORD).runs
    assert [run.result.encrypted for run in runs] == [True, True]


def test_a_typed_password_for_a_new_key_is_confirmed(run, store, tmp_path):
    runsync.push(run, store, encrypt=True, store=PASSWORD)
    with cli.Terminal(cli.command_line("push", run, tmp_path / "new")) as terminal:
        terminal.expect(b"Password: ")
        terminal.type(b"another\n")
        terminal.expect(b"Repeat")
        assert not (tmp_path / "new/log").exists()


def test_a_run_cannot_hide_below_another(run, any_url, tmp_path):
    runsync.push(run, any_url)
    for below in ("two", "packs/deep/two"):
        with pytest.raises(runsync.UsageError, match="lies inside the stored run"):
            runsync.push(small_run(tmp_path / below), f"{any_url}/{below}")


def test_a_backup_stores_nothing_too_deep_to_be_found(tmp_path, store):
    for name in ("1/2/3/4/5/6/7/r", "1/2/3/4/5/6/7/8/r"):
        small_run(tmp_path / "root" / name)
    runs = runsync.backup(tmp_path / "root", store, glob="**/r").runs
    assert [run.exit_code for run in runs] == [2, 0]
    assert [run.name for run in runsync.ls(store).runs] == [runs[1].name]


def test_a_backup_of_one_runs_subfolders_is_refused(strix, store):
    assert "is one run" in cli.runsync("backup", strix, store, "-q", code=2).stderr


@pytest.mark.parametrize(
    ("glob", "names"), [("*/r", ["a/r"]), ("**/r", ["a/r", "b/c/r"]), ("[b]/*/?", ["b/c/r"])]
)
def test_a_glob_picks_the_same_runs_both_ways(tmp_path, store, glob, names):
    for name in ("a/r", "b/c/r"):
        small_run(tmp_path / "root" / name)
    runsync.backup(tmp_path / "root", store, glob="**/r")
    assert [run.name for run in runsync.backup(tmp_path / "root", store, glob=glob).runs] == names
    assert [run.name for run in runsync.restore(store, tmp_path / "to", glob=glob).runs] == names


def test_a_store_is_never_taken_for_a_runs_directory(pushed, store, tmp_path):
    before = tree(store)
    assert runsync.restore(tmp_path, tmp_path, force=True).exit_code == 2
    for words in (["push", store, tmp_path / "out"], ["check", store], ["manifest", store]):
        assert "is a stored run" in cli.runsync(*words, code=2).stderr
    assert tree(store) == before
    assert not (store / ".runsync").exists()


@pytest.mark.parametrize("guard", [{"expect": {"target": "https://other"}}, {"session": "typo"}])
def test_or_fresh_never_replaces_a_good_run(strix, store, tmp_path, guard):
    runsync.push(strix, store)
    with pytest.raises(runsync.NotResumableError):
        runsync.run(tmp_path / "job", store, or_fresh=True, keep_last=1, **guard).begin()
    assert runsync.pull(store, tmp_path / "copy").agent == "strix"


def test_or_fresh_leaves_a_crush_project_where_it_is(tmp_path, store):
    project = unpack("crush-clean", tmp_path) / "project"
    (project / "main.py").write_text("print()")
    (project / ".crush/crush.db").write_bytes(b"")
    job = runsync.run(project, store, or_fresh=True, every=None)
    assert "[database-empty]" in job.begin().lost[0]
    assert (project / "main.py").exists()
    assert [db.parts[-4] for db in project.rglob("crush.db")] == ["replaced"]
    job.finish(succeeded=False)


def test_nothing_overrides_an_agent_that_has_no_file_open(pushed, store, tmp_path):
    with runsync.run(pushed, store, every=None):
        with pytest.raises(runsync.ConflictError, match="in use"):
            runsync.pull(store, pushed, force=True)
        with pytest.raises(runsync.ConflictError, match="in use"):
            runsync.run(pushed, tmp_path / "other").begin()
    assert runsync.pull(store, pushed).resumable


def test_run_says_when_it_could_not_tell(run, store):
    script = f"head -c 8192 /dev/urandom > {run}/secret.db"
    done = cli.runsync("run", run, store, "--", "sh", "-c", script, code=4)
    assert "--accept" in done.stderr


def test_a_star_above_the_last_part_starts_nothing(tmp_path, store):
    cli.runsync("run", "x/*/y", store, "--", "touch", "started", cwd=tmp_path, code=2)
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize("at", ["1", "", "abc"])
def test_a_short_string_is_no_snapshot_id(pushed, store, at):
    with pytest.raises(runsync.UsageError, match="not a snapshot's id"):
        runsync.verify(store, at=at)


def test_log_and_ls_agree_on_damage(pushed, store):
    flip_bit(packs(store)[0])
    runsync.scrub(store)
    assert (runsync.log(store).exit_code, runsync.ls(store).exit_code) == (1, 1)
    add_history(pushed)
    runsync.push(pushed)
    assert (runsync.log(store).exit_code, runsync.ls(store).exit_code) == (0, 0)


@pytest.mark.parametrize(
    ("words", "code"), [(["verify"], 0), (["verify", "--json"], 0), (["cat", "index.json"], 141)]
)
def test_a_reader_that_leaves_raises_no_alarm(pushed, store, words, code):
    reading, writing = os.pipe()
    os.close(reading)
    command = cli.command_line(words[0], store, *words[1:])
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (code, b"")
