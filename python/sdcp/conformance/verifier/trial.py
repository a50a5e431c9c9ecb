"""The fixture that each check of a verifier is given."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdcp.conformance import store
from sdcp.conformance.checks import Failed, Skipped
from sdcp.conformance.exchange import Message
from sdcp.conformance.stage import Stage
from sdcp.conformance.verifier.session import Session
from sdcp.protocol.codes import Rule

_GREEDY_TOKENS = 24
_WIDEST_VOCAB = 1 << 22


@dataclass
class ModelFacts:
    """What has been learnt of the model, for later checks. Empty or 0 if learning it failed."""

    greedy: list[int] | None = None
    vocab: int | None = None


class VerifierTrial:
    """Makes one check's sessions, and ends them afterwards."""

    def __init__(self, stage: Stage, facts: ModelFacts) -> None:
        self.stage = stage
        self.sessions: list[Session] = []
        self._facts = facts

    async def prepare(self, **terms: Any) -> Session:
        """A session with a log, of which the verifier has not heard yet."""
        session = Session(self.stage, self._facts.greedy or [], **terms)
        self.sessions.append(session)
        await session.log.create()
        return session

    async def first_request(self) -> tuple[str, Message]:
        session = await self.prepare()
        session.live = True  # for all that is known here
        return f"{self.stage.subject.uri}/sessions", session.opening()

    async def start(self, **terms: Any) -> Session:
        """An open session with a drafter."""
        session = await self.prepare(**terms)
        reply = await session.send_open()
        if terms.get("rule") == Rule.SPECULATIVE and reply.status == 422:
            raise Skipped(f"the verifier does not support this rule 2 contract: {reply}")
        reply.success()
        await session.assign(self.stage.drafter)
        return session

    async def scripted(self, **terms: Any) -> Session:
        """An open session that knows the greedy tokens, so it can propose right or wrong ones."""
        await self.greedy()
        return await self.start(**terms)

    async def greedy(self) -> list[int]:
        """Learns the prompt's greedy continuation, of which each verdict gives away a token."""
        if self._facts.greedy is None:
            self._facts.greedy = []
            session = await self.start()
            while len(session.tokens) < _GREEDY_TOKENS:
                await session.propose(session.prompt[:1])
            self._facts.greedy = session.tokens.copy()
        if not self._facts.greedy:
            raise Skipped("an earlier check could not learn the greedy continuation")
        return self._facts.greedy

    async def vocab(self) -> int:
        if self._facts.vocab is None:
            self._facts.vocab = self.stage.subject.vocab or await self._find_vocab()
        if not self._facts.vocab:
            raise Skipped("the vocabulary size does not show; give it with --vocab")
        return self._facts.vocab

    async def _find_vocab(self) -> int:
        """Bisects on the stop tokens that the verifier refuses. They never reach its model."""
        known, beyond = -1, _WIDEST_VOCAB
        while beyond - known > 1:
            token = (known + beyond) // 2
            session = await self.prepare(stop=[token], max_new=0)
            if (await session.send_open()).ok:
                known = token
            else:
                beyond = token
            session.live = False
        return 0 if beyond == _WIDEST_VOCAB else beyond

    async def publish(self, session: Session, rows: NDArray[np.float64]) -> str:
        data = rows.astype("<f4").tobytes()
        return await store.put(session.drafter, session.fresh_ref("q"), data)

    async def flat_rows(self, count: int) -> NDArray[np.float64]:
        vocab = await self.vocab()
        return np.full((count, vocab), 1 / vocab)

    async def end_sessions(self) -> None:
        """Ends the sessions by fencing their logs, since the draft has no way to cancel."""
        for session in self.sessions:
            if session.live:
                with suppress(Failed, Skipped, TimeoutError):
                    await self._end(session)

    async def _end(self, session: Session) -> None:
        await session.assign(session.drafter)
        await session.log.fence(session.epoch + 1)
        proposal = session.proposal(session.prompt[:1])
        if session.contract["rule"] == Rule.SPECULATIVE:
            proposal["q_rows"] = await self.publish(session, await self.flat_rows(1))
        async with asyncio.timeout(2 * self.stage.subject.quiet_s):  # it need not answer
            await session.send(proposal)
