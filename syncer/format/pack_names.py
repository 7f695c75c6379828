"""Name packs so that those which a snapshot uses can be listed apart from the history's.

Every push leaves a small pack, which later pushes soon replace. The packs that stay in use would be
lost among those, so they get other prefixes. Readers attach no meaning to a name.
"""

import os
from collections.abc import Iterable, Iterator
from itertools import groupby

_PREFIX_LENGTH = 8
_RECORDS_PER_BRIEF_PREFIX, _RECORDS_PER_LASTING_PREFIX = 32, 4096


def pack_names(parent_record: int) -> Iterator[str]:
    """The names for a push that follows that record, or 0. Only its first pack is likely small."""
    if parent_record:
        yield _name("f", parent_record // _RECORDS_PER_BRIEF_PREFIX)
    while True:
        yield _name("0", parent_record // _RECORDS_PER_LASTING_PREFIX)


def prefix_of(name: str) -> str:
    return name[:_PREFIX_LENGTH]


def by_prefix(names: Iterable[str]) -> list[list[str]]:
    return [list(group) for _, group in groupby(sorted(names), prefix_of)]


def _name(kind: str, period: int) -> str:
    return f"{kind}{period % 16**7:07x}{os.urandom(12).hex()}"
