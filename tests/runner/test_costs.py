import random

import pytest

from sdcp.runner.costs import CostCurve


def roofline(rows):
    return max(0.1, 0.02 * rows)


def test_sizes_between_the_measured_ones_follow_a_roofline():
    curve = CostCurve()
    for rows in (1, 32):
        curve.observe(rows, roofline(rows))
    for rows in (1, 3, 5, 8, 20, 100):
        assert curve.estimate(rows) == pytest.approx(roofline(rows))


def test_a_slowdown_seen_at_one_size_applies_to_all():
    curve = CostCurve()
    for rows in [1, 4, 16] * 20:
        curve.observe(rows, roofline(rows))
    for _ in range(20):
        curve.observe(4, 3 * roofline(4))
    assert curve.estimate(16) == pytest.approx(3 * roofline(16), rel=0.15)


def test_noise_and_an_early_outlier_wash_out():
    rng = random.Random(0)
    curve = CostCurve()
    curve.observe(2, roofline(2))
    curve.observe(4, 50.0)
    for _ in range(300):
        rows = rng.choice([2, 4, 8])
        curve.observe(rows, roofline(rows) * rng.uniform(0.85, 1.15))
    assert curve.estimate(4) / curve.estimate(2) == pytest.approx(1.0, rel=0.1)
    assert curve.estimate(8) / curve.estimate(2) == pytest.approx(1.6, rel=0.1)


def test_a_size_that_was_unlucky_never_looks_dearer_than_a_larger_one():
    curve = CostCurve()
    for rows in [2, 4, 5] * 10:
        curve.observe(rows, roofline(rows))
    for _ in range(3):
        curve.observe(4, 2 * roofline(4))
        curve.observe(5, roofline(5))
    assert curve.estimate(4) == pytest.approx(curve.estimate(5))
