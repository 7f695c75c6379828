"""config.toml's stores, RUNSYNC_PASSWORD_FILE and storage_options."""

import json
import pickle
import shutil
import sys

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import runsync
from runsync._api.arguments import open_remote
from runsync._process import isolation
from syncer.stores.store import Store
from tests.support import cli, servers
from tests.support.proxy import proxy_to
from tests.support.runs import small_run, tree
from tests.support.transcripts import NEWER, Home, become


@pytest.fixture
def configure(scratch_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = scratch_home / ".config/runsync/config.toml"
    file.parent.mkdir(parents=True)

    def write(text, encoding="utf-8"):
        file.write_text(text, encoding)
        return file

    return write


@pytest.fixture
def team(configure, store, tmp_path, in_process):
    """An encrypted store on disk. Returns a file with a line for each run of its command."""
    calls = tmp_path / "calls"
    calls.touch()
    command = f"echo >> {calls}; echo hunter2-words"
    configure(f'[stores.team]\nurl = "{store}"\npassword_command = "{command}"\nencrypt = true')
    return calls


def refusal(function, *arguments, **options):
    with pytest.raises(runsync.RunsyncError) as raised:
        function(*arguments, **options)
    return f"{raised.value.message} | {raised.value.remedy}"


def test_a_name_works_wherever_a_url_does(team, run, store, tmp_path):
    pushed = runsync.push(run, "team:scan1")
    assert (pushed.url, pushed.encrypted) == (f"{store}/scan1", True)
    assert runsync.pull("team:scan1").directory == str(tmp_path / "scan1")
    (tmp_path / "scan1/more").write_text("work")
    assert runsync.push("scan1").snapshot == 2
    status = runsync.status(run)
    assert (status.state, status.shorthand) == ("behind", "team:scan1")
    assert runsync.verify("team:scan1").resumable
    assert [change.path for change in runsync.diff("team:scan1").changes] == ["more"]
    assert runsync.cat("team:scan1", "more").content == b"work"
    with runsync.run("job", "team:job", every=None):
        small_run(tmp_path / "job")
    assert [(each.name, each.result.encrypted) for each in runsync.ls("team:").runs] == [
        ("job", True),
        ("scan1", True),
    ]
    assert "runsync log team:scan1" in refusal(runsync.pull, "team:scan1", "x", at=9)
    assert "Check the order" in refusal(runsync.pull, run, "team:scan1")
    assert b"hunter2" not in b"".join(f.read_bytes() for f in run.glob(".runsync/**/*.json"))


def test_sessions_move_through_a_named_store(team, store, scratch_home, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(scratch_home / ".config"))
    Home.make("claude-code", become(monkeypatch, tmp_path / "ann"), "src/app")
    runsync.backup("team:homes", agents=True)
    (tmp_path / "bob/src/app").mkdir(parents=True)
    become(monkeypatch, tmp_path / "bob")
    assert NEWER in [each.id for each in runsync.sessions("team:homes").sessions]
    for place in ("team:one", "team:one.runsync"):
        assert runsync.export(NEWER, place, source="team:homes").encrypted
        assert runsync.import_(place, dry_run=True).session == NEWER
    assert (store / "one.runsync").is_file()


def test_work_that_is_stored_aside_is_fetched_by_the_stores_name(team, run, tmp_path):
    job = runsync.run(run, "team:a", every=None)
    job.begin()
    job.checkpoint()
    runsync.push(small_run(tmp_path / "other"), "team:a", force=True)
    (run / "more").write_text("work")
    assert "runsync pull team:a DIR" in job.finish(succeeded=True).model_dump_json()
    assert "runsync pull team:a DIR" in cli.runsync("log", "team:a").stdout


def test_the_command_runs_once_and_only_when_needed(team, tmp_path):
    for name in "abc":
        small_run(tmp_path / "root" / name)
    assert all(each.result.encrypted for each in runsync.backup("root", "team:").runs)
    runsync.rm("team:a")
    assert team.read_text() == "\n"


def test_a_failed_command_is_named_but_not_shown(configure, run, store):
    configure(f'[stores.t]\nurl = "{store}"\nencrypt = true\npassword_command = "false hunter2"')
    output = cli.runsync("push", run, "t:a", code=2).output
    assert "password_command of the store t failed with exit 1" in output
    assert "hunter2" not in output


def test_a_job_in_a_program_runs_the_password_command_once(team, run, monkeypatch):
    monkeypatch.setattr(isolation, "_is_own_process", False)
    with runsync.run(run, "team:job", every=None, keep_last=1) as job:
        assert job.checkpoint().saved
    assert len(team.read_text().splitlines()) == 1


def test_flags_beat_the_environment_which_beats_the_file(team, run, tmp_path, monkeypatch):
    runsync.push(run, "team:a")
    (right := tmp_path / "right").write_bytes(b"\xef\xbb\xbfhunter2-words\r\n")
    monkeypatch.setenv("RUNSYNC_PASSWORD", "wrong")
    assert "Check RUNSYNC_PASSWORD." in refusal(runsync.log, "team:a")
    monkeypatch.setenv("RUNSYNC_PASSWORD_FILE", str(right))
    assert runsync.log("team:a").encrypted
    monkeypatch.setenv("RUNSYNC_PASSWORD_FILE", "missing")
    assert "Check RUNSYNC_PASSWORD_FILE." in refusal(runsync.log, "team:a")
    assert runsync.log("team:a", store=runsync.StoreOptions(password_file=str(right))).encrypted


def test_the_order_for_the_endpoint_and_the_profile(configure, monkeypatch):
    configure('[stores.t]\nurl = "s3://b"\nendpoint = "http://127.0.0.1:1"\nprofile = "file"')
    monkeypatch.setenv("AWS_PROFILE", "environment")
    assert open_remote("t:a", None).store.s3[:2] == (None, None)
    flags = runsync.StoreOptions(profile="flag", endpoint_url="http://127.0.0.1:2")
    assert open_remote("t:a", flags).store.s3[:2] == ("flag", "http://127.0.0.1:2")
    for name in ("AWS_PROFILE", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    assert open_remote("t:a", None).store.s3[:2] == ("file", "http://127.0.0.1:1")


def test_two_stores_keep_their_own_settings(configure, s3_server, run, scratch_home, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "of-no-use-here")
    (scratch_home / ".aws").mkdir()
    (scratch_home / ".aws/credentials").write_text(
        f"[one]\naws_access_key_id={servers.ACCESS_KEY}\naws_secret_access_key={servers.SECRET_KEY}"
    )
    with proxy_to(s3_server) as proxy:
        file = configure(f"""
            [stores.one]
            url = "{s3_server.new_url()}"
            endpoint_url = "{s3_server.endpoint}"
            profile = "one"
            encrypt = true
            password_file = "password"
            [stores.two]
            url = "{s3_server.new_url()}"
            encrypt = true
            password_command = ["echo", "second"]
            [stores.two.storage_options]
            key = "{servers.ACCESS_KEY}"
            secret = "{servers.SECRET_KEY}"
            client_kwargs = {{ endpoint_url = "{proxy.endpoint}" }}
        """)
        (file.parent / "password").write_text("first")
        assert runsync.push(run, "one:a").encrypted
        assert not proxy.requests
        assert runsync.push(run, "two:a").encrypted
        assert proxy.requests
        assert cli.runsync_json("diff", "one:a", "two:a")["changes"] == []
    assert servers.SECRET_KEY not in (run / ".runsync/local/settings.json").read_text()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[stores.team]\nurl = "/x"\nprofil = "p"', "stores.team.profil is not a known key (did"),
        ('[store.team]\nurl = "/x"', "store is not a known key (did you mean stores?)"),
        ('[team]\nurl = "/x"', "(did you mean [stores.team]?)"),
        ('[stores.taem]\nurl = "/x"', "Did you mean taem:a?"),
        ('[stores.other]\nurl = "/x"', "sftp://team/~/a' instead. For a named store, add"),
        ("[stores.team]", "stores.team.url is missing"),
        ('[stores]\nteam = "s3://b"', "stores.team must be a table"),
        ('[stores.team]\nurl = "runs"', "stores.team.url must be a URL"),
        ('[stores.team]\nurl = "s3://me:hunter2@b"', "with a login in it"),
        ('[stores.team]\nurl = "/x"\nencrypt = "yes"', "encrypt must be true or false"),
        ('[stores.team]\nurl = "/x"\nprofile = "p"', "S3 options do not apply"),
        ('[stores.team]\nurl = "/x"\npassword = "hunter2"', "(did you mean password_file?)"),
        ('[stores.team]\nurl = "/x"\npassword_file = "f"\npassword_command = "c"', "has both"),
        ('[stores.team]\nurl = "s3://b"\nstorage_options.secrt = "hunter2"', "mean secret?"),
        ('[stores.team]\nurl = "s3://b"\nstorage_options.client_kwargs.x = 1', "Check client_kw"),
        ('[stores.team]\nurl = "/x"\nstorage_options.key = "hunter2"', "do not apply to /x"),
        ("[stores.team]\nsecret = hunter2", "not valid TOML: Invalid value (at line 2"),
    ],
)
def test_a_mistake_is_named(configure, text, expected):
    configure(text)
    message = refusal(runsync.ls, "team:a")
    assert expected in message
    assert "hunter2" not in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(configure, pushed, store, encoding):
    configure(f'[stores.t]\r\nurl = "{store}/"\r\n[stores.bad]\r\nulr = 1\r\n', encoding)
    assert len(runsync.log("t:").snapshots) == 1


def test_local_names_with_a_colon(configure, run, tmp_path, in_process):
    configure("broken [")
    runsync.push(run, "./team:a")
    assert runsync.push(run).resumable
    assert runsync.push(run, "team:a").url == str(tmp_path / "team:a")
    configure('[stores.team]\nurl = "/x"')
    assert "is both a path" in refusal(runsync.push, run, "team:a")
    assert "dotted part" in refusal(runsync.push, run, "team:../a")


def test_a_password_without_encrypt_starts_no_plain_run(configure, run, store, in_process):
    table = f'[stores.t]\nurl = "{store}"\npassword_command = "echo words"\n'
    configure(table)
    assert "set encrypt = true or false" in refusal(runsync.push, run, "t:a")
    configure(f"{table}encrypt = false")
    assert not runsync.push(run, "t:a").encrypted


def test_a_password_from_elsewhere_does_not_make_such_a_store_plain(
    configure, run, store, tmp_path, monkeypatch, in_process
):
    file = configure(f'[stores.t]\nurl = "{store}"\npassword_command = "echo words"')
    monkeypatch.setenv("RUNSYNC_PASSWORD", "other words")
    assert "set encrypt = true or false" in refusal(runsync.push, run, "t:a")
    runsync.push(run, tmp_path / "plain")
    assert runsync.copy(tmp_path / "plain", "t:a").runs[0].result.encrypted
    here = open_remote("t:b", None).store
    file.unlink()  # as on a Dask worker without the file
    assert Store(here.address, here.options.for_workers()).options.must_encrypt


def test_the_file_is_never_taken_from_a_run(team, run, store, scratch_home, monkeypatch):
    shutil.move(scratch_home / ".config/runsync", run / "runsync")
    monkeypatch.setenv("RUNSYNC_CONFIG", str(run / "runsync/config.toml"))
    assert "lies inside the run" in refusal(runsync.push, run, "team:a")
    assert "lies inside the run" in refusal(runsync.backup, ".", "team:", glob="run")
    runsync.push(run, store / "a")
    runsync.pull(store / "a", scratch_home / ".config")
    monkeypatch.delenv("RUNSYNC_CONFIG")
    assert "lies inside the run" in refusal(runsync.ls, "team:")
    shutil.rmtree(scratch_home / ".config")
    monkeypatch.chdir(run)
    monkeypatch.setenv("XDG_CONFIG_HOME", ".")
    assert "would be a local path" in refusal(runsync.ls, "team:")
    monkeypatch.setenv("RUNSYNC_CONFIG", "runsync/config.toml")
    assert "relative path" in refusal(runsync.ls, "team:")
    assert not team.read_text()


def test_a_copied_state_folder_runs_no_command(team, run, tmp_path):
    runsync.push(run, "team:a")
    run.rename(tmp_path / "original")
    shutil.copytree(tmp_path / "original", run)
    team.write_text("")
    runsync.manifest(run)
    assert "has no default URL" in refusal(runsync.push, run)
    assert not team.read_text()


def test_a_dask_worker_is_sent_no_secret_and_uses_its_own_file(configure, monkeypatch):
    table = '[stores.t]\nurl = "s3://b"\nendpoint = "http://127.0.0.1:1"\n'
    configure(f'{table}password_command = "echo hunter2"\nstorage_options.secret = "hunter2"')
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    here = open_remote("t:a", None).store
    sent = pickle.dumps(here.options.for_workers())
    assert b"hunter2" not in sent
    file = configure(f'{table}storage_options.secret = "its own"')
    there = Store(here.address, pickle.loads(sent))
    assert there.options.for_filesystem.as_dict() == {"secret": "its own"}
    file.unlink()
    assert Store(here.address, pickle.loads(sent)).s3.endpoint_url == "http://127.0.0.1:1"


def test_storage_options_reach_the_filesystem_and_are_not_shown(run, tmp_path):
    class Locked(MemoryFileSystem):
        def __init__(self, token=None, **options):
            if token != "the right one":
                raise ValueError(f"{token} is no token")
            super().__init__(**options)

    fsspec.register_implementation("locked", Locked, clobber=True)
    right, wrong = (
        runsync.StoreOptions(storage_options={"token": token})
        for token in ("the right one", "hunter2")
    )
    url = f"locked://{tmp_path.name}/a"
    assert "*** is no token" in refusal(runsync.push, run, url, store=wrong)
    assert "hunter2" not in repr(wrong)
    assert runsync.push(run, url, store=right).resumable
    runsync.pull(url, tmp_path / "copy", store=right)
    assert tree(tmp_path / "copy") == tree(run)


def test_the_agent_gets_no_password_file(run, store, tmp_path):
    (password := tmp_path / "password").write_text("a few words")
    agent = [sys.executable, "-c", "import json, os; print(json.dumps(list(os.environ)))"]
    environment = {"RUNSYNC_PASSWORD_FILE": str(password)}
    done = cli.runsync("run", run, store, "--encrypt", "--", *agent, env=environment)
    assert "RUNSYNC_PASSWORD_FILE" not in json.loads(done.stdout)
