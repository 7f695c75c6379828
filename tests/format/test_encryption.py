"""Encrypted runs, and restoring any run without runsync."""

import json
import os
import random
import subprocess
import sys

import pytest
import zstandard

import runsync
from syncer.format.records import _with_hash
from syncer.repository import keys
from tests.scenarios.test_round_trip import add_oddities
from tests.support import cli, tools
from tests.support.runs import add_history, blocking, flip_bit, packs, small_run, tree, warning


@pytest.fixture(autouse=True)
def password(scratch_home, monkeypatch):
    monkeypatch.setenv("RUNSYNC_PASSWORD", "correct horse")


def test_no_name_content_or_target_is_in_the_store(strix, store):
    runsync.push(strix, store, encrypt=True)
    runsync.prune(store, keep_last=1)
    files = [path for path in store.rglob("*") if path.is_file()]
    stored = b"".join(os.fsencode(p.relative_to(store)) + p.read_bytes() for p in files)
    for clue in (
        "agents.db",
        "example",
        "strix",
        "EXAMPLE-NOT",
        "SQLite",
        "interrupted",
        "resumable",
    ):
        assert clue.encode() not in stored
    assert zstandard.FRAME_HEADER not in stored
    assert runsync.pull(store, strix.parent / "copy").facts["items"] == 33


def test_deltas_and_ranged_reads_still_work(run, s3_url):
    add_history(run, 2000, size=3000)
    runsync.push(run, s3_url, encrypt=True)
    runsync.pull(s3_url, run.parent / "copy")
    add_history(run)
    assert runsync.push(run).bytes_sent < 1_000_000
    assert runsync.pull(s3_url, run.parent / "copy").bytes_received < 1_000_000
    assert tree(run.parent / "copy") == tree(run)


@pytest.mark.parametrize(
    ("given", "code"), [("wrong", "wrong-password"), ("", "password-required")]
)
def test_a_wrong_password_is_exit_2_and_never_damage(run, store, monkeypatch, given, code):
    runsync.push(run, store, encrypt=True)
    monkeypatch.setenv("RUNSYNC_PASSWORD", given)
    before = tree(store)
    for attempt in (
        lambda: runsync.push(run),
        lambda: runsync.pull(store, run.parent / "copy"),
        lambda: runsync.verify(store),
        lambda: runsync.scrub(store),
        lambda: runsync.prune(store, keep_last=1),
    ):
        with pytest.raises(runsync.UsageError) as error:
            attempt()
        assert error.value.code == code
    assert tree(store) == before


def test_a_damaged_key_is_damage_and_no_wrong_password(run, store):
    runsync.push(run, store, encrypt=True)
    (record,) = (store / "log").iterdir()
    flip_bit(record, record.read_bytes().index(b'"wrapped"') + 20)
    with pytest.raises(runsync.NotResumableError):
        runsync.verify(store)


def test_a_directory_that_knows_a_run_as_encrypted_never_pushes_it_in_clear(run, store, tmp_path):
    runsync.push(run, tmp_path / "plain")
    runsync.push(run, store, encrypt=True)
    runsync.pull(store, tmp_path / "copy")
    for directory in (run, tmp_path / "copy"):
        assert runsync.push(directory, tmp_path / f"new-{directory.name}").encrypted
        with pytest.raises(runsync.UsageError, match="stored unencrypted"):
            runsync.push(directory, tmp_path / "plain", force=True)


def test_forcing_onto_an_encrypted_run_encrypts(run, store, tmp_path):
    runsync.push(run, store, encrypt=True)
    assert runsync.push(small_run(tmp_path / "stranger"), store, force=True).encrypted
    assert runsync.verify(store).resumable


def test_a_password_for_a_plain_run_warns(pushed, store):
    assert warning(runsync.pull(store, pushed.parent / "copy")) == {"not-encrypted"}


def test_pieces_are_bound_to_their_place(run, store):
    runsync.push(run, store, encrypt=True)
    add_history(run)
    runsync.push(run)
    second, first = sorted((store / "log").iterdir())
    second.write_bytes(first.read_bytes())
    assert blocking(runsync.verify(store)) == {"record-damaged"}

    cipher = keys.Keyring(runsync.StoreOptions()).new_cipher("url")
    with pytest.raises(ValueError, match="authentication"):
        cipher.open(cipher.seal(b"frame", "packs/a@0"), "packs/b@0")


def test_a_record_that_was_edited_and_rehashed_fails_authentication(run, store):
    runsync.push(run, store, encrypt=True)
    (record,) = (store / "log").iterdir()
    first, body, _ = record.read_bytes().splitlines(keepends=True)
    record.write_bytes(_with_hash(first.replace(b"{", b"{ ", 1) + body))
    with pytest.raises(runsync.NotResumableError):
        runsync.verify(store)


def test_backups_share_one_derivation_and_catch_a_typo(tmp_path, store, in_process, monkeypatch):
    for name in "abc":
        monkeypatch.setattr(keys, "_derived", {})
        small_run(tmp_path / "root" / name)
        small_run(tmp_path / "root" / f"{name}2")
        assert runsync.backup(tmp_path / "root", store, encrypt=True).exit_code == 0
        assert len(keys._derived) == 1
    wrapped = {json.loads(r.read_bytes())["key"]["wrapped"] for r in store.glob("*/log/*")}
    assert len(wrapped) == 6
    monkeypatch.setenv("RUNSYNC_PASSWORD", "corect horse")
    with pytest.raises(runsync.WrongPasswordError):
        runsync.backup(tmp_path / "root", store, encrypt=True)


def test_the_prompt_and_a_password_file_as_an_editor_saves_it(run, store, tmp_path, monkeypatch):
    monkeypatch.delenv("RUNSYNC_PASSWORD")
    cli.runsync("push", run, store, "--encrypt", code=2)
    with cli.Terminal(cli.command_line("push", run, store, "--encrypt")) as terminal:
        for prompt in (b"Password:", b"confirmation:"):
            terminal.expect(prompt)
            terminal.type("pässword\n".encode())
        assert terminal.finish() == 0
    assert "pässword".encode() not in terminal.screen
    (tmp_path / "password").write_bytes("\ufeffpässword\r\n".encode())
    cli.runsync("verify", store, "--password-file", tmp_path / "password")


def test_moving_to_a_new_password(run, store, tmp_path):
    runsync.push(run, store, encrypt=True)
    new = runsync.StoreOptions(password="battery staple")
    runsync.push(run, tmp_path / "new", store=new)
    runsync.rm(store)
    assert runsync.verify(tmp_path / "new", store=new).resumable
    assert not store.exists()


@pytest.mark.parametrize("encrypt", [False, True])
def test_the_example_restores_without_runsync(run, store, tmp_path, encrypt):
    add_oddities(run)
    runsync.push(run, store, encrypt=encrypt)
    (run / "big").write_bytes(random.randbytes(1_500_000))
    runsync.push(run)
    script = tools.PROJECT / "examples/restore_without_runsync.py"
    without_us = (
        "import runpy, sys; sys.modules.update(runsync=None, syncer=None, manifests=None); "
        "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    )
    restore = [sys.executable, "-c", without_us, script, store]
    subprocess.run([*restore, tmp_path / "copy"], check=True)
    assert tree(tmp_path / "copy") == tree(run)
    flip_bit(packs(store)[0])
    assert subprocess.run([*restore, tmp_path / "bad"], capture_output=True).returncode == 1
