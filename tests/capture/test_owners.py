"""Logins that lie under another name than the agent's own, or outside every agent's run."""

import pytest

import runsync
from tests.support.transcripts import NEWER, WRITERS

pytestmark = pytest.mark.usefixtures("in_process")


def write(folder, *paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text("{}")


def left_out(result, reason="login"):
    return {left.path for left in result.left_out if left.reason == reason}


def test_the_file_behind_a_linked_login_stays_here(tmp_path, store):
    WRITERS["codex"](home := tmp_path / "a/.codex", tmp_path, NEWER)
    write(home, "accounts/work.json", "accounts/notes.json", "auth.json.bak", "auth.json~")
    write(home, "auth.json.4321.tmp")
    (home / "auth.json").symlink_to("accounts/work.json")
    logins = {"accounts/work.json", "auth.json.bak", "auth.json~", "auth.json.4321.tmp"}
    assert left_out(runsync.push(home, store)) == {"auth.json", *logins}
    runsync.pull(store, home, force=True)
    assert (home / "auth.json").read_text() == "{}"
    assert left_out(runsync.push(home, exclude="auth.json")) == logins


def test_user_wide_keys_and_identities_stay_here(tmp_path, monkeypatch):
    home = tmp_path / "user"
    monkeypatch.setenv("CRUSH_GLOBAL_CONFIG", str(home / "elsewhere"))
    logins = {
        *(".config/crush/crush.json", ".config/crush/crush.json.bak", "elsewhere/crush.json"),
        *(".local/share/crush/crush.json", ".strix/cli-config.json", ".strix/viewer-auth.json"),
    }
    write(home, *logins, ".config/crush/theme.json", "app/cli-config.json")
    write(home, ".codex/installation_id", "app/installation_id")
    pushed = runsync.push(home, tmp_path / "whole")
    assert (left_out(pushed), left_out(pushed, "excluded")) == (logins, {".codex/installation_id"})
    part = runsync.push(home / ".config/crush", tmp_path / "part")
    assert left_out(part) == {"crush.json", "crush.json.bak"}


def test_an_adk_app_that_never_ran_keeps_its_dotenv(tmp_path, store):
    write(root := tmp_path / "apps", "code/.env", "yaml/.env", "other/.env", "yaml/root_agent.yaml")
    (root / "code/agent.py").write_text("from google.adk.agents import Agent")
    (root / "other/agent.py").write_text("import agents")
    found = {run.name: left_out(run.result) for run in runsync.backup(root, store).runs}
    assert found == {"code": {".env"}, "yaml": {".env"}, "other": set()}
    assert left_out(runsync.push(root, tmp_path / "whole")) == {"code/.env", "yaml/.env"}
