"""What earlier listings learned of a home's sessions. It is private, and safe to lose."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeAlias

from pydantic import TypeAdapter

from manifests.base.documents import Text
from manifests.base.findings import Session
from manifests.sessions.homes import AgentHome
from manifests.system.disk import cache_path, make_folders, opened, replace_file, try_lock

# By id: the token that the session had when it was judged, and None if it holds no conversation.
Known: TypeAlias = dict[Text, tuple[Text, Session | None]]


class SessionCache:
    """Another version of runsync has other rules, so its entries are ignored."""

    def __init__(self, home: AgentHome, version: str) -> None:
        self._file: Path = cache_path("sessions", home.path)
        self._heading = f"{version} {home.agent}\n".encode()

    def read(self) -> Known:
        with suppress(OSError, ValueError), self._file.open("rb") as file:
            if file.readline() == self._heading:
                return _codec().validate_json(file.read())
        return {}

    def write(self, known: Known) -> None:
        with suppress(OSError):
            make_folders(self._file.parent)
            with opened(self._file.parent, os.O_DIRECTORY) as folder:
                if try_lock(folder):
                    parts = [self._heading, _codec().dump_json(known)]
                    replace_file(self._file, parts, durable=False)


@cache
def _codec() -> TypeAdapter[Known]:
    return TypeAdapter(Known)
