"""Notice a WAL that was cut after a manifest was made, whatever the database holds.

Without its `-shm` file, a cut WAL looks like an earlier crash. So each manifest marks how far the
WAL reached. The agent's rules never see these marks.
"""

from collections.abc import Iterator
from dataclasses import replace

from manifests.base.findings import Finding, finding
from manifests.contract.view import RunView
from manifests.model.manifest import Manifest

_PREFIX = "wal@"


def wal_marks(view: RunView) -> dict[str, int]:
    extents = ((path, image.wal_extent) for path, image in view.images.items())
    return {f"{_PREFIX}{wal.salt.hex()}:{path}": wal.frames for path, wal in extents if wal}


def cut_wals(view: RunView, baseline: Manifest) -> Iterator[tuple[str, Finding]]:
    """Each finding comes with the path of its database."""
    for mark, frames in wal_marks(view).items():
        if frames < (reached := baseline.header.marks.get(mark, 0)):
            path = mark.partition(":")[2]
            message = f"has {frames} of the {reached} committed pages that the manifest recorded"
            yield path, finding("wal-damaged", message, f"{path}-wal")


def without_wal_marks(baseline: Manifest) -> Manifest:
    marks = {name: n for name, n in baseline.header.marks.items() if not name.startswith(_PREFIX)}
    return replace(baseline, header=baseline.header.model_copy(update={"marks": marks}))
