"""One session's rounds as its drafter sees them: propose, retry, resynchronise (section 6.2)."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

import numpy as np

from sdcp.aio import Tasks, backoff
from sdcp.cache.base import CacheError, Unavailable
from sdcp.drafter.sender import ProposalSender
from sdcp.drafter.session import Diverged, Draft, DraftSession
from sdcp.protocol.codes import Action, Feature, Rule, known_action
from sdcp.protocol.messages import Output, Proposal, Status, Verdict
from sdcp.protocol.problems import Kind, Problem
from sdcp.protocol.refs import session_url
from sdcp.runner.kv_transfer import KvExchange
from sdcp.service.host import Host
from sdcp.transport.base import NoResponse

_ROWS_LEASE_MS = 120_000
_ATTEMPTS = 40
_VERDICTS_TO_REPORT = 6
_RESYNCS_IN_A_ROW = 8


class Driver:
    def __init__(
        self,
        host: Host,
        draft: Callable[[DraftSession], Awaitable[Draft]],
        kv: KvExchange,
        tasks: Tasks,
        status: Callable[[], Status],
        timeout_s: float,
    ) -> None:
        self._share = 0.0
        self._verdicts = 0
        self._host = host
        self._draft = draft
        self._kv = kv
        self._tasks = tasks
        self._status = status
        self._sender = ProposalSender(host, tasks, timeout_s)

    @property
    def accepted_share(self) -> float | None:
        """Smoothed a / M, once there are enough verdicts for a router to go by."""
        return self._share if self._verdicts >= _VERDICTS_TO_REPORT else None

    async def serve(self, seat: DraftSession) -> Action:
        """Proposes until a verdict says to stop, and returns that action."""
        seat.loaded_blocks = await self._kv.fetch(
            seat.contract.get("scope"), seat.prompt + seat.output
        )
        resyncs = 0
        timed = False  # the first verdict also waits for the verifier's prefill
        while True:
            draft = await self._draft(seat)
            try:
                verdict, proposed, seconds = await self._propose(seat, draft)
            except Problem as problem:
                resyncs += 1
                state = problem.state if problem.kind == Kind.STALE_BASE else None
                if state is None or resyncs > _RESYNCS_IN_A_ROW:
                    raise
                seat.take_state(state, await self.read_output(seat, state["committed"]))
                seat.last_trip = None
                continue
            seat.take_verdict(verdict)
            seat.last_trip = (proposed, seconds) if timed else None
            resyncs, timed = 0, True
            self._verdicts += 1
            surprise = min(1.0, verdict["accepted"] / proposed) - self._share
            self._share += surprise * max(0.05, 1 / self._verdicts)
            action = known_action(verdict["action"])
            if action not in (Action.CONTINUE, Action.REDUCE):
                return action

    async def read_output(self, seat: DraftSession, committed: int) -> list[int]:
        """The tokens that the seat lacks of the first `committed`."""
        missing = committed - len(seat.output)
        if missing < 0:
            raise Diverged("the verifier has fewer tokens than it had committed")
        tokens: list[int] = []
        while len(tokens) < missing:
            start = len(seat.output) + len(tokens)
            url = f"{session_url(seat.verifier, seat.id)}/output?from={start}"
            output: Output = await self._host.call(
                "verifier", "GET", url, reply="output", lane="output"
            )
            if not output["tokens"] or output["from"] != start:
                raise Diverged("the verifier's output is shorter than its state says")
            tokens += output["tokens"]
        return tokens[:missing]

    async def _propose(self, seat: DraftSession, draft: Draft) -> tuple[Verdict, int, float]:
        """Sends the same tokens until they are judged: drawing again would bias rule 2."""
        proposal = self._proposal(seat, draft)
        pauses = backoff()
        attempts = 0
        try:
            while True:
                attempts += 1
                try:
                    if draft.dense_rows:  # putting them again renews the lease, or restores them
                        rows = np.concatenate(draft.dense_rows).astype("<f4", copy=False)
                        data = rows.data.cast("B")
                        await self._host.cache.put(proposal["q_rows"], data, _ROWS_LEASE_MS)
                    began = self._host.now()
                    may_batch = Feature.BATCH in seat.features
                    verdict = await self._sender.send(seat.verifier, proposal, may_batch)
                    return verdict, len(draft.tokens), self._host.now() - began
                except Problem as problem:
                    if problem.kind == Kind.LIMIT and len(draft.tokens) > 1:
                        seat.m_cap = _lower_cap(seat, len(draft.tokens), problem.m_cap)
                        self._discard_rows(proposal)
                        draft = draft.cut(seat.m_cap)
                        proposal = self._proposal(seat, draft)
                        continue
                    worth_retry = problem.retryable or problem.kind == Kind.Q_UNAVAILABLE
                    if not worth_retry or attempts >= _ATTEMPTS:
                        raise
                except (NoResponse, Unavailable):
                    if attempts >= _ATTEMPTS:
                        raise
                await asyncio.sleep(next(pauses))
        finally:
            self._discard_rows(proposal)

    def _proposal(self, seat: DraftSession, draft: Draft) -> Proposal:
        proposal: Proposal = {
            "session": seat.id,
            "epoch": seat.epoch,
            "round": seat.round + 1,
            "drafter": self._host.uri,
            "base": len(seat.output),
            "base_digest": seat.digest,
            "tokens": draft.tokens,
            "status": self._status(),
        }
        if (page := self._kv.latest(seat.contract.get("scope"))) is not None:
            proposal["draft_kv"] = page
        if draft.sparse_rows:
            proposal["x_q_sparse"] = b"".join(draft.sparse_rows)
        elif draft.dense_rows:
            folder = session_url(self._host.cache.uri, seat.id)
            proposal["q_rows"] = f"{folder}/q-{self._host.entropy(12).hex()}"
        return proposal

    def _discard_rows(self, proposal: Proposal) -> None:
        if "q_rows" in proposal:
            self._tasks.spawn(self._delete(proposal["q_rows"]))

    async def _delete(self, ref: str) -> None:
        with contextlib.suppress(CacheError):  # the lease runs out by itself
            await self._host.cache.delete(ref)


def _lower_cap(seat: DraftSession, refused: int, stated: int | None) -> int:
    """A draft's length depends on its tokens, so under rule 2 it is cut at the true cap only."""
    guess = refused - 1 if seat.contract["rule"] == Rule.SPECULATIVE else 1
    return max(1, min(stated or guess, refused - 1))
