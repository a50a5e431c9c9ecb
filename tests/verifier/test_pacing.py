from sdcp.verifier.pacing import Pacing


def test_8_a_pass_is_held_for_less_than_it_takes():
    pacing = Pacing()
    for rows, seconds in ((1, 0.1), (6, 0.11), (8, 0.15), (36, 0.7)):
        pacing.costs.observe(rows, seconds)
    assert pacing.window_s(1, 4) > 0
    for ready in (1, 5, 40):
        for expected in (1, 5, 400):
            assert pacing.window_s(ready, expected) <= pacing.costs.estimate(ready) / 2


def test_drafting_is_limited_to_the_sessions_whose_rows_come_cheaply():
    pacing = Pacing()
    for rows, seconds in ((1, 0.14), (6, 0.143), (8, 0.193), (36, 0.76)):
        pacing.costs.observe(rows, seconds)
    assert pacing.draft_limit(now=0) == 3


def test_a_long_accepted_prediction_does_not_lift_the_cap_of_sessions_that_mostly_miss():
    pacing = Pacing()
    for rows in (1, 16, 64):
        pacing.costs.observe(rows, 0.1 + 0.005 * rows)
    for turn in range(600):
        pacing.observe_round(*((64, 64) if turn % 8 == 0 else (0, 2)))
    assert pacing.load_cap(8, 100) == 2
