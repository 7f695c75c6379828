"""backup and restore, and the other commands on a prefix of runs."""

import json
import os
import shlex
import shutil
import stat
from datetime import timedelta

import pytest

import runsync
from runsync._cli.main import cli as group
from tests.support import cli, servers, tools
from tests.support.runs import add_history, execute, small_run, strix_run, tree

EXAMPLES = tools.PROJECT / "examples"


@pytest.fixture
def root(tmp_path):
    for name in ("one", "two", "log"):
        small_run(tmp_path / "root" / name)
    return tmp_path / "root"


def codes(result):
    return {run.name: run.exit_code for run in result.runs}


def test_backup_and_restore_are_each_others_reverse(root, any_url, tmp_path):
    assert codes(runsync.backup(root, any_url)) == {"log": 0, "one": 0, "two": 0}
    expected = {name: tree(root / name) for name in ("log", "one", "two")}
    shutil.rmtree(root / "two")
    assert [run.result.outcome for run in runsync.backup(root, any_url).runs] == ["unchanged"] * 2
    assert runsync.restore(any_url, tmp_path / "back").exit_code == 0
    assert {path.name: tree(path) for path in (tmp_path / "back").iterdir()} == expected


def test_one_bad_run_stops_no_other_and_the_worst_code_wins(root, store, tmp_path):
    runsync.push(small_run(tmp_path / "stranger", 1), store / "one")
    assert codes(runsync.backup(root, store)) == {"log": 0, "one": 3, "two": 0}
    (root / "two/session.db").unlink()
    (root / "empty").mkdir()
    output = cli.runsync("backup", root, store, "-q", code=1).stdout
    for words in ("database-missing", "does not descend", "is empty", "4 runs, 3 in trouble"):
        assert words in output
    document = cli.runsync_json("backup", root, store, code=1)
    assert [run["exit_code"] for run in document["runs"]] == [1, 0, 3, 1]
    assert document["runs"][1]["result"]["outcome"] == "unchanged"


def test_a_glob_picks_nested_runs(tmp_path, store):
    for project in ("a", "b"):
        small_run(tmp_path / "src" / project / ".agent")
    runsync.backup(tmp_path / "src", store, glob="*/.agent")
    assert codes(runsync.ls(store)) == {"a/.agent": 0, "b/.agent": 0}
    assert codes(runsync.restore(store, tmp_path / "back", glob="b/*")) == {"b/.agent": 0}
    assert tree(tmp_path / "back/b/.agent") == tree(tmp_path / "src/b/.agent")


def test_a_backup_of_nothing_is_loud(tmp_path, store):
    (tmp_path / "unmounted").mkdir()
    with pytest.raises(runsync.NotFoundError):
        runsync.backup(tmp_path / "unmounted", store)


def test_a_run_is_no_prefix(pushed, root, store):
    with pytest.raises(runsync.UsageError, match="one run"):
        runsync.backup(root, store)
    with pytest.raises(runsync.UsageError, match="one run"):
        runsync.restore(store, root)


def test_stores_and_state_are_private(pushed, store):
    for top in (store, pushed / ".runsync"):
        for path in (top, *top.rglob("*")):
            assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO), path


def test_max_age_spares_finished_runs(tmp_path, store):
    for which in ("interrupted", "completed"):
        runsync.push(strix_run(tmp_path / which, which), store / which)
    assert runsync.ls(store, max_age=timedelta(hours=2)).exit_code == 0
    assert codes(runsync.ls(store, max_age=0)) == {"completed": 0, "interrupted": 1}
    output = cli.runsync("ls", store, "--max-age", "1ms", code=1).stdout
    assert "Too old: interrupted" in output
    assert "completed, https://app.example.com, $0.15" in output


def test_rm_asks_and_removes_one_run_only(root, store):
    runsync.backup(root, store)
    assert "--yes" in cli.runsync("rm", store / "one", code=2).stderr
    cli.runsync("rm", store, "--yes", code=5)
    with cli.Terminal(cli.command_line("rm", store / "one")) as terminal:
        terminal.expect(b"[y/N]")
        terminal.type(b"y\n")
        assert terminal.finish() == 0
    assert sorted(path.name for path in store.iterdir()) == ["log", "two"]


def test_the_cron_line_and_the_service_are_valid_commands():
    for name in ("backup.cron", "runsync-backup.service"):
        (line,) = [n for n in (EXAMPLES / name).read_text().splitlines() if "bin/runsync " in n]
        verb, *arguments = shlex.split(line.partition("bin/runsync ")[2])
        assert group.get_command(None, verb).make_context(verb, arguments).params["encrypt"]


def test_the_example_policy_is_enough_to_back_up_and_too_little_to_delete(
    root, s3_server, s3_url, tmp_path, monkeypatch
):
    from botocore.session import Session

    tools.need(s3_server.name == "MinIO", "MinIO, which enforces policies")
    policy = (EXAMPLES / "backup-policy.json").read_text().replace(":::bucket", ":::runs")
    sts = Session().create_client("sts", endpoint_url=s3_server.endpoint)
    role = {"RoleArn": "arn:aws:iam::0:role/any", "RoleSessionName": "backup"}
    key = sts.assume_role(**role, Policy=json.dumps(json.loads(policy)))["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", key["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", key["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", key["SessionToken"])
    url = f"s3://{servers.BUCKET}/runs"

    assert runsync.backup(root, url).exit_code == 0
    add_history(root / "one")
    assert runsync.backup(root, url).exit_code == 0
    assert runsync.scrub(url).exit_code == runsync.restore(url, tmp_path / "back").exit_code == 0
    with pytest.raises(runsync.UnavailableError, match="AccessDenied"):
        runsync.rm(f"{url}/one")
    with pytest.raises(runsync.UnavailableError, match="AccessDenied"):
        runsync.push(root / "one", s3_url)
    assert runsync.verify(f"{url}/one").resumable


def test_server_side_options_reach_the_wire(run, s3_url, proxy, impatient):
    proxy.fail((403, "AccessDenied"), method="PUT")
    options = runsync.StoreOptions(sse_kms_key_id="alias/runs", storage_class="standard_ia")
    with pytest.raises(runsync.UnavailableError):
        runsync.push(run, s3_url, store=options)
    (sent,) = [h for method, path, h, _ in proxy.requests if method == "PUT" and "/packs/" in path]
    assert sent["x-amz-server-side-encryption"] == "aws:kms"
    assert sent["x-amz-server-side-encryption-aws-kms-key-id"] == "alias/runs"
    assert sent["x-amz-storage-class"] == "STANDARD_IA"
    assert "Expect" not in sent


@pytest.mark.parametrize("pattern", ["*/.agent", "**/.agent"])
def test_a_closed_folder_that_may_hide_a_run_is_loud(
    tmp_path, store, in_process, monkeypatch, pattern
):
    small_run(tmp_path / "src/a/.agent")
    for name in ("b", "lost+found"):
        (tmp_path / "src" / name).mkdir()
    access = os.access  # permissions do not stop root, who may be running the tests

    def closed(path, *more, **options):
        return not str(path).endswith(("/b", "/lost+found")) and access(path, *more, **options)

    monkeypatch.setattr(os, "access", closed)
    assert codes(runsync.backup(tmp_path / "src", store, glob=pattern)) == {"a/.agent": 0, "b": 4}


def test_a_run_that_holds_the_store_is_not_skipped_in_silence(root):
    assert codes(runsync.backup(root, root / "one/store")) == {"log": 0, "one": 2, "two": 0}
    for _ in range(2):
        assert "stores" not in codes(runsync.backup(root, root / "stores/host"))


def test_a_run_that_lost_its_log_is_not_passed_over(root, store, tmp_path):
    runsync.backup(root, store)
    shutil.rmtree(store / "two/log")
    assert "two" not in codes(runsync.scrub(store))  # as yet, it may be a first push under way
    for pack in (store / "two/packs").iterdir():
        os.utime(pack, (1e9, 1e9))
    assert codes(runsync.scrub(store)) == {"log": 0, "one": 0, "two": 1}
    assert codes(runsync.restore(store, tmp_path / "back")) == {"log": 0, "one": 0, "two": 5}


def test_every_glob_is_heeded(root, store, tmp_path):
    said = cli.runsync("backup", root, store, "--glob", "o*", "--glob", "t*", "--glob", "x*")
    assert "matches x*" in said.stdout + said.stderr
    assert set(codes(runsync.ls(store))) == {"one", "two"}
    assert set(codes(runsync.backup(root, store, glob=["log", "l*"]))) == {"log"}
    cli.runsync("restore", store, tmp_path / "back", "--glob", "o*", "--glob", "log")
    assert sorted(os.listdir(tmp_path / "back")) == ["log", "one"]


def test_files_directly_in_root_are_named(root, store):
    for name in ("notes.txt", ".DS_Store"):
        (root / name).write_text("in no run")
    assert (
        "Not stored: 1 file directly in ROOT (notes.txt)"
        in cli.runsync("backup", root, store).stdout
    )
    assert cli.runsync("backup", root, store, "-q").stdout == ""


def test_only_a_push_changes_where_a_plain_push_goes(root, store, tmp_path, in_process):
    team = runsync.push(root / "one", tmp_path / "team").url
    notices = []
    runsync.backup(root, store)
    runsync.restore(store, root)
    runsync.pull(store / "one", root / "one", progress=lambda step: notices.append(step.notice))
    runsync.status(root / "one", store / "one")
    assert any(f"still goes to {team}" in notice for notice in filter(None, notices))
    assert runsync.push(root / "one").url == team
    assert runsync.push(root / "two").url == str(store / "two")


@pytest.mark.parametrize(
    ("below", "pattern"),
    [("", "*"), ("", "*/*/*"), ("host", "*"), ("host/one", "*"), ("host", "*/packs")],
)
def test_a_store_is_not_backed_up(root, store, tmp_path, in_process, below, pattern):
    runsync.backup(root, store / "host")
    with pytest.raises(runsync.UsageError, match="is a store"):
        runsync.backup(store / below, tmp_path / "second", glob=pattern)
    assert not (tmp_path / "second").exists()
    assert not list(store.rglob(".runsync"))


def test_a_store_among_the_runs_fails_by_itself(root, store, in_process):
    runsync.push(root / "one", root / "old/one")
    assert codes(runsync.backup(root, store)) == {"log": 0, "old": 2, "one": 0, "two": 0}
    assert not list((root / "old").rglob(".runsync"))


def test_a_glob_may_name_a_projects_own_state(tmp_path, store, in_process):
    for project in ("src", "src/app"):
        (tmp_path / project / ".crush").mkdir(parents=True)
        (tmp_path / project / ".crush/crush.lock").write_text("{}")
    result = runsync.backup(tmp_path / "src", store, glob="**/.crush")
    assert set(codes(result)) == {".crush", "app/.crush"}


def test_an_agent_known_only_by_its_tables_keeps_its_logins(tmp_path, store, in_process):
    app = tmp_path / "app"
    (app / "tools").mkdir(parents=True)
    execute(app / "state.db", "CREATE TABLE adk_internal_metadata (key, value)")
    for name in (".env", "tools/.env", "tools/search.py"):
        (app / name).write_text("KEY=1")
    with pytest.raises(runsync.UsageError, match="is one run of adk"):
        runsync.backup(app, store)
    for folder, logins in ((app / "tools", {".env"}), (app, {".env", "tools/.env"})):
        pushed = runsync.push(folder, store / folder.name, agent="generic")
        assert {left.path for left in pushed.left_out if left.reason == "login"} == logins


def test_a_database_directly_in_root_is_named_even_when_quiet(root, store):
    shutil.copy(root / "one/session.db", root / "state")
    (root / "notes.db").write_text("no database")
    done = cli.runsync("backup", root, store, "-q")
    assert (done.stdout, "state" in done.stderr, "notes.db" in done.stderr) == ("", True, False)


def test_runsyncs_own_folders_are_no_runs(root, store, tmp_path, in_process):
    runsync.push(root, tmp_path / "whole")
    runsync.manifest(root / "one")
    small_run(root / "one/.hidden")
    assert codes(runsync.backup(root, store, glob=[".*", ".*/*", "*/.*"])) == {"one/.hidden": 0}


def test_a_backups_excludes_apply_only_to_its_store(root, store, tmp_path, in_process):
    run = root / "one"
    for name in ("own", "big"):
        (run / name).write_text(name)

    def left_out(pushed):
        return {left.path for left in pushed.left_out}

    def backup(**options):
        return runsync.backup(root, store, glob="one", **options).runs[0].result

    team = runsync.push(run, tmp_path / "team", exclude="own").url
    assert left_out(backup(exclude=["own", "big"])) == {"own", "big"}
    assert runsync.verify(run).resumable
    assert (runsync.status(run).state, runsync.diff(run, team).changes) == ("up-to-date", [])
    runsync.pull(team, run)
    pushed = runsync.push(run)
    assert (pushed.outcome, left_out(pushed)) == ("unchanged", {"own"})
    again = backup()
    assert (again.outcome, left_out(again)) == ("unchanged", {"own", "big"})
    runsync.pull(team, tmp_path / "copy")
    runsync.push(tmp_path / "copy", exclude="big")
    runsync.pull(team, run)
    assert left_out(runsync.push(run)) == {"own", "big"}
    backup(exclude="own*", reset_excludes=True)
    backup(reset_excludes=True)
    assert left_out(backup()) == set()


def test_a_prefix_of_stored_runs_is_not_pushed_as_a_run(root, store, tmp_path, in_process):
    runsync.backup(root, store)
    for folder in (store, store / "one/log"):
        with pytest.raises(runsync.UsageError, match="is a store"):
            runsync.push(folder, tmp_path / "other")
        assert not (folder / ".runsync").exists()
