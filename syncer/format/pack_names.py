"""Name packs so that those which a snapshot uses can be listed apart from the history's.

Every push leaves a small pack, which later pushes soon replace. The packs of one period of the log
share a prefix. Within it the lasting ones sort first, then the small ones from the newest down, so
a short listing finds all that are in use. Readers attach no meaning to a name.
"""

import os
from collections.abc import Iterator

PERIOD_DIGITS = 4
_RECORDS_PER_PERIOD = 16**3


def pack_names(parent_record: int) -> Iterator[str]:
    """The names for a push that follows that record, or 0. Only its first pack is likely small."""
    period, age = divmod(parent_record, _RECORDS_PER_PERIOD)
    prefix, countdown = f"{period % 16**PERIOD_DIGITS:04x}", f"{_RECORDS_PER_PERIOD - 1 - age:03x}"
    if parent_record:
        yield f"{prefix}1{countdown}{os.urandom(12).hex()}"
    while True:
        yield f"{prefix}0{countdown}{os.urandom(12).hex()}"
