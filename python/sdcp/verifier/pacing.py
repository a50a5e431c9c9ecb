"""What speculation is worth at this verifier's measured costs (section 6.5.1). No I/O."""

import math

from sdcp.protocol.codes import M_LIMIT
from sdcp.protocol.goodput import Acceptance, best_length, gain_needed
from sdcp.runner.costs import CostCurve

_BUSY_PERCENT = 50
_LONGEST_CONSIDERED = 16
_TAKEN_FROM_PREFILL = 0.15
_HOPEFUL_ALPHA = 0.75
_BATCH_SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
# Evidence fades, so that speculation which was found not to pay is tried again later.
_EVIDENCE_FADE_S = 30.0
_EVIDENCE_NEEDED = 48.0
_EVIDENCE_MOST = 256.0


class Pacing:
    """Learns costs and acceptance, and from them sets the limits on speculation and waiting."""

    def __init__(self, costs: CostCurve | None = None) -> None:
        self.costs = CostCurve() if costs is None else costs
        self._acceptance = Acceptance(_HOPEFUL_ALPHA, weight=16, decay=0.995)
        self._draft_s = 0.0  # from a verdict to the next proposal, for each token in it
        self._evidence = 0.0
        self._evidence_at = 0.0

    def observe_round(self, accepted: int, proposed: int) -> None:
        """Counts a round's first tokens, so that a long prediction cannot outweigh other rounds."""
        most = _LONGEST_CONSIDERED
        self._acceptance.observe_round(min(accepted, most), min(proposed, most))
        self._evidence += 1

    def observe_drafting(self, seconds: float, proposed: int) -> None:
        sample = min(seconds / proposed, 3 * self._draft_s + 0.002)
        self._draft_s += 0.05 * (sample - self._draft_s)

    def _best(self, batch_size: int, alpha: float, draft_s: float) -> tuple[int, float]:
        lengths = range(1, _LONGEST_CONSIDERED + 1)
        round_s = [self.costs.estimate(batch_size * (m + 1)) + m * draft_s for m in lengths]
        return best_length([alpha] * _LONGEST_CONSIDERED, round_s)

    def load_cap(self, batch_size: int, load: int) -> int:
        """The best M when `batch_size` sessions share each pass. A lone drafter knows better."""
        if batch_size <= 1 or load < _BUSY_PERCENT or not self.costs:
            return M_LIMIT
        length, _ = self._best(batch_size, self._acceptance.alpha, self._draft_s)
        return M_LIMIT if length == _LONGEST_CONSIDERED else length

    def prefill_cap(self, batch_size: int, prefill_tokens: int) -> int:
        """The longest M at which the rounds take little from a pass with so much prefill."""
        most_s = (1 + _TAKEN_FROM_PREFILL) * self.costs.estimate(prefill_tokens)
        lengths = range(2, _LONGEST_CONSIDERED + 1)
        dear = (
            m
            for m in lengths
            if self.costs.estimate(prefill_tokens + batch_size * (m + 1)) > most_s
        )
        return next(dear, M_LIMIT + 1) - 1

    def draft_limit(self, now: float) -> int | None:
        """The most sessions at once for which drafting beats self-decoding; None if any number."""
        fade = math.exp((self._evidence_at - now) / _EVIDENCE_FADE_S)
        self._evidence, self._evidence_at = min(self._evidence * fade, _EVIDENCE_MOST), now
        if not self.costs:
            return None
        informed = self._evidence >= _EVIDENCE_NEEDED
        alpha = self._acceptance.alpha if informed else _HOPEFUL_ALPHA
        limit = 0
        for batch_size in _BATCH_SIZES:
            _, rate = self._best(batch_size, alpha, self._draft_s if informed else 0.0)
            alone_s = self.costs.estimate(batch_size)
            if rate * alone_s < gain_needed(alone_s, self.costs.estimate(2 * batch_size)):
                # Only evidence may stop speculation altogether.
                return limit if informed else max(limit, 1)
            limit = batch_size
        return None

    def window_s(self, ready_rows: int, expected_rows: int) -> float:
        """How long to hold a pass for rounds that are on their way (section 8)."""
        if not self.costs:
            return 0.0
        alone = self.costs.estimate(ready_rows)
        together = self.costs.estimate(ready_rows + expected_rows)
        return min(alone + self.costs.estimate(expected_rows) - together, alone / 2)
