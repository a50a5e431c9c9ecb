import pytest

from sdcp.drafter.length import Calibration, Plan

FLAT = [0.1] * 16


@pytest.mark.parametrize("alpha", [0.0, 0.3, 0.6, 0.9, 1.0])
@pytest.mark.parametrize("draft_s", [0.001, 0.01, 0.05])
def test_6_2_the_length_maximises_the_drafts_formula(alpha, draft_s):
    def rate(m):
        tokens = m + 1 if alpha == 1 else (1 - alpha ** (m + 1)) / (1 - alpha)
        return tokens / (m * draft_s + 0.1)

    assert Plan(alpha, draft_s, FLAT).length == max(range(1, 17), key=rate)


def test_6_2_a_draft_stops_where_the_verifier_gets_dear_or_the_draft_looks_lost():
    cliff = Plan(0.8, 0.005, [0.1] * 5 + [0.2] * 11)
    assert cliff.length == 5
    assert cliff.worth_more(4, reach=0.8) and not cliff.worth_more(5, reach=0.6)
    assert not cliff.worth_more(2, reach=0.05)


@pytest.mark.parametrize("alpha", [0.0, 0.5, 0.75, 0.9])
def test_a_draft_that_is_made_in_one_go_has_the_planned_length(alpha):
    plan = Plan(alpha, 0.015, FLAT)
    assert plan.steps(0, reach=1.0) == plan.length
    assert plan.steps(plan.length, reach=0.01) == 1


def test_calibration_learns_only_from_tokens_that_were_judged():
    calibration = Calibration.of_confidence()
    unjudged = calibration.chance(0.5)
    for _ in range(200):
        calibration.learn([0.05, 0.99, 0.5], drafted=[1, 2, 3], committed=[1, 9])
    assert calibration.chance(0.05) > 0.95 and calibration.chance(0.99) < 0.05
    assert calibration.chance(0.5) == unjudged


def test_a_token_that_is_scored_already_costs_only_its_place_in_the_pass():
    slow = Plan(0.6, 0.02, [0.1] * 5 + [0.2] * 11)
    assert not slow.worth_more(3, reach=0.3) and slow.worth_more(3, reach=0.3, scored=True)
    assert not slow.worth_more(5, reach=0.3, scored=True)
    assert not slow.worth_more(16, reach=1.0, scored=True)
