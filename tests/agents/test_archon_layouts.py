"""Homes of an Archon that is newer than the one whose files the other tests imitate."""

import json
import shutil

import pytest

import runsync
from tests.support.archon import RUN, Home, write
from tests.support.runs import blocking, copy_run, edit_json, query, warning
from tests.support.transcripts import OLDER, become

pytestmark = pytest.mark.usefixtures("in_process")

OLD_RUN = "bbbbbbbb-0000-4000-8000-000000000000"
CAPTURE = f"workspaces/acme/app/workflow-source/runs/{RUN}"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """RUN's capture is beside the artifacts, and OLD_RUN's is among them."""
    monkeypatch.setenv("PATH", "")
    home = Home(become(monkeypatch, tmp_path / "old"))
    home.add_run()
    home.add_run(OLD_RUN, session=OLDER, day=1)
    (home.path / CAPTURE).parent.mkdir(parents=True)
    (home.artifacts() / "workflow-source").rename(home.path / CAPTURE)
    record(home, "root", str(home.path / CAPTURE))
    return home


def record(home, key, value):
    changed = f"json_set(metadata, '$.workflow_source.{key}', json('{json.dumps(value)}'))"
    home.sql(f"UPDATE @workflow_runs SET metadata = {changed} WHERE id = '{RUN}'")


def edit_manifest(home, **fields):
    edit_json(home.path / CAPTURE / "manifest.json", lambda manifest: manifest.update(fields))


def test_both_layouts_move_to_another_home(home, store, tmp_path, monkeypatch):
    home.sql("UPDATE @workflow_runs SET output_root = NULL")
    assert runsync.push(home.path, store).resumable
    user = become(monkeypatch, tmp_path / "new")
    copy_run(home.repository, user / "project")
    shutil.rmtree(home.user)
    result = runsync.pull(store, there := user / ".archon")
    assert [session.verdict for session in result.sessions] == ["resumable"] * 2
    root = "json_extract(metadata, '$.workflow_source.root')"
    assert query(there / "archon.db", f"SELECT {root} FROM remote_agent_workflow_runs") == [
        (str(there / CAPTURE),),
        (f"{there}/workspaces/acme/app/artifacts/runs/{OLD_RUN}/workflow-source",),
    ]


def test_a_changed_or_lost_capture_blocks_only_its_run(home):
    write(home.path / CAPTURE / "project/extra", "")
    assert blocking(runsync.check(home.path)) == {"source-changed"}
    shutil.rmtree(home.path / CAPTURE)
    assert blocking(runsync.check(home.path)) == {"file-missing"}
    assert runsync.check(home.path, session=OLD_RUN).resumable


def test_a_capture_cannot_be_excluded(home, store):
    with pytest.raises(runsync.UsageError, match="which a resume needs"):
        runsync.push(home.path, store, exclude=["workspaces/acme/app/workflow-source"])


def test_the_runs_settings_must_be_the_manifests(home):
    edit_manifest(home, source_config={"load_default_commands": True})
    assert runsync.check(home.path).resumable
    record(home, "source_config", {"load_default_commands": True})
    assert runsync.check(home.path).resumable
    record(home, "source_config", {"load_default_commands": False})
    assert blocking(runsync.check(home.path)) == {"source-changed"}


@pytest.mark.parametrize(("version", "is_new"), [(2, False), (3, True)])
def test_a_later_manifest_passes_if_its_digest_holds(home, version, is_new):
    edit_manifest(home, version=version)
    result = runsync.check(home.path)
    assert (result.resumable, "schema-newer" in warning(result)) == (True, is_new)
    write(home.path / CAPTURE / "project/extra", "")
    assert runsync.check(home.path).verdict == ("unchecked" if is_new else "not-resumable")


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("UPDATE @schema_version SET app_version = '3.0.0'", "version-newer"),
        ("CREATE TABLE @plugins (name)", "schema-newer"),
        (
            "DELETE FROM @workflow_events; UPDATE @workflow_runs SET status = 'paused'",
            "schema-newer",
        ),
    ],
)
def test_an_upgrade_alone_only_warns(home, script, code):
    home.sql(script)
    result = runsync.check(home.path)
    assert (result.resumable, code in warning(result)) == (True, True)


def test_a_home_with_no_run_or_chat_has_no_session(tmp_path, monkeypatch):
    home = Home(become(monkeypatch, tmp_path / "user"))
    assert blocking(runsync.check(home.path)) == {"no-session"}
