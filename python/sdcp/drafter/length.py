"""How many tokens to propose (section 6.2). No I/O.

The formula of the draft sets the rate to beat. A model's draft then goes on while the chance
that all of it stands makes more tokens worth their time. That is decided before the next token
is sampled, and every sampled token is sent: dropping one for what it is would bias rule 2.
"""

import bisect
from collections.abc import Sequence

from sdcp.protocol.goodput import Acceptance, best_length
from sdcp.runner.sequence import common_prefix

PRIOR_ALPHA = 0.65


class Calibration:
    """Learns what a drafting method's own score means for acceptance."""

    def __init__(self, edges: Sequence[float], priors: Sequence[float]) -> None:
        self._edges = edges
        self._bins = [Acceptance(prior, weight=6, decay=0.99) for prior in priors]

    @classmethod
    def of_confidence(cls) -> "Calibration":
        edges = (0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9, 0.97)
        return cls(edges, (0.25, 0.35, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97))

    @classmethod
    def of_match_length(cls) -> "Calibration":
        edges = (1, 2, 3, 4, 6, 8, 12, 20)
        return cls(edges, (0.02, 0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.85, 0.92))

    @classmethod
    def of_prediction(cls) -> "Calibration":
        """By how many of the output's last tokens agree with a prediction."""
        return cls((1, 2, 3, 5, 8, 16), (0.15, 0.4, 0.6, 0.8, 0.9, 0.95, 0.97))

    def chance(self, score: float) -> float:
        return self._bins[bisect.bisect(self._edges, score)].alpha

    def observe(self, score: float, right: bool) -> None:
        self._bins[bisect.bisect(self._edges, score)].observe(right, 1)

    def learn(
        self, scores: Sequence[float | None], drafted: Sequence[int], committed: Sequence[int]
    ) -> None:
        """Learns from the drafted tokens that were judged: those up to the first wrong one."""
        accepted = common_prefix(drafted, committed)
        for position, score in enumerate(scores[: min(accepted + 1, len(committed))]):
            if score is not None:
                self.observe(score, position < accepted)


class Plan:
    """The prospects of one round. `verify_s[i]` is the time to a verdict on i + 1 tokens."""

    def __init__(
        self, alpha: float, draft_s: float | Sequence[float], verify_s: Sequence[float]
    ) -> None:
        """`draft_s` is the time of one step, or a time for each length."""
        if not isinstance(draft_s, Sequence):
            draft_s = [m * draft_s for m in range(1, len(verify_s) + 1)]
        self._alpha = alpha
        self._draft_s = draft_s
        self._verify_s = verify_s
        self._round_s = [draft + verify for draft, verify in zip(draft_s, verify_s, strict=True)]
        self.length, self._rate = best_length([alpha] * len(verify_s), self._round_s)

    @property
    def gain(self) -> float:
        """The tokens a second by which drafting beats a proposal that is free and wrong."""
        return self._rate - 1 / self._verify_s[0]

    def worth_more(self, drafted: int, reach: float, scored: bool = False) -> bool:
        """Whether to draft on. `reach` is the chance that all `drafted` tokens are accepted.

        If the logits of the next token have been `scored` already, it costs no step.
        """
        spent_s = self._round_s[drafted - 1]
        if scored and drafted < len(self._draft_s):
            spent_s += self._draft_s[drafted] - self._draft_s[drafted - 1]
        gain = 0.0
        for seconds in self._round_s[drafted:]:
            reach *= self._alpha
            gain += reach
            if gain > self._rate * (seconds - spent_s):
                return True
            if reach < 0.01:
                break
        return False

    def steps(self, drafted: int, reach: float) -> int:
        """How many tokens to draft in one go, at least one, if none is seen before the last."""
        steps = 1
        while self.worth_more(drafted + steps, reach * self._alpha**steps):
            steps += 1
        return steps


class Forecast:
    """One proposer's acceptance rate in one session, and its plan for the round."""

    plan: Plan

    def __init__(self, prior: float = PRIOR_ALPHA) -> None:
        self.drafted: Sequence[int] = ()
        self._forced: Sequence[bool] = ()
        self._acceptance = Acceptance(prior, weight=6, decay=0.93)

    def plan_round(self, draft_s: float | Sequence[float], verify_s: Sequence[float]) -> Plan:
        self.plan = Plan(self._acceptance.alpha, draft_s, verify_s)
        return self.plan

    def proposed(self, tokens: Sequence[int], forced: Sequence[bool] = ()) -> None:
        """Notes a draft. Tokens that a grammar `forced` say nothing of the proposer."""
        self.drafted, self._forced = tokens, forced

    def learn(self, committed: Sequence[int]) -> None:
        if committed and (chosen := len(self.drafted) - sum(self._forced)):
            accepted = common_prefix(self.drafted, committed)
            self._acceptance.observe_round(accepted - sum(self._forced[:accepted]), chosen)
        elif committed and not self.drafted:  # drifts back, so that it is tried again
            self._acceptance.observe(0.05 * PRIOR_ALPHA, 0.05)
        self.proposed(())
