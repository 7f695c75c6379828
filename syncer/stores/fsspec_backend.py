"""The backend for every other fsspec filesystem, such as gs:// and memory://."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import datetime
from operator import methodcaller
from typing import Any, TypeVar

from manifests.base.errors import RunsyncError, UnavailableError, UsageError
from manifests.base.text import without_secrets
from manifests.system.disk import TEMPORARY_SUFFIX
from syncer.stores.base import (
    Backend,
    CreateUnsupportedError,
    KeyExistsError,
    MissingKeyError,
    Stored,
)
from syncer.stores.retrying import Retrier, RetryPolicy, TransientError

Answer = TypeVar("Answer")

_TIME_FIELDS = ("mtime", "updated", "last_modified", "LastModified", "created")
_MEMORY_LOCK = threading.Lock()


class FsspecBackend(Backend):
    """fsspec's create-only mode is not atomic, so `create` is supported only for memory://."""

    def __init__(self, url: str, retry_policy: RetryPolicy) -> None:
        self._url, self._retrier = url, Retrier(retry_policy)
        self._fs: Any = None
        self._connecting = threading.Lock()

    def read(self, key: str, offset: int, length: int) -> bytes:
        def read(fs: Any) -> bytes:
            # Some filesystems' cat_file ignores the range.
            with fs.open(key, "rb") as file:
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
            folder = key.rpartition("/")[0]
            fs.makedirs(folder, exist_ok=True)
            target = key if bulk else f"{folder}/.{os.urandom(8).hex()}{TEMPORARY_SUFFIX}"
            with fs.open(target, "wb") as file:
                file.write(data)
            if target != key:
                fs.mv(target, key)

        if self._is_memory:
            self._call(key, lambda fs: fs.pipe_file(key, data))
        else:
            self._call(key, write, len(data))

    def create(self, key: str, data: bytes) -> None:
        if not self._is_memory:
            raise CreateUnsupportedError(key)
        with _MEMORY_LOCK:
            if self.stat(key):
                raise KeyExistsError(key)
            self.write(key, data)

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
        if not self._list(folder):
            with suppress(OSError, RunsyncError):
                self._call(folder, lambda fs: fs.rmdir(folder))

    @property
    def _is_memory(self) -> bool:
        return self._url.startswith("memory://")

    def _connect(self) -> Any:
        from fsspec import url_to_fs

        try:
            return url_to_fs(self._url, use_listings_cache=False, skip_instance_cache=True)[0]
        # a missing key file, say, must not look like a missing run
        except FileNotFoundError as error:
            raise UnavailableError(
                f"{without_secrets(self._url)} cannot be opened: {without_secrets(str(error))}",
                "Check that filesystem's settings.",
            ) from None

    def _list(self, folder: str) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError):
            found = self._call(folder, lambda fs: fs.ls(folder, detail=True), 2**19)
            return [info for info in found if _name(info) not in (".", "..")]
        return []

    def _call(self, key: str, call: Callable[[Any], Answer], size: int = 0) -> Answer:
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
            except (FileNotFoundError, RunsyncError):
                raise
            except Exception as error:
                raise self._classify(error, key) from error

        return self._retrier.run(attempt, lambda: self._describe(key))

    def _classify(self, error: Exception, key: str) -> Exception:
        reason = without_secrets(str(error)) or type(error).__name__
        if self._fs is None and isinstance(error, ImportError | ValueError):
            return UsageError(f"{self._describe(key)}: {reason}", "Check the URL's scheme.")
        if isinstance(error, PermissionError | NotImplementedError):
            return UnavailableError(f"{self._describe(key)}: {reason}", "Check your access to it.")
        if not self._is_memory:
            self._fs = None
        return TransientError("no answer in time" if isinstance(error, TimeoutError) else reason)

    def _describe(self, key: str) -> str:
        return f"{key} at {without_secrets(self._url)}"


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
