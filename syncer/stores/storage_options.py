"""Keyword arguments for an fsspec filesystem, which often hold keys."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from manifests.base.errors import UsageError
from manifests.base.text import did_you_mean
from syncer.stores.address import Address

# The rest of s3fs's arguments act only on its file API, which runsync does not use.
_S3_TYPES: dict[str, type] = {
    **dict.fromkeys(("key", "secret", "token", "profile", "endpoint_url"), str),
    **dict.fromkeys(("anon", "use_ssl"), bool),
    **dict.fromkeys(("client_kwargs", "config_kwargs"), dict),
}
_TYPE_NAMES = {str: "a string", bool: "true or false", dict: "a table"}
_SHORTEST_SECRET = 6
_NOT_SECRET = ("endpoint_url", "region_name", "profile", "account_name", "project")


@dataclass(frozen=True)
class StorageOptions:
    """Kept pickled, so that it can key the cache of connections and reach the S3 process."""

    pickled: bytes = field(default=b"", repr=False)

    @classmethod
    def of(cls, options: Mapping[str, Any] | None) -> "StorageOptions":
        if options is not None and not isinstance(options, Mapping):
            raise UsageError("storage_options is not a mapping", "Give a dict, as for fsspec.")
        if not options:
            return cls()
        import pickle

        try:
            return cls(pickle.dumps(dict(options)))
        except (pickle.PicklingError, TypeError, AttributeError):
            raise UsageError(
                "storage_options cannot be pickled, so it cannot reach runsync's worker process",
                "Give plain values, such as strings.",
            ) from None

    def __bool__(self) -> bool:
        return bool(self.pickled)

    def as_dict(self) -> dict[str, Any]:
        import pickle

        return dict(pickle.loads(self.pickled)) if self else {}

    def require_usable_for(self, address: Address) -> None:
        """Refuse what would have no effect."""
        if self and not takes_storage_options(address):
            remedy = "Put its settings in ~/.ssh/config." if address.service else "Drop them."
            raise UsageError(f"storage_options do not apply to {address}", remedy)
        for key, value in self.as_dict().items() if self and address.service == "s3://" else ():
            if key not in _S3_TYPES:
                raise UsageError(
                    f"storage_options.{key} is not used for S3{did_you_mean(str(key), _S3_TYPES)}",
                    f"The keys are {', '.join(_S3_TYPES)}.",
                )
            if not isinstance(value, _S3_TYPES[key] | None):
                message = f"storage_options.{key} must be {_TYPE_NAMES[_S3_TYPES[key]]}"
                raise UsageError(message, "Correct it, then run the command again.")

    def hidden_in(self, text: str) -> str:
        """A library's error may quote its arguments."""
        for value in sorted(_strings(self.as_dict()), key=len, reverse=True):
            if len(value) >= _SHORTEST_SECRET:
                text = text.replace(value, "***").replace(repr(value)[1:-1], "***")
        return text


def takes_storage_options(address: Address) -> bool:
    return bool(address.service) and not address.service.startswith(("sftp://", "ssh://"))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([each for key, each in value.items() if key not in _NOT_SECRET])
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _strings(each)
