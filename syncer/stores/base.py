"""The interface of a backend. tests/stores/test_store_contract.py tests each one against it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from manifests.base.errors import UnavailableError


class Stored(NamedTuple):
    name: str
    size: int
    tag: str  # changes whenever the object is rewritten
    modified: float


class MissingKeyError(Exception):
    """The store answered, and has no such key."""


class KeyExistsError(Exception):
    """A create-only write found the key in use, perhaps by its own earlier attempt."""


class CreateUnsupportedError(Exception):
    """The store cannot make a write conditional."""


class DeniedError(UnavailableError):
    """The store knows the credentials, and does not allow them this request."""


class Backend(ABC):
    """Must be thread-safe. A call that gets no definite answer raises UnavailableError."""

    @abstractmethod
    def read(self, key: str, offset: int, length: int) -> bytes:
        """Return `length` bytes, or fewer only if the object ends first."""

    @abstractmethod
    def read_back(self, key: str, limit: int) -> tuple[bytes, str]:
        """Return up to `limit` bytes from the storage itself, bypassing caches, and the tag."""

    @abstractmethod
    def write(self, key: str, data: bytes, *, bulk: bool = False) -> None:
        """Durably store a key that nobody else writes. The write is atomic unless `bulk`."""

    def replace(self, key: str, data: bytes) -> None:
        """Store a pack atomically, at a key that may be in use or that others may write too."""
        self.write(key, data)

    @abstractmethod
    def create(self, key: str, data: bytes) -> None:
        """Write only if the key is free. Some stores ignore the condition, so probe them first."""

    @abstractmethod
    def stat(self, key: str) -> Stored | None: ...

    @abstractmethod
    def objects(self, folder: str, prefix: str = "", limit: int | None = None) -> list[Stored]:
        """The objects directly in `folder` whose names start with `prefix`, sorted.

        With `limit`, they must be the first in that order, whatever order the store lists in.
        """

    @abstractmethod
    def children(self, folder: str, limit: int | None = None) -> list[str]:
        """The names directly in `folder`. A subfolder's name ends in a slash."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> Sequence[str] | None:
        """Delete the keys. A key that is already gone is not an error.

        A store with versioning returns the keys that it only hid, and whose bytes it keeps.
        """

    def remove_empty_folder(self, folder: str) -> None:  # noqa: B027 - object stores have none
        pass
