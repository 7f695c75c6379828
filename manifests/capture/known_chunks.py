"""Spare a checkpoint in mid-run from hashing the chunks of a live database a second time.

Between SQLite's own checkpoints the main file does not change, so a chunk with no page in the WAL
has the hash that it had before. The whole file's hash still takes every byte.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from manifests.model.manifest import CHUNK_SIZE
from manifests.sqlite.image import DatabaseImage
from manifests.sqlite.transaction import InTransaction
from manifests.system.scan import FileStat

_MOST_DATABASES = 16

# For each main file: its stat, and the hash of each whole chunk by its number.
_known: dict[Path, tuple[FileStat, dict[int, str]]] = {}


def known_hashes(image: DatabaseImage) -> Mapping[int, str]:
    file_stat, hashes = _known.get(image.original.file, (None, {}))
    if not isinstance(image, InTransaction) or file_stat != image.original.file_stat:
        return {}
    return {number: hashes[number] for number in image.blocks_in_main(CHUNK_SIZE) & hashes.keys()}


def remember_hashes(image: DatabaseImage, hashes: Sequence[str]) -> None:
    if isinstance(image, InTransaction) and hashes and image.is_still_valid():
        file, in_main = image.original.file, image.blocks_in_main(CHUNK_SIZE)
        _known.pop(file, None)
        _known[file] = (image.original.file_stat, {number: hashes[number] for number in in_main})
        for oldest in list(_known)[:-_MOST_DATABASES]:
            _known.pop(oldest, None)
