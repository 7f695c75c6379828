"""Gemini CLI's rules, on a home that the real program wrote."""

import json
import shutil
from datetime import UTC, datetime

import pytest

import runsync
from tests.support.gemini import FINISHED, KILLED, SHORT, make_home, transcript
from tests.support.runs import blocking, copy_run, tree, warning
from tests.support.transcripts import become, edit_lines

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def user(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("GEMINI_CLI_HOME", raising=False)
    return become(monkeypatch, tmp_path / "ann")


@pytest.fixture
def home(user):
    return make_home(user)


def append(file, *records):
    with file.open("a") as stream:
        stream.writelines(json.dumps(each, separators=(",", ":")) + "\n" for each in records)


def without(file, *numbers):
    edit_lines(file, lambda lines: [x for n, x in enumerate(lines, 1) if n not in numbers])


def records(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def stamp(time=None):
    return {"$set": {"lastUpdated": time or datetime.now(UTC).isoformat()}}


def move_to(monkeypatch, user, project):
    other = become(monkeypatch, user.with_name("bob"))
    (other / project).mkdir(parents=True)
    shutil.rmtree(user)
    return other


def test_sessions_facts_and_command(home, user):
    result = runsync.check(home)
    assert [(s.id[:8], s.items, s.verdict) for s in result.sessions] == [
        (KILLED[:8], 8, "resumable"),
        (SHORT, 4, "resumable"),
        (FINISHED[:8], 8, "resumable"),
    ]
    assert result.facts == {"sessions": 3, "messages": 20, "model": "gemini-2.5-flash"}
    assert warning(result) == {"tool-call-unanswered", "completeness-unchecked"}
    assert result.resume_command == f"cd {user}/project && gemini --resume={KILLED}"


@pytest.mark.parametrize("part", ["tmp", "tmp/project", "tmp/project/chats"])
def test_a_part_of_the_home_is_judged_too(home, part):
    result = runsync.check(home / part)
    assert (result.agent, result.verdict, len(result.sessions)) == ("gemini", "resumable", 3)
    without(transcript(home), 1)
    assert "history-damaged" in blocking(runsync.check(home / part))


def test_a_home_without_transcripts_is_recognised_and_blocked(home, tmp_path):
    shutil.rmtree(home / "tmp/project/chats")
    result = runsync.check(copy_run(home, tmp_path / "copy"))
    assert (result.agent, blocking(result)) == ("gemini", {"no-session"})


def test_the_variable_names_the_folder_that_holds_the_home(user, store, monkeypatch):
    (home := user / "elsewhere/.gemini").mkdir(parents=True)
    (home / "settings.json").write_text("{}")
    (home / "oauth_creds.json").write_text("{}")
    assert runsync.check(home.parent).agent == "generic"
    monkeypatch.setenv("GEMINI_CLI_HOME", str(home.parent))
    assert [runsync.check(each).agent for each in (home, home.parent)] == ["gemini"] * 2
    runsync.push(home.parent, store)
    runsync.pull(store, user / "copy", accept=["no-session"])
    assert [file.name for file in (user / "copy/.gemini").iterdir()] == ["settings.json"]


def test_a_project_with_settings_and_an_exported_transcript_is_not_a_home(home, user):
    (user / "project/.gemini").mkdir()
    (user / "project/.gemini/settings.json").write_text("{}")
    shutil.copy(transcript(home), user / "project")
    assert runsync.check(user / "project").agent == "generic"


@pytest.mark.parametrize(
    "change",
    [
        lambda lines: [*lines[:3], lines[3][:40] + b"\n", *lines[4:]],
        lambda lines: [b"\xef\xbb\xbf", *lines],
        lambda lines: [*lines[:3], *lines[4:]],
        lambda lines: [*lines[:5], *lines[9:]],
        lambda lines: [*lines, b'{"$rewindTo":"lost"}\n'],
        lambda lines: [*lines, b'{"$patch":{"updates":[{"id":"lost","content":[]}]}}\n'],
        lambda lines: [],
    ],
    ids=["garbled", "bom", "prompt", "tool call", "rewind", "patch", "emptied"],
)
def test_damage_blocks_only_its_session(home, change):
    edit_lines(transcript(home), change)
    assert blocking(runsync.check(home, session=KILLED)) == {"history-damaged"}
    assert runsync.check(home, session=FINISHED).resumable


def test_a_lost_last_reply_shows_by_its_stamp(home):
    without(transcript(home, FINISHED), 24)
    assert blocking(runsync.check(home, session=FINISHED)) == {"history-damaged"}


@pytest.mark.parametrize("time", [None, "2020-01-01T00:00:00.000Z"])
def test_a_date_set_by_hand_is_no_loss(home, time):
    append(transcript(home, FINISHED), stamp(time))
    assert runsync.check(home, session=FINISHED).resumable


def test_half_a_line_only_warns_also_after_a_resume(home):
    edit_lines(transcript(home), lambda lines: [*lines[:-1], lines[-1][:50]])
    for _ in range(2):
        result = runsync.check(home)
        assert result.resumable
        assert "transcript-torn" in warning(result)
        append(transcript(home), {"$set": {"sessionId": KILLED}})


def test_rewinding_and_deleting_do_not_block(home):
    assert runsync.manifest(home).resumable
    append(transcript(home), {"$rewindTo": records(transcript(home))[5]["id"]}, stamp())
    short = transcript(home, SHORT)
    append(short, {"$rewindTo": records(short)[3]["id"]})
    transcript(home, FINISHED).unlink()
    shutil.rmtree(home / "tmp/project/chats" / FINISHED)
    result = runsync.check(home)
    assert (result.verdict, [s.items for s in result.sessions]) == ("resumable", [1])
    assert "session-gone" in warning(result)


def test_the_newest_session_cut_back_to_its_header_blocks(home):
    assert runsync.manifest(home).resumable
    edit_lines(transcript(home), lambda lines: lines[:3])
    assert blocking(runsync.check(home)) == {"history-rolled-back"}


def test_sub_agents_without_their_session_block(home):
    transcript(home).unlink()
    assert blocking(runsync.check(home)) == {"transcript-missing"}


@pytest.mark.parametrize(
    ("folder", "code"),
    [(f"chats/{KILLED}", "transcript-missing"), ("tool-outputs", "file-missing")],
)
def test_missing_sub_agents_and_outputs_warn(home, folder, code):
    shutil.rmtree(home / "tmp/project" / folder)
    result = runsync.check(home)
    assert result.resumable
    assert code in warning(result)


def test_a_logged_prompt_after_the_transcripts_end_warns(home):
    for typed, expected in (("/quit", False), ("go on", True)):
        entry = {"sessionId": KILLED, "message": typed, "timestamp": datetime.now(UTC).isoformat()}
        (home / "tmp/project/logs.json").write_text(json.dumps([entry]))
        assert ("session-inconsistent" in warning(runsync.check(home))) == expected


@pytest.mark.parametrize(
    ("record", "verdict", "code"),
    [
        ({"$pin": {"at": 3}}, "resumable", "schema-newer"),
        ({"id": "x", "type": "badge"}, "resumable", "schema-newer"),
        ({"$merge": {"messages": []}}, "unchecked", "session-unchecked"),
    ],
)
def test_a_newer_entry_stops_a_resume_only_if_it_holds_history(home, record, verdict, code):
    append(transcript(home), record)
    result = runsync.check(home)
    assert result.verdict == verdict
    assert code in {found.code for found in result.findings}


def test_a_transcript_in_a_newer_format_is_unchecked(home):
    transcript(home).rename(f"{transcript(home)}.zst")
    assert runsync.check(home, session=KILLED).verdict == "unchecked"
    assert runsync.check(home, session=FINISHED).resumable


def test_an_old_json_document_and_its_conversion(home):
    header, *rest = records(file := transcript(home, SHORT))
    messages = list({each["id"]: each for each in rest if "id" in each}.values())
    file.unlink()
    document = file.with_suffix(".json")
    document.write_text(json.dumps({**header, "messages": messages}, indent=2))
    assert runsync.manifest(home).resumable
    older = {**header, "lastUpdated": "2020-01-01T00:00:00.000Z", "messages": messages[:2]}
    whole = document.read_text()
    document.write_text(json.dumps(older))
    assert blocking(runsync.check(home, session=SHORT)) == {"history-rolled-back"}
    document.write_text(whole)
    append(file, header, *messages)
    assert runsync.check(home, session=SHORT).resumable


def test_markers_outrank_the_registry_and_must_agree(home):
    (home / "projects.json").write_text("{")
    (home / "tmp/project/.project_root").unlink()
    assert runsync.check(home).resumable
    (home / "tmp/project/.project_root").write_text("/somewhere/else")
    assert "session-not-resumable" in blocking(runsync.check(home))


def test_a_session_in_a_folder_that_gemini_no_longer_uses_blocks(home, user):
    (home / "projects.json").write_text(json.dumps({"projects": {f"{user}/project": "other"}}))
    assert blocking(runsync.check(home)) == {"transcript-misplaced"}


def test_an_empty_twin_blocks_unless_the_cleanup_is_off(home):
    twin = transcript(home).with_name(f"session-2030-01-01T00-00-{KILLED[:8]}.jsonl")
    append(twin, records(transcript(home))[0])
    assert blocking(runsync.check(home)) == {"transcript-misplaced"}
    off = '// keep all\n{"general": {"sessionRetention": {"enabled": false}}}'
    (home / "settings.json").write_text(off)
    assert runsync.check(home).resumable


def test_a_release_that_cannot_read_the_format_blocks(home, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/gemini").touch(0o755)
    (tmp_path / "bin/package.json").write_text('{"name":"@google/gemini-cli","version":"0.38.2"}')
    assert blocking(runsync.check(home)) == {"version-differs"}


def test_a_pull_adapts_the_markers_and_remembers_the_map(home, user, store, monkeypatch):
    runsync.push(home, store)
    before = transcript(home).read_bytes()
    other = move_to(monkeypatch, user, "work/app")
    there, project = other / ".gemini", other / "work/app"
    assert blocking(runsync.pull(store, there)) == {"path-missing"}
    for path_map in ({user / "project": project}, {}):
        result = runsync.pull(store, there, path_map=path_map)
        assert result.resumable
        assert result.resume_command == f"cd {project} && gemini --resume={KILLED}"
        assert [m.read_text() for m in there.glob("*/*/.project_root")] == [str(project)] * 2
    slugs = json.loads((there / "projects.json").read_text())["projects"]
    assert slugs == {str(project): transcript(there).parts[-3]}
    assert transcript(there).read_bytes() == before


@pytest.mark.parametrize(("owner", "slug"), [("unrelated", "project-1"), ("app", "app")])
def test_a_pull_into_a_used_home_takes_that_homes_name(home, user, store, monkeypatch, owner, slug):
    runsync.push(home, store)
    other = move_to(monkeypatch, user, "app")
    used = other / ".gemini/tmp" / ("app" if owner == "app" else "project")
    used.mkdir(parents=True)
    (used / ".project_root").write_text(str(other / owner))
    (other / ".gemini/projects.json").write_text(
        json.dumps({"projects": {str(other / owner): used.name}})
    )
    result = runsync.pull(store, other / ".gemini", path_map={user / "project": other / "app"})
    assert result.resumable
    assert transcript(other / ".gemini").parts[-3] == slug
    assert (used / ".project_root").read_text() == str(other / owner)
    assert (other / f".gemini/history/{slug}/.project_root").read_text() == str(other / "app")


def test_the_command_reaches_a_home_that_is_elsewhere(home, user, store):
    runsync.push(home, store)
    command = runsync.pull(store, user / "second/.gemini").resume_command
    assert command.endswith(f"&& GEMINI_CLI_HOME={user}/second gemini --resume={KILLED}")
    result = runsync.pull(store, user / "copy")
    assert "transcript-misplaced" in warning(result)
    assert result.resume_command.endswith(f"gemini --session-file {transcript(user / 'copy')}")


def test_old_sessions_warn_and_a_pull_dates_them_today(user, store):
    home, there = make_home(user, days_old=40), user / "second/.gemini"
    old = runsync.check(home)
    assert "transcript-expiring" in warning(old)
    runsync.push(home, store)
    runsync.pull(store, there)
    result = runsync.check(there)
    assert (result.verdict, warning(result)) == ("resumable", {"tool-call-unanswered"})
    assert [(s.id, s.items) for s in result.sessions] == [(s.id, s.items) for s in old.sessions]
    renewed = tree(there, times=False)
    runsync.pull(store, there)
    assert tree(there, times=False) == renewed
