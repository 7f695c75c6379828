"""Sessions travel. A machine's own settings and identity stay, unless the user names them."""

import itertools
import json
from pathlib import Path

import pytest

import runsync
from manifests.agents.codex.rules import Codex
from tests.support import gemini
from tests.support.runs import warning
from tests.support.transcripts import HOMES, NEWER, OLDER, WRITERS

pytestmark = pytest.mark.usefixtures("in_process")

SETTINGS = {"pi": "settings.json", "claude-code": "CLAUDE.md", "codex": "AGENTS.md"}


def furnish(tmp_path, agent, machine, session):
    home = tmp_path / machine / HOMES[agent]
    WRITERS[agent](home, tmp_path, session)
    for path in (SETTINGS[agent], ".git/HEAD", f".git/objects/{machine}", f"skills/{machine}/x.md"):
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_text(f'"{machine}"')
    return home


def in_git(home):
    return {file.name: file.read_text() for file in (home / ".git").rglob("*") if file.is_file()}


@pytest.mark.parametrize("agent", SETTINGS)
def test_a_used_home_keeps_its_settings_and_its_repository(agent, tmp_path, store):
    runsync.push(furnish(tmp_path, agent, "laptop", NEWER), store)
    home = furnish(tmp_path, agent, "desktop", OLDER)
    before = in_git(home)
    for _ in range(2):
        result = runsync.pull(store, home, force=True)
        assert result.resumable
        assert result.kept == [".git", SETTINGS[agent]]
        assert ((home / SETTINGS[agent]).read_text(), in_git(home)) == ('"desktop"', before)
    assert {skill.name for skill in (home / "skills").iterdir()} == {"laptop", "desktop"}
    assert SETTINGS[agent] not in {change.path for change in runsync.status(home).changes}


def test_take_replaces_a_setting_whole_and_sets_the_old_one_aside(tmp_path, store):
    runsync.push(laptop := furnish(tmp_path, "claude-code", "laptop", NEWER), store)
    home = furnish(tmp_path, "claude-code", "desktop", OLDER)
    runsync.pull(store, home)
    before = in_git(home)
    result = runsync.pull(store, home, take=[".git/"])
    assert (in_git(home), in_git(Path(result.set_aside_in))) == (in_git(laptop), before)
    assert result.kept == ["CLAUDE.md"]
    with pytest.raises(runsync.UsageError, match=r"no setting called settings\.jsn"):
        runsync.pull(store, home, take="settings.jsn")


def test_a_new_machine_gets_the_settings_but_not_the_identity(tmp_path, store):
    laptop = furnish(tmp_path, "codex", "laptop", NEWER)
    (laptop / "installation_id").write_text("the laptop's")
    runsync.push(laptop, store)
    result = runsync.pull(store, home := tmp_path / "new/.codex")
    assert (in_git(home), (home / "installation_id").exists()) == (in_git(laptop), False)
    assert (runsync.status(home).state, runsync.diff(home).changes) == ("up-to-date", [])
    assert result.resumable


def test_status_and_push_name_the_kept_settings_until_they_are_stored(tmp_path, store):
    runsync.push(laptop := furnish(tmp_path, "claude-code", "laptop", NEWER), store)
    runsync.pull(store, home := tmp_path / "desktop/.claude")
    (home / "CLAUDE.md").write_text("the desktop's")
    WRITERS["claude-code"](laptop, tmp_path, OLDER)
    runsync.push(laptop)
    runsync.pull(store, home)
    assert runsync.status(home).kept == ["CLAUDE.md"]
    assert "setting-not-stored" in warning(runsync.push(home))
    (home / "notes.txt").write_text("a change")
    assert "setting-not-stored" not in warning(runsync.push(home))
    assert runsync.status(home).kept == []


@pytest.mark.parametrize(("folder", "agent"), [("..", None), (".", "generic")])
def test_a_home_keeps_its_own_under_other_rules(folder, agent, tmp_path, store):
    laptop = furnish(tmp_path, "codex", "laptop", NEWER)
    home = furnish(tmp_path, "codex", "desktop", OLDER)
    for each in (laptop, home):
        (each / "installation_id").write_text(str(each))
    pushed = runsync.push(laptop / folder, store, agent=agent)
    assert [Path(left.path).name for left in pushed.left_out] == ["installation_id"]
    before = in_git(home)
    result = runsync.pull(store, home / folder, force=True)
    assert [Path(part).name for part in result.kept] == [".git", "AGENTS.md"]
    assert ((home / "AGENTS.md").read_text(), in_git(home)) == ('"desktop"', before)
    assert (home / "installation_id").read_text() == str(home)
    runsync.pull(store, home / folder, take=result.kept[1])
    assert (home / "AGENTS.md").read_text() == '"laptop"'


def test_a_projects_own_settings_travel(run, tmp_path, store):
    (run / ".claude").mkdir()
    for text in ("{}", "[]"):
        (run / ".claude/settings.json").write_text(text)
        runsync.push(run, store)
        runsync.pull(store, tmp_path / "copy")
        assert (tmp_path / "copy/.claude/settings.json").read_text() == text


def test_a_stored_identity_is_installed_only_on_request(tmp_path, store, monkeypatch):
    laptop = furnish(tmp_path, "codex", "laptop", NEWER)
    (laptop / "installation_id").write_text("the laptop's")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(Codex, "is_machine_file", None)
        runsync.push(laptop, store)
    result = runsync.pull(store, home := tmp_path / "new/.codex")
    assert (result.kept, (home / "installation_id").exists()) == (["installation_id"], False)
    assert runsync.status(home).state == "up-to-date"
    runsync.pull(store, home, take="installation_id")
    assert (home / "installation_id").read_text() == "the laptop's"


def test_gemini_keeps_its_key_bindings_prompt_and_state(tmp_path, store):
    names = ["keybindings.json", "state.json", "system.md", "user_id"]
    laptop, home = (gemini.make_home(tmp_path / user) for user in ("laptop", "desktop"))
    for each, name in itertools.product((laptop, home), names):
        (each / name).write_text(json.dumps(str(each)))
    runsync.push(laptop, store)
    assert runsync.pull(store, home, force=True).kept == names
    assert {json.loads((home / name).read_text()) for name in names} == {str(home)}
