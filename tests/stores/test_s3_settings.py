"""AWS settings, refusals and unusual buckets."""

import os
import random
import subprocess
import sys

import fsspec
import pytest
from botocore import loaders

import runsync
from tests.support import cli, tools
from tests.support.proxy import Page
from tests.support.runs import add_history, tree
from tests.support.servers import ACCESS_KEY, BUCKET, SECRET_KEY

pytestmark = pytest.mark.usefixtures("impatient")

KEYS = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
TOKEN = "dummy-session-token"
SENT = ".runsync/**/sent-*"


@pytest.fixture
def aws(scratch_home, monkeypatch):
    """An empty ~/.aws, and no keys or region in the environment."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    (scratch_home / ".aws").mkdir()
    return scratch_home / ".aws"


@pytest.fixture
def minio(s3_server):
    return tools.need(s3_server.name == "MinIO" and s3_server, "MinIO, which checks requests")


def refusal(call, *arguments, kind=runsync.UnavailableError, **options):
    with pytest.raises(kind) as raised:
        call(*arguments, **options)
    said = f"{raised.value.message}\n{raised.value.remedy}"
    assert SECRET_KEY not in said
    assert TOKEN not in said
    return said


def signed_with(proxy):
    return proxy.requests[-1][2]["Authorization"]


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        ((403, "AccessDenied"), "s3:ListBucket"),
        ((404, "NoSuchBucket"), "creates no buckets"),
        ((404, "NoSuchKey"), "endpoint"),
        ((301, "PermanentRedirect"), "AWS_REGION"),
        ((400, "AuthorizationHeaderMalformed"), "AWS_REGION"),
        ((400, "IllegalLocationConstraintException"), "AWS_REGION"),
    ],
)
def test_a_failed_listing_is_never_an_absent_run(proxy, s3_url, run, tmp_path, reply, advice):
    proxy.fail(reply)
    assert advice in refusal(runsync.push, run, s3_url)
    assert advice in refusal(runsync.pull, s3_url, tmp_path / "back")
    for command in (runsync.log, runsync.verify, runsync.ls, runsync.scrub, runsync.rm):
        assert advice in refusal(command, s3_url)


def test_a_missing_bucket_is_named_and_not_created(s3_server, s3_url, run):
    assert "NoSuchBucket" in refusal(runsync.push, run, "s3://absent/run")
    assert "absent" not in [found["Name"] for found in s3_server.client().list_buckets()["Buckets"]]


def test_a_denied_key_gives_exit_4_and_shows_no_secret(minio, s3_url, run):
    endpoint = minio.endpoint.replace("//", "//me:hunter2@")
    keys = {"AWS_SECRET_ACCESS_KEY": "wrong-secret", "AWS_SESSION_TOKEN": TOKEN}
    done = cli.runsync("push", run, s3_url, "-v", env=keys, code=4)
    assert "credentials" in done.stderr
    shown = done.output + refusal(
        runsync.push,
        run,
        s3_url,
        store=runsync.StoreOptions(endpoint_url=endpoint),
        kind=runsync.RunsyncError,
    )
    kept = b"".join(path.read_bytes() for path in run.glob(".runsync/**/*") if path.is_file())
    for secret in ("wrong-secret", TOKEN, "hunter2"):
        assert secret not in shown
        assert secret.encode() not in kept


def test_a_server_that_echoes_the_token_does_not_get_it_printed(proxy, s3_url, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", TOKEN)
    proxy.fail((400, f"Bad header {TOKEN}"))
    assert "Bad header" in refusal(runsync.log, s3_url)


def test_expiry_midway_is_one_message_and_what_was_sent_is_reused(proxy, s3_url, run):
    (run / "large").write_bytes(random.randbytes(4 * 2**20))
    first = []

    def expire_after_the_first_pack(method, path):
        if method == "PUT" and "/packs/" in path:
            first.append(path)
            if path != first[0]:
                cli.wait_until(lambda: any(path.stat().st_size for path in run.glob(SENT)))
                return 400, "ExpiredToken"
        return None

    proxy.fault = expire_after_the_first_pack
    done = cli.runsync("push", run, s3_url, code=4)
    assert (done.output.count("Renew"), len(done.output.splitlines())) == (1, 2)
    proxy.fail(None)
    assert runsync.push(run, s3_url).bytes_sent < 3.2 * 2**20
    assert runsync.verify(s3_url).resumable


def test_a_renewed_credentials_file_reaches_a_warm_client(aws, proxy, s3_url, run):
    (aws / "credentials").write_text(f"[default]\n{KEYS}".replace(ACCESS_KEY, "OLD"))
    proxy.fail((400, "ExpiredToken"))
    assert "Renew" in refusal(runsync.push, run, s3_url)
    proxy.fail(None)
    (aws / "credentials").write_text(f"[default]\n{KEYS}")
    assert runsync.push(run, s3_url).resumable
    assert ACCESS_KEY in signed_with(proxy)


def test_a_named_profile_gives_keys_region_and_endpoint(aws, proxy, s3_url, run, monkeypatch):
    (aws / "credentials").write_text(f"[work]\n{KEYS}")
    # The default profile keeps a mistake on loopback.
    (aws / "config").write_text(
        "[default]\nendpoint_url = http://127.0.0.1:9\n"
        f"[profile work]\nregion = eu-west-3\nendpoint_url = {proxy.endpoint}\n"
    )
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert runsync.push(run, s3_url, store=runsync.StoreOptions(profile="work")).resumable
    add_history(run)
    assert runsync.push(run).snapshot == 2, "the directory remembers the profile"
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert runsync.verify(s3_url).resumable
    assert "/eu-west-3/s3/" in signed_with(proxy)


def test_the_order_of_regions_and_endpoints_is_the_aws_clis(proxy, s3_url, run, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "ap-south-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.endpoint)
    assert runsync.push(run, s3_url).resumable
    assert "/ap-south-1/s3/" in signed_with(proxy)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9")
    assert runsync.log(s3_url, store=runsync.StoreOptions(endpoint_url=proxy.endpoint)).snapshots
    assert "127.0.0.1:9: could not connect" in refusal(runsync.log, s3_url)


SSO_ROLE = "sso_account_id = 1\nsso_role_name = r\n"
SSO_PORTAL = "sso_start_url = http://127.0.0.1:9/start\nsso_region = us-east-1\n"


@pytest.mark.parametrize(
    ("profile", "code", "advice"),
    [
        (f"{SSO_ROLE}{SSO_PORTAL}", 4, "aws sso login --profile work"),
        (f"{SSO_ROLE}sso_session = s\n[sso-session s]\n{SSO_PORTAL}", 4, "aws sso login"),
        ("credential_process = false", 4, "credential_process"),
        ("credential_process = /absent/program", 4, "profile work gave no credentials"),
        ("credential_process = echo Welcome", 4, "profile work gave no credentials"),
        ("credential_process = echo []", 4, "profile work gave no credentials"),
        ("region = us-east-1", 4, "no AWS credentials"),
        (f"aws_access_key_id = {ACCESS_KEY}", 2, "aws_secret_access_key"),
        (f"{KEYS}[broken", 2, "config"),
        (None, 2, "could not be found"),
    ],
    ids=[
        "sso",
        "sso session",
        "process",
        "absent process",
        "not JSON",
        "wrong JSON",
        "no keys",
        "half a key",
        "malformed",
        "absent",
    ],
)
def test_a_profile_without_credentials_sends_nothing(aws, proxy, s3_url, profile, code, advice):
    (aws / "config").write_text(f"[profile work]\n{profile}\n" if profile else "")
    kind = runsync.UnavailableError if code == 4 else runsync.UsageError
    options = runsync.StoreOptions(profile="work")
    said = refusal(runsync.log, s3_url, store=options, kind=kind)
    assert advice in said
    assert "tried" not in said
    assert proxy.requests == []


@pytest.mark.parametrize(
    ("awscrt", "kind", "advice"),
    [
        (None, runsync.UsageError, "pip install 'botocore[crt]'"),
        (object(), runsync.UnavailableError, "aws login --profile work"),
    ],
    ids=["without awscrt", "signed out"],
)
def test_an_aws_login_profile_says_what_it_lacks(aws, s3_url, monkeypatch, awscrt, kind, advice):
    monkeypatch.setattr("aiobotocore.credentials.EC", awscrt)
    (aws / "config").write_text("[profile work]\nlogin_session = arn:aws:iam::1:user/me\n")
    options = runsync.StoreOptions(profile="work")
    assert advice in refusal(runsync.log, s3_url, store=options, kind=kind)


ROLE = (
    f"[profile me]\n{KEYS}[profile work]\nsource_profile = me\nrole_arn = arn:aws:iam::1:role/r\n"
)


def test_mfa_without_a_terminal_fails_at_once_and_leaves_stdin_alone(aws, proxy, s3_url):
    (aws / "config").write_text(f"{ROLE}mfa_serial = arn:aws:iam::1:mfa/me\n")
    done = subprocess.run(
        [sys.executable, "-m", "runsync", "log", s3_url, "--profile", "work"],
        input="123456\n",
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    assert done.returncode == 4
    assert "profile work gave no credentials: it needs an MFA code" in done.stderr
    assert proxy.requests == []


def test_a_role_that_is_refused_is_not_blamed_on_the_bucket(aws, proxy, s3_url):
    (aws / "config").write_text(f"{ROLE}region = us-east-1\n")
    denied = b"<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>"
    proxy.fail(Page(403, denied))
    said = refusal(runsync.log, s3_url, store=runsync.StoreOptions(profile="work"))
    assert "profile work gave no credentials" in said
    assert "AssumeRole" in said
    assert len(proxy.requests) == 1


def test_a_profile_wins_over_fsspecs_own_keys(aws, proxy, s3_url, monkeypatch):
    (aws / "credentials").write_text(f"[work]\n{KEYS}")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "FSSPEC", "secret": "s", "token": TOKEN})
    proxy.fail((403, "AccessDenied"))
    refusal(runsync.log, s3_url)
    assert "=FSSPEC/" in signed_with(proxy)
    refusal(runsync.log, s3_url, store=runsync.StoreOptions(profile="work"))
    assert f"={ACCESS_KEY}/" in signed_with(proxy)
    assert TOKEN not in proxy.requests[-1][2].values()


def test_a_bucket_with_object_lock_takes_pushes_and_pulls(minio, s3_url, run, tmp_path):
    client, bucket = minio.client(), f"locked-{os.urandom(4).hex()}"
    client.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}
    client.put_object_lock_configuration(
        Bucket=bucket, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    for _ in range(2):
        add_history(run)
        assert runsync.push(run, f"s3://{bucket}/run").resumable
    runsync.pull(f"s3://{bucket}/run", tmp_path / "back")
    assert tree(tmp_path / "back") == tree(run)
    assert all(v["IsLatest"] for v in client.list_object_versions(Bucket=bucket)["Versions"])


def test_a_bucket_that_demands_a_checksum_gets_one(proxy, s3_url, run):
    proxy.fail((400, "MissingContentMD5"), times=1, method="PUT", path="/packs/")
    assert runsync.push(run, s3_url).resumable
    sent = [h for method, path, h, _ in proxy.requests if method == "PUT" and "/packs/" in path]
    assert ["Content-MD5" in headers for headers in sent] == [False, True]


def test_a_store_that_rejects_create_only_writes_takes_pushes(proxy, s3_url, run):
    proxy.fail((501, "NotImplemented"), method="PUT", path="/probe")
    assert runsync.push(run, s3_url).resumable
    sent = [h for method, path, h, _ in proxy.requests if method == "PUT" and "/log/" in path]
    assert ["If-None-Match" in headers for headers in sent] == [False]


def test_archived_packs_are_to_be_thawed_not_damaged(proxy, s3_url, run, tmp_path):
    runsync.push(run, s3_url)
    proxy.fail((403, "InvalidObjectState"), method="GET", path="/packs/")
    for call in ((runsync.pull, tmp_path / "back"), (runsync.verify,), (runsync.scrub,)):
        said = refusal(call[0], s3_url, *call[1:])
        asked = next(path for _, path, _, fault in reversed(proxy.requests) if fault)
        assert "is archived" in said
        assert f"--bucket {BUCKET} --key {asked.removeprefix(f'/{BUCKET}/')} " in said
        assert f"{s3_url}/packs/ " in said
    proxy.fail(None)
    assert runsync.verify(s3_url).resumable


@pytest.fixture
def own_loader(s3_url, monkeypatch):
    """Other tests share one loader, which has its answers cached."""
    monkeypatch.setattr("botocore.session.create_loader", loaders.create_loader)


def test_botocore_does_not_scan_for_services(s3_url, own_loader, monkeypatch):
    def scan(*_):
        raise AssertionError("botocore scanned its service folders, which slows start-up")

    monkeypatch.setattr(loaders.Loader, "list_available_services", scan)
    refusal(runsync.log, s3_url, kind=runsync.NotFoundError)


def test_botocore_asks_our_list_of_services(s3_url, own_loader, monkeypatch):
    monkeypatch.setattr("syncer.stores.s3.client._SERVICES", ["sts"])
    assert "Unknown service: 's3'" in refusal(runsync.log, s3_url)
