"""AES-256-GCM under a random key per run, wrapped with Argon2id."""

import os
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field

from manifests.base.documents import Model

NONCE_SIZE, TAG_SIZE = 12, 16


class Derivation(Model):
    """Argon2id parameters, bounded so that a store cannot cost a reader hours or gigabytes."""

    kdf: Literal["argon2id"] = "argon2id"
    salt: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    memory_kib: Annotated[int, Field(ge=2**16, le=2**18)] = 2**16
    iterations: Annotated[int, Field(ge=3, le=16)] = 3
    lanes: Annotated[int, Field(ge=1, le=16)] = 4


class WrappedKey(Model):
    derivation: Derivation
    wrapped: Annotated[str, Field(pattern=r"^[0-9a-f]{120}$")]


class Cipher:
    """The base class does not encrypt. `place` is associated data: where the bytes are stored."""

    key: WrappedKey | None = None
    overhead = 0  # the bytes that sealing adds

    def seal(self, data: bytes, place: str) -> bytes:
        return data

    def peek(self, data: memoryview) -> Callable[[int], bytes]:
        """A reader of the piece at the start of `data`, to find its end. It checks nothing."""
        position = 0

        def read(size: int) -> bytes:
            nonlocal position
            position += size
            return bytes(data[position - size : position])

        return read

    def open(self, data: bytes | memoryview, place: str) -> bytes | memoryview:
        """Raises ValueError for bytes that were changed or moved."""
        return data


PLAIN = Cipher()


class AesGcm(Cipher):
    overhead = NONCE_SIZE + TAG_SIZE

    def __init__(self, secret: bytes, key: WrappedKey | None = None) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._aead, self.key = AESGCM(secret), key
        self._secret = secret

    def peek(self, data: memoryview) -> Callable[[int], bytes]:
        from cryptography.hazmat.primitives import ciphers

        read = super().peek(data)
        mode = ciphers.modes.GCM(read(NONCE_SIZE))
        decryptor = ciphers.Cipher(ciphers.algorithms.AES(self._secret), mode).decryptor()
        return lambda size: decryptor.update(read(size))

    def seal(self, data: bytes, place: str) -> bytes:
        nonce = os.urandom(NONCE_SIZE)
        return nonce + self._aead.encrypt(nonce, data, place.encode())

    def open(self, data: bytes | memoryview, place: str) -> bytes:
        from cryptography.exceptions import InvalidTag

        try:
            return self._aead.decrypt(data[:NONCE_SIZE], data[NONCE_SIZE:], place.encode())
        except InvalidTag:
            raise ValueError("it fails authentication") from None
