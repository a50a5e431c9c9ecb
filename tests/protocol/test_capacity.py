import pytest

from sdcp.protocol.capacity import Costs, Curve, forecast


def costs(pass_s=0.010, step_s=0.001, alpha=0.8, delay_s=0.0):
    return Costs(Curve(pass_s), Curve(step_s), alpha, delay_s, overhead_s=0.001)


def test_a_curve_is_straight_between_measurements_and_pro_rata_beyond():
    curve = Curve({8: 4.0, 2: 1.0, 4: 1.0})
    assert [curve(rows) for rows in (1, 2, 3, 6, 8, 16)] == [1.0, 1.0, 1.0, 2.5, 4.0, 8.0]
    assert Curve(3.0)(1) == Curve(3.0)(10_000) == 3.0


@pytest.mark.parametrize(("delay_s", "m"), [(0.0, 6), (0.005, 7), (0.020, 9)])
def test_6_2_the_forecast_is_the_best_of_the_closed_form(delay_s, m):
    found = forecast(costs(delay_s=delay_s), 1, 24)
    tokens, round_s = (1 - 0.8 ** (m + 1)) / 0.2, 0.011 + delay_s + 0.001 * m
    assert (found.pays, found.m, found.drafters) == (True, m, 1)
    assert found.speed_up == pytest.approx(tokens * 0.010 / round_s)
    assert found.drafter_busy == pytest.approx(0.001 * m / round_s)


@pytest.mark.parametrize(
    "cause",
    [{"alpha": 0}, {"delay_s": 0.05}, {"step_s": 0.010}, {"pass_s": {1: 0.01, 8: 0.08}}],
    ids=str,
)
def test_each_cost_can_keep_speculation_from_paying(cause):
    assert not forecast(costs(**cause), 1, 24).pays


def test_a_sure_drafter_goes_to_the_longest_proposal():
    found = forecast(costs(alpha=1), 1, 5)
    assert (found.m, found.tokens_per_round) == (5, pytest.approx(6))


def test_more_streams_shorten_the_draft_and_then_end_it():
    dearer = costs(pass_s={1: 0.010, 16: 0.010, 64: 0.040})
    few, some, many = (forecast(dearer, streams, 24) for streams in (1, 4, 16))
    assert (few.m, some.m, some.pays, many.pays) == (6, 3, True, False)
    assert some.alone_tokens_per_s == pytest.approx(400)


def test_drafters_are_added_only_while_they_shorten_a_step():
    assert forecast(costs(), 16, 24).drafters == 1
    assert forecast(costs(step_s={4: 0.001, 16: 0.004}), 16, 24).drafters == 4


def test_a_log_that_is_slower_than_a_pass_slows_decoding_alone_too():
    slow_log = Costs(Curve(0.010), Curve(0.001), 0.8, 0.0, overhead_s=0.025)
    assert forecast(slow_log, 1, 24).alone_tokens_per_s == pytest.approx(40)
