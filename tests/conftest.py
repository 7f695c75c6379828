import os
import random
import shutil
import signal
import tempfile
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, settings

import runsync
from runsync._process import isolation
from syncer.stores.retrying import RetryPolicy
from tests.support import runs, servers, tools
from tests.support.proxy import proxy_to

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

_USER_SETTINGS = ("AWS_", "XDG_", "CLAUDE_", "CODEX_", "PI_", "ARCHON_", "CRUSH_", "SSH_")
_USER_VARIABLES = (
    "RUNSYNC_CONFIG",
    "RUNSYNC_PASSWORD",
    "RUNSYNC_PASSWORD_FILE",
    "RUNSYNC_DEBUG",
    "DATABASE_URL",
    "NO_COLOR",
    "PYTHONDONTWRITEBYTECODE",
)


def pytest_configure():
    # Under nohup or `&`, the commands that tests signal would inherit SIG_IGN. A handler is reset.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_terminal_summary(terminalreporter):
    if not (shutil.which("minio") or (tools.TOOLS / "minio/bin/minio").exists()):
        terminalreporter.write_line("MinIO is not installed, so any S3 tests used moto's server.")


@pytest.fixture(autouse=True)
def scratch_home(tmp_path_factory, monkeypatch):
    """No test sees the user's keys, caches or agents."""
    home = tmp_path_factory.mktemp("home")
    for name in list(os.environ):
        if name.startswith(_USER_SETTINGS) or name in _USER_VARIABLES:
            monkeypatch.delenv(name)
    (home / "tmp").mkdir()
    # Should a test forget its endpoint, it meets a closed loopback port.
    settings = {"HOME": home, "TMPDIR": home / "tmp", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
    for name, value in {**servers.AWS_ENVIRONMENT, **settings}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(tempfile, "tempdir", None)
    random.seed(1)
    return home


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if tools.REQUIRED:
        tools.need(tools.find("minio"), "MinIO")
    start = servers.minio if tools.find("minio") else servers.moto
    with start(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    return s3_server.new_url()


@pytest.fixture
def proxy(s3_server, s3_url, monkeypatch):
    """Stands between runsync and the server of `s3_url`."""
    with proxy_to(s3_server) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture
def impatient(in_process, monkeypatch):
    """The same retries and deadlines, scaled down. The soak measures the real ones."""
    retry_policy = RetryPolicy(first_pause=0.005, call_seconds=2, slowest_bytes_per_second=10**7)
    monkeypatch.setattr(
        "syncer.stores.store.retry_policy", replace(retry_policy, silence_seconds=4)
    )


@pytest.fixture(params=["disk", "memory", "s3"])
def any_url(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3_url")
    return str(tmp_path / "store") if request.param == "disk" else f"memory://{os.urandom(6).hex()}"


@pytest.fixture
def in_process(monkeypatch):
    """Run the API in the test's own process, where the test can interfere with it."""
    monkeypatch.setattr(isolation, "_is_own_process", True)


@pytest.fixture
def run(tmp_path):
    return runs.small_run(tmp_path / "run")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def pushed(run, store):
    """`run`, with one snapshot in `store`."""
    assert runsync.push(run, store).resumable
    return run


@pytest.fixture
def strix(tmp_path):
    return runs.strix_run(tmp_path / "a")


@pytest.fixture
def agents_python():
    return tools.need(tools.agents_python(), "Strix on Python 3.12")
