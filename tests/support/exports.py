"""Exports as a stranger might make them: every hash is correct, but the content is their own."""

import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import runsync
from manifests.base.progress import Meter
from syncer.format import bundle
from syncer.repository.repository import open_repository
from syncer.sessions import parcel


@contextmanager
def opened(file):
    """A folder with the export's files, its label among them."""
    with tempfile.TemporaryDirectory() as scratch, file.open("rb") as stream:
        bundle.unpack(stream, file.name, store := Path(scratch, "store"))
        repository = open_repository(parcel.on_disk(store, file.name, runsync.StoreOptions()))
        found = parcel.open_parcel(repository, repository.require_newest(), Meter())
        with parcel.unpacked(found, Meter()) as (home, pack):
            (home / parcel.LABEL).write_text(found.label.model_dump_json())
            if pack.exists():
                shutil.move(pack, home)
            yield home


@contextmanager
def edited(file):
    """Like `opened`, but the file is written again from what the block leaves in the folder."""
    with opened(file) as home, tempfile.TemporaryDirectory() as store:
        yield home
        runsync.push(home, store, agent="generic", include_logins=True)
        file.write_bytes(b"".join(bundle.pack(Path(store))))


def label_of(home):
    return json.loads((home / parcel.LABEL).read_text())


def relabel(home, /, **changes):
    (home / parcel.LABEL).write_text(json.dumps(label_of(home) | changes))
