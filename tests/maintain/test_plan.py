"""Which packs a prune may delete."""

import pytest

from syncer.maintain.prune import packs_to_condemn
from syncer.stores.base import Stored

CUTOFF = 1000


@pytest.mark.parametrize(
    ("needed", "released", "written", "condemned"),
    [
        (True, False, 0, False),
        (True, True, 0, False),  # a kept snapshot shares it with a dropped one
        (False, True, CUTOFF + 1, True),
        (False, False, CUTOFF + 1, False),  # a push may be about to commit it
        (False, False, CUTOFF, True),
    ],
)
def test_packs_to_condemn(needed, released, written, condemned):
    listed = {"pack": Stored("pack", 1, "tag", written)}
    found = packs_to_condemn(listed, ["pack"] * needed, ["pack"] * released, CUTOFF)
    assert found == (listed if condemned else {})
