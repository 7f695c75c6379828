"""How to reach a store."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from manifests.base.errors import UsageError
from syncer.stores.named import NamedStore
from syncer.stores.storage_options import StorageOptions

_ARCHIVE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")
_PROFILE_VARIABLES = ("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")


class S3Options(NamedTuple):
    profile: str | None = None
    endpoint_url: str | None = None
    sse: str | None = None
    sse_kms_key_id: str | None = None
    storage_class: str | None = None

    def __bool__(self) -> bool:
        return any(self)


@dataclass(frozen=True, kw_only=True)
class StoreOptions:
    """Options that are left unset come from the environment, and then from config.toml."""

    profile: str | None = None
    endpoint_url: str | None = None
    sse: str | None = None
    sse_kms_key_id: str | None = None
    storage_class: str | None = None
    password: str | None = field(default=None, repr=False)
    password_file: str | None = None
    limit_rate: int | None = None  # bytes per second, in each direction
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False, hash=False)
    # runsync sets this when a URL is given as NAME:PATH.
    _named: NamedStore | None = field(default=None, repr=False, hash=False)

    def __post_init__(self) -> None:
        if (self.storage_class or "").upper() in _ARCHIVE_CLASSES:
            raise UsageError(
                f"Objects in storage class {self.storage_class} cannot be read back",
                "Use GLACIER_IR or STANDARD_IA.",
            )
        if self.sse_kms_key_id and self.sse == "AES256":
            raise UsageError("A KMS key cannot be used with --sse AES256", "Use --sse aws:kms.")
        if not isinstance(self.limit_rate, int | float | None):
            raise UsageError(
                f"limit_rate is {self.limit_rate!r}", "Give bytes per second, as an int."
            )
        if self.limit_rate is not None and self.limit_rate < 1000:
            raise UsageError(f"{self.limit_rate} bytes per second is too slow", "Give 1K or more.")
        StorageOptions.of(self.storage_options)

    @property
    def named(self) -> NamedStore | None:
        return self._named

    def with_named(self, named: NamedStore | None) -> "StoreOptions":
        return replace(self, _named=named)

    @property
    def must_encrypt(self) -> bool:
        return bool(self.named and self.named.encrypt)

    def for_workers(self, service: str = "s3://") -> "StoreOptions":
        """A copy without secrets, for Dask workers, which have their own environment and file."""
        return replace(
            self,
            endpoint_url=self.s3_for(service).endpoint_url,
            profile=None,
            password=None,
            password_file=None,
            storage_options=None,
            _named=self.named and self.named.without_secrets(),
        )

    @property
    def for_filesystem(self) -> StorageOptions:
        from_file = self.named.storage_options.as_dict() if self.named else {}
        if self.profile:
            from_file = {k: v for k, v in from_file.items() if k not in ("key", "secret", "token")}
        return StorageOptions.of({**from_file, **(self.storage_options or {})})

    def s3_for(self, service: str) -> S3Options:
        """`s3`, with the profile and the endpoint from whichever source comes first."""
        if service != "s3://":
            return self.s3
        named = self.named
        given = _connection_in(self.storage_options or {})
        in_table = _connection_in(named.storage_options.as_dict() if named else {})
        profile = (named.profile if named else None) or in_table.profile
        endpoint = (named.endpoint_url if named else None) or in_table.endpoint_url
        # botocore reads the environment itself, for whatever is None here.
        return self.s3._replace(
            profile=self.profile or given.profile or _unless_set(_PROFILE_VARIABLES, profile),
            endpoint_url=self.endpoint_url
            or given.endpoint_url
            or _unless_set(_ENDPOINT_VARIABLES, endpoint),
        )

    @property
    def s3(self) -> S3Options:
        sse = self.sse or ("aws:kms" if self.sse_kms_key_id else None)
        storage_class = self.storage_class and self.storage_class.upper()
        return S3Options(self.profile, self.endpoint_url, sse, self.sse_kms_key_id, storage_class)


def _connection_in(storage_options: Mapping[str, Any]) -> S3Options:
    """s3fs takes the endpoint in either of two places."""
    nested = storage_options.get("client_kwargs") or {}
    endpoint = storage_options.get("endpoint_url") or nested.get("endpoint_url")
    return S3Options(storage_options.get("profile"), endpoint)


def _unless_set(variables: tuple[str, ...], value: str | None) -> str | None:
    return None if any(map(os.environ.get, variables)) else value
