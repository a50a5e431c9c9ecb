"""Decides how much of a prediction head's draft a round takes. No I/O."""

import math

from sdcp.protocol.codes import M_LIMIT
from sdcp.runner.costs import CostCurve
from sdcp.verifier.pacing import Pacing

_REVIEW_S = 0.25
_SMOOTHING = 0.02


class HeadPacing:
    """Learns a head's acceptance, apart from that of remote drafters, and what it is worth."""

    def __init__(self, costs: CostCurve) -> None:
        self._pacing = Pacing(costs)
        self._proposed = self._accepted = 0.0  # fading sums
        self._reviewed_at = -math.inf
        self._length = M_LIMIT
        self._pays = True

    @property
    def accepted_share(self) -> float | None:
        return self._accepted / self._proposed if self._proposed else None

    def observe_round(self, accepted: int, proposed: int) -> None:
        self._pacing.observe_round(accepted, proposed)
        self._proposed += proposed - _SMOOTHING * self._proposed
        self._accepted += accepted - _SMOOTHING * self._accepted

    def length(self, sessions: int, load: int, insists: bool, now: float) -> int:
        """The most tokens to take. Unless the session `insists`, none while they do not pay."""
        if now >= self._reviewed_at + _REVIEW_S:
            limit = self._pacing.draft_limit(now)
            self._pays = limit is None or sessions <= limit
            self._reviewed_at, self._length = now, self._pacing.load_cap(sessions, load)
        return self._length if self._pays or insists else 0
