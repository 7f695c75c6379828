"""What holds for every agent in the table. Each needs a module in agents/samples/."""

import io
import random
import shutil
import subprocess
import sys
import uuid
from importlib import import_module
from pathlib import Path

import pytest

import runsync
from manifests.agents import table
from tests.support.runs import blocking, copy_run, execute, tree, warning
from tests.support.transcripts import become

pytestmark = pytest.mark.usefixtures("in_process")

SECRET = "sk-must-stay-on-this-machine"
# The other agents whose modules an agent may load, as in import-linter's contract.
DRIVES = {"archon": {"claude_code", "codex", "pi"}}
DEEP_LOGINS = {
    "adk": ["tools/search/.env"],
    "archon": ["workspaces/a/b/.archon/.env", "workspaces/a/b/codex-home/auth.json"],
    "claude-code": ["backups/.claude.json.backup.1767261600000"],
    "gemini": ["extensions/search/.env"],
}
DAMAGE = {
    "emptied": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "random": lambda data: random.randbytes(len(data)),
    "middle garbled": lambda data: data[:110] + b"\xff\n" * (len(data) // 3) + data[-20:],
}


def folder_of(agent):
    return agent.replace("-", "_")


@pytest.fixture(params=table.AGENTS)
def agent(request):
    return request.param


@pytest.fixture
def user(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))  # hide the agents that are installed here
    return become(monkeypatch, tmp_path / "ann")


@pytest.fixture
def sample(agent, user):
    return import_module(f"tests.agents.samples.{folder_of(agent)}").make(user)


def test_every_folder_with_a_detect_module_is_in_the_table():
    folders = {file.parent.name for file in Path(table.__file__).parent.glob("*/detect.py")}
    assert folders == set(map(folder_of, table.AGENTS))


def test_the_sample_is_detected_and_resumable(agent, sample):
    result = runsync.check(sample.run)
    assert (result.agent, result.verdict) == (agent, "resumable")
    assert table.named(agent).name == agent


def test_it_is_resumable_under_another_path_and_home(agent, sample, user, store, monkeypatch):
    pushed = runsync.push(sample.run, store)
    other = become(monkeypatch, user.with_name("bob"))
    for folder in sample.outside:
        copy_run(folder, other / folder.relative_to(user))
    user.rename(user.with_name("out of reach"))
    there = other / sample.run.relative_to(user)
    for result in (pushed, runsync.pull(store, there), runsync.check(there)):
        assert (result.agent, result.verdict) == (agent, "resumable")
        assert [(s.id, s.items) for s in result.sessions] == [
            (s.id, s.items) for s in pushed.sessions
        ]


def test_reading_it_changes_nothing(sample, user, store):
    def files():
        # Not folders: a push creates .runsync, which changes the mtime of the run's directory.
        return {path: state for path, state in tree(user).items() if state[2] is not None}

    before, files_before = tree(user), files()
    runsync.check(sample.run)
    assert tree(user) == before
    runsync.push(sample.run, store)
    assert files() == files_before


def test_logins_stay_behind(sample, store, tmp_path):
    logins = (*sample.logins, ".credentials.json")
    for login in logins:
        (sample.run / login).write_text(f'{{"key": "{SECRET}"}}')
    assert runsync.push(sample.run, store).resumable
    runsync.pull(store, there := tmp_path / "there", as_is=True)
    assert (there / sample.history.relative_to(sample.run)).exists()
    assert [login for login in logins if (there / login).exists()] == []
    assert SECRET not in str(tree(there))


def log_in(folder, logins):
    for login in logins:
        (folder / login).parent.mkdir(parents=True, exist_ok=True)
        (folder / login).write_text(f'{{"key": "{SECRET}"}}')


COPIES = ("{}.bak", "{}.old", "{}~", "{}.bak.20260301", "backup/{}", "a/b/{}.orig")
REMARKS = (".sync-conflict-20260301-101500-ABCDEFG", " (ann's conflicted copy 2026-03-01)", " 2")


@pytest.mark.parametrize("rules", [None, "generic"])
def test_copies_of_logins_stay_behind(sample, store, rules):
    logins = [Path(login).name for login in (*sample.logins, ".credentials.json")]
    copies = {form.format(login) for login in logins for form in COPIES}
    copies |= {f"{Path(x).stem}{remark}{Path(x).suffix}" for x in logins for remark in REMARKS}
    code = {"worktrees/app/locales/auth.json", "auth.schema.json", ".env.example"}
    log_in(sample.run, copies | code)
    assert runsync.push(sample.run, store, agent=rules).resumable
    assert stored_paths(store) & (copies | code) == code


def stored_paths(url):
    return {file.path for file in runsync.ls(url, files=True).runs[0].result.entries}


@pytest.mark.parametrize("rules", ["generic", "a rules file", "an older detection"])
def test_logins_stay_behind_under_other_rules(agent, sample, store, user, rules):
    logins = {*sample.logins, ".credentials.json"}
    chosen = {"generic": "generic", "a rules file": user / "mine.toml"}.get(rules)
    (user / "mine.toml").write_text('required = ["notes.txt"]\n')
    (sample.run / "notes.txt").write_text("step 1")
    if chosen is None:
        runsync.manifest(sample.run, agent="strix" if agent == "langgraph" else "langgraph")
        shutil.rmtree(sample.run / ".runsync/local")  # as in a copy: only the manifest names it
    log_in(sample.run, logins)
    assert runsync.push(sample.run, store, agent=chosen).agent != agent
    assert stored_paths(store).isdisjoint(logins)
    runsync.push(sample.run, store, include_logins=True)
    assert stored_paths(store) >= logins


def test_logins_stay_behind_when_only_a_subfolder_is_pushed(agent, sample, user, monkeypatch):
    become(monkeypatch, user.with_name("bob"))  # so that only its files show what the home is
    logins = [*sample.logins, *DEEP_LOGINS.get(agent, ())]
    assert all(map(table.named(agent).is_login, logins))
    log_in(sample.run, logins)
    for login in map(Path, logins):
        assert login.name.startswith(dict(table.specs())[agent].login_names)
        for folder in login.parents[:-1]:
            (sample.run / folder / "notes.txt").write_text("no login")
            runsync.push(sample.run / folder, url := f"memory://{uuid.uuid4()}")
            assert "notes.txt" in stored_paths(url)
            assert str(login.relative_to(folder)) not in stored_paths(url)


def test_backup_does_not_split_it_into_subfolders(agent, sample, user, store, monkeypatch):
    become(monkeypatch, user.with_name("bob"))
    log_in(sample.run, [*sample.logins, "sub/notes.txt"])
    for pattern in ("*", "sub", "**", ".*"):
        with pytest.raises(runsync.UsageError, match=f"is one run of {agent}"):
            runsync.backup(sample.run, store, glob=pattern)
    assert not store.exists()


def test_history_behind_a_link_is_never_resumable(agent, sample, user, tmp_path):
    history = (
        sample.history.relative_to(sample.run) if sample.run in sample.history.parents else None
    )
    for path in (history, *history.parents[:-1]) if history else ():
        place = sample.run / path
        place.symlink_to(place.rename(tmp_path / "disk"))
        assert not runsync.push(sample.run, f"memory://{uuid.uuid4()}", agent=agent).resumable
        place.unlink()
        (tmp_path / "disk").rename(place)
        shutil.rmtree(sample.run / ".runsync")
    assert runsync.check(sample.run).resumable


@pytest.mark.parametrize(
    ("agent", "top", "own", "link"),
    [
        ("gemini", ".", "tmp/project", "tmp/other"),
        ("gemini", ".", "tmp/project/chats", "tmp/other/chats"),
        ("gemini", "tmp", "project", "other"),
        ("adk", "..", "notes", "two"),
        ("adk", "..", "notes/.adk", "two/.adk"),
        ("codex", ".", "sessions", "archived_sessions"),
        ("archon", ".", "workspaces/acme", "workspaces/other"),
    ],
)
def test_more_sessions_behind_a_link_block(agent, sample, store, tmp_path, top, own, link):
    run = (sample.run / top).resolve()
    (run / link).parent.mkdir(exist_ok=True)
    (run / link).symlink_to(copy_run(run / own, tmp_path / "disk"))
    assert blocking(runsync.push(run, store)) == {"link-outside"}
    assert runsync.push(run, store, exclude=[f"/{link}"]).resumable


def test_lost_history_is_noticed(sample):
    assert runsync.manifest(sample.run).resumable
    sample.forget()
    assert blocking(runsync.check(sample.run)) & {"history-rolled-back", "history-missing"}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_history_gives_a_finding_and_no_crash(agent, sample, damage):
    if Path(f"{sample.history}-wal").exists():
        execute(sample.history, "PRAGMA wal_checkpoint(TRUNCATE)")  # or the WAL hides the damage
    assert runsync.manifest(sample.run).resumable
    sample.history.write_bytes(DAMAGE[damage](sample.history.read_bytes()))
    result = runsync.check(sample.run)
    assert (result.agent, result.verdict) == (agent, "not-resumable")
    assert "rules-failed" not in {found.code for found in result.findings}


def test_a_folder_that_holds_it_is_no_more_sound(agent, sample, user):
    outer = user.parent
    (outer / "notes.txt").write_text("a folder of no known agent")
    for login in sample.logins:
        (sample.run / login).write_text(f'{{"key": "{SECRET}"}}')
    pushed = runsync.push(outer, elsewhere := f"memory://{random.random()}{agent}")
    stored = [file.path for file in runsync.ls(elsewhere, files=True).runs[0].result.entries]
    assert [x for x in sample.logins if str((sample.run / x).relative_to(outer)) in stored] == []
    assert not blocking(pushed)

    if Path(f"{sample.history}-wal").exists():
        execute(sample.history, "PRAGMA wal_checkpoint(TRUNCATE)")
    sample.history.write_bytes(DAMAGE["middle garbled"](sample.history.read_bytes()))
    assert not runsync.check(outer).resumable
    assert not runsync.push(outer, elsewhere).resumable


def loaded_rules(call):
    """The agent folders from which a call imports more than detect.py."""
    code = "import runsync, sys, runsync._process.isolation as i; i.declare_own_process(); "
    code += f"runsync.{call}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    parts = [m.split(".")[2:] for m in modules if m.startswith("manifests.agents.")]
    return {folder for folder, *module in parts if module not in ([], ["detect"])} - {"kit"}


def test_of_unrelated_agents_only_detection_is_imported(agent, sample):
    loaded = loaded_rules(f"check({str(sample.run)!r})")
    assert loaded - DRIVES.get(agent, set()) == {folder_of(agent)}


def test_a_generic_run_imports_no_rules(run, store):
    assert loaded_rules(f"push({str(run)!r}, {str(store)!r})") == set()


@pytest.mark.parametrize("agent", ["claude-code", "codex", "gemini", "pi"])
def test_a_transcript_that_ends_in_zeros_blocks(sample):
    data = sample.history.read_bytes()
    sample.history.write_bytes(data[: len(data) * 3 // 4].ljust(len(data), b"\0"))
    result = runsync.check(sample.run)
    assert "history-damaged" in blocking(result)
    with pytest.raises(runsync.NotResumableError):
        runsync.export(result.sessions[0].id, io.BytesIO(), source=sample.run)


@pytest.mark.parametrize("agent", ["adk", "crush"])
def test_a_projects_linked_state_folder_blocks(agent, sample, tmp_path, store):
    folder = next(each for each in sample.history.parents if each.name == f".{agent}")
    folder.symlink_to(folder.rename(tmp_path / "volume"))
    assert "link-outside" in blocking(runsync.push(folder.parent, store))


@pytest.mark.parametrize("agent", ["adk", "crush", "opencode"])
def test_a_file_syncers_copy_of_the_database_is_named(sample):
    database = sample.history
    shutil.copy(database, database.with_suffix(".sync-conflict-20260101-101010-ABCDEFG.db"))
    assert "transcript-ignored" in warning(runsync.check(sample.run))
