"""Name packs so that those which a snapshot uses can be listed apart from the history's.

Every push leaves a brief pack, which later pushes soon replace with a lasting one. A name begins
with a digit for the era of the log, and each era is sixteen times as long as the one before. Within
an era the lasting packs sort first, then the brief ones from the newest down. So a short listing
finds all that are in use. Readers attach no meaning to a name.
"""

import os
from collections.abc import Iterator

ERA_DIGITS = 1
_LASTING, _BRIEF = "0", "1"
_FIRST_ERA = 3  # the records whose numbers have up to this many hex digits
_COUNTDOWN = 16**6


def pack_names(parent_record: int) -> Iterator[str]:
    """The names for a push that follows that record, or 0. Only its first pack is brief."""
    era = max(len(f"{parent_record:x}"), _FIRST_ERA)
    kind = _BRIEF if parent_record else _LASTING
    while True:
        yield f"{era:x}{kind}{(-1 - parent_record) % _COUNTDOWN:06x}{os.urandom(12).hex()}"
        kind = _LASTING


def is_brief(name: str) -> bool:
    """Also true of one in sixteen names that another writer chose."""
    return name[ERA_DIGITS:].startswith(_BRIEF)
