"""A backend at one URL, and the connections that stores share."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from manifests.base.errors import UnavailableError, UsageError
from manifests.base.extras import missing_extra
from manifests.base.text import without_secrets
from syncer.stores.address import Address
from syncer.stores.base import Backend, MissingKeyError, Stored
from syncer.stores.disk import DiskBackend
from syncer.stores.named import refuse_config_inside
from syncer.stores.options import S3Options, StoreOptions
from syncer.stores.retrying import RetryPolicy
from syncer.stores.s3 import process as s3_process
from syncer.stores.storage_options import StorageOptions

# The API's worker process sets this to reach filesystems, such as memory://, in its parent.
borrow_backend: Callable[[str, StorageOptions], Backend] | None = None
retry_policy = RetryPolicy()

_SFTP = ("sftp://", "ssh://")
_CREDENTIAL_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "HOME", "SSH_")
_AWS_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
}
_opening = threading.Lock()


class RateLimit:
    """Delays requests so that the average rate stays within the limit."""

    def __init__(self, bytes_per_second: int | None) -> None:
        self.rate = bytes_per_second
        self._free_at = 0.0
        self._lock = threading.Lock()

    def take(self, size: int) -> None:
        if self.rate and size:
            with self._lock:
                self._free_at = max(self._free_at, time.monotonic()) + size / self.rate
                wait = self._free_at - time.monotonic()
            time.sleep(max(wait, 0))


@cache
def _rate_limits(rate: int | None) -> tuple[RateLimit, RateLimit]:
    """The upload and download limits, shared by the whole process and so by a backup's runs."""
    return RateLimit(rate), RateLimit(rate)


class Store:
    """Keys are relative to the URL. Connects, and imports s3fs, on first use."""

    def __init__(self, address: Address, options: StoreOptions) -> None:
        if options.s3 and address.service != "s3://":
            raise UsageError(f"S3 options do not apply to {address}", "Drop them, or use s3://")
        if not address.service and os.path.isfile(address.path):
            raise UsageError(f"{address} is a file", "A store on disk is a folder.")
        if options.named and options.named.is_sent:
            from syncer.stores.config import with_own_secrets

            options = options.with_named(with_own_secrets(options.named))
        options.for_filesystem.require_usable_for(address)
        self.address, self.options, self.url = address, options, str(address)
        self._up, self._down = _rate_limits(options.limit_rate)
        self._backend: Backend | None = None

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            self._backend = open_backend(self.address.server, self.s3, self.options.for_filesystem)
        return self._backend

    @property
    def s3(self) -> S3Options:
        """The options in force. One URL at two endpoints is two different places."""
        return self.options.s3_for(self.address.service)

    @property
    def shorthand(self) -> str | None:
        """NAME:PATH, if it was reached by a name from config.toml."""
        return self.options.named.shorthand(self.address) if self.options.named else None

    @property
    def as_typed(self) -> str:
        """For suggested commands: the bare URL of a named store would lack its settings."""
        return self.shorthand or self.url

    def child_as_typed(self, name: str) -> str:
        is_root = self.options.named and self.address == self.options.named.address
        return f"{self.as_typed}{'' if is_root else '/'}{name}"

    def refuse_config_inside(self, directory: Path) -> None:
        if self.options.named:
            refuse_config_inside(directory, self.options.named.file)

    def settings(self) -> dict[str, str | None]:
        """The settings that a run's directory saves, so that it can find this store again."""
        endpoint = self.options.endpoint_url and without_secrets(self.options.endpoint_url)
        flags = {"profile": self.options.profile, "endpoint_url": endpoint}
        return {"url": self.url, "shorthand": self.shorthand, **flags}

    def read(self, key: str, offset: int, length: int, *, bulk: bool = False) -> bytes:
        """A `bulk` read is expected to return all of `length`, so it is rate-limited up front."""
        if bulk:
            self._down.take(length)
        data = self.backend.read(self._key(key), offset, length)
        if not bulk:
            self._down.take(len(data))
        return data

    def require_steady(self, key: str, offset: int, data: bytes) -> None:
        """Call this before reporting `data` as damaged, to rule out a faulty network or proxy.

        Stored damage reads the same when it is fetched in two pieces. Damage in transit does not.
        """
        if cut := len(data) // 3:
            with suppress(MissingKeyError):
                rest = self.read(key, offset + cut, len(data) - cut)
                if self.read(key, offset, cut) + rest != data:
                    raise UnavailableError(
                        f"{self.url} returns different bytes for {key} from one read to the next",
                        "Check the network and any proxy, then run the command again.",
                    )

    def read_back(self, key: str, limit: int) -> tuple[bytes, str]:
        data, tag = self.backend.read_back(self._key(key), limit)
        self._down.take(len(data))
        return data, tag

    def write(self, key: str, data: bytes, *, bulk: bool = False) -> None:
        self._up.take(len(data))
        self.backend.write(self._key(key), data, bulk=bulk)

    def replace(self, key: str, data: bytes) -> None:
        self._up.take(len(data))
        self.backend.replace(self._key(key), data)

    def create(self, key: str, data: bytes) -> None:
        self.backend.create(self._key(key), data)

    def stat(self, key: str) -> Stored | None:
        return self.backend.stat(self._key(key))

    def objects(self, folder: str, prefix: str = "", limit: int | None = None) -> list[Stored]:
        return self.backend.objects(self._key(folder), prefix, limit)

    def children(self, limit: int | None = None) -> list[str]:
        return self.backend.children(self.address.key, limit)

    def delete(self, keys: Sequence[str]) -> set[str]:
        """Returns the keys whose bytes the store keeps as old versions."""
        hidden = set(self.backend.delete([self._key(key) for key in keys]) or ())
        return {key for key in keys if self._key(key) in hidden}

    def remove_empty_folder(self, folder: str = "") -> None:
        self.backend.remove_empty_folder(self._key(folder).rstrip("/"))

    def _key(self, key: str) -> str:
        return f"{self.address.key}/{key}"


def open_backend(service: str, options: S3Options, extra: StorageOptions) -> Backend:
    if not service:
        return DiskBackend()
    if borrow_backend and service != "s3://" and not service.startswith(_SFTP):
        return borrow_backend(service, extra)
    with _opening:
        return _connection(service, options, extra, retry_policy, _credentials_fingerprint())


def _credentials_fingerprint() -> object:
    """A value that changes with the credentials. A client reads them once, so must be replaced."""
    seen: list[object] = [i for i in os.environ.items() if i[0].startswith(_CREDENTIAL_VARIABLES)]
    for variable, default in _AWS_FILES.items():
        with suppress(OSError):
            status = os.stat(os.path.expanduser(os.environ.get(variable, default)))
            seen.append((variable, status.st_ino, status.st_size, status.st_mtime_ns))
    return tuple(seen)


@lru_cache(maxsize=8)
def _connection(
    service: str,
    options: S3Options,
    extra: StorageOptions,
    retry_policy: RetryPolicy,
    _fingerprint: object,
) -> Backend:
    """Create a backend. It is reused until its options or the credentials change."""
    if service == "s3://":
        if s3_process.started:
            return cast(Backend, s3_process.started.backend(options, retry_policy, extra))
        from syncer.stores.s3.backend import S3Backend

        return S3Backend(options, retry_policy, extra)
    if service.startswith(_SFTP):
        if find_spec("asyncssh") is None:
            raise missing_extra(service, "sftp")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="asyncssh")  # it warns of its own old ciphers
            from syncer.stores.sftp.backend import SftpBackend

        return SftpBackend(service, retry_policy)
    from syncer.stores.fsspec_backend import FsspecBackend

    return FsspecBackend(service, retry_policy, extra)
