"""Drafts from a completions server that someone else runs."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Self

from sdcp.drafter.length import PRIOR_ALPHA, Forecast
from sdcp.drafter.proposers.base import Context, Proposals, Proposer, Setup
from sdcp.protocol.goodput import Acceptance
from sdcp.runner.sequence import common_prefix
from sdcp.service.metrics import Reading

if TYPE_CHECKING:  # httpx is slow to import
    from sdcp.drafter.proposers.remote.server import DraftServer

_LONGEST_STEP_S = 0.05  # a slow server says nothing of how slow the verifier is


class RemoteProposer(Proposer):
    """Asks the server in rounds where its latency pays. The calls run on the event loop."""

    offers_rule_2 = False

    def __init__(self, server: "DraftServer", setup: Setup) -> None:
        self._server = server
        self._wake = setup.wake
        self._forecasts: dict[bytes, Forecast] = {}
        self._calls: dict[bytes, Future[list[int] | None]] = {}
        self._begun: list[Context] = []  # whose round began in this turn
        self._drafts = 0
        # Over all sessions, so that each does not have to find out that the server is poor.
        self._overall = Acceptance(PRIOR_ALPHA, weight=6, decay=0.98)

    @classmethod
    def create(cls, setup: Setup) -> Self | None:
        return None if setup.source.server is None else cls(setup.source.server, setup)

    def open(self, session: Context) -> None:
        self._forecasts[session.id] = Forecast(self._overall.alpha)

    def commit(self, session: Context, tokens: list[int]) -> None:
        self._calls.pop(session.id, None)
        forecast = self._forecasts[session.id]
        if tokens and forecast.drafted:
            accepted = common_prefix(forecast.drafted, tokens)
            self._overall.observe_round(accepted, len(forecast.drafted))
        elif tokens:
            self._overall.observe(0.02 * PRIOR_ALPHA, 0.02)
        forecast.learn(tokens)
        self._begun.append(session)
        self.step_s = min((*self._server.call_s[:1], _LONGEST_STEP_S))

    def estimate(self, session: Context, verify_s: Sequence[float]) -> float | None:
        if not (call_s := self._server.call_s[: len(verify_s)]):
            return None
        plan = self._forecasts[session.id].plan_round(call_s, verify_s)
        insists = self._server.insist and plan.length > 0  # at 0 no call would come back in time
        insists = insists and not session.prediction  # which it would always displace
        return plan.gain if plan.gain > 0 else math.inf if insists else None

    def propose(self, sessions: Sequence[Context]) -> Proposals:
        begun, self._begun = self._begun, []
        if begun and not sessions:
            self._server.time_if_due(begun[0], begun[0].tokens)
        for session in sessions:
            forecast = self._forecasts[session.id]
            if (call := self._calls.get(session.id)) is None:
                call = self._server.ask(session, session.tokens, forecast.plan.length)
                self._calls[session.id] = call
                call.add_done_callback(lambda _: self._wake())
            if not call.done():
                continue
            tokens = None if call.cancelled() else call.result()
            if tokens is not None:
                tokens = session.sampler.usable(tokens)
                forecast.proposed(tokens or [-1])  # an empty answer counts as a wrong one
                tokens = tokens and session.sampler.conform(tokens)[0]
            self._drafts += bool(tokens)
            yield session, session.sampler.certain(tokens) if tokens else None

    def close(self, session: bytes) -> None:
        del self._forecasts[session]
        self._calls.pop(session, None)

    def readings(self) -> list[Reading]:
        drafts = Reading("draft_server_drafts", "Proposals from the draft server.", self._drafts)
        return [drafts, *self._server.readings()]
