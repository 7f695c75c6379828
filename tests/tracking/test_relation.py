"""The relation that `status` reports and that a push starts from."""

import pytest

from syncer.format.head import Head
from syncer.tracking.relation import relate
from tests.support.values import ancestry_in, head_of


@pytest.mark.parametrize(
    ("head", "status", "changed", "relation"),
    [
        (Head(), "unrelated", True, "not-pushed"),
        (Head(), "lost", False, "not-pushed"),
        (head_of("a"), "current", False, "up-to-date"),
        (head_of("a"), "current", True, "ahead"),
        (head_of("b"), "behind", False, "behind"),
        (head_of("b"), "behind", True, "diverged"),
        (head_of("b", "c"), "behind", False, "diverged"),
        (head_of("b"), "unrelated", False, "diverged"),
        (head_of("b"), "lost", False, "diverged"),
    ],
)
def test_relate(head, status, changed, relation):
    assert relate(head, ancestry_in(status), changed=changed) == relation
