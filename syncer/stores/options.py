"""How to reach a store."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from manifests.base.errors import UsageError

_ARCHIVE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")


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
    """Options that are left unset come from the standard AWS settings and RUNSYNC_PASSWORD."""

    profile: str | None = None
    endpoint_url: str | None = None
    sse: str | None = None
    sse_kms_key_id: str | None = None
    storage_class: str | None = None
    password: str | None = field(default=None, repr=False)
    password_file: str | None = None
    limit_rate: int | None = None  # bytes per second, in each direction

    def __post_init__(self) -> None:
        if (self.storage_class or "").upper() in _ARCHIVE_CLASSES:
            raise UsageError(
                f"Objects in storage class {self.storage_class} cannot be read back",
                "Use GLACIER_IR or STANDARD_IA.",
            )
        if self.sse_kms_key_id and self.sse == "AES256":
            raise UsageError("A KMS key cannot be used with --sse AES256", "Use --sse aws:kms.")
        if self.limit_rate is not None and self.limit_rate < 1000:
            raise UsageError(f"{self.limit_rate} bytes per second is too slow", "Give 1K or more.")

    def for_workers(self) -> "StoreOptions":
        """A copy without secrets, for Dask workers, which read them from their own environment."""
        return replace(self, profile=None, password=None, password_file=None)

    @property
    def s3(self) -> S3Options:
        sse = self.sse or ("aws:kms" if self.sse_kms_key_id else None)
        storage_class = self.storage_class and self.storage_class.upper()
        return S3Options(self.profile, self.endpoint_url, sse, self.sse_kms_key_id, storage_class)
