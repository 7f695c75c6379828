"""What a backend must do. tests/stores/test_store_contract.py holds every backend to it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple


class Stored(NamedTuple):
    name: str
    size: int
    tag: str  # changes whenever the object is rewritten
    modified: float


class MissingKeyError(Exception):
    """The store answered, and has no such key."""


class KeyExistsError(Exception):
    """A create found the key taken, perhaps by its own earlier attempt."""


class CreateUnsupportedError(Exception):
    """The store cannot make a write conditional."""


class Backend(ABC):
    """Thread-safe. Whatever keeps a call from a sure answer raises UnavailableError."""

    @abstractmethod
    def read(self, key: str, offset: int, length: int) -> bytes:
        """Fewer bytes only where the object ends."""

    @abstractmethod
    def read_back(self, key: str, limit: int) -> tuple[bytes, str]:
        """Up to `limit` bytes from the medium itself, past any cache, and the object's tag."""

    @abstractmethod
    def write(self, key: str, data: bytes, *, bulk: bool = False) -> None:
        """Durably store a key that nobody else writes. Unless `bulk`, all at once or not at all."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> None:
        """Write only if the key is free. Some stores ignore the condition; probe them."""

    @abstractmethod
    def stat(self, key: str) -> Stored | None: ...

    @abstractmethod
    def objects(self, folder: str, prefix: str = "", limit: int | None = None) -> list[Stored]:
        """The objects directly in `folder` whose names start with `prefix`, sorted."""

    @abstractmethod
    def children(self, folder: str, limit: int | None = None) -> list[str]:
        """Names directly in `folder`; those of folders end in a slash."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """A key that is already gone is no error."""

    def remove_empty_folder(self, folder: str) -> None:  # noqa: B027 - object stores have none
        pass
