"""Drafts from a function that the user gives as `Source.propose`."""

import logging
import operator
from collections.abc import Sequence
from typing import Self

from sdcp.drafter.length import Forecast
from sdcp.drafter.options import Propose
from sdcp.drafter.proposers.base import Context, Proposals, Proposer, Setup
from sdcp.protocol.refs import base64url

log = logging.getLogger(__name__)


class FunctionProposer(Proposer):
    """Asks the function in every round. Whatever it returns or raises costs only that round."""

    def __init__(self, function: Propose) -> None:
        self._function = function
        self._forecasts: dict[bytes, Forecast] = {}

    @classmethod
    def create(cls, setup: Setup) -> Self | None:
        return None if setup.source.propose is None else cls(setup.source.propose)

    def open(self, session: Context) -> None:
        self._forecasts[session.id] = Forecast()

    def commit(self, session: Context, tokens: list[int]) -> None:
        self._forecasts[session.id].learn(tokens)

    def estimate(self, session: Context, verify_s: Sequence[float]) -> float:
        self._forecasts[session.id].plan_round(0.0, verify_s)
        return float("inf")

    def propose(self, sessions: Sequence[Context]) -> Proposals:
        for session in sessions:
            forecast = self._forecasts[session.id]
            guess = self._ask(session, forecast.plan.length)
            forecast.proposed(guess)
            tokens, _ = session.sampler.conform(guess)
            yield session, session.sampler.certain(tokens or session.tokens[-1:])

    def close(self, session: bytes) -> None:
        del self._forecasts[session]

    def _ask(self, session: Context, limit: int) -> list[int]:
        try:
            guess = self._function(tuple(session.tokens), limit)
            tokens = [operator.index(token) for token in guess[:limit]]
        except Exception:
            log.exception("the drafter's function failed", extra={"session": base64url(session.id)})
            return []
        return session.sampler.usable(tokens)
