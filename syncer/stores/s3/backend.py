"""S3 through s3fs, one request per call, with our own deadlines and retries.

s3fs's file API caches listings, globs keys, nests three retry loops and hides errors, so
this module calls the aiobotocore client inside s3fs directly.
"""

import asyncio
import base64
import hashlib
import io
import re
import time
import zlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from manifests.base.errors import RunsyncError, UnavailableError
from manifests.base.text import without_secrets
from syncer.stores.address import in_directory_bucket
from syncer.stores.base import Backend, CreateUnsupportedError, DeniedError, MissingKeyError, Stored
from syncer.stores.options import S3Options
from syncer.stores.retrying import Retrier, RetryPolicy, TransientError
from syncer.stores.s3.client import filesystem, prepare, signed_in_client
from syncer.stores.s3.errors import (
    ChecksumRequiredError,
    RangeBeyondEndError,
    classify,
    classify_sign_in,
    classify_undeleted,
)
from syncer.stores.storage_options import StorageOptions

Answer = TypeVar("Answer")

_PAGE = 1000
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_NOT_S3 = "the reply is not an S3 server's"


class _Body(io.BytesIO):
    def getbuffer(self) -> memoryview:
        """aiohttp asks for this only to learn the size, and a writable one would be a copy."""
        return memoryview(self.getvalue())


class S3Backend(Backend):
    """Keys are `bucket/path`."""

    def __init__(
        self, options: S3Options, retry_policy: RetryPolicy, extra: StorageOptions
    ) -> None:
        self._options, self._retrier, self._extra = options, Retrier(retry_policy), extra
        self._fs = filesystem(options, retry_policy, extra.as_dict())
        self._client: Any = None
        self._checksum_every_upload = self._delete_with_md5 = False

    def read(self, key: str, offset: int, length: int) -> bytes:
        return self._get(key, offset, length)[0]

    def read_back(self, key: str, limit: int) -> tuple[bytes, str]:
        return self._get(key, 0, limit)

    def write(self, key: str, data: bytes, *, bulk: bool = False) -> None:
        # Records are tiny and read often, so they stay in the default storage class.
        storage_class = self._options.storage_class if bulk else None
        try:
            self._put(key, data, {"StorageClass": storage_class}, checksum=not bulk)
        except DeniedError:
            # Where this key may not replace objects, the retry after a lost reply is denied.
            if self._content_if_readable(key, len(data) + 1) != data:
                raise

    def replace(self, key: str, data: bytes) -> None:
        self.write(key, data, bulk=True)

    def create(self, key: str, data: bytes) -> None:
        try:
            self._put(key, data, {"IfNoneMatch": "*"}, checksum=True)
        except DeniedError:
            # Google Cloud Storage ignores the condition, and denies a replacement to a key that
            # cannot delete. It would let another key overwrite, so this is not KeyExistsError.
            if self._content_if_readable(key, 1) is None:
                raise
            raise CreateUnsupportedError(key) from None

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
        def objects_in(page: Any) -> Iterator[Stored]:
            found = (
                _stored(item["Key"], item["Size"], item)
                for item in page.get("Contents", ())
                if not item["Key"].endswith("/")
            )
            return (stored for stored in found if stored.name.startswith(prefix))

        # A directory bucket can only be listed by whole folders.
        start = f"{folder}/" if in_directory_bucket(folder) else f"{folder}/{prefix}"
        return sorted(self._list(start, objects_in, limit))[:limit]

    def children(self, folder: str, limit: int | None = None) -> list[str]:
        skip = len(f"{folder}/".partition("/")[2])

        def names_in(page: Any) -> Iterator[str]:
            paths = [item["Key"] for item in page.get("Contents", ())]
            paths += (item["Prefix"] for item in page.get("CommonPrefixes", ()))
            return (path[skip:] for path in paths if path[skip:])

        return sorted(self._list(f"{folder}/", names_in, limit))[:limit]

    def delete(self, keys: Sequence[str]) -> list[str]:
        pages = (keys[start : start + _PAGE] for start in range(0, len(keys), _PAGE))
        return [key for page in pages for key in self._delete_page(page)]

    def _delete_page(self, keys: Sequence[str]) -> list[str]:
        bucket, hidden = keys[0].partition("/")[0], list[str]()
        left = [{"Key": key.partition("/")[2]} for key in keys]

        async def delete_what_is_left() -> None:
            reply = await self._client.delete_objects(Bucket=bucket, Delete={"Objects": left})
            marked = (item for item in reply.get("Deleted", ()) if item.get("DeleteMarker"))
            hidden.extend(f"{bucket}/{item.get('Key')}" for item in marked)
            # A reply with status 200 can still report a failure for each key.
            if failed := [e for e in reply.get("Errors", ()) if e.get("Code") != "NoSuchKey"]:
                again = {error.get("Key") for error in failed}
                left[:] = [item for item in left if item["Key"] in again] or left
                raise classify_undeleted(failed, lambda path: self._describe(f"{bucket}/{path}"))

        while True:
            with_md5 = self._delete_with_md5
            try:
                self._call(keys[0], delete_what_is_left, size=len(keys) * 1000)
                return hidden
            except ChecksumRequiredError:
                if with_md5:
                    raise _checksum_rejected(self._describe(keys[0])) from None
                self._delete_with_md5 = True

    def _choose_delete_checksum(self, request: Any, **_: object) -> None:
        """botocore sends CRC32 with a list of keys to delete. Older servers know only MD5."""
        if self._delete_with_md5:
            for name in ("x-amz-checksum-crc32", "x-amz-sdk-checksum-algorithm", "Content-MD5"):
                del request.headers[name]
            request.headers["Content-MD5"] = _md5(request.body)

    def _list(
        self, start: str, entries_in: Callable[[Any], Iterator[Answer]], limit: int | None
    ) -> list[Answer]:
        """Stops at `limit` only if the server lists in order. Otherwise any page may be first."""
        bucket, _, prefix = start.partition("/")
        query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}
        if in_directory_bucket(start):
            limit = None
        found, keys, tokens = list[Answer](), list[str](), set[str]()
        while True:
            size = min(limit or _PAGE, _PAGE)
            page = self._call(start, partial(self._page, size, query), size=size * 300)
            found += entries_in(page)
            keys = keys[-1:] + [item["Key"] for item in page.get("Contents", ())]
            if keys != sorted(keys):
                limit = None
            if not page["IsTruncated"] or (limit is not None and len(found) >= limit):
                return found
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
            data = (await _body_of(reply, skip + length))[skip : skip + length]
            _require_requested_range(reply, offset, length, len(data))
            return data, _tag(reply)

        try:
            return self._call(key, get, size=length)
        except RangeBeyondEndError:
            stored = self.stat(key)
            return b"", stored.tag if stored else ""

    def _content_if_readable(self, key: str, limit: int) -> bytes | None:
        with suppress(MissingKeyError, DeniedError):
            return self.read(key, 0, limit)
        return None

    def _put(self, key: str, data: bytes, extra: dict[str, str | None], *, checksum: bool) -> None:
        options, checksum = self._options, checksum or self._checksum_every_upload
        extra = {
            **extra,
            "ServerSideEncryption": options.sse,
            "SSEKMSKeyId": options.sse_kms_key_id,
            **(_checksum_argument(key, data) if checksum else {}),
        }
        given = {name: value for name, value in extra.items() if value is not None}

        async def put() -> None:
            # A finished request stays in a reference cycle. Closing its body frees the bytes now.
            with _Body(data) as body:
                await self._request("put_object", key, Body=body, **given)

        try:
            self._call(key, put, size=len(data), conditional="IfNoneMatch" in given)
        except ChecksumRequiredError:
            if checksum:
                raise _checksum_rejected(self._describe(key)) from None
            self._checksum_every_upload = True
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

        try:
            return self._retrier.run(attempt, lambda: self._describe(key))
        except RunsyncError as error:
            error.message = self._extra.hidden_in(error.message)
            error.args = (error.message,)
            raise

    async def _with_deadline(
        self, key: str, request: Callable[[], Awaitable[Answer]], size: int
    ) -> Answer:
        """Run a request with a deadline for its size. Give up early if the endpoint is dead."""
        policy = self._retrier.retry_policy
        await asyncio.wait_for(self._connect(key), policy.silence_seconds)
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

    async def _connect(self, key: str) -> None:
        try:
            client = await signed_in_client(self._fs)
        except Exception as error:
            raise classify_sign_in(error, self._describe(key), self._options) from error
        if client is not self._client:
            prepare(client, self._fs)
            client.meta.events.register(
                "before-sign.s3.DeleteObjects", self._choose_delete_checksum
            )
            self._client = client

    def _describe(self, key: str) -> str:
        endpoint = self._client.meta.endpoint_url if self._client else self._options.endpoint_url
        return f"s3://{key}" + (f" at {without_secrets(endpoint)}" if endpoint else "")


async def _body_of(reply: Any, wanted: int) -> bytes:
    """Read to its end, so that the connection can be reused, unless it is longer than `wanted`."""
    # One buffer of the right size: parts that are joined would need twice the memory.
    body = io.BytesIO(bytes(max(min(reply.get("ContentLength", 0), wanted), 0)))
    async with reply["Body"]:
        while body.tell() <= wanted and (part := await reply["Body"].read(2**20)):
            body.write(part)
    body.truncate()
    return body.getvalue()


def _checksum_argument(key: str, data: bytes) -> dict[str, str]:
    """MD5 is the one checksum that all other stores know, but directory buckets refuse it."""
    if in_directory_bucket(key):
        return {"ChecksumCRC32": base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()}
    return {"ContentMD5": _md5(data)}


def _md5(data: bytes) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def _checksum_rejected(place: str) -> UnavailableError:
    return UnavailableError(
        f"{place} asks for a checksum, and rejects the one that was sent",
        "Check that no proxy in front of it drops request headers.",
    )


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
