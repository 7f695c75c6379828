"""Parse a store's URL into one canonical form, so that equal locations compare equal."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from manifests.base.errors import UsageError
from manifests.base.text import without_secrets

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_SCHEMES_WITH_HOST = ("sftp", "ssh", "ftp", "smb", "hdfs", "webhdfs")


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
    def key(self) -> str:
        """The path in the form that the backend expects."""
        is_rooted = self.service.partition(":")[0] in (*_SCHEMES_WITH_HOST, "memory")
        return f"/{self.path}" if is_rooted else self.path

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def child(self, name: str) -> "Address":
        return Address.parse(f"{str(self).rstrip('/')}/{name}")


def is_url(text: str) -> bool:
    return _URL.fullmatch(text) is not None


def _local_path(text: str) -> str:
    if not text or "\0" in text:
        raise UsageError("The URL is empty or malformed", "Give s3://bucket/runs/NAME or a path.")
    if re.match(r"(?i)(s3|sftp):(/|[^/]+/)", text) or re.match(r"[\w.-]+@[\w.-]+:", text):
        raise UsageError(
            f"{text} would be a local path",
            "Write s3://bucket/path or sftp://user@host/path; for a path, start with ./",
        )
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
    if has_login:
        raise UsageError(
            f"{shown} was given with a login in it, which would be shown and saved",
            "Use an AWS profile or an SSH key instead.",
        )
    if {"", ".", ".."} & set(path.split("/")) or "\\" in path or not path.isprintable():
        raise UsageError(
            f"{shown} has an empty, dotted or unprintable part, which stores do not support",
            f"Give a URL such as {service}{'bucket/' * (service == 's3://')}runs/NAME",
        )
