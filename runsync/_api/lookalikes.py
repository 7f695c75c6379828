"""Expand a named store, and refuse names that mean something else to other tools."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from manifests.base.errors import UsageError
from manifests.base.text import closest, command, without_secrets
from syncer.stores.address import Address, is_url
from syncer.stores.named import NamedStore

if TYPE_CHECKING:
    from syncer.stores.config import Config

_MISTYPED_URL = re.compile(
    r"(?i)(s3a?|sftp|ssh|gc?s|az|abfss?|file)(?::/?|//|;//|:\\\\)(.*)", re.DOTALL
)
# scp's rule: a colon before the first slash ends the host's name.
_SCP = re.compile(r"((?:[\w.-]+@)?(?:\w[\w.-]*|\[[0-9A-Fa-f:]+\])):(.*)", re.DOTALL)
_SHORTHAND = re.compile(r"(\w[\w.-]*):(?!//)(.*)", re.DOTALL)
_TIMESTAMP = re.compile(r"[^/:@]*\d{4}-?\d\d-?\d\d[T_-]\d\d:\d\d")
_PASSWORD = re.compile(r"^([\w.-]+):[^/@]*@([\w.-]+):?")
_FILE_WITH_HOST = re.compile(r"(?i)file://(\w[^/]*)(/.+)", re.DOTALL)
# A shell drops the backslash of an unquoted `C:\runs`.
_WINDOWS = re.compile(r"(?:([A-Za-z]):[\\/](?!/)|([A-Z]):(?!/)|(?=\.{0,2}\\))(.*)", re.DOTALL)
# Kubernetes leaves $(NAME) as it is if NAME is not defined, and systemd and cron expand little.
_VARIABLE = re.compile(r"\$(?:\(\w+\)|\{[^/]+\}|[A-Z_][A-Z_\d]+\b)")
_BLANKS = " \t\r\n\xa0\u200b\ufeff"
_QUOTES = "\"'`<>\u2018\u2019\u201c\u201d"
_SESSION_FILE = re.compile(r"(?i)[^/]\.runsync\Z")
_DOCUMENT = re.compile(r"(?i)[^/]\.(jsonl?|md|txt|html?|db|sqlite3?)\Z")
_ARCHIVE = re.compile(r"(?i)[^/]\.(zip|7z|rar|tar|tgz|tbz2?|txz|tzst|gz|bz2|xz|zst|tar\.\w+)\Z")


class Expanded(NamedTuple):
    url: str
    named: NamedStore | None = None


def expand(url: str | os.PathLike[str]) -> Expanded:
    """The URL that NAME:PATH stands for. config.toml is read only for text of that shape."""
    text = os.fspath(url)
    if not (match := _SHORTHAND.fullmatch(text)) or _TIMESTAMP.match(text):
        return Expanded(text)
    is_here = os.path.lexists(text)
    try:
        config = _config()
    except UsageError:
        if is_here:
            return Expanded(text)
        raise
    if match[1] not in config.tables:
        if not is_here and (meant := closest(match[1], config.tables)):
            rest = _PASSWORD.sub(r"\1@\2:", text).partition(":")[2]
            raise UsageError(
                f"There is no store named {match[1]} in {config.file}",
                f"Did you mean {command(f'{meant}:{rest}')}? For a server, write sftp://HOST/PATH, "
                "and for a folder on this machine, begin with ./",
            )
        return Expanded(text)
    if is_here:
        raise UsageError(
            f"{text} is both a path on this machine and a place in the store {match[1]}",
            f"For the path, write {command(f'./{text}')}. For the store, run this elsewhere.",
        )
    named = config.store(match[1])
    return Expanded(str(named.below(match[2])), named)


def is_shorthand(text: str) -> bool:
    """For where a directory is expected, so that no mistake in config.toml is reported."""
    with suppress(UsageError):
        return expand(text).named is not None
    return False


def expand_remembered(url: str, shorthand: str | None) -> Expanded:
    """Like a git remote, a remembered name follows the file."""
    if shorthand is None:
        return Expanded(url)
    config, (name, _, path) = _config(), shorthand.partition(":")
    if name not in config.tables:
        raise UsageError(
            f"This run goes to {shorthand}, but {config.file} has no store named {name}",
            f"Add that store again, or give a URL. It was {url}",
        )
    named = config.store(name)
    return Expanded(str(named.below(path)), named)


def as_typed(given: str, url: str) -> str:
    """For a suggested command: `url` by the name of its store, if the user's `given` had one."""
    named = expand(given).named
    return (named.shorthand(Address.parse(url)) if named else None) or url


def _config() -> "Config":
    from syncer.stores.config import read_config

    return read_config()


def refuse_lookalike(text: str, is_folder: Callable[[], bool], *, is_store: bool) -> None:
    """A folder that already has such a name is accepted, so that what was stored there opens."""
    error = _as_padded(text) or _as_stream(text) or _as_windows_path(text)
    error = error or (_as_variable(text) if is_store else None)
    error = error or (_as_file_on_host(text) if is_url(text) else _as_server(text, is_store))
    if (error := error or _as_archive(text) or _as_session_file(text)) and not is_folder():
        raise error


def is_session_file(text: str) -> bool:
    """Whether this names a local `.runsync` file. A trailing slash makes it a folder."""
    return bool(_SESSION_FILE.search(text)) and not Address.parse(text).service


def refuse_server_lookalike(text: str) -> None:
    """For the name of a session's file."""
    if not is_url(text) and _as_server(text, is_store=True):
        shown = _PASSWORD.sub(r"\1@\2:", text)
        raise UsageError(
            f"{shown} would be a local file",
            "For another machine, pipe it: runsync export ID - | ssh HOST runsync import -. "
            f"For a file on this one, write {command(f'./{shown}')}",
        )


def _as_padded(text: str) -> UsageError | None:
    """Pasting, or a file of variables, leaves blanks or quotes around a name."""
    bare = text.strip(_BLANKS + _QUOTES)
    if not is_url(bare):
        bare = text.strip(_BLANKS)
    if bare == text:
        return None
    shown = without_secrets(bare)
    return UsageError(
        f"{text.replace(bare, shown)!r} has a blank or a quote at one end",
        f"Give {command(shown)} instead." if bare else "Give a name.",
    )


def _as_variable(text: str) -> UsageError | None:
    if not (match := _VARIABLE.search(shown := without_secrets(text))):
        return None
    return UsageError(
        f"{shown} has a variable that nothing expanded, {match[0]}",
        "Define that variable where the command is written, or give its value.",
    )


def _as_stream(text: str) -> UsageError | None:
    if text != "-":
        return None
    return UsageError(
        "- stands for a pipe, but a folder or a store is expected",
        "Only export and import use pipes. For a folder with this name, write ./-",
    )


def _as_windows_path(text: str) -> UsageError | None:
    if not (match := _WINDOWS.fullmatch(text)):
        return None
    drive, path = match[1] or match[2], match[3].replace("\\", "/")
    if drive:
        remedy = f"In WSL, give {command(f'/mnt/{drive.lower()}/{path}')} instead."
    elif path.startswith("/"):
        remedy = "Give the path at which it is mounted."
    else:
        remedy = f"Give {command(path)} instead."
    return UsageError(
        f"{text} is a Windows path",
        f"{remedy} For a folder with this name, write {command(f'./{text}')}",
    )


def _as_file_on_host(text: str) -> UsageError | None:
    if not (match := _FILE_WITH_HOST.fullmatch(without_secrets(text))):
        return None
    shown, host, path = match[0], match[1], match[2]
    if host.lower() == "localhost":
        remedy = f"Give {command(f'file://{path}')} instead."
    else:
        remedy = (
            f"For that machine, give {command(f'sftp://{host}{path}')}. For a folder on this one, "
            f"write {command(f'/{host}{path}')} or {command(f'./{host}{path}')}"
        )
    return UsageError(f"{shown} names a host, but would be a folder below this one", remedy)


def refuse_document_lookalike(text: str) -> None:
    """For an export's destination, which would otherwise become a folder with a file's name."""
    is_file_name = _DOCUMENT.search(text) or _ARCHIVE.search(text)
    if is_file_name and not is_url(text) and not os.path.isdir(os.path.expanduser(text)):
        refuse_server_lookalike(text)
        name = re.sub(r"(?:\.tar)?\.\w+\Z", ".runsync", text)
        raise UsageError(
            f"{text} names a kind of file that runsync does not write",
            f"A session's file ends in .runsync: give {command(name)}",
        )


def _as_session_file(text: str) -> UsageError | None:
    if not is_session_file(text):
        return None
    return UsageError(
        f"{text} names one exported session, but a folder or a store is expected",
        f"Write it with {command('runsync', 'export', 'ID', text)}, "
        f"and read it with {command('runsync', 'import', text)}",
    )


def _as_server(text: str, is_store: bool) -> UsageError | None:
    text = _PASSWORD.sub(r"\1@\2:", text)
    if match := _MISTYPED_URL.fullmatch(text):
        scheme = match[1].lower()
        url = f"{scheme}://{'/' * (scheme == 'file')}{match[2]}"
    elif (match := _SCP.fullmatch(text)) and not _TIMESTAMP.match(text):
        path = match[2].removeprefix("~/")
        url = f"sftp://{match[1]}{path if path.startswith('/') else f'/~/{path}'}"
    else:
        return None
    remote = f"Give {command(url)} instead." if is_store else "Only the store can be remote."
    if is_store and not _MISTYPED_URL.fullmatch(text) and (name := _SHORTHAND.fullmatch(text)):
        key = f'"{name[1]}"' if "." in name[1] else name[1]  # in TOML, a bare dot nests a table
        remote += f" For a named store, add [stores.{key}] to runsync's config.toml."
    return UsageError(
        f"{text} would be a local path",
        f"{remote} For a folder on this machine, write {command(f'./{text}')}",
    )


def _as_archive(text: str) -> UsageError | None:
    if not _ARCHIVE.search(text):
        return None
    shown = without_secrets(text)
    if os.path.isfile(os.path.expanduser(text)):
        remedy = "Unpack it, and give the folder."
    else:
        remedy = (
            "Give a folder's name, and pack that folder afterwards. "
            f"For a folder with this name, write {command(f'{shown}/')}"
        )
    return UsageError(f"{shown} names an archive, but runsync reads and writes folders", remedy)
