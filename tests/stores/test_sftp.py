"""sftp:// against a server on loopback."""

import asyncio
import itertools
import os
import random
import shutil
import stat
import subprocess
import sys

import pytest

import runsync
from syncer.stores.retrying import RetryPolicy
from tests.scenarios.test_conflicts import assert_exactly_one_wins
from tests.stores.test_store_contract import (
    CreateOnlyContract,
    assert_racers_lose_nothing,
    open_store,
)
from tests.support import cli, servers, tools
from tests.support.runs import add_history, tree
from tests.support.sftp import asyncssh, new_key, sftp_server

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def ssh(scratch_home):
    return scratch_home / ".ssh"


@pytest.fixture
def server(tmp_path, ssh):
    with sftp_server(tmp_path / "server") as server:
        server.admit(ssh)
        yield server


def at(wanted, action, times=None):
    calls = itertools.count()
    return lambda met: action() if met == wanted and not (times and next(calls) >= times) else None


def leave_hanging_up_to_the_client(monkeypatch):
    """A hang-up can overtake the server's reason, and a lost connection is rightly retried."""
    monkeypatch.setattr(asyncssh.SSHServerConnection, "_force_close", lambda *_: None)


def refusal(error):
    def refuse():
        raise error

    return refuse


class TestContract(CreateOnlyContract):
    @pytest.fixture
    def store(self, server):
        return open_store(server.url("odd name #1?%2F"))


def test_a_run_comes_back_and_the_store_is_private(server, run, tmp_path):
    add_history(run, 3, size=400_000)
    assert cli.runsync("push", run, server.url()).stderr == ""
    assert runsync.pull(server.url("~/runs/one"), tmp_path / "back").resumable
    assert tree(tmp_path / "back") == tree(run)
    made = list(server.root.rglob("*"))
    assert {stat.filemode(path.stat().st_mode) for path in made} == {"drwx------", "-rw-------"}
    assert runsync.verify(server.root / "runs/one").resumable
    runsync.rm(server.url())
    assert os.listdir(server.root / "runs") == []
    with pytest.raises(runsync.NotFoundError):
        runsync.log(server.url())


def test_a_ranged_read_fetches_only_its_range(server):
    store, data = open_store(server.url("~/new/folder")), random.randbytes(300_000)
    store.write("packs/a", data, bulk=True)
    assert store.read("packs/a", 100_001, 70_000) == data[100_001:170_001]
    assert server.bytes_read == 70_000


def test_of_racing_pushes_exactly_one_wins(server, tmp_path):
    assert_exactly_one_wins(server.url(), tmp_path)


def test_without_hard_links_racers_lose_nothing(server, tmp_path, monkeypatch):
    server.hook = at("link", refusal(asyncssh.SFTPOpUnsupported("no")))
    assert_racers_lose_nothing(server.url(), tmp_path, monkeypatch)


def test_a_store_copied_to_a_server_without_hard_links_takes_pushes(server, pushed, store):
    shutil.copytree(store, server.root / "copy")
    server.hook = at("link", refusal(asyncssh.SFTPPermissionDenied("no")))
    runsync.pull(server.url("copy"), store.parent / "other")
    add_history(store.parent / "other")
    assert runsync.push(store.parent / "other").snapshot == 2


@pytest.mark.parametrize(
    ("case", "said", "advised"),
    [
        ("no file", "not in known_hosts", "ssh -p"),
        ("checks turned off", "not in known_hosts", "ssh -p"),
        ("changed", "has changed", "ssh-keygen -R '[127.0.0.1]:"),
        ("changed type", "has changed", "ssh-keygen -R"),
        ("revoked", "revoked", "ssh-keygen -R"),
    ],
)
def test_an_untrusted_host_key_is_refused_at_once(server, ssh, case, said, advised, monkeypatch):
    leave_hanging_up_to_the_client(monkeypatch)
    line = server.known_hosts_line
    content = {
        "changed": line(new_key()),
        "changed type": line(new_key("ecdsa-sha2-nistp256")),
        "revoked": f"{line()}@revoked {line()}",
    }.get(case)
    (ssh / "known_hosts").unlink()
    if content:
        (ssh / "known_hosts").write_text(content)
    if case == "checks turned off":
        (ssh / "config").write_text("UserKnownHostsFile none\nStrictHostKeyChecking no\n")
    before = tree(ssh)
    with pytest.raises(runsync.UnavailableError, match=said) as refused:
        runsync.log(server.url())
    assert advised in refused.value.remedy
    assert (len(server.connections), server.logins, tree(ssh)) == (1, 0, before)


def test_a_key_that_the_server_rejects_is_not_tried_again(server, ssh):
    new_key().write_private_key(ssh / "id_ed25519")
    with pytest.raises(runsync.UnavailableError, match="none of your SSH keys"):
        runsync.log(server.url())
    assert len(server.connections) == 1


def test_an_alias_in_ssh_config_is_followed(server, ssh, run):
    (ssh / "id_ed25519").rename(ssh / "backup key")
    (ssh / "known_hosts").unlink()
    (ssh / "hosts").write_text(f"malformed\n{server.known_hosts_line()}")
    (ssh / "config").write_text(
        f"Host localhost\n HostName 127.0.0.1\n Port {server.port}\n User me\n"
        ' IdentityFile ~/.ssh/absent\n IdentityFile "~/.ssh/backup key"\n'
        " UserKnownHostsFile ~/.ssh/absent ~/.ssh/hosts\n"
    )
    assert runsync.push(run, "sftp://localhost/run").resumable


@pytest.mark.parametrize(
    ("setting", "name"), [("%h-%p", "127.0.0.1-{port}"), ("%k.%r%%k", "localhost.me%k")]
)
def test_tokens_in_the_name_of_known_hosts_are_expanded(server, ssh, setting, name):
    (ssh / "known_hosts").rename(ssh / name.format(port=server.port))
    (ssh / "config").write_text(f"HostName 127.0.0.1\nUserKnownHostsFile %d/.ssh/{setting}\n")
    assert open_store(f"sftp://me@localhost:{server.port}/run").children() == []


def test_a_jump_host_gets_the_same_settings_and_checks(server, ssh, monkeypatch):
    leave_hanging_up_to_the_client(monkeypatch)
    (ssh / "known_hosts").rename(ssh / "127.0.0.1")
    hop = f"me@127.0.0.1:{server.port}"
    both = f"Host localhost\n ProxyJump {hop},{hop}\n HostName 127.0.0.1\n"
    both += " UserKnownHostsFile ~/.ssh/%h\nHost *\n IdentityFile ~/.ssh/absent\n"
    store = open_store(f"sftp://me@localhost:{server.port}/run")
    (ssh / "config").write_text(f"{both} UserKnownHostsFile none\n")
    with pytest.raises(runsync.UnavailableError, match=f"{hop} is not in known_hosts"):
        store.children()
    assert server.logins == 0
    (ssh / "config").write_text(f"ProxyJump {hop}\n")
    with pytest.raises(runsync.UsageError, match="its own jump host"):
        store.children()
    (ssh / "config").write_text(f"{both} UserKnownHostsFile ~/.ssh/%h\n")
    assert store.children() == []
    assert server.tunnels == 2


@pytest.fixture
def ssh_add(server, ssh, monkeypatch):
    """Starts an agent, and gives a function that adds a key to it."""
    tools.need(shutil.which("ssh-agent"), "OpenSSH's client")
    monkeypatch.chdir(ssh)  # a socket's path must be short
    monkeypatch.setenv("SSH_AUTH_SOCK", "agent")
    with servers.running(["ssh-agent", "-D", "-a", "agent"], ssh):
        cli.wait_until((ssh / "agent").exists)
        yield lambda key: subprocess.run(
            ["ssh-add", "-q", "-"], input=key.export_private_key(), check=True
        )


def test_a_key_with_a_passphrase_works_through_the_agent(server, ssh, run, ssh_add):
    key = ssh / "id_ed25519"
    key.chmod(0o600)
    ssh_add(server.user_key)
    subprocess.run(["ssh-keygen", "-qp", "-a1", "-P", "", "-N", "words", "-f", key], check=True)
    assert runsync.push(run, server.url()).resumable


@pytest.mark.parametrize("setting", ["work.pub", "work", "work.pub\nIdentitiesOnly yes", "old.pub"])
def test_a_public_identity_file_picks_a_key_in_the_agent(server, ssh, ssh_add, setting):
    (ssh / "id_ed25519").unlink()
    for name, key in (("old.pub", new_key()), ("work.pub", server.user_key)):
        key.write_public_key(ssh / name)
        ssh_add(key)
    (ssh / "config").write_text(f"IdentityFile ~/.ssh/{setting}\n")
    assert open_store(server.url()).children() == []
    assert (server.offered[0] == server.user_key.public_data) == (setting != "old.pub")


@pytest.mark.parametrize("operation", ["write", "linked", "read"])
def test_a_dropped_connection_is_ridden_out(server, run, impatient, operation):
    runsync.push(run, server.url())
    add_history(run)
    server.hook = at(operation, server.hang_up, times=2)
    assert runsync.push(run).snapshot == 2
    assert len(server.connections) > 1
    assert runsync.verify(server.url()).resumable


def test_a_silent_server_is_given_up_but_a_slow_one_is_not(server, monkeypatch):
    monkeypatch.setattr("syncer.stores.store.retry_policy", RetryPolicy(attempts=1, call_seconds=1))
    store = open_store(server.url())
    server.hook = at("write", lambda: asyncio.sleep(0.1))
    store.write("packs/a", bytes(2**20), bulk=True)
    server.hook = at("read", asyncio.Event().wait)
    with pytest.raises(runsync.UnavailableError, match="no answer in time"):
        store.read("packs/a", 0, 10)


def test_a_full_server_gives_exit_4_and_no_mark(server, run):
    server.hook = at("write", refusal(asyncssh.SFTPFailure("No space left on device")))
    with pytest.raises(runsync.UnavailableError, match="No space"):
        runsync.push(run, server.url())
    assert not list(server.root.rglob("*.json"))


def test_a_closed_port_is_not_an_absent_run(impatient):
    with pytest.raises(runsync.UnavailableError, match="could not connect"):
        runsync.log(f"sftp://me@127.0.0.1:{servers.free_port()}/run")


def test_without_the_extra_the_error_says_how_to_get_it(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncssh", None)
    with pytest.raises(runsync.UsageError) as refused:
        runsync.log(server.url())
    assert "asyncssh>=" in refused.value.remedy
