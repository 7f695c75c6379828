"""A waiver covers only the very finding that the user accepted."""

import pytest

from manifests.base.findings import finding, waive


def lost(message, path="session.db"):
    return finding("history-rolled-back", message, path)


@pytest.mark.parametrize(
    ("now", "accepted"),
    [
        ([lost("agent 4f2a had 9 items and has 7")], [True]),
        ([lost("agent 4f2a had 9 notes and has 7")], [False]),
        ([lost("agent 4f2a had 9 items and has 5")], [False]),
        ([lost("agent 4f2b had 9 items and has 7")], [False]),
        ([lost("agent 4f2a had 9 items and has 7", "other.db")], [False]),
        ([lost("agent 4f2a had 9 items and has 7"), lost("4f2a: 9 notes, now 7")], [True, False]),
    ],
)
def test_an_earlier_waiver(now, accepted):
    earlier = waive([lost("agent 4f2a had 9 items and has 7")], ["history-rolled-back"])
    assert [found.accepted for found in waive(now, [], earlier)] == accepted
