"""S3 through s3fs, one request per call, with our own deadlines and retries.

s3fs's file API caches listings, globs keys, nests three retry loops and hides errors, so
this module calls the aiobotocore client inside s3fs directly.
"""

import asyncio
import base64
import hashlib
import os
import re
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from aiobotocore.session import AioSession
from botocore.exceptions import BotoCoreError
from s3fs import S3FileSystem

from manifests.base.errors import UnavailableError, UsageError
from manifests.base.text import without_secrets
from syncer.stores.base import Backend, MissingKeyError, Stored
from syncer.stores.options import S3Options
from syncer.stores.retrying import Retrier, RetryPolicy, TransientError
from syncer.stores.s3.errors import ChecksumRequiredError, RangeBeyondEndError, classify

Answer = TypeVar("Answer")

_PAGE = 1000
_CONNECTIONS = 64
_SERVICES = ["s3", "sts", "sso", "sso-oidc", "signin"]  # all but s3 provide credentials
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_NOT_S3 = "the reply is not an S3 server's"


class S3Backend(Backend):
    """Keys are `bucket/path`."""

    def __init__(self, options: S3Options, retry_policy: RetryPolicy) -> None:
        self._options, self._retrier = options, Retrier(retry_policy)
        self._client: Any = None
        self._send_md5 = False
        region = os.environ.get("AWS_REGION")  # the AWS CLI reads it; botocore does not
        self._fs = S3FileSystem(
            session=_session(options.profile),
            endpoint_url=options.endpoint_url,
            client_kwargs={"region_name": region} if region else {},
            config_kwargs={
                "retries": {"total_max_attempts": 1},
                "max_pool_connections": _CONNECTIONS,
                "read_timeout": None,
                "connect_timeout": retry_policy.call_seconds,
                # Several stores reject the default checksums. Our read-back check covers more.
                "request_checksum_calculation": "when_required",
                "response_checksum_validation": "when_required",
                "s3": {"payload_signing_enabled": False},
            },
            use_listings_cache=False,
            skip_instance_cache=True,
        )

    def read(self, key: str, offset: int, length: int) -> bytes:
        return self._get(key, offset, length)[0]

    def read_back(self, key: str, limit: int) -> tuple[bytes, str]:
        return self._get(key, 0, limit)

    def write(self, key: str, data: bytes, *, bulk: bool = False) -> None:
        # Records are tiny and read often, so they stay in the default storage class.
        storage_class = self._options.storage_class if bulk else None
        self._put(key, data, {"StorageClass": storage_class}, checksum=not bulk)

    def create(self, key: str, data: bytes) -> None:
        self._put(key, data, {"IfNoneMatch": "*"}, checksum=True)

    def stat(self, key: str) -> Stored | None:
        async def head() -> Stored:
            reply = await self._request("head_object", key)
            if not {"ContentLength", "LastModified"} <= reply.keys():
                raise TransientError(_NOT_S3)
            return _stored(key, reply["ContentLength"], reply)

        with suppress(MissingKeyError):
            return self._call(key, head)
        return None

    def objects(self, folder: str, prefix: str = "", limit: int | None = None) -> list[Stored]:
        found = [
            _stored(item["Key"], item["Size"], item)
            for page in self._pages(f"{folder}/{prefix}", limit)
            for item in page.get("Contents", ())
            if not item["Key"].endswith("/")
        ]
        return sorted(found)[:limit]

    def children(self, folder: str, limit: int | None = None) -> list[str]:
        skip = len(f"{folder}/".partition("/")[2])
        names: list[str] = []
        for page in self._pages(f"{folder}/", limit):
            names += (item["Key"][skip:] for item in page.get("Contents", ()))
            names += (item["Prefix"][skip:] for item in page.get("CommonPrefixes", ()))
        return sorted(filter(None, names))[:limit]

    def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _PAGE):
            self._delete_page(keys[start : start + _PAGE])

    def _delete_page(self, keys: Sequence[str]) -> None:
        bucket = keys[0].partition("/")[0]
        listed = {"Objects": [{"Key": key.partition("/")[2]} for key in keys], "Quiet": True}
        reply = self._call(
            keys[0],
            lambda: self._client.delete_objects(Bucket=bucket, Delete=listed),
            size=len(keys) * 1000,
        )
        for error in reply.get("Errors", ()):
            if error.get("Code") != "NoSuchKey":
                place = self._describe(f"{bucket}/{error.get('Key')}")
                raise UnavailableError(
                    f"{place} could not be deleted: {error.get('Code')}",
                    "Use a key that has s3:DeleteObject, and check for an object lock.",
                )

    def _pages(self, start: str, limit: int | None) -> Iterator[Any]:
        bucket, _, prefix = start.partition("/")
        query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}
        size, seen, tokens = min(limit or _PAGE, _PAGE), 0, set()
        while True:
            page = self._call(start, lambda: self._page(size, query), size=size * 300)
            yield page
            seen += len(page.get("Contents", ())) + len(page.get("CommonPrefixes", ()))
            if not page["IsTruncated"] or (limit is not None and seen >= limit):
                return
            if (token := page.get("NextContinuationToken")) is None or token in tokens:
                raise UnavailableError(
                    f"The listing of {self._describe(start)} broke off", "Try again."
                )
            tokens.add(token)
            query["ContinuationToken"] = token

    async def _page(self, size: int, query: dict[str, str]) -> Any:
        """Fetch one page. Reject a garbled one, which could otherwise hide the newest record."""
        page = await self._client.list_objects_v2(MaxKeys=size, **query)
        if "IsTruncated" not in page:
            raise TransientError(_NOT_S3)
        items = page.get("Contents", ())
        whole = {item["Key"] for item in items if {"Key", "Size", "LastModified"} <= item.keys()}
        if len(whole) != len(items):
            raise TransientError("the listing is garbled")
        return page

    def _get(self, key: str, offset: int, length: int) -> tuple[bytes, str]:
        async def get() -> tuple[bytes, str]:
            span = f"bytes={offset}-{offset + length - 1}"
            reply = await self._request("get_object", key, Range=span)
            skip = 0 if "ContentRange" in reply else offset  # a server may ignore the range
            parts, size = [], 0
            async with reply["Body"]:
                # Read up to the end of the body, so that the connection can be reused.
                while size <= skip + length and (part := await reply["Body"].read(2**20)):
                    parts.append(part)
                    size += len(part)
            data = b"".join(parts)[skip : skip + length]
            _require_requested_range(reply, offset, length, len(data))
            return data, _tag(reply)

        try:
            return self._call(key, get, size=length)
        except RangeBeyondEndError:
            stored = self.stat(key)
            return b"", stored.tag if stored else ""

    def _put(self, key: str, data: bytes, extra: dict[str, str | None], *, checksum: bool) -> None:
        options, with_md5 = self._options, checksum or self._send_md5
        extra = {
            **extra,
            "ServerSideEncryption": options.sse,
            "SSEKMSKeyId": options.sse_kms_key_id,
        }
        if with_md5:
            digest = hashlib.md5(data, usedforsecurity=False).digest()
            extra["ContentMD5"] = base64.b64encode(digest).decode()
        given = {name: value for name, value in extra.items() if value is not None}
        try:
            self._call(
                key,
                lambda: self._request("put_object", key, Body=data, **given),
                size=len(data),
                conditional="IfNoneMatch" in given,
            )
        except ChecksumRequiredError:
            if with_md5:
                raise UnavailableError(f"{self._describe(key)} rejects Content-MD5") from None
            self._send_md5 = True
            self._put(key, data, extra, checksum=True)

    def _request(self, method: str, key: str, **arguments: object) -> Awaitable[Any]:
        bucket, _, path = key.partition("/")
        reply: Awaitable[Any] = getattr(self._client, method)(Bucket=bucket, Key=path, **arguments)
        return reply

    def _call(
        self,
        key: str,
        request: Callable[[], Awaitable[Answer]],
        *,
        size: int = 0,
        conditional: bool = False,
    ) -> Answer:
        def attempt() -> Answer:
            future = asyncio.run_coroutine_threadsafe(
                self._with_deadline(key, request, size), self._fs.loop
            )
            try:
                return future.result()
            except Exception as error:
                raise classify(
                    error, key, self._describe(key), self._options, conditional
                ) from error
            finally:
                future.cancel()

        return self._retrier.run(attempt, lambda: self._describe(key))

    async def _with_deadline(
        self, key: str, request: Callable[[], Awaitable[Answer]], size: int
    ) -> Answer:
        """Run a request with a deadline for its size. Give up early if the endpoint is dead."""
        policy = self._retrier.retry_policy
        await asyncio.wait_for(self._connect(), policy.silence_seconds)
        task = asyncio.ensure_future(request())
        try:
            async with asyncio.timeout(policy.deadline(size)):
                while not (await asyncio.wait([task], timeout=policy.call_seconds))[0]:
                    quiet = time.monotonic() - self._retrier.last_success > policy.call_seconds
                    if quiet and not await self._is_endpoint_alive(key) and not task.done():
                        raise TransientError("no answer in time")
            return task.result()
        finally:
            task.cancel()

    async def _is_endpoint_alive(self, key: str) -> bool:
        try:
            head = self._request("head_object", key.rstrip("/") + "/alive")
            await asyncio.wait_for(head, self._retrier.retry_policy.call_seconds / 2)
        except Exception as error:
            return not isinstance(classify(error, key, "", self._options), TransientError)
        return True

    async def _connect(self) -> None:
        client = await self._fs.set_session()
        if client is not self._client:
            if client.meta.endpoint_url.startswith("https:"):
                _require_usable_ca_bundle(self._fs.session.get_config_variable("ca_bundle"))
            client.meta.events.register("before-sign.s3", _drop_expect_header)
            client.meta.events.register("before-call.s3.HeadBucket", _forbid_redirect)
            self._client = client

    def _describe(self, key: str) -> str:
        endpoint = self._client.meta.endpoint_url if self._client else self._options.endpoint_url
        return f"s3://{key}" + (f" at {without_secrets(endpoint)}" if endpoint else "")


def _session(profile: str | None) -> Any:
    session = AioSession(profile=profile)
    with suppress(BotoCoreError):  # creating the client raises the same error, and reports it
        # Otherwise botocore scans the folders of all AWS services, which slows start-up.
        loader = session.get_component("data_loader")
        loader.list_available_services = lambda type_name: _SERVICES
    return session


def _drop_expect_header(request: Any, **_: object) -> None:
    """Do not wait for `100 Continue`, which costs a round trip and has no timeout."""
    del request.headers["Expect"]


def _forbid_redirect(context: dict[str, Any], **_: object) -> None:
    """Stop HeadBucket from following redirects: one that names no region would loop forever."""
    context.setdefault("s3_redirect", {})["redirected"] = True


def _require_usable_ca_bundle(path: str | None) -> None:
    try:
        if path:
            ssl.create_default_context(cafile=path)
    except OSError as error:
        raise UsageError(
            f"The CA bundle {path} cannot be used: {error.strerror}",
            "Point AWS_CA_BUNDLE, or the profile's ca_bundle, at a file of PEM certificates.",
        ) from None


def _require_requested_range(reply: Any, offset: int, length: int, received: int) -> None:
    """Reject a partial reply or a gateway's error page, which would look like damaged data."""
    if stated := _CONTENT_RANGE.fullmatch(reply.get("ContentRange", "")):
        start, total = map(int, stated.groups())
        if start != offset or received != min(length, total - offset):
            raise TransientError("the reply is not the range that was asked for")
    elif "ETag" not in reply:
        raise TransientError(_NOT_S3)


def _tag(reply: Any) -> str:
    return str(reply.get("ETag", "")).strip('"')


def _stored(key: str, size: int, item: Any) -> Stored:
    return Stored(key.rpartition("/")[2], size, _tag(item), item["LastModified"].timestamp())
