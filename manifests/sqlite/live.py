"""Query a database that an agent may be writing, with no copy of it where that is safe."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from manifests.base.errors import NotResumableError
from manifests.sqlite import locks
from manifests.sqlite.health import uri
from manifests.sqlite.image import Unusable
from manifests.sqlite.schema import load_readable_schema
from manifests.sqlite.take import Leeway, pin, take
from manifests.system.disk import opened
from manifests.system.scratch import Scratch

Answer = TypeVar("Answer")


def read_consistently(file: Path, read: Callable[[sqlite3.Connection], Answer]) -> Answer:
    """Call `read` on one committed state, and again if that state proves to have changed."""
    with opened(file, os.O_NONBLOCK) as descriptor:
        # The lock keeps the writer from deleting its sidecars, which SQLite would then create anew.
        if locks.take_read_lock(descriptor) and locks.wal_user(file) is not None:
            with closing(sqlite3.connect(uri(file, "mode=ro"), uri=True, timeout=2)) as connection:
                connection.text_factory = lambda raw: raw.decode("utf-8", "replace")
                connection.execute("BEGIN")
                load_readable_schema(connection)
                return read(connection)
    leeway = Leeway()
    while True:
        with Scratch() as scratch:
            image = take(pin(file.name, file, scratch, lambda: None, leeway=leeway), deep=False)
            if isinstance(image, Unusable):
                problems = list(filter(None, [image.state.problem]))
                raise NotResumableError(f"{file} cannot be read", "", problems)
            # Writing to such a database would also keep its WAL from being put back.
            if (lost := image.lost_wal()) and lost.severity == "blocks" and image.is_still_valid():
                remedy = f"If the -wal file is gone for good, move {file}-shm away."
                raise NotResumableError(f"{file} lacks its last commits", remedy, [lost])
            try:
                with closing(image.connect()) as connection:
                    answer = read(connection)
            except sqlite3.Error:
                if image.is_still_valid():
                    raise
            else:
                if image.is_still_valid():
                    return answer
        leeway = Leeway(unlocked=False)  # a copy stays valid, so this loop ends
