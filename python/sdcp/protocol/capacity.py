"""Forecasts the throughput of one verifier and its drafters from their costs (section 6.2).

The verifier's streams are taken to move in step: all are drafted, all travel, and one pass scores
them all. Decoding alone, the log is written during the next pass, so the slower sets the pace.
"""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass

from sdcp.protocol.goodput import WORTHWHILE_GAIN, best_length, gain_needed

_NEARLY = 0.95  # of the best rate; a smaller gain is not worth another drafter


class Curve:
    """The seconds that a forward pass takes, as a function of its rows.

    Linear between measurements, and in proportion beyond them. A lone number is a constant.
    """

    def __init__(self, measured: Mapping[int, float] | float) -> None:
        points = measured if isinstance(measured, Mapping) else {math.inf: measured}
        self._rows, self._seconds = zip(*sorted(points.items()), strict=True)
        self.most_rows: float = self._rows[-1]

    def __call__(self, rows: int) -> float:
        at = bisect.bisect_left(self._rows, rows)
        if at == 0:
            return float(self._seconds[0])
        if at == len(self._rows):
            return float(self._seconds[-1] * rows / self.most_rows)
        share = (rows - self._rows[at - 1]) / (self._rows[at] - self._rows[at - 1])
        return float((1 - share) * self._seconds[at - 1] + share * self._seconds[at])


@dataclass(frozen=True)
class Costs:
    """What a forecast starts from: the time of each part of a round, and the acceptance rate."""

    pass_s: Curve
    draft_step_s: Curve
    alpha: float
    delay_s: float  # from a drafter to the verifier and back
    overhead_s: float  # the rest of a round: messages, and the append to the log


@dataclass(frozen=True)
class Forecast:
    """The outcome at the best proposal length, even if that is slower than decoding alone."""

    pays: bool
    drafts_unasked: bool  # the gain is one for which the verifier asks for drafts by itself
    speed_up: float
    m: int
    drafters: int
    drafter_busy: float
    verifier_busy: float
    round_s: float
    tokens_per_round: float
    tokens_per_s: float  # of the whole verifier, as is the next
    alone_tokens_per_s: float


def forecast(costs: Costs, streams: int, m_max: int) -> Forecast:
    """The forecast with the fewest drafters that come near the best rate."""
    options = [
        _forecast_with(drafters, costs, streams, m_max) for drafters in range(1, streams + 1)
    ]
    best = max(options, key=lambda option: option.speed_up)
    return next(
        option
        for option in options
        if option.speed_up >= _NEARLY * best.speed_up and option.pays == best.pays
    )


def _forecast_with(drafters: int, costs: Costs, streams: int, m_max: int) -> Forecast:
    step_s = costs.draft_step_s(math.ceil(streams / drafters))
    fixed_s = costs.delay_s + costs.overhead_s
    rounds_s = [m * step_s + fixed_s + costs.pass_s(streams * (m + 1)) for m in range(1, m_max + 1)]
    m, rate = best_length([costs.alpha] * m_max, rounds_s)
    round_s, pass_s = rounds_s[m - 1], costs.pass_s(streams)
    alone_s = max(pass_s, costs.overhead_s)
    return Forecast(
        pays=rate * alone_s >= WORTHWHILE_GAIN,
        drafts_unasked=rate * alone_s >= gain_needed(pass_s, costs.pass_s(2 * streams)),
        speed_up=rate * alone_s,
        m=m,
        drafters=drafters,
        drafter_busy=m * step_s / round_s,
        verifier_busy=costs.pass_s(streams * (m + 1)) / round_s,
        round_s=round_s,
        tokens_per_round=rate * round_s,
        tokens_per_s=rate * streams,
        alone_tokens_per_s=streams / alone_s,
    )
