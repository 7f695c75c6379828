"""What S3 providers document, imitated by a stand-in in front of the suite's server."""

import base64
import hashlib
import os
import re
import zlib
from dataclasses import replace
from urllib.parse import parse_qsl, urlsplit

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.retries.standard import ThrottledRetryableChecker

import runsync
from syncer.repository.remote import Remote
from tests.stores.test_s3_servers import prune, two_snapshots_that_share_nothing
from tests.stores.test_s3_settings import refusal
from tests.stores.test_store_contract import open_store
from tests.support import cli
from tests.support.proxy import Page, Request, proxy_to, s3_error
from tests.support.runs import add_history, tree
from tests.support.servers import ACCESS_KEY, SECRET_KEY

pytestmark = pytest.mark.usefixtures("impatient")

SESSION = (
    b"<CreateSessionResult><Credentials><SessionToken>t</SessionToken><SecretAccessKey>s"
    b"</SecretAccessKey><AccessKeyId>k</AccessKeyId><Expiration>2999-01-01T00:00:00Z</Expiration>"
    b"</Credentials></CreateSessionResult>"
)


def signed_again(request, **changes):
    request = replace(request, **changes)
    kept = {n: v for n, v in request.headers.items() if n in ("host", "range", "if-none-match")}
    kept["content-md5"] = base64.b64encode(hashlib.md5(request.body).digest()).decode()
    signed = AWSRequest(request.method, f"http://host{request.path}", kept, request.body)
    S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", "us-east-1").add_auth(signed)
    return replace(request, headers={n.lower(): v for n, v in signed.headers.items()})


def query_of(request):
    return dict(parse_qsl(urlsplit(request.path).query, keep_blank_values=True))


def listing_in(order):
    """A server that pages through `order(entries)` instead of the sorted entries."""

    def stand_in(request, forward):
        if "list-type" not in (query := query_of(request)):
            return forward(signed_again(request))
        path = re.sub(r"&(max-keys|continuation-token)=\d+", "", request.path)
        whole = forward(signed_again(request, path=path)).body.decode()
        entries = order([m[0] for m in re.finditer(r"<(Contents|CommonPrefixes)>.*?</\1>", whole)])
        start = int(query.get("continuation-token", 0))
        end = start + int(query["max-keys"])
        page = (
            f"<ListBucketResult><EncodingType>url</EncodingType>{''.join(entries[start:end])}"
            f"<IsTruncated>{str(end < len(entries)).lower()}</IsTruncated>"
            f"<NextContinuationToken>{end}</NextContinuationToken></ListBucketResult>"
        )
        return Page(200, page.encode())

    return stand_in


def directory_bucket(request, forward):
    """Its first page is in order, and yet lacks the first key."""
    query = query_of(request)
    if "session" in query:
        return Page(200, SESSION)
    if query.get("prefix", "")[-1:] not in ("", "/"):
        return s3_error(400, "InvalidRequest", "Prefixes must end in a delimiter")
    if request.method == "PUT" and "content-md5" in request.headers:
        return s3_error(501, "NotImplemented")
    crc32 = base64.b64encode(zlib.crc32(request.body).to_bytes(4)).decode()
    is_record = request.method == "PUT" and "/log/" in request.path
    if is_record and request.headers.get("x-amz-checksum-crc32") != crc32:
        return s3_error(400, "BadDigest")
    return listing_in(lambda entries: entries[1:] + entries[:1])(request, forward)


def push_ten(run, url):
    for number in range(10):
        (run / "notes/plan.md").write_text("step\n" * (number + 1))
        assert runsync.push(run, url).snapshot == number + 1


def test_a_directory_bucket_takes_pushes_and_gives_the_newest(proxy, s3_server, run, tmp_path):
    bucket = f"b{os.urandom(4).hex()}--use1-az4--x-s3"
    path_only = {"host": f"127.0.0.1:{s3_server.port}"}
    assert proxy.forward(signed_again(Request("PUT", f"/{bucket}", path_only, b""))).status == 200
    proxy.stand_in, url = directory_bucket, f"s3://{bucket}/run"
    proxy.fail((403, "AccessDenied"))
    assert "s3express:CreateSession" in refusal(runsync.log, url)
    proxy.fail(None)
    push_ten(run, url)
    assert runsync.pull(url, tmp_path / "back").snapshot == 10
    assert tree(tmp_path / "back") == tree(run)
    found = open_store(url).objects("log", "999999999998")
    assert [record.name for record in found] == ["999999999998.json"]
    assert prune(url).kept == [10]
    runsync.rm(url)
    assert open_store(url).children() == []


@pytest.mark.parametrize("crowd", ["unordered", "subfolders"])
def test_a_short_listing_starts_with_the_first_name(proxy, s3_url, crowd):
    store = open_store(s3_url)
    for name in ("0/a", "1/a", "a", "b", "c", "d"):
        store.write(f"log/{name}", b"x")
    if crowd == "unordered":
        proxy.stand_in = listing_in(lambda entries: entries[:4][::-1] + entries[4:])
    assert [found.name for found in store.objects("log", limit=2)] == ["a", "b"]


def google_without_delete(request, forward):
    """It ignores If-None-Match, and takes a replacement for a deletion."""
    if request.method != "PUT":
        return forward(request)
    if forward(signed_again(request, method="HEAD", body=b"")).status != 404:
        return s3_error(403, "AccessDenied", "No storage.objects.delete access")
    return forward(request)


def test_a_key_that_cannot_replace_objects_pushes_without_create_only(proxy, s3_url, run):
    proxy.stand_in = google_without_delete
    for number, path in enumerate(("/probe", "/packs/", "/log/"), 1):
        add_history(run)
        proxy.fail("lose reply", times=1, method="PUT", path=path)
        assert runsync.push(run, s3_url).snapshot == number
    assert proxy.faults_met == 3
    assert all("-" in record.name for record in open_store(s3_url).objects("log"))
    assert runsync.verify(s3_url).resumable


def test_a_key_that_cannot_write_is_still_denied(proxy, s3_url, run):
    runsync.push(run, s3_url)
    add_history(run)
    for path in ("/packs/", "/log/"):
        proxy.fail((403, "AccessDenied"), method="PUT", path=path)
        assert "s3:PutObject" in refusal(runsync.push, run)
    proxy.fail((403, "AccessDenied"), method="PUT")
    assert "s3:PutObject" in refusal(Remote(open_store(f"{s3_url}-new")).has_create_only_writes)
    store = open_store(s3_url)
    assert "s3:PutObject" in refusal(store.write, "probe", b"other bytes")


def test_a_prune_spares_the_packs_of_a_push_that_lacks_create_only(proxy, s3_url, run):
    two_snapshots_that_share_nothing(run, s3_url)
    store, raced = open_store(s3_url), []

    def push_just_before_the_prune_commits(method, path):
        if method == "PUT" and "/log/" in path and not raced:
            raced.append(path)
            proxy.fail((403, "AccessDenied"), method="PUT", path="/probe")
            add_history(run)
            raced.append(runsync.push(run).snapshot)
            proxy.fail(None)

    proxy.fault = push_just_before_the_prune_commits
    assert prune(s3_url).kept == [3], "it saw the other record, and planned again"
    assert sum(record.name.startswith("999999999996") for record in store.objects("log")) == 2
    assert runsync.verify(s3_url).resumable


@pytest.fixture
def two_objects(proxy, s3_url):
    store = open_store(s3_url)
    for name in "ab":
        store.write(f"packs/{name}", b"x")
    proxy.requests.clear()
    return store


@pytest.mark.parametrize(
    "demand",
    [("MissingContentMD5",), ("InvalidRequest", "Missing required header: Content-Md5")],
    ids=["code", "message"],
)
def test_a_delete_is_sent_again_with_md5(proxy, two_objects, demand):
    def older_server(request, forward):
        md5 = base64.b64encode(hashlib.md5(request.body).digest()).decode()
        if request.method == "POST" and request.headers.get("content-md5") != md5:
            return s3_error(400, *demand)
        return forward(request)

    proxy.stand_in = older_server
    two_objects.delete(["packs/a"])
    two_objects.delete(["packs/b"])
    assert len(proxy.requests) == 3
    assert two_objects.objects("packs") == []
    proxy.fail(s3_error(400, *demand))
    assert "rejects" in refusal(two_objects.delete, ["packs/a"])


@pytest.mark.parametrize("code", ["InternalError", "SlowDown", "AccessDenied"])
def test_only_keys_that_may_yet_be_deleted_are_sent_again(proxy, two_objects, code):
    asked = []

    def fail_for_b_once(request, forward):
        asked.append(keys := re.findall(r"<Key>(.*?)</Key>", request.body.decode()))
        if len(keys) < 2:
            return forward(request)
        error = f"<Error><Key>{keys[1]}</Key><Code>{code}</Code></Error>"
        return Page(200, f"<DeleteResult>{error}</DeleteResult>".encode())

    proxy.stand_in = fail_for_b_once
    if code == "AccessDenied":
        assert "s3:DeleteObject" in refusal(two_objects.delete, ["packs/a", "packs/b"])
        assert len(asked) == 1
    else:
        two_objects.delete(["packs/a", "packs/b"])
        assert asked[1:] == [asked[0][1:]]
        assert two_objects.stat("packs/b") is None


def test_throttling_and_cloudflares_errors_are_tried_again(proxy, two_objects):
    throttled = [(400, code) for code in ThrottledRetryableChecker._THROTTLED_ERROR_CODES]
    for fault in (*throttled, *map(Page, range(520, 525))):
        proxy.fail(fault, times=1)
        assert two_objects.read("packs/a", 0, 1) == b"x"
    assert proxy.faults_met == len(throttled) + 5


@pytest.mark.parametrize("method", ["GET", "PUT"])
@pytest.mark.parametrize("region", ["eu-west-3", None])
def test_a_redirect_is_signed_again_or_named(proxy, s3_server, two_objects, region, method):
    with proxy_to(s3_server) as elsewhere:
        elsewhere.fail((403, "AccessDenied"))

        def new_bucket(request, forward):
            if "/eu-west-3/" in request.headers["authorization"]:
                return forward(request)
            hint = {"x_amz_bucket_region": region} if region else {}
            location = elsewhere.endpoint + request.path
            return s3_error(307, "TemporaryRedirect", location=location, **hint)

        def call():
            if method == "PUT":
                two_objects.write("packs/c", b"x")
            return two_objects.read("packs/c" if method == "PUT" else "packs/a", 0, 1)

        proxy.stand_in = new_bucket
        if region:
            assert call() == b"x"
        else:
            said = refusal(call)
            assert f"Redirect: to {elsewhere.endpoint}\nSet AWS_REGION" in said


def test_what_a_versioned_bucket_keeps_is_not_called_freed(s3_server, s3_url, run):
    client, bucket = s3_server.client(), f"versions-{os.urandom(4).hex()}"
    client.create_bucket(Bucket=bucket)
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    two_snapshots_that_share_nothing(run, url := f"s3://{bucket}/run")
    expected = runsync.prune(url, keep_last=1, dry_run=True).runs[0].result.bytes_freed
    pruned = prune(url)
    assert expected
    assert (pruned.bytes_freed, pruned.bytes_in_old_versions) == (0, expected)
    assert "NoncurrentVersionExpiration" in cli.runsync("rm", url, "--yes").stdout
