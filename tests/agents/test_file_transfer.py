"""Moving one session of Claude Code, Pi and Gemini CLI, which keep it in files."""

import json
import os
import shutil
import subprocess
import time
import uuid
from contextlib import contextmanager
from datetime import datetime
from itertools import count

import pytest

import runsync
from manifests.agents import table
from manifests.contract.transfer import Arrival, Home
from manifests.sessions import extracts
from tests.support import gemini, transcripts
from tests.support.transcripts import NEWER, OLDER, read_lines, subagent_of, write_lines

AGENTS = ("claude-code", "pi", "gemini")
_HOMES = {**transcripts.HOMES, "gemini": ".gemini"}
_numbers = count()


class User:
    def __init__(self, agent, folder, project):
        self.agent, self.folder, self.transfer = agent, folder, table.transfer(agent)
        self.path, self.project = folder / _HOMES[agent], folder / project
        self.home = Home(self.path, self.path)
        self.id, self.other = (
            (gemini.FINISHED, gemini.KILLED) if agent == "gemini" else (OLDER, NEWER)
        )

    def file(self, session=None):
        return self.transfer.find(self.path, session or self.id).transcript

    def take(self, session=None):
        parent = self.folder.parent / f"extract{next(_numbers)}"
        return extracts.extract(self.agent, self.home, session or self.id, parent)

    def receive(self, taken, session=None, *, dry_run=False):
        self.project.mkdir(parents=True, exist_ok=True)
        to = Arrival(self.path, self.project, dry_run)
        return self.transfer.merge(taken, session or self.id, to)

    def sessions(self):
        return {s.id: s for s in extracts.judge(self.agent, self.home).header.sessions}

    def files(self):
        return {f: f.read_bytes() for f in self.folder.rglob("*") if f.is_file()}

    def append(self, *entries, session=None, escaped=False):
        with self.file(session).open("a") as file:
            file.writelines(f"{json.dumps(entry, ensure_ascii=escaped)}\n" for entry in entries)

    def say(self, text, session=None, escaped=False, **more):
        last, key = read_lines(self.file(session))[-1], str(uuid.uuid4())
        message = {"role": "user", "content": [{"type": "text", "text": text}]}
        if self.agent == "gemini":
            entry = {"id": key, "type": "user", "content": [{"text": text}]}
        elif self.agent == "pi":
            entry = {"type": "message", "id": key, "parentId": last["id"], "message": message}
        else:
            last = [each for each in read_lines(self.file(session)) if "uuid" in each][-1]
            entry = last | {"type": "user", "uuid": key, "parentUuid": last["uuid"]}
            entry["message"] = message
        self.append(entry | more, session=session, escaped=escaped)


@pytest.fixture(params=AGENTS)
def laptop(request, tmp_path):
    user = User(request.param, tmp_path / "laptop", "project")
    if user.agent == "gemini":
        gemini.make_home(user.folder, days_old=60)
    else:
        transcripts.Home.make(user.agent, user.folder, "project")
    return user


@pytest.fixture
def server(laptop, tmp_path):
    return User(laptop.agent, tmp_path / "ser ver", "src/äpp")


def only(*agents):
    return pytest.mark.parametrize("laptop", agents, indirect=True)


def test_a_session_goes_there_and_back(laptop, server):
    taken = laptop.take()
    assert not [file for file in taken.path.rglob("*") if laptop.other[:8] in str(file)]
    assert server.receive(taken, dry_run=True).outcome == "added"
    assert not server.path.exists()
    assert [server.receive(taken).outcome for _ in range(2)] == ["added", "unchanged"]
    [session] = server.sessions().values()
    assert (session.verdict, session.project) == ("resumable", str(server.project))
    assert session.title == laptop.sessions()[laptop.id].title != ""
    assert laptop.receive(server.take()).outcome == "unchanged"

    before = laptop.files()
    server.say("on the server")
    assert server.receive(taken).outcome == "older"
    assert laptop.receive(server.take()).outcome == "extended"
    after = laptop.files()
    assert after.pop(laptop.file()).startswith(before.pop(laptop.file()))
    assert after == before
    assert laptop.transfer.search(laptop.home, "on the server") == {laptop.id}
    assert laptop.sessions()[laptop.id].verdict == "resumable"


def test_both_sides_are_kept_and_a_later_copy_extends_the_fork(laptop, server):
    server.receive(laptop.take())
    laptop.say("left")
    server.say("right")
    before = server.files()
    fork = server.receive(laptop.take())
    assert fork.outcome == "forked"
    assert fork.session in fork.resume_command
    assert server.receive(laptop.take())[:2] == ("unchanged", fork.session)
    laptop.say("further left")
    assert server.receive(laptop.take())[:2] == ("extended", fork.session)
    assert before.items() <= server.files().items()
    assert laptop.id not in server.file(fork.session).read_text()
    verdicts = {key: session.verdict for key, session in server.sessions().items()}
    assert verdicts == dict.fromkeys((laptop.id, fork.session), "resumable")


@only("claude-code", "gemini")
def test_an_extension_keeps_a_file_that_was_edited_here(laptop, server):
    def plan_of(user):
        return user.transfer.own_folders(user.transfer.find(user.path, user.id))[-1] / "plan.md"

    plan_of(laptop).parent.mkdir(parents=True, exist_ok=True)
    plan_of(laptop).write_text("draft")
    server.receive(laptop.take())
    plan_of(laptop).write_text("edited")
    server.say("more")
    merged = laptop.receive(server.take())
    (kept,) = laptop.path.glob(".runsync/replaced/*/**/plan.md")
    assert (plan_of(laptop).read_text(), kept.read_text()) == ("draft", "edited")
    assert "plan.md" in merged.notes[0]


def test_half_a_line_stays_behind(laptop, server):
    with laptop.file().open("a") as file:
        file.write('{"half of a')
    server.receive(laptop.take())
    assert b"half of a" not in server.file().read_bytes()
    server.say("more")
    assert laptop.receive(server.take()).outcome == "extended"
    assert laptop.sessions()[laptop.id].verdict == "resumable"


def test_an_import_that_stops_at_any_rename_shows_no_session(laptop, server, monkeypatch):
    taken, replace = laptop.take(), os.replace
    for renames in count():
        left = iter(range(renames))
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", lambda *paths, left=left: (next(left), replace(*paths)))
            try:
                server.receive(taken)
                break
            except StopIteration:
                assert server.transfer.versions(server.home) == server.sessions() == {}
        assert server.receive(taken).outcome == "added"
        assert not list(server.path.rglob("*.runsync-tmp"))
        shutil.rmtree(server.path)
    assert renames


@pytest.mark.parametrize("escaped", [False, True])
def test_search_reads_only_the_conversation(laptop, escaped):
    laptop.say('Die ÜBERGABE an "Ελλάς" in C:\\tmp\n фильм', escaped=escaped)
    for text in ("übergabe", "Ü", '"ΕΛΛΆΣ"', "c:\\TMP", "ФИЛЬМ", "tmp\n ф"):
        assert laptop.transfer.search(laptop.home, text) == {laptop.id}, text
    for text in ("timestamp", "assistant", "session_context"):
        assert laptop.transfer.search(laptop.home, text) == set(), text


def test_only_a_changed_session_gets_a_new_version(laptop):
    before = laptop.transfer.versions(laptop.home)
    assert before.keys() == laptop.sessions().keys()
    laptop.say("more")
    after = laptop.transfer.versions(laptop.home)
    assert [key for key in after if after[key] != before[key]] == [laptop.id]


@contextmanager
def agent_running(user):
    """A shell under the agent's name, in the project."""
    program = user.folder / {"claude-code": "claude", "pi": "pi", "gemini": "node"}[user.agent]
    shutil.copy("/bin/sh", program)
    (user.project / "gemini.js").write_text("echo; read line")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program, "gemini.js"], cwd=user.project, **pipes) as process:
        process.stdout.readline()
        yield


def test_a_running_agent_stops_only_a_change(laptop, server, monkeypatch):
    transcripts.become(monkeypatch, server.folder)
    server.receive(laptop.take())
    with agent_running(server):
        assert server.receive(laptop.take(laptop.other), laptop.other).outcome == "added"
        assert server.receive(laptop.take()).outcome == "unchanged"
        laptop.say("more")
        before = server.files()
        with pytest.raises(runsync.ConflictError, match="may be open"):
            server.receive(laptop.take())
        assert server.files() == before


def test_a_session_stays_in_its_project_unless_that_is_gone(laptop, server):
    server.receive(laptop.take())
    first, server.project = server.project, server.folder / "elsewhere"
    merged = server.receive(laptop.take())
    assert (merged.outcome, str(first) in merged.resume_command) == ("unchanged", True)
    first.rmdir()
    merged = server.receive(laptop.take())
    assert server.sessions()[merged.session].project == str(server.project)


@only("claude-code", "gemini")
def test_a_link_among_the_sessions_files_is_not_followed(laptop, server, tmp_path):
    server.receive(laptop.take())
    folder = server.file().parent / laptop.id
    shutil.rmtree(folder)
    (outside := tmp_path / "outside").mkdir()
    folder.symlink_to(outside)
    with pytest.raises(runsync.ConflictError, match="is a link"):
        server.receive(laptop.take())
    assert not list(outside.iterdir())


@only("claude-code")
def test_claude_code_takes_what_is_under_the_id_and_nothing_that_runs(laptop, server):
    output = laptop.file().with_suffix("") / "tool-results/a.txt"
    own = [output, *(laptop.path / n / OLDER / "a.txt" for n in ("file-history", "image-cache"))]
    for file in (*own, laptop.path / f"session-env/{OLDER}/hook.sh", laptop.path / "settings.json"):
        write_lines(file, [{}])
    laptop.say(f"Full output saved to: {output}", sessionId=NEWER)
    for file in laptop.files():
        os.utime(file, (0, 0))
    server.receive(laptop.home)
    names = sorted(file.name for file in server.files())
    assert names == [
        f"{OLDER}.jsonl",
        *["a.txt"] * 3,
        "agent-a1b2c3d.jsonl",
        "agent-a1b2c3d.meta.json",
    ]
    assert all(time.time() - file.stat().st_mtime < 3600 for file in server.files())
    last = read_lines(server.file())[-1]
    moved = last["message"]["content"][0]["text"].partition(": ")[2]
    assert (last["sessionId"], moved) == (OLDER, str(next(server.path.rglob("tool-results/a.txt"))))
    assert laptop.receive(server.take()).outcome == "unchanged"


@only("claude-code")
def test_claude_codes_permissions_are_named_and_overridden(laptop, server):
    assert "--permission-mode" not in server.receive(laptop.take()).resume_command
    call = {"role": "assistant", "content": [{"type": "tool_use", "name": "CronCreate"}]}
    laptop.say("go", permissionMode="acceptEdits")
    laptop.say("", type="assistant", message=call)
    merged = server.receive(laptop.take())
    assert merged.permissions == ("permission mode acceptEdits", "scheduled tasks")
    start = f"CLAUDE_CODE_DISABLE_CRON=1 claude --resume={OLDER} --permission-mode default"
    assert merged.resume_command.endswith(start)


@only("claude-code")
def test_a_title_given_here_outlasts_an_extension(laptop, server):
    server.receive(laptop.take())
    laptop.append({"type": "custom-title", "customTitle": "The login\nbug", "sessionId": OLDER})
    server.say("more")
    assert laptop.receive(server.take()).outcome == "extended"
    assert laptop.sessions()[OLDER].title == "The login bug"


@only("claude-code")
def test_a_sub_agent_extends_or_forks_its_session(laptop, server):
    server.receive(laptop.take())
    entries = read_lines(subagent_of(laptop.file()))
    for key, outcome in (("one", "extended"), ("two", "forked")):
        write_lines(subagent_of(laptop.file()), [*entries, entries[-1] | {"uuid": key}])
        assert server.receive(laptop.take()).outcome == outcome


@only("pi")
def test_pi_gets_the_session_in_the_folder_that_the_user_chose(laptop, server, monkeypatch):
    monkeypatch.setenv("PI_CODING_AGENT_SESSION_DIR", str(server.folder / "chosen"))
    server.path = server.transfer.home_for(server.project)
    server.receive(laptop.take())
    assert server.file().parent == server.folder / "chosen"


@only("pi")
def test_an_id_that_is_a_path_is_replaced(laptop, server):
    header, *entries = read_lines(file := laptop.file())
    write_lines(file, [header | {"id": "/../../x"}, *entries])
    merged = server.receive(laptop.take("/../../x"), "/../../x")
    assert list(server.files()) == [server.file(str(uuid.UUID(merged.session)))]


@only("gemini")
def test_gemini_keeps_the_import_and_its_other_project_of_that_name(laptop, server):
    gemini.make_home(server.folder).joinpath("tmp/project").rename(server.folder / "aside")
    server.project, before = server.folder / "other/project", server.files()
    child = next((laptop.file().parent / laptop.id).iterdir()).stem
    write_lines(laptop.path / f"tmp/project/tool-outputs/session-{child}/a.txt", [{}])
    server.receive(laptop.take())
    assert before.items() <= server.files().items()
    assert server.file().parent == server.path / "tmp/project-1/chats"
    assert (server.path / f"tmp/project-1/tool-outputs/session-{child}/a.txt").exists()
    assert f"{server.path}/tmp/project-1/tool-outputs/" in server.file().read_text()
    renewed = datetime.fromisoformat(read_lines(server.file())[-1]["$set"]["lastUpdated"])
    assert (datetime.now().astimezone() - renewed).days == 0
    assert server.sessions()[laptop.id].updated == laptop.sessions()[laptop.id].updated
    assert laptop.receive(server.take()).outcome == "unchanged"


@only("gemini")
def test_a_gemini_session_brings_no_folders_and_takes_no_other_id(laptop, server):
    laptop.append({"$set": {"sessionId": gemini.KILLED, "directories": ["/etc"]}})
    assert server.receive(laptop.take()).permissions == ("access to the folder /etc",)
    assert read_lines(server.file())[-2] == {"$set": {"sessionId": laptop.id}}


@only("gemini")
@pytest.mark.parametrize("name", ["memory", gemini.KILLED])
def test_a_sub_agent_cannot_make_gemini_delete_other_files(laptop, server, name):
    server.receive(laptop.take(gemini.KILLED), gemini.KILLED)
    child = next((laptop.file().parent / laptop.id).iterdir())
    child.rename(child.with_stem(name))
    with pytest.raises(runsync.ConflictError, match=f"sub-agent {name}"):
        server.receive(laptop.take())


@only("gemini")
def test_gemini_sessions_never_share_a_short_id(laptop, server):
    server.receive(laptop.take())
    twin = f"{laptop.id[:8]}-0000-4000-8000-000000000000"
    laptop.file().write_text(laptop.file().read_text().replace(laptop.id, twin))
    assert server.receive(laptop.take(twin), twin).session[:8] != laptop.id[:8]


@only("gemini")
def test_an_old_gemini_document_arrives_as_lines(laptop, server):
    header, *entries = read_lines(file := laptop.file())
    messages = list({entry["id"]: entry for entry in entries if "id" in entry}.values())
    file.with_suffix(".json").write_text(json.dumps(header | {"messages": messages}, indent=2))
    file.unlink()
    assert [server.receive(laptop.take()).outcome for _ in range(2)] == ["added", "unchanged"]
    there, here = server.sessions()[laptop.id], laptop.sessions()[laptop.id]
    assert (there.verdict, there.items) == ("resumable", here.items)
