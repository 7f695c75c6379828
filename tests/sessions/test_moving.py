"""export and import, apart from what is particular to an agent and to git."""

import io
import os
import random
import shlex
import subprocess
from pathlib import Path

import pytest

import runsync
from syncer.format import bundle
from syncer.sessions import parcel
from tests.agents.samples import gemini
from tests.support import cli, exports
from tests.support.forge import Forge
from tests.support.runs import small_run, tree
from tests.support.transcripts import NEWER, OLDER, Home, become, edit_lines

PASSWORD = runsync.StoreOptions(password="a few plain words")


@pytest.fixture
def ann(tmp_path, monkeypatch, in_process):
    monkeypatch.chdir(tmp_path)
    return Home.make("claude-code", become(monkeypatch, tmp_path / "ann"), "src/app")


@pytest.fixture
def bob(tmp_path):
    (tmp_path / "bob/src/app").mkdir(parents=True)
    return tmp_path / "bob"


@pytest.fixture
def file(ann, bob, tmp_path, monkeypatch):
    """Ann's export. The test goes on as Bob."""
    runsync.export(NEWER, tmp_path / "one.runsync")
    become(monkeypatch, bob)
    return tmp_path / "one.runsync"


def test_through_a_pipe(ann, bob):
    command = shlex.join(cli.RUNSYNC)
    line = f"{command} export 22222222 - | HOME={bob} {command} import - --project '~/src/app'"
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert done.stderr.startswith(f"Resumable: exported claude-code session {NEWER}")
    assert done.stdout.startswith(f"Resumable: added claude-code session {NEWER}")
    assert done.stdout.endswith(f"Resume with: cd {bob}/src/app && claude --resume={NEWER}\n")
    failed = cli.runsync("export", "nothing", "-", "--json", code=5)
    assert (failed.stdout, '"not-found"' in failed.stderr) == ("", True)


@pytest.mark.parametrize("words", [("export", NEWER, "-"), ("import", "-")])
def test_a_terminal_is_no_pipe(words, ann):
    with cli.Terminal(cli.command_line(*words)) as terminal:
        assert terminal.finish() == 2
        assert b"is a terminal" in terminal.screen


def test_streams_reach_the_worker(tmp_path, bob, monkeypatch):
    Home.make("pi", become(monkeypatch, tmp_path / "ann"), "src/app")
    stream = io.BytesIO()
    assert runsync.export(NEWER, stream).resumable
    become(monkeypatch, bob)
    result = runsync.import_(io.BytesIO(stream.getvalue()))
    assert (result.outcome, result.project) == ("added", f"{bob}/src/app")


def test_a_url_keeps_each_export_of_one_session(ann, bob, any_url, monkeypatch):
    whole = ann.newer.read_bytes()
    edit_lines(ann.newer, lambda lines: lines[:2])
    runsync.export(NEWER, any_url)
    ann.newer.write_bytes(whole)
    runsync.export(NEWER, any_url)
    with pytest.raises(runsync.ConflictError, match="another session"):
        runsync.export(OLDER, any_url)
    become(monkeypatch, bob)
    assert [runsync.import_(any_url, at=at).outcome for at in (1, None)] == ["added", "extended"]


def test_nothing_else_is_overwritten(ann, tmp_path, store):
    runsync.push(small_run(tmp_path / "run"), store)
    with pytest.raises(runsync.ConflictError, match="a whole run"):
        runsync.export(NEWER, store)
    (tmp_path / "notes.runsync").write_text("notes")
    for _ in range(2):
        runsync.export(NEWER, "one.runsync")
    edit_lines(ann.newer, lambda lines: lines[:2])
    before = tree(tmp_path)
    for session, name, cause in (
        (NEWER, "notes.runsync", "may hold something else"),
        (OLDER, "one.runsync", "another session"),
        (NEWER, "one.runsync", "a longer copy"),
    ):
        with pytest.raises(runsync.ConflictError, match=cause):
            runsync.export(session, name)
    assert runsync.export(OLDER, "new.runsync", dry_run=True).dry_run
    assert tree(tmp_path) == before


def test_a_used_folder_is_no_destination(ann):
    with pytest.raises(runsync.UsageError, match="already holds other things") as refusal:
        runsync.export(NEWER, ".")
    assert "NAME.runsync" in refusal.value.remedy


def test_into_takes_only_this_agents_home(file, bob):
    codex = Home.make("codex", bob)
    before = tree(codex.path)
    with pytest.raises(runsync.UsageError, match="is a home of codex"):
        runsync.import_(file, into=codex.path)
    assert tree(codex.path) == before
    assert runsync.import_(file, into="~").home == str(bob / ".claude")


def test_the_resume_command_repeats_a_relative_home_in_full(file, tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", "relative")
    assert f" CLAUDE_CONFIG_DIR={tmp_path}/relative " in runsync.import_(file).resume_command


def test_a_dry_run_says_that_both_would_be_kept(ann, file):
    here = Path(runsync.import_(file).home)
    transcript = next(here.glob(f"projects/*/{NEWER}.jsonl"))
    edit_lines(transcript, lambda lines: [*lines[:-1], lines[-1].replace(b"hello", b"other")])
    assert "both would be kept" in cli.runsync("import", file, "--dry-run").stdout


def test_a_deleted_session_returns_from_an_encrypted_backup(ann, store):
    runsync.push(ann.path, store, encrypt=True, store=PASSWORD)
    before = ann.newer.read_bytes()
    ann.newer.unlink()
    runsync.push(ann.path, store, store=PASSWORD)
    with pytest.raises(runsync.UsageError, match="a whole run") as refusal:
        runsync.import_(store, store=PASSWORD)
    assert f"runsync export ID - --from {store}" in refusal.value.remedy
    runsync.export(NEWER, "one.runsync", source=store, at=1, store=PASSWORD)
    assert runsync.import_("one.runsync").outcome == "added"
    assert ann.newer.read_bytes() == before


def test_an_encrypted_file(ann, bob, tmp_path, monkeypatch):
    runsync.export(NEWER, "one.runsync", encrypt=True, store=PASSWORD)
    assert runsync.export(NEWER, "one.runsync", store=PASSWORD).encrypted
    assert b"claude" not in (tmp_path / "one.runsync").read_bytes()
    become(monkeypatch, bob)
    with pytest.raises(runsync.PasswordRequiredError, match=r"^one\.runsync needs"):
        runsync.import_("one.runsync")
    with pytest.raises(runsync.WrongPasswordError):
        runsync.import_("one.runsync", store=runsync.StoreOptions(password="other"))
    assert runsync.import_("one.runsync", store=PASSWORD).outcome == "added"


def test_a_damaged_session_moves_only_with_a_waiver_on_each_side(ann, bob, tmp_path, monkeypatch):
    edit_lines(ann.newer, lambda lines: [lines[0], *lines[2:]])
    with pytest.raises(runsync.NotResumableError) as refusal:
        runsync.export(NEWER, "one.runsync")
    assert not (tmp_path / "one.runsync").exists()
    codes = [found.code for found in refusal.value.findings]
    runsync.export(NEWER, "one.runsync", accept=codes)
    become(monkeypatch, bob)
    with pytest.raises(runsync.NotResumableError, match="Not imported"):
        runsync.import_("one.runsync")
    assert not (bob / ".claude").exists()
    assert runsync.import_("one.runsync", accept=codes).resumable


def test_history_lost_since_a_push_stops_an_export(ann, store):
    runsync.push(ann.path, store)
    edit_lines(ann.newer, lambda lines: lines[:-2])
    with pytest.raises(runsync.NotResumableError) as refusal:
        runsync.export(NEWER, "one.runsync")
    assert [found.code for found in refusal.value.findings] == ["history-rolled-back"]
    assert runsync.export(NEWER, "one.runsync", accept=["history-rolled-back"]).resumable
    assert runsync.export(OLDER, "other.runsync").resumable


@pytest.mark.parametrize(
    ("agent", "setting"), [("codex", ".codex/config.toml"), ("pi", ".pi/agent/auth.json")]
)
def test_a_home_whose_agent_cannot_start_is_named(agent, setting, bob, tmp_path, monkeypatch):
    Home.make(agent, become(monkeypatch, tmp_path / "ann"), "src/app")
    runsync.export(NEWER, file := tmp_path / "one.runsync")
    (bob / setting).parent.mkdir(parents=True)
    (become(monkeypatch, bob) / setting).write_text("{[")
    result = runsync.import_(file)
    assert (result.verdict, result.resume_command) == ("not-resumable", None)
    assert [found.code for found in result.findings] == ["settings-invalid"]
    (bob / setting).unlink()
    assert runsync.import_(file).resumable


def test_a_gemini_that_is_too_old_to_read_the_import_is_named(bob, tmp_path, monkeypatch):
    gemini.make(become(monkeypatch, tmp_path / "ann"))
    runsync.export(runsync.sessions().sessions[0].id, file := tmp_path / "one.runsync")
    (programs := tmp_path / "gemini/0.38.0").mkdir(parents=True)
    (programs / "gemini").touch(0o700)
    monkeypatch.setenv("PATH", str(programs))
    result = runsync.import_(file, project=become(monkeypatch, bob) / "src/app")
    assert (result.verdict, result.findings[0].code) == ("not-resumable", "version-differs")


def test_the_project_and_the_home_can_be_named(file, bob, tmp_path):
    (bob / "src/app").rename(bob / "elsewhere")
    with pytest.raises(runsync.UsageError, match=f"{bob}/src/app, is not on this machine"):
        runsync.import_(file)
    with pytest.raises(runsync.UsageError, match="does not exist"):
        runsync.import_(file, project="~/nowhere")
    result = runsync.import_(file, project="~/elsewhere", into="other-home")
    assert (result.project, result.home) == (f"{bob}/elsewhere", f"{tmp_path}/other-home")
    assert f"CLAUDE_CONFIG_DIR={tmp_path}/other-home " in result.resume_command
    assert not (bob / ".claude").exists()


def test_the_wrong_command_names_the_right_one(file, ann):
    for mistake, right in (
        (lambda: runsync.push(ann.path, "x.runsync"), "runsync export ID x.runsync"),
        (lambda: runsync.pull(file), f"runsync import {file}"),
        (lambda: runsync.import_(ann.path), f"--from {ann.path}"),
        (lambda: runsync.export(NEWER, "chat.json"), "chat.runsync"),
        (lambda: runsync.export(NEWER, "chat.tar.gz"), "chat.runsync"),
        (lambda: runsync.export(NEWER, "server:x.runsync"), "ssh HOST"),
    ):
        with pytest.raises(runsync.UsageError) as refusal:
            mistake()
        assert right in refusal.value.remedy


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent": "strix"}, "cannot import"),
        ({"agent": "../rules.toml"}, "cannot import"),
        ({"format": 2}, "has format 2"),
        ({"session": "a\0b"}, "no valid label"),
        ({"git": {"commit": "--output=x"}}, "no valid label"),
        ({"home": "/"}, "cannot exist"),
        ({"project_under_home": "../ann"}, "not on this machine"),
        ({"project": "x" * 2**17}, "no valid label"),
    ],
)
def test_a_hand_made_label(changes, message, file, bob):
    with exports.edited(file) as home:
        exports.relabel(home, **changes)
    with pytest.raises(runsync.RunsyncError, match=message):
        runsync.import_(file)
    assert not (bob / ".claude").exists()


def test_a_small_file_that_describes_a_huge_session_is_refused_unread(file, bob, store):
    forge = Forge(store, chunk_size=2**20)
    forge.file(parcel.LABEL, b"{}")
    for number in range(parcel.MAX_SIZE // 2**24 + 1):
        forge.add({**forge.entries[-1], "path": str(number)}) if number else forge.file(
            "0", bytes(2**24)
        )
    forge.commit()
    file.write_bytes(b"".join(bundle.pack(store)))
    assert file.stat().st_size < 10**4
    with pytest.raises(runsync.NotResumableError, match="an export holds at most"):
        runsync.import_(file)
    assert not (bob / ".claude").exists()


def test_altered_objects_in_a_sound_frame_are_refused(file, bob, store, scratch_home):
    with file.open("rb") as stream:
        bundle.unpack(stream, "the file", store)
    for part in list(store.glob("*/*")) * 15:
        sound = part.read_bytes()
        at = random.randrange(len(sound))
        part.write_bytes(sound[:at] + bytes([sound[at] ^ 0xFF]) + sound[at + 1 :])
        with pytest.raises(runsync.NotResumableError):
            runsync.import_(io.BytesIO(b"".join(bundle.pack(store))))
        part.write_bytes(sound)
    assert not (bob / ".claude").exists()
    assert os.listdir(scratch_home / "tmp") == []
