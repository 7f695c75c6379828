"""How the rules read a transcript, so that a capture can spare them those that it read before.

A reading must depend on nothing but the file's path and bytes. It may be shared, so nobody may
change it. It, and a reader's state, consist of plain values and of the agents' own dataclasses
and named tuples.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    from manifests.contract.view import RunView

Reading = TypeVar("Reading")
Result_co = TypeVar("Result_co", covariant=True)


class LineReader(Protocol[Result_co]):
    """A dataclass, whose state between two lines can be saved and continued later."""

    def __init__(self, path: str) -> None: ...

    def add(self, line: bytes) -> None: ...

    def finish(self) -> Result_co: ...


class Readings:
    """Reads every file afresh. `directory/reading_cache.py` has the subclass that remembers."""

    remembers = False

    def of_file(
        self, view: "RunView", path: str, read: Callable[["RunView", str], Reading]
    ) -> Reading:
        """`read` is a module's function, and uses only those reads that check the file's hash."""
        return read(view, path)

    def of_lines(self, view: "RunView", path: str, kind: type[LineReader[Reading]]) -> Reading:
        reader = kind(path)
        for line in view.lines(path):
            reader.add(line)
        return reader.finish()

    def save(self) -> None:
        """Called once the rules have read all that they need."""
