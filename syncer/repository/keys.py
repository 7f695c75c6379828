"""Turn a password into a run's cipher."""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from manifests.base.errors import RunsyncError, UsageError
from syncer.format.cipher import AesGcm, Cipher, Derivation, WrappedKey
from syncer.stores.options import StoreOptions

_KEY_PLACE = "key"


class PasswordRequiredError(UsageError):
    code = "password-required"


class NewPasswordRequiredError(PasswordRequiredError):
    """The password is for a new key, so the prompt must ask twice."""


class WrongPasswordError(UsageError):
    code = "wrong-password"


class _Source(NamedTuple):
    name: str
    read: Callable[[], bytes]
    is_for_this_store: bool
    is_given: bool = True
    file: str | None = None


_derived: dict[tuple[bytes, Derivation], AesGcm] = {}
_deriving = threading.Lock()


class Keyring:
    """A new run reuses the salt of a run that was opened before, so a backup runs Argon2 once."""

    def __init__(self, options: StoreOptions) -> None:
        self._derivation: Derivation | None = None
        self._source = _first_source(options)
        self._outcome: bytes | RunsyncError | None = None
        self._reading = threading.Lock()

    @property
    def password(self) -> bytes | None:
        """Read on first use, and only once even if that fails, as many runs share a keyring."""
        with self._reading:
            if self._source and self._outcome is None:
                try:
                    self._outcome = self._source.read() or UsageError(
                        "The password is empty", "Give one of at least a few words."
                    )
                except RunsyncError as error:
                    self._outcome = error
        if isinstance(self._outcome, RunsyncError):
            raise self._outcome
        return self._outcome

    @property
    def is_given(self) -> bool:
        return self._source is not None and self._source.is_given

    @property
    def is_for_this_store(self) -> bool:
        """A password in the environment may be meant for other stores, unless this expects one."""
        return self._source is not None and self._source.is_for_this_store

    def share_file_with(self, other: "Keyring") -> None:
        """A file that both use may be a pipe, which can be read only once."""
        own, theirs = self._source, other._source
        if own and theirs and own.file and own.file == theirs.file:
            self._source = own._replace(read=lambda: other.password or b"")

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
            remedy = f"Check {self._source.name if self._source else 'it'}."
            raise WrongPasswordError(f"The password for {url} is wrong", remedy) from None
        self._derivation = self._derivation or key.derivation
        return AesGcm(secret, key)

    def new_cipher(self, url: str) -> Cipher:
        derivation, secret = self.new_derivation(url), os.urandom(32)
        wrapped = self._wrapper(derivation, url).seal(secret, _KEY_PLACE)
        return AesGcm(secret, WrappedKey(derivation=derivation, wrapped=wrapped.hex()))

    def new_derivation(self, url: str) -> Derivation:
        """The one that a new run would get."""
        self.require_password(url, for_new_key=True)
        with _deriving:
            self._derivation = self._derivation or Derivation(salt=os.urandom(16).hex())
            return self._derivation

    def derive_now(self, derivation: Derivation, url: str) -> None:
        """Argon2 takes 64 MiB, so a push runs it before packs fill the memory."""
        self._wrapper(derivation, url)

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


def _first_source(options: StoreOptions) -> _Source | None:
    """Flags beat the environment, which beats config.toml."""

    def in_file(file: str, name: str, is_for_this_store: bool) -> _Source:
        return _Source(name, partial(read_password, file, name), is_for_this_store, file=file)

    if (password := options.password) is not None:
        is_given = bool(password)
        return _Source("the password", partial(os.fsencode, password), is_given, is_given)
    if options.password_file is not None:
        return in_file(options.password_file, "--password-file", True)
    named = options.named
    is_meant = bool(named and named.expects_encryption)
    if file := os.environ.get("RUNSYNC_PASSWORD_FILE"):
        return in_file(os.path.expanduser(file), "RUNSYNC_PASSWORD_FILE", is_meant)
    if password := os.environ.get("RUNSYNC_PASSWORD"):
        return _Source("RUNSYNC_PASSWORD", partial(os.fsencode, password), is_meant)
    if named is None:
        return None
    where = f"of the store {named.name} in {named.file}"
    if named.password_file:
        return in_file(named.password_file, f"password_file {where}", is_meant)
    if command := named.password_command:
        return _Source(f"password_command {where}", lambda: _first_line(command.output()), is_meant)
    return None


def _first_line(data: bytes) -> bytes:
    """Without the BOM and line end that an editor may add."""
    return data.partition(b"\n")[0].removeprefix(b"\xef\xbb\xbf").rstrip(b"\r")


def read_password(file: str, source: str) -> bytes:
    try:
        with open(file, "rb") as opened:
            return _first_line(opened.readline(2**16))
    except OSError as error:
        raise UsageError(
            f"The password file {file} cannot be read: {error.strerror}", f"Check {source}."
        ) from None
