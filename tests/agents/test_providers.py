"""Claude Code, Codex and Pi: homes and folders of transcripts."""

import codecs
import os
import shutil
import time

import pytest

import runsync
from tests.support.runs import blocking, copy_run, execute, query, tree, warning
from tests.support.transcripts import (
    HOMES,
    INDEX,
    NEWER,
    OLDER,
    WRITERS,
    Home,
    become,
    claude_folder,
    claude_session,
    edit_lines,
    pi_folder,
    read_lines,
    subagent_of,
    write_lines,
)

pytestmark = pytest.mark.usefixtures("in_process")

DAY = 86_400
FOLDERS = {"pi": pi_folder, "claude-code": claude_folder}


def only(*agents):
    return pytest.mark.parametrize("home", agents, indirect=True)


@pytest.fixture(params=HOMES)
def home(request, scratch_home, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))  # the agents installed here have no say
    return Home.make(request.param, scratch_home)


@pytest.fixture
def elsewhere(home, tmp_path, monkeypatch):
    """Switches to another user, and gives the agent's home there."""
    return lambda: become(monkeypatch, tmp_path / "other") / HOMES[home.agent]


def test_a_healthy_home_lists_its_sessions_newest_first(home):
    before = tree(home.path)
    result = runsync.check(home.path)
    assert (result.agent, result.verdict) == (home.agent, "resumable")
    assert [(s.id, s.verdict) for s in result.sessions] == [
        (NEWER, "resumable"),
        (OLDER, "resumable"),
    ]
    assert warning(result) <= {"completeness-unchecked"}
    assert tree(home.path) == before


def test_one_folder_of_sessions_is_a_run(home):
    result = runsync.check(home.newer.parent)
    assert (result.agent, result.verdict, len(result.sessions)) == (home.agent, "resumable", 2)


def test_a_copy_under_any_name_is_recognised(home, tmp_path):
    assert runsync.check(copy_run(home.path, tmp_path / "copy")).agent == home.agent


def test_a_project_that_keeps_an_exported_session_is_not(home):
    shutil.copy(home.newer, home.project)
    (home.project / "main.py").write_text("pass\n")
    assert runsync.check(home.project).agent == "generic"


def test_a_session_in_the_middle_of_a_line_is_stored_as_resumable(home, store):
    with home.newer.open("ab", buffering=0) as file:
        file.write(b'{"type":"mess')
        assert not blocking(runsync.check(home.path))
        assert runsync.push(home.path, store).resumable


DAMAGE = {
    "first line missing": lambda lines: lines[1:],
    "middle line garbled": lambda lines: [*lines[:2], b"{garbled\n", *lines[3:]],
    "middle line zeroed": lambda lines: [*lines[:2], b"\0" * 50 + b"\n", *lines[3:]],
    "not an object": lambda lines: [*lines[:2], b"[1]\n", *lines[3:]],
    "byte order mark": lambda lines: [codecs.BOM_UTF8, *lines],
    "UTF-16": lambda lines: [b"".join(lines).decode().encode("utf-16")],
    "indented": lambda lines: [line.replace(b", ", b",\n  ") for line in lines],
    "NaN": lambda lines: [line.replace(b'"hello"', b"NaN") for line in lines],
    "nested too deeply": lambda lines: [*lines, b"[" * 100_000 + b"\n"],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_transcript_that_the_agent_would_read_in_part_blocks(home, damage):
    edit_lines(home.newer, DAMAGE[damage])
    result = runsync.check(home.path)
    assert "history-damaged" in blocking(result)
    assert {s.id: s.verdict for s in result.sessions} == {
        NEWER: "not-resumable",
        OLDER: "resumable",
    }


HARMLESS = {
    "CRLF": lambda lines: [line.replace(b"\n", b"\r\n") for line in lines],
    "no last newline": lambda lines: [*lines[:-1], lines[-1].rstrip()],
    "blank lines": lambda lines: [line + b" \n" for line in lines],
    "other scripts": lambda lines: [
        line.replace(b"hello", "こんにちは\u2028नमस्ते\x85🙂".encode()) for line in lines
    ],
    "long numbers": lambda lines: [line.replace(b'"hello"', b"9" * 5000) for line in lines],
    "unknown keys": lambda lines: [b'{"new": [1], ' + line[1:] for line in lines],
    "no timestamps": lambda lines: [line.replace(b'"timestamp"', b'"t"') for line in lines],
}


@pytest.mark.parametrize("change", HARMLESS)
def test_what_the_agent_reads_in_full_passes(home, change):
    edit_lines(home.newer, HARMLESS[change])
    result = runsync.check(home.path, session=NEWER)
    assert result.resumable
    assert warning(result) <= {"completeness-unchecked"}


def test_latin_1_stops_only_the_agent_that_insists_on_utf_8(home):
    edit_lines(home.newer, lambda lines: [line.replace(b"hello", b"caf\xe9") for line in lines])
    assert runsync.check(home.path, session=NEWER).resumable == (home.agent != "codex")


@only("pi", "codex")
@pytest.mark.parametrize(("kept", "code"), [(1, "history-missing"), (0, "history-damaged")])
def test_a_transcript_cut_to_its_header_or_to_nothing_blocks(home, kept, code):
    edit_lines(home.newer, lambda lines: lines[:kept])
    assert blocking(runsync.check(home.path)) == {code}


@only("pi", "claude-code")
@pytest.mark.parametrize(
    "damage",
    [
        lambda lines: [*lines[:-2], lines[-1]],
        lambda lines: [*lines[:-1], lines[-1].replace(b'"parent', b'"other')],
        lambda lines: [line.replace(b"null", b'"e3"') for line in lines],
    ],
    ids=["entry lost", "key missing", "loop"],
)
def test_a_broken_chain_blocks(home, damage):
    edit_lines(home.newer, damage)
    assert blocking(runsync.check(home.path)) == {"history-damaged"}


def test_a_torn_last_line_warns_unless_the_manifest_had_it_whole(home):
    whole = home.newer.read_bytes()
    home.newer.write_bytes(whole[:-20])
    result = runsync.check(home.path)
    assert result.resumable
    assert "transcript-torn" in warning(result)
    home.newer.write_bytes(whole)
    runsync.manifest(home.path)
    home.newer.write_bytes(whole[:-20])
    assert blocking(runsync.check(home.path)) == {"history-rolled-back"}


@pytest.mark.parametrize("kept", [0, 3])
def test_history_that_went_backwards_blocks_until_it_is_accepted(home, store, kept):
    runsync.push(home.path, store)
    edit_lines(home.newer, lambda lines: lines[:kept])
    for _ in range(2):
        assert "history-rolled-back" in blocking(runsync.push(home.path))
    accepted = runsync.push(home.path, accept=["history-rolled-back"])
    assert "history-rolled-back" not in blocking(accepted)


def test_growth_and_deleted_sessions_do_not_block(home, store):
    runsync.push(home.path, store)
    WRITERS[home.agent](home.path, home.project, NEWER, turns=6)
    home.older.unlink()
    result = runsync.push(home.path)
    assert result.resumable
    assert warning(result) & {"session-gone", "transcript-missing"}
    assert not runsync.check(home.path, session=OLDER).resumable


def test_a_bad_older_session_blocks_only_when_it_is_asked_for(home, store, elsewhere):
    edit_lines(home.older, DAMAGE["middle line garbled"])
    assert "history-damaged" in warning(runsync.push(home.path, store))
    assert blocking(runsync.verify(store, session=OLDER[:8])) == {"history-damaged"}
    assert blocking(runsync.check(home.path, session="absent")) == {"session-missing"}
    with pytest.raises(runsync.NotResumableError):
        runsync.pull(store, elsewhere(), session=OLDER)


@pytest.mark.parametrize("value", [None, 7, [[]], {"a": {}}, "\0\ud800"], ids=ascii)
def test_no_value_of_any_key_defeats_the_rules(home, store, elsewhere, value):
    entries = read_lines(home.newer)
    for number, key in enumerate(sorted({key for entry in entries for key in entry})):
        session = f"{number:08}{NEWER[8:]}"
        file = WRITERS[home.agent](home.path, home.project, session)
        write_lines(file, [{**entry, key: value} for entry in read_lines(file)], escaped=True)
    results = [runsync.push(home.path, store)]
    results.append(
        runsync.pull(store, elsewhere(), session=NEWER, salvage=not results[0].resumable)
    )
    assert "rules-failed" not in {found.code for each in results for found in each.findings}
    assert {s.id: s.verdict for s in results[0].sessions}[NEWER] == "resumable"


def test_logins_stay_where_they_are(home, store, elsewhere):
    names = [".credentials.json", ".claude.json"] if home.agent == "claude-code" else ["auth.json"]
    for name in names:
        (home.path / name).write_text('{"by": "us"}')
    runsync.push(home.path, store)
    (there := elsewhere()).mkdir(parents=True)
    (there / names[0]).write_text('{"by": "them"}')
    assert runsync.pull(store, there).resumable
    assert [(there / n).read_text() for n in names if (there / n).exists()] == ['{"by": "them"}']
    runsync.push(home.path, store, include_logins=True)
    runsync.pull(store, third := there.with_name("third"))
    assert (third / names[0]).read_text() == '{"by": "us"}'


def test_transcripts_cannot_be_excluded(home, store):
    with pytest.raises(runsync.UsageError):
        runsync.push(home.path, store, exclude=["*.jsonl"])


@only("pi", "claude-code")
@pytest.mark.parametrize("is_told", [True, False])
def test_sessions_follow_their_project(home, store, elsewhere, is_told):
    runsync.push(home.path, store)
    there = elsewhere()
    user = there.parents[len(HOMES[home.agent].split("/")) - 1]
    project = home.project.rename(user / ("проект 2" if is_told else home.project.name))
    moves = {str(home.project): str(project)} if is_told else {}
    pulled = runsync.pull(store, there, path_map=moves)
    moved = there / home.newer.parents[1].name / FOLDERS[home.agent](project) / home.newer.name
    assert read_lines(moved)[1:] == read_lines(home.newer)[1:]
    if home.agent == "pi":
        assert read_lines(moved)[0]["cwd"] == str(project)
    else:
        assert subagent_of(moved).read_bytes() == subagent_of(home.newer).read_bytes()
    assert pulled.resumable
    assert str(project) in pulled.resume_command
    assert NEWER in pulled.resume_command
    assert runsync.verify(there).resumable
    assert runsync.push(there).snapshot == 1  # adapting is no change


@only("pi", "claude-code")
def test_a_map_is_needed_once_and_work_comes_back_to_its_project(
    home, store, elsewhere, tmp_path, monkeypatch
):
    runsync.push(home.path, store)
    there, project = elsewhere(), tmp_path / "code"
    project.mkdir()
    runsync.pull(store, there, path_map={str(home.project): str(project)})
    assert str(project) in runsync.pull(store, there).resume_command
    longer = WRITERS[home.agent](there, project, NEWER, turns=6)
    with pytest.raises(runsync.ConflictError):
        runsync.pull(store, there)
    with pytest.raises(runsync.ConflictError):
        runsync.pull(store, there, path_map={str(home.project): str(tmp_path)})
    runsync.push(there)
    project.rmdir()
    become(monkeypatch, home.project.parent)
    assert runsync.pull(store, home.path).resumable
    assert len(read_lines(home.newer)) == len(read_lines(longer))


@only("claude-code")
def test_a_shorter_copy_does_not_stand_in_for_a_session(home, tmp_path):
    claude_session(home.path, tmp_path / "gone", NEWER, turns=8)
    assert blocking(runsync.check(home.path)) == {"path-missing"}
    (tmp_path / "gone").mkdir()
    assert str(tmp_path / "gone") in runsync.check(home.path).resume_command


@only("pi", "claude-code")
def test_sessions_move_on_again_without_having_been_resumed(home, store, tmp_path):
    edit_lines(home.newer, lambda lines: [b"\r\n", *HARMLESS["CRLF"](lines)])
    here, project = home.path, home.project
    for name in ("second", "third"):
        assert runsync.push(here, url := tmp_path / f"{name}-store").resumable
        here, old, project = tmp_path / name, project, project.rename(project.with_name(name))
        assert runsync.pull(url, here, path_map={str(old): str(project)}).resumable
    moved = here / home.newer.parents[1].name / FOLDERS[home.agent](project) / home.newer.name
    assert (str(project) in moved.read_text()) == (home.agent == "pi")
    project.rmdir()
    assert blocking(runsync.check(here)) == {"path-missing"}


@only("pi", "claude-code")
def test_a_project_that_is_not_here_is_named(home, store, elsewhere):
    runsync.push(home.path, store)
    home.project.rmdir()
    (found,) = [f for f in runsync.pull(store, elsewhere()).findings if f.severity == "blocks"]
    assert found.code == "path-missing"
    assert f"--map {home.project}=NEW" in found.remedy


@only("pi", "claude-code")
def test_a_project_moved_by_hand_is_pushed_with_a_map(home, store, elsewhere):
    project = home.project.rename(home.project.with_name("moved"))
    moves = {str(home.project): str(project)}
    assert blocking(runsync.check(home.path)) == {"path-missing"}
    assert "run-moved" in warning(runsync.check(home.path, path_map=moves))
    runsync.push(home.path, store, path_map=moves)
    assert runsync.pull(store, there := elsewhere()).resumable
    assert (there / home.newer.parents[1].name / FOLDERS[home.agent](project)).is_dir()


@only("claude-code")
def test_a_folder_where_claude_code_will_not_look_blocks(home, store, tmp_path):
    runsync.push(home.newer.parent, store)
    pulled = runsync.pull(store, tmp_path / "loose")
    assert blocking(pulled) == {"transcript-misplaced"}
    assert str(home.newer.parent) in pulled.findings[0].remedy


@only("claude-code")
@pytest.mark.parametrize(
    ("cwd", "folder"),
    [
        ("/home/dev/.archon/x_y", "-home-dev--archon-x-y"),
        ("/a/🙂", "-a---"),
        ("/home/dev/" + "a" * 200, "-home-dev-" + "a" * 190 + "-dma8kl"),
    ],
    ids=["plain", "emoji", "long"],
)
def test_folders_are_named_as_claude_code_names_them(home, store, elsewhere, cwd, folder):
    runsync.push(home.path, store)
    moves, there = {str(home.project): cwd}, elsewhere()
    pulled = runsync.pull(store, there, path_map=moves, accept=["session-unchecked"])
    assert os.listdir(there / "projects") == [folder]
    # Claude Code may hash a long path in another way.
    assert ("session-unchecked" in warning(pulled)) == (len(cwd) > 200)


@only("claude-code")
def test_a_long_path_passes_under_the_hash_that_claude_code_chose(home):
    (cwd := home.project / ("a" * 200)).mkdir()
    home.newer.unlink()
    claude_session(home.path, cwd, NEWER, folder=claude_folder(cwd)[:200] + "-other")
    assert runsync.check(home.path, session=NEWER).resumable


@only("claude-code")
def test_compaction_and_files_of_bookkeeping_pass(home):
    runsync.manifest(home.path)
    entries = read_lines(home.newer)
    boundary = {"type": "system", "subtype": "compact_boundary", "uuid": "c", "parentUuid": None}
    summary = {**entries[0], "uuid": "s", "parentUuid": "c", "timestamp": "2026-01-03T00:00:00Z"}
    write_lines(home.newer, [{"type": "queue-operation"}, *entries, boundary, summary])
    edit_lines(home.newer, DAMAGE["byte order mark"])  # which costs only the first line
    write_lines(home.newer.with_stem("3" + NEWER[1:]), [{"type": "summary", "summary": "x"}])
    result = runsync.check(home.path)
    assert (result.resumable, [s.id for s in result.sessions]) == (True, [NEWER, OLDER])


@only("claude-code")
def test_a_sub_agent_that_is_garbled_or_lost_blocks_its_session(home):
    runsync.manifest(home.path)
    edit_lines(subagent_of(home.newer), lambda lines: [b"{\n", *lines])
    assert blocking(runsync.check(home.path)) == {"history-damaged"}
    subagent_of(home.newer).unlink()
    assert blocking(runsync.check(home.path)) == {"history-rolled-back"}
    assert runsync.check(home.path, session=OLDER).resumable


@only("claude-code")
def test_restored_transcripts_do_not_look_thirty_days_old(home, store, elsewhere):
    for file, days in ((home.newer, 31), (home.older, 90), (subagent_of(home.newer), 31)):
        os.utime(file, (time.time() - days * DAY,) * 2)
    assert "transcript-expiring" in warning(runsync.check(home.path))
    runsync.push(home.path, store)
    pulled = runsync.pull(store, there := elsewhere())
    older, newer, subagent = (
        (there / file.relative_to(home.path)).stat().st_mtime
        for file in (home.older, home.newer, subagent_of(home.newer))
    )
    assert time.time() - DAY < older < min(newer, subagent)
    assert "transcript-expiring" not in warning(pulled)
    assert runsync.verify(there).resumable


@only("claude-code")
@pytest.mark.parametrize(
    ("settings", "expires"),
    [
        (b'{"cleanupPeriodDays": 365}\r\n', False),
        (b'{"cleanupPeriodDays": "365"}', True),
        (b"[", True),
    ],
)
def test_the_users_own_cleanup_period_counts(home, settings, expires):
    os.utime(home.newer, (time.time() - 40 * DAY,) * 2)
    (home.path / "settings.json").write_bytes(settings)
    assert ("transcript-expiring" in warning(runsync.check(home.path))) == expires


@only("claude-code", "codex")
def test_another_version_warns_and_is_never_started(home, tmp_path):
    name = home.agent.removesuffix("-code")
    (program := tmp_path / name / "versions/0.0.1").parent.mkdir(parents=True)
    program.write_text(f"#!/bin/sh\n: > {tmp_path}/started\n")
    program.chmod(0o755)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / name).symlink_to(program)
    result = runsync.check(home.path, expect={"provider": name})
    assert result.resumable
    assert "version-differs" in warning(result)
    assert not (tmp_path / "started").exists()


@only("pi")
def test_pi_goes_by_the_header_whatever_its_version_or_the_files_name(home):
    edit_lines(home.newer, lambda lines: [lines[0].replace(b": 3,", b": 99,"), *lines[1:]])
    home.newer.rename(home.newer.with_name("renamed.jsonl"))
    assert runsync.check(home.path, session=NEWER).resumable


@only("pi")
def test_a_pi_file_that_lost_its_header_and_its_name_is_reported(home):
    edit_lines(home.newer, DAMAGE["first line missing"])
    home.newer.rename(home.newer.with_name("renamed.jsonl"))
    assert blocking(runsync.check(home.path, session=NEWER)) == {"session-missing"}


@only("codex")
def test_a_copied_codex_home_blocks_and_a_pulled_one_is_repointed(home, store, elsewhere):
    runsync.push(home.path, store)
    there = elsewhere()
    copy = copy_run(home.path, there.with_name("copy"))
    assert blocking(runsync.check(copy)) == {"transcript-misplaced"}
    assert "run-moved" in warning(runsync.check(copy, path_map={str(home.path): str(copy)}))
    pulled = runsync.pull(store, there, path_map={str(home.project): "/new"})
    assert (pulled.resumable, pulled.resume_command) == (True, f"codex resume {NEWER}")
    assert query(there / INDEX, f"SELECT rollout_path, cwd FROM threads WHERE id = '{NEWER}'") == [
        (str(there / home.newer.relative_to(home.path)), "/new")
    ]
    assert runsync.verify(there).resumable
    as_is = runsync.pull(store, there.with_name("as-is"), as_is=True)
    assert blocking(as_is) == {"transcript-misplaced"}


@only("codex")
def test_the_index_is_checked_both_ways(home):
    execute(home.path / INDEX, f"DELETE FROM threads WHERE id = '{OLDER}'")
    unlisted = runsync.check(home.path, session=OLDER)
    assert unlisted.resumable
    assert "session-inconsistent" in warning(unlisted)
    home.newer.unlink()
    assert blocking(runsync.check(home.path)) == {"transcript-missing"}


@only("codex")
def test_rollouts_resume_without_an_index(home, tmp_path):
    assert runsync.check(copy_run(home.path, tmp_path / "copy", "*.sqlite")).resumable


@only("codex")
@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        ("ALTER TABLE threads ADD COLUMN novel; CREATE TABLE more (a)", "resumable"),
        ("UPDATE threads SET cwd = x'ff', updated_at = 'soon', archived = NULL", "resumable"),
        ("UPDATE threads SET rollout_path = NULL", "not-resumable"),
        ("ALTER TABLE threads RENAME rollout_path TO file", "unchecked"),
        ("ALTER TABLE threads RENAME TO threads_v2", "unchecked"),
    ],
)
def test_an_index_of_another_shape(home, script, verdict):
    execute(home.path / INDEX, script)
    result = runsync.check(home.path)
    assert result.verdict == verdict
    assert "rules-failed" not in {found.code for found in result.findings}


@only("codex")
def test_what_cannot_be_read_is_unchecked(home, monkeypatch, tmp_path):
    monkeypatch.setenv("CODEX_SQLITE_HOME", str(tmp_path))
    assert runsync.check(home.path, session=NEWER).verdict == "unchecked"
