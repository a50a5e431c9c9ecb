"""How many tokens a pass may have, so that it holds nobody up for long. No I/O.

Budgets are times, as multiples of a pass without prefill, and become tokens at the cost that
recent passes have shown. So they follow the model, the device, the load and a prompt's depth.
"""

import math

from sdcp.runner.costs import CostCurve

_BESIDE_STREAMS = 2.75  # a pass with prefill, against that of the running streams alone
_LONGEST = 10.0  # a prefill that a newcomer may have to wait out, against a pass of one token
_LONGEST_SHARED = 6.0  # any pass, where tenants share the engine
_LEAST_S = 0.01  # a shorter pass is not worth cutting
_LEAST_FREE_ROWS = 1.5  # times those that a pass carries at no cost; fewer would waste it
_GUESSED_FREE_ROWS = 4
_SMOOTHING = 0.5


class PassBudget:
    """Learns what passes cost, and sets the limits of the next one."""

    def __init__(self) -> None:
        self._decoding = CostCurve()
        self._token_s: float | None = None  # in passes that were as long as their limit
        self._quickest_s = self._cheapest_token_s = math.inf

    def observe(self, tokens: int, seconds: float, prefilled: bool, limited: bool) -> None:
        seconds = max(seconds, 1e-7)
        token_s = seconds / tokens
        if not prefilled:
            self._decoding.observe(tokens, seconds)
        self._quickest_s = min(self._quickest_s, seconds)
        self._cheapest_token_s = min(self._cheapest_token_s, token_s)
        if self._token_s is None:
            self._token_s = token_s if tokens >= _GUESSED_FREE_ROWS else None
        elif token_s < self._token_s:
            self._token_s = token_s
        elif limited:  # a short pass costs more for each token, and says nothing of a long one
            self._token_s += _SMOOTHING * (min(token_s, 2 * self._token_s) - self._token_s)

    def longest(self, shared: bool) -> float:
        """The tokens of the longest pass."""
        return (
            self._within(_LONGEST_SHARED if shared else _LONGEST, 1) if self._decoding else math.inf
        )

    def beside(self, rows: int) -> float:
        """The tokens of prefill that may join so many rows of running streams."""
        if not self._decoding:
            return math.inf
        return max(self._least, self._within(_BESIDE_STREAMS, max(rows, 1)) - rows)

    @property
    def _least(self) -> int:
        return math.ceil(_LEAST_FREE_ROWS * self._quickest_s / self._cheapest_token_s)

    def _within(self, times: float, rows: int) -> int:
        token_s = self._token_s or self._decoding.estimate(1) / _GUESSED_FREE_ROWS
        seconds = max(_LEAST_S, times * self._decoding.estimate(rows))
        return max(self._least, int(seconds / token_s))
