"""A store that config.toml names, so that `team:scan1` can stand for a URL and its settings."""

import os
from pathlib import Path
from typing import NamedTuple

from manifests.base.errors import UnavailableError, UsageError
from syncer.stores.address import Address
from syncer.stores.storage_options import StorageOptions

_COMMAND_SECONDS = 120


class PasswordCommand:
    """Its words may hold a secret, so no message or repr shows them."""

    def __init__(self, words: str | list[str], store: str, file: Path) -> None:
        self._words = ["/bin/sh", "-c", words] if isinstance(words, str) else words
        self._subject, self._file = f"The password_command of the store {store}", file
        self._output: bytes | None = None

    def output(self) -> bytes:
        """Keeps the output, so that `runsync run` does not ask again at each checkpoint."""
        if self._output is None:
            self._output = self._run()
        return self._output

    def _run(self) -> bytes:
        import subprocess

        remedy = f"Try it by hand. It is in {self._file}"
        try:
            # The current directory may be a run's, and stdin may be an export or the agent's.
            done = subprocess.run(
                self._words,
                cwd=self._file.parent,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                timeout=_COMMAND_SECONDS,
            )
        except OSError as error:
            raise UsageError(f"{self._subject} cannot start: {error.strerror}", remedy) from None
        except subprocess.TimeoutExpired:
            message = f"{self._subject} did not end within {_COMMAND_SECONDS} s"
            raise UnavailableError(message, remedy) from None
        if done.returncode:
            raise UsageError(f"{self._subject} failed with exit {done.returncode}", remedy)
        if not done.stdout.strip():
            raise UsageError(f"{self._subject} printed no password", remedy)
        return done.stdout


class NamedStore(NamedTuple):
    name: str
    address: Address
    file: Path
    endpoint_url: str | None = None
    profile: str | None = None
    password_file: str | None = None
    password_command: PasswordCommand | None = None
    encrypt: bool | None = None
    storage_options: StorageOptions = StorageOptions()
    is_sent: bool = False  # it came from another machine, without its secrets

    @property
    def expects_encryption(self) -> bool:
        """A password says so too, wherever the password that is used comes from."""
        has_password = bool(self.password_file or self.password_command)
        return has_password if self.encrypt is None else self.encrypt

    def below(self, path: str) -> Address:
        if {".", ".."} & set(path.split("/")):
            raise UsageError(
                f"{self.name}:{path} has a dotted part, which could lead out of the store",
                f"Write {self.name}:NAME for a run, or {self.name}: for all of them.",
            )
        return self.address.child(path.strip("/")) if path.strip("/") else self.address

    def shorthand(self, address: Address) -> str | None:
        """`address` as NAME:PATH, if it is in this store."""
        root, text = str(self.address).rstrip("/") + "/", f"{address}/"
        return f"{self.name}:{text[len(root) : -1]}" if text.startswith(root) else None

    def without_secrets(self) -> "NamedStore":
        encrypt = self.expects_encryption or self.encrypt
        return NamedStore(self.name, self.address, self.file, encrypt=encrypt, is_sent=True)


def refuse_config_inside(directory: Path, file: Path) -> None:
    """The agent, or whoever can write to the store, could make it run a command of their own."""
    around = (os.path.realpath(each) for each in (file, *file.parents))
    if any(Path(each).is_relative_to(os.path.realpath(directory)) for each in around):
        raise UsageError(
            f"{file} lies inside the run {directory}, so runsync does not trust it",
            "Keep the settings outside every run, and point RUNSYNC_CONFIG at them.",
        )
