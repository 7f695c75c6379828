"""The backend for Azure, Google Cloud Storage and every other fsspec filesystem."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import datetime
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar

from manifests.base.errors import RunsyncError, UnavailableError
from manifests.base.extras import missing_extra
from manifests.base.text import without_secrets
from manifests.system.disk import TEMPORARY_SUFFIX
from syncer.stores.address import CLOUDS
from syncer.stores.base import (
    Backend,
    CreateUnsupportedError,
    KeyExistsError,
    MissingKeyError,
    Stored,
)
from syncer.stores.fsspec_errors import DeniedError, classify
from syncer.stores.retrying import Retrier, RetryPolicy, TransientError
from syncer.stores.storage_options import StorageOptions

Answer = TypeVar("Answer")

_TIME_FIELDS = ("mtime", "updated", "last_modified", "LastModified", "created")
_MEMORY_LOCK = threading.Lock()


# gcsfs logs a traceback for errors that it also raises, and Python prints those of a bare logger.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


class FsspecBackend(Backend):
    """fsspec's create-only mode is atomic only on Azure and GCS, and memory:// gets a lock."""

    def __init__(self, url: str, retry_policy: RetryPolicy, extra: StorageOptions) -> None:
        self._url, self._retrier, self._extra = url, Retrier(retry_policy), extra
        self._cloud = CLOUDS.get(url.partition(":")[0])
        self._fs: Any = None
        self._connecting = threading.Lock()

    def read(self, key: str, offset: int, length: int) -> bytes:
        def read(fs: Any) -> bytes:
            # Some filesystems' cat_file ignores the range. The clouds' files would read ahead.
            with fs.open(key, "rb", **({"cache_type": "none"} if self._cloud else {})) as file:
                file.seek(offset)
                return bytes(file.read(length))

        def read_memory(fs: Any) -> bytes:
            # All open files of one memory:// object share a file position, so avoid `open`.
            return bytes(fs.cat_file(key, offset, offset + length))

        try:
            return self._call(key, read_memory if self._is_memory else read, length)
        except FileNotFoundError:
            raise MissingKeyError(key) from None

    def read_back(self, key: str, limit: int) -> tuple[bytes, str]:
        if (stored := self.stat(key)) is None:
            raise MissingKeyError(key)
        return self.read(key, 0, min(limit, stored.size)), stored.tag

    def write(self, key: str, data: bytes, *, bulk: bool = False) -> None:
        def write(fs: Any) -> None:
            from fsspec import AbstractFileSystem

            folder = key.rpartition("/")[0]
            fs.makedirs(folder, exist_ok=True)
            # The inherited `mv` is no rename: it copies, and reads its paths as globs.
            in_place = bulk or type(fs).mv is AbstractFileSystem.mv
            target = key if in_place else f"{folder}/.{os.urandom(8).hex()}{TEMPORARY_SUFFIX}"
            with fs.open(target, "wb") as file:
                file.write(data)
            if target != key:
                fs.mv(target, key)

        # An object appears whole and needs no folder; `makedirs` could create a container.
        is_object = self._cloud or self._is_memory
        self._call(key, partial(_put, key, data) if is_object else write, len(data))

    def create(self, key: str, data: bytes) -> None:
        def create(fs: Any) -> None:
            try:
                _put(key, data, fs, mode="create")
            except FileExistsError:
                raise KeyExistsError(key) from None

        if self._cloud:
            self._call(key, create, len(data))
        elif self._is_memory:
            with _MEMORY_LOCK:
                if self.stat(key):
                    raise KeyExistsError(key)
                self.write(key, data)
        else:
            raise CreateUnsupportedError(key)

    def stat(self, key: str) -> Stored | None:
        with suppress(FileNotFoundError):
            return _stored(self._call(key, lambda fs: fs.info(key)))
        return None

    def objects(self, folder: str, prefix: str = "", limit: int | None = None) -> list[Stored]:
        files = (_stored(info) for info in self._list(folder) if info["type"] != "directory")
        return sorted(stored for stored in files if stored.name.startswith(prefix))[:limit]

    def children(self, folder: str, limit: int | None = None) -> list[str]:
        found = self._list(folder)
        return sorted(_name(info) + "/" * (info["type"] == "directory") for info in found)[:limit]

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(FileNotFoundError):
                self._call(key, methodcaller("rm_file", key))

    def remove_empty_folder(self, folder: str) -> None:
        # `rmdir` of a top folder would delete a bucket, container or share, with its settings.
        if "/" in folder.strip("/") and not self._list(folder):
            with suppress(OSError, RunsyncError):
                self._call(folder, lambda fs: fs.rmdir(folder))

    @property
    def _is_memory(self) -> bool:
        return self._url.startswith("memory://")

    def _connect(self) -> Any:
        from fsspec import get_filesystem_class, url_to_fs

        if self._cloud:
            try:
                get_filesystem_class(self._url.partition(":")[0])
            except (ImportError, ValueError):
                raise missing_extra(self._url, self._cloud.extra) from None
        uncached = {"use_listings_cache": False, "skip_instance_cache": True}
        try:
            return url_to_fs(self._url, **self._extra.as_dict() | uncached)[0]
        # a missing key file, say, must not look like a missing run
        except FileNotFoundError as error:
            reason = without_secrets(self._extra.hidden_in(str(error)))
            raise UnavailableError(
                f"{without_secrets(self._url)} cannot be opened: {reason}",
                "Check that filesystem's settings.",
            ) from None

    def _list(self, folder: str) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError):
            found = self._call(folder, lambda fs: fs.ls(folder, detail=True), 2**19)
            # An object that marks the folder itself is listed too.
            others = (info for info in found if info["name"].strip("/") != folder.strip("/"))
            return [info for info in others if _name(info) not in (".", "..")]
        return []

    def _call(self, key: str, call: Callable[[Any], Answer], size: int = 0) -> Answer:
        try:
            return self._retried(key, call, size)
        except FileNotFoundError:
            self._require_bucket(key)
            raise

    def _retried(self, key: str, call: Callable[[Any], Answer], size: int) -> Answer:
        def work(future: Future[Answer]) -> None:
            try:
                with self._connecting:
                    fs = self._fs = self._fs or self._connect()
                future.set_result(call(fs))
            except Exception as error:
                future.set_exception(error)

        def attempt() -> Answer:
            # A call that hangs cannot be cancelled, so run it on a thread that we can abandon.
            future: Future[Answer] = Future()
            threading.Thread(target=work, args=(future,), daemon=True).start()
            try:
                return future.result(self._retrier.retry_policy.deadline(size))
            except (FileNotFoundError, KeyExistsError, RunsyncError):
                raise
            except Exception as error:
                failure = classify(
                    error, self._describe(key), self._extra, is_connected=self._fs is not None
                )
                if isinstance(failure, TransientError) and not self._is_memory:
                    self._fs = None
                raise failure from error

        return self._retrier.run(attempt, lambda: self._describe(key))

    def _require_bucket(self, key: str) -> None:
        """A missing bucket raises the same error as a missing key, and must not pass for one."""
        bucket = key.partition("/")[0]

        def has_bucket(fs: Any) -> bool:
            if fs.root_marker:  # the scheme is served by a tree of folders, which has no buckets
                return True
            # gcsfs's `info` misses an empty bucket if the key may not read the bucket's settings.
            for ask in (fs.info, fs.ls):
                with suppress(FileNotFoundError):
                    ask(bucket)
                    return True
            return False

        with suppress(DeniedError):  # the credentials may cover only our prefix
            if self._cloud and not self._retried(bucket, has_bucket, 2**19):
                noun = self._cloud.bucket_noun
                raise UnavailableError(
                    f"{without_secrets(self._url)} has no {noun} {bucket}",
                    f"Check the {noun}'s name and the account. runsync creates no {noun}s.",
                )

    def _describe(self, key: str) -> str:
        return f"{key} at {without_secrets(self._url)}"


def _put(key: str, data: bytes, fs: Any, **options: str) -> None:
    try:
        fs.pipe_file(key, data, **options)
    except ValueError:
        # After an upload, adlfs parses the blob's top folder as a host, and fails on [ or a colon.
        if not (fs.isfile(key) and fs.cat_file(key) == data):
            raise


def _name(info: dict[str, Any]) -> str:
    return str(info["name"]).rstrip("/").rpartition("/")[2]


def _stored(info: dict[str, Any]) -> Stored:
    when = next((info[field] for field in _TIME_FIELDS if info.get(field)), None)
    if isinstance(when, str):
        when = datetime.fromisoformat(when)
    # With no timestamp, prune never sees the object as old. With no tag, a push always rereads it.
    modified = when.timestamp() if isinstance(when, datetime) else float(when or "inf")
    tag = (
        info.get("etag") or info.get("ETag") or (f"{modified:.3f}" if when else os.urandom(8).hex())
    )
    return Stored(_name(info), int(info["size"]), str(tag), modified)
