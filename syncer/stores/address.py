"""Parse a store's URL into one canonical form, so that equal locations compare equal."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from manifests.base.errors import UsageError
from manifests.base.text import without_secrets

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_SCHEMES_WITH_HOST = ("sftp", "ssh", "ftp", "smb", "hdfs", "webhdfs")
# Azure's long form of a container's name, CONTAINER@ACCOUNT.dfs.core.windows.net, is no login.
_AZURE_ACCOUNT = re.compile(r"([\w$-]+)@\w+\.(?:dfs|blob)\.core\.windows\.net(?=/|\Z)")
# AWS reserves these endings for directory buckets and their access points.
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")


class Cloud(NamedTuple):
    extra: str
    bucket_noun: str


_AZURE, _GCS = Cloud("azure", "container"), Cloud("gcs", "bucket")
CLOUDS = {"az": _AZURE, "abfs": _AZURE, "abfss": _AZURE, "gs": _GCS, "gcs": _GCS}


@dataclass(frozen=True)
class Address:
    """`service` is "" for the local disk; else the URL up to where `path` begins."""

    service: str
    path: str

    @classmethod
    def parse(cls, url: str | os.PathLike[str]) -> "Address":
        text = os.fspath(url)
        match = _URL.fullmatch(text)
        if match is None or match[1].lower() in ("file", "local"):
            return cls("", _local_path(match[2] if match else text))
        scheme, path = {"s3a": "s3"}.get(match[1].lower(), match[1].lower()), match[2].rstrip("/")
        service = f"{scheme}://"
        if scheme in _SCHEMES_WITH_HOST:
            host, _, path = path.partition("/")
            service += f"{host}/"
        _refuse_unusable(text, service, path)
        return cls(service, path)

    def __str__(self) -> str:
        return self.service + self.path

    @property
    def lists_by_prefix(self) -> bool:
        """Whether a few names can be listed without going through their whole folder."""
        return self.service == "s3://" and not in_directory_bucket(self.path)

    @property
    def key(self) -> str:
        """The path in the form that the backend expects."""
        if account := _azure_account(self.service, self.path):
            return account[1] + self.path[account.end() :]
        is_rooted = self.service.partition(":")[0] in (*_SCHEMES_WITH_HOST, "memory")
        return f"/{self.path}" if is_rooted else self.path

    @property
    def server(self) -> str:
        """The start of the URL, as far as it says where to connect."""
        account = _azure_account(self.service, self.path)
        return self.service + (account[0] if account else "")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def child(self, name: str) -> "Address":
        return Address.parse(f"{str(self).rstrip('/')}/{name}")


def is_url(text: str) -> bool:
    return _URL.fullmatch(text) is not None


def _is_azure(service: str) -> bool:
    return CLOUDS.get(service.partition(":")[0]) is _AZURE


def _azure_account(service: str, path: str) -> re.Match[str] | None:
    return _AZURE_ACCOUNT.match(path) if _is_azure(service) else None


def _local_path(text: str) -> str:
    if not text or "\0" in text:
        raise UsageError("The URL is empty or malformed", "Give s3://bucket/runs/NAME or a path.")
    return str(Path(os.path.expanduser(text)).resolve())


def _refuse_unusable(text: str, service: str, path: str) -> None:
    shown = without_secrets(text)
    if service in ("http://", "https://"):
        raise UsageError(
            f"{shown} is not a store", "Give s3://bucket/path, and the server as --endpoint-url."
        )
    try:
        has_login = urlsplit(service).password is not None or "@" in path.partition("/")[0]
        urlsplit(service).port  # noqa: B018 - raises if the port is not a number
    except ValueError:
        raise UsageError(f"{shown} has a malformed host or port", "Check the URL.") from None
    if has_login and not _azure_account(service, path):
        raise UsageError(
            f"{shown} was given with a login in it, which would be shown and saved",
            "Write CONTAINER@ACCOUNT.dfs.core.windows.net, and set AZURE_STORAGE_ACCOUNT_KEY."
            if _is_azure(service)
            else "Use an AWS profile, an SSH key or that store's own settings instead.",
        )
    if _is_azure(service) and "#" in path:
        raise UsageError(f"{shown} has a #, at which Azure's client cuts a name", "Leave it out.")
    if {"", ".", ".."} & set(path.split("/")) or "\\" in path or not path.isprintable():
        raise UsageError(
            f"{shown} has an empty, dotted or unprintable part, which stores do not support",
            f"Give a URL such as {service}{'bucket/' * (service == 's3://')}runs/NAME",
        )


def in_directory_bucket(key: str) -> bool:
    return key.partition("/")[0].endswith(_DIRECTORY_BUCKETS)
