"""Turn a password into a run's cipher."""

import os
import threading
from functools import cached_property
from pathlib import Path

from manifests.base.errors import UsageError
from syncer.format.cipher import AesGcm, Cipher, Derivation, WrappedKey
from syncer.stores.options import StoreOptions

_KEY_PLACE = "key"


class PasswordRequiredError(UsageError):
    code = "password-required"


class NewPasswordRequiredError(PasswordRequiredError):
    """The password is for a new key, so the prompt must ask twice."""


class WrongPasswordError(UsageError):
    code = "wrong-password"


_derived: dict[tuple[bytes, Derivation], AesGcm] = {}
_deriving = threading.Lock()


class Keyring:
    """A new run reuses the salt of a run that was opened before, so a backup runs Argon2 once."""

    def __init__(self, options: StoreOptions) -> None:
        self._options = options
        self._derivation: Derivation | None = None

    @cached_property
    def password(self) -> bytes | None:
        options = self._options
        if options.password is not None:
            password = os.fsencode(options.password)
        elif options.password_file is not None:
            password = _read_password(Path(options.password_file))
        else:
            return os.fsencode(os.environ.get("RUNSYNC_PASSWORD", "")) or None
        if not password:
            raise UsageError("The password is empty", "Give one of at least a few words.")
        return password

    @property
    def is_given(self) -> bool:
        options = self._options
        return bool(options.password or options.password_file or os.environ.get("RUNSYNC_PASSWORD"))

    def require_password(self, url: str, *, for_new_key: bool = False) -> bytes:
        if self.password is None:
            raise (NewPasswordRequiredError if for_new_key else PasswordRequiredError)(
                f"{url} needs a password for its encryption",
                "Set RUNSYNC_PASSWORD, or pass --password-file FILE.",
            )
        return self.password

    def unlock(self, key: WrappedKey, url: str) -> Cipher:
        try:
            secret = self._wrapper(key.derivation, url).open(bytes.fromhex(key.wrapped), _KEY_PLACE)
        except ValueError:
            raise WrongPasswordError(
                f"The password for {url} is wrong", "Check RUNSYNC_PASSWORD or --password-file."
            ) from None
        self._derivation = self._derivation or key.derivation
        return AesGcm(secret, key)

    def new_cipher(self, url: str) -> Cipher:
        self.require_password(url, for_new_key=True)
        with _deriving:
            self._derivation = self._derivation or Derivation(salt=os.urandom(16).hex())
        secret = os.urandom(32)
        wrapped = self._wrapper(self._derivation, url).seal(secret, _KEY_PLACE)
        return AesGcm(secret, WrappedKey(derivation=self._derivation, wrapped=wrapped.hex()))

    def _wrapper(self, derivation: Derivation, url: str) -> AesGcm:
        from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

        password = self.require_password(url)
        with _deriving:
            if (password, derivation) not in _derived:
                secret = Argon2id(
                    salt=bytes.fromhex(derivation.salt),
                    length=32,
                    iterations=derivation.iterations,
                    lanes=derivation.lanes,
                    memory_cost=derivation.memory_kib,
                ).derive(password)
                _derived[password, derivation] = AesGcm(secret)
            return _derived[password, derivation]


def _read_password(file: Path) -> bytes:
    """The first line, without the BOM and line end that an editor may add."""
    try:
        with file.open("rb") as opened:
            return opened.readline(2**16).removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n")
    except OSError as error:
        raise UsageError(
            f"The password file {file} cannot be read: {error.strerror}", "Check --password-file."
        ) from None
