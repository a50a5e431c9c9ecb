"""Drafts from a request's prediction: tokens that its client expects the output to resemble."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import Self

from sdcp.drafter.alignment import LARGEST_TOKEN, Alignment
from sdcp.drafter.length import Calibration
from sdcp.drafter.proposers.base import Context, Proposals, Proposer, Setup
from sdcp.protocol.goodput import best_length

_CATCH_UP = 256  # of an output that has grown by more, only so many tokens are read
_FIRST_RUN = 3  # the start of a prediction is trusted like a match of this length
# Long proposals may not have been timed yet, so their length grows with the tokens that agree.
_FIRST_LENGTH = 5
_LENGTH_PER_AGREED = 4
_LEAST_REACH = 0.05  # a token that is less likely to stand is left out, even if its row seems free
_SAFE_REACH = 0.8  # a short draft keeps such a token, even if its row was once timed as dear


def _reaching(chances: Sequence[float], least: float) -> int:
    """How many of a draft's first tokens all stand with at least this chance."""
    return sum(reach >= least for reach in accumulate(chances, mul))


class _State:
    """A session's place in its prediction, and how often the prediction has been right."""

    def __init__(self, session: Context) -> None:
        self._trust = Calibration.of_prediction()
        self.draft: Sequence[int] = ()
        self._read = 0
        self._align(session, 0)

    def _align(self, session: Context, skipped: int) -> None:
        vocab = min(session.sampler.vocab or LARGEST_TOKEN, LARGEST_TOKEN)
        self._alignment = Alignment((t for t in session.prediction if t < vocab), skipped)

    def follow(self, session: Context) -> None:
        """Reads the new output, and learns from each token, whoever proposed it."""
        output = session.sampler.output
        if len(output) - self._read > _CATCH_UP:
            self._read = len(output) - _CATCH_UP
            self._align(session, self._read)
        for token in output[self._read :]:
            if expected := self._alignment.continuation(1):
                self._trust.observe(self._alignment.run, expected[0] == token)
            self._alignment.advance(token)
        self._read = len(output)

    def guess(self, limit: int) -> tuple[list[int], list[float]]:
        """What the prediction has next, and each token's chance if those before it stand."""
        run = self._alignment.run
        tokens = self._alignment.continuation(min(limit, _FIRST_LENGTH + _LENGTH_PER_AGREED * run))
        run = run if self._read else _FIRST_RUN
        chances = [self._trust.chance(run + i) for i in range(len(tokens))]
        likely = _reaching(chances, _LEAST_REACH)
        return tokens[:likely], chances[:likely]


class PredictionProposer(Proposer):
    """Follows each session's prediction. What it learns of one says nothing of another."""

    needs_prediction = True

    def __init__(self) -> None:
        self._states: dict[bytes, _State] = {}

    @classmethod
    def create(cls, setup: Setup) -> Self | None:
        return cls() if setup.source.propose is None else None  # a function drafts every round

    def commit(self, session: Context, tokens: list[int]) -> None:
        if not session.prediction:
            self.close(session.id)
            return
        if session.id not in self._states:  # not in `open`: a later assignment may bring it
            self._states[session.id] = _State(session)
        self._states[session.id].follow(session)

    def estimate(self, session: Context, verify_s: Sequence[float]) -> float | None:
        if (state := self._states.get(session.id)) is None:
            return None
        guess, chances = state.guess(session.sampler.limit)
        guess = session.sampler.usable(guess)
        tokens, chances = session.sampler.conform(guess, chances[: len(guess)])
        if not tokens:
            return None
        length, rate = best_length(chances, verify_s)
        state.draft = tokens[: max(length, _reaching(chances[:_FIRST_LENGTH], _SAFE_REACH))]
        return rate - 1 / verify_s[0]

    def propose(self, sessions: Sequence[Context]) -> Proposals:
        for session in sessions:
            yield session, session.sampler.certain(self._states[session.id].draft)

    def close(self, session: bytes) -> None:
        self._states.pop(session, None)
