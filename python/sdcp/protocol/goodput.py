"""The arithmetic of section 6.2: what a proposal of M tokens is expected to yield."""

from collections.abc import Sequence

WORTHWHILE_GAIN = 1.02


class Acceptance:
    """A running estimate of alpha: the chance that a token is accepted if all before it were."""

    def __init__(self, prior: float, weight: float, decay: float) -> None:
        self._accepted = prior * weight
        self._reached = weight
        self._decay = decay

    def observe(self, accepted: float, reached: float) -> None:
        self._accepted = self._decay * self._accepted + accepted
        self._reached = self._decay * self._reached + reached

    def observe_round(self, accepted: int, proposed: int) -> None:
        self.observe(accepted, min(accepted + 1, proposed))

    @property
    def alpha(self) -> float:
        return self._accepted / self._reached


def best_length(chances: Sequence[float], round_s: Sequence[float]) -> tuple[int, float]:
    """The M with the most tokens a second, the smaller on a tie, and that rate.

    `chances[i]` is alpha at position i + 1, and `round_s[i]` the time of a round with M = i + 1.
    """
    best, best_rate = 0, 0.0
    tokens = reach = 1.0
    for length, (chance, seconds) in enumerate(zip(chances, round_s, strict=False), 1):
        reach *= chance
        tokens += reach
        if tokens / seconds > best_rate:
            best, best_rate = length, tokens / seconds
    return best, best_rate


def gain_needed(alone_s: float, doubled_s: float) -> float:
    """The speed-up for which a verifier asks for drafts, given a pass and one of twice the rows.

    A bad spell loses what the drafted rows cost, so the gain must be at least as large.
    """
    return WORTHWHILE_GAIN + max(0.0, doubled_s / alone_s - 1)
