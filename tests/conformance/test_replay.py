"""runsync's verdicts against what the real agents did when `make conformance` last recorded."""

import pytest

from tests.conformance.driver import all_drivers
from tests.conformance.harness import moves, replay, report, verdicts
from tests.conformance.harness.score import TARGETS, Score


@pytest.mark.parametrize("driver", all_drivers().values(), ids=lambda driver: driver.name)
def test_verdicts_agree_with_the_real_agent(driver):
    score, recorded = Score(), 0
    with replay.scratch_of(driver):
        for recording in replay.kept(driver):
            recorded += len(recording.outcomes())
            for case in verdicts.judge(recording):
                score.add_case(recording, case)
            for move in moves.move(recording, list(recording.sessions)[:1], resume=False):
                score.add_move(recording, move)
    assert score.counts["broken"] == recorded > 0
    assert not score.misses, report.listing(score, TARGETS)
