"""Read the stores that the user has named in config.toml."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, ValidationError

from manifests.base.errors import UsageError
from manifests.base.text import command, decode_saved_text
from manifests.base.validation import Table, first_mistake, require
from manifests.model.paths import STATE_FOLDER
from syncer.stores.address import Address, is_url
from syncer.stores.named import NamedStore, PasswordCommand, refuse_config_inside
from syncer.stores.storage_options import StorageOptions

_MAX_SIZE = 2**20


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and "\0" not in value


def _is_command(value: object) -> bool:
    return all(map(_is_text, value)) if value and isinstance(value, list) else _is_text(value)


_Text = Annotated[str, BeforeValidator(require(_is_text, "must be a string with some text"))]
_place = require(
    lambda v: is_url(v) or f"{v}/".startswith(("/", "~/")),
    "must be a URL such as s3://bucket/runs, or a path that begins with / or ~/",
)
_command = require(_is_command, "must be a command line, or a list of its words")


class _Store(Table):
    url: Annotated[_Text, AfterValidator(_place)]
    endpoint_url: _Text | None = None
    endpoint: _Text | None = None
    profile: _Text | None = None
    password_file: _Text | None = None
    password_command: Annotated[str | list[str], BeforeValidator(_command)] | None = None
    encrypt: bool | None = None
    storage_options: dict[str, Any] = {}


class _File(Table):
    stores: dict[str, Any] = {}


class _OneStore(Table):
    stores: dict[str, _Store]


class Config(NamedTuple):
    """A table is checked only when it is used, so a mistake in one spares the other stores."""

    file: Path
    tables: dict[str, Any]

    def store(self, name: str) -> NamedStore:
        try:
            table = _OneStore.model_validate({"stores": {name: self.tables[name]}}).stores[name]
        except ValidationError as error:
            raise _mistake(self.file, first_mistake(error, _OneStore)) from None
        for one, other in (("endpoint_url", "endpoint"), ("password_file", "password_command")):
            if getattr(table, one) and getattr(table, other):
                raise _mistake(self.file, f"stores.{name} has both {one} and {other}; keep one")
        try:
            return _named(name, table, self.file)
        except UsageError as error:
            message = f"{self.file}: stores.{name}: {error.message}"
            raise UsageError(message, error.remedy) from None


def config_file() -> Path:
    """A relative path would be found in the current directory, which may be a run's."""
    if given := os.path.expanduser(os.environ.get("RUNSYNC_CONFIG", "")):
        if not os.path.isabs(given):
            raise UsageError(
                f"RUNSYNC_CONFIG is the relative path {given}, which could lead into a run",
                f"Give an absolute one: RUNSYNC_CONFIG={command(os.path.abspath(given))}",
            )
        return Path(given)
    folder = os.environ.get("XDG_CONFIG_HOME", "")  # its specification ignores a relative one
    base = folder if os.path.isabs(folder) else os.path.expanduser("~/.config")
    return Path(base, "runsync", "config.toml")


def read_config() -> Config:
    file = config_file()
    is_expected = os.environ.get("RUNSYNC_CONFIG") or (file.is_absolute() and os.path.lexists(file))
    if not is_expected:
        return Config(file, {})
    for folder in (*file.parents, *Path(os.path.realpath(file)).parents):
        if os.path.lexists(folder / STATE_FOLDER):
            refuse_config_inside(folder, file)
    try:
        document = tomllib.loads(_text_of(file))
        _refuse_misplaced_store(document, file)
        tables = _File.model_validate(document).stores
    except ValidationError as error:
        raise _mistake(file, first_mistake(error, _File)) from None
    except (ValueError, RecursionError) as error:
        raise _mistake(file, f"the file is not valid TOML: {error}") from None
    return Config(file, tables)


def with_own_secrets(sent: NamedStore) -> NamedStore:
    """On a Dask worker: its own entry for the store, if it has one with the same URL."""
    config = read_config()
    own = config.store(sent.name) if sent.name in config.tables else None
    return own if own and own.address == sent.address else sent._replace(is_sent=False)


def _refuse_misplaced_store(document: dict[str, Any], file: Path) -> None:
    """rclone's and the AWS files begin a store with its name alone."""
    for name, table in document.items():
        if name != "stores" and isinstance(table, dict) and "url" in table:
            raise _mistake(file, f"[{name}] is not a known table (did you mean [stores.{name}]?)")


def _text_of(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            data = opened.read(_MAX_SIZE + 1)
        if len(data) > _MAX_SIZE:
            raise UsageError(f"{file} is too large for a settings file", "Check RUNSYNC_CONFIG.")
        return decode_saved_text(data)
    except OSError as error:
        message = f"The settings file {file} cannot be read: {error.strerror}"
        raise UsageError(message, "Check the file, and RUNSYNC_CONFIG.") from None
    except UnicodeError:
        raise UsageError(f"The settings file {file} is not UTF-8", "Save it as UTF-8.") from None


def _named(name: str, table: _Store, file: Path) -> NamedStore:
    address, endpoint = Address.parse(table.url), table.endpoint_url or table.endpoint
    if (endpoint or table.profile) and address.service != "s3://":
        raise UsageError(f"S3 options do not apply to {address}", "Drop them, or use s3://")
    extra = StorageOptions.of(table.storage_options)
    extra.require_usable_for(address)
    password_file, words = table.password_file, table.password_command
    return NamedStore(
        name=name,
        address=address,
        file=file,
        endpoint_url=endpoint,
        profile=table.profile,
        password_file=password_file and str(file.parent / os.path.expanduser(password_file)),
        password_command=PasswordCommand(words, name, file) if words else None,
        encrypt=table.encrypt,
        storage_options=extra,
    )


def _mistake(file: Path, problem: str) -> UsageError:
    return UsageError(f"{file}: {problem}", "Correct the file, then run the command again.")
