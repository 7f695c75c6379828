"""What the stages of a pull need from the place that a run comes from."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from manifests.base.findings import Finding
from manifests.contract.view import RunView
from manifests.model.manifest import Entry, Manifest


class Source(Protocol):
    url: str
    as_typed: str  # for suggested commands
    name: str  # the subject of a message, such as "Snapshot 3 of s3://bucket/run"
    manifest: Manifest
    warnings: list[Finding]  # about the source itself
    damaged: dict[str, Finding]  # by path; complete once `files` has been read to its end

    def files(
        self, entries: Sequence[Entry], local: RunView
    ) -> Iterator[tuple[Entry, Iterator[bytes]]]:
        """Each file with its verified bytes, which may be copied from `local` if it has them."""

    def changes(self, entry: Entry, local: RunView, most: int) -> list[tuple[int, bytes]] | None:
        """The offsets and bytes at which the local file seems to differ. None if over `most`."""

    def size_without_holes(self, entries: Sequence[Entry]) -> int: ...
