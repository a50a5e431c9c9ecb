"""Performs the effects of a drafter's sessions, on the event loop."""

import asyncio
import contextlib
from collections.abc import Callable

import numpy as np

from sdcp.aio import Tasks, backoff
from sdcp.cache.base import CacheError, Unavailable
from sdcp.drafter.drafting import Drafting
from sdcp.drafter.proposers.base import DraftingFailed
from sdcp.drafter.sender import ProposalSender
from sdcp.drafter.session import (
    Diverged,
    DraftSession,
    Effect,
    End,
    MakeDraft,
    ReadOutput,
    Resend,
    Send,
)
from sdcp.protocol.messages import Output, Proposal, Status
from sdcp.protocol.problems import Problem
from sdcp.protocol.refs import session_url
from sdcp.runner.kv_transfer import KvExchange
from sdcp.sampling.draft import Draft
from sdcp.service.host import Host
from sdcp.transport.base import NoResponse

_ROWS_LEASE_MS = 120_000
_VERDICTS_TO_REPORT = 6


class Driver:
    """Runs each session as a coroutine, and keeps the drafter's share of accepted tokens."""

    def __init__(
        self,
        host: Host,
        drafting: Drafting,
        kv: KvExchange,
        tasks: Tasks,
        status: Callable[[], Status],
        timeout_s: float,
    ) -> None:
        self._share = 0.0
        self._verdicts = 0
        self._host = host
        self._drafting = drafting
        self._kv = kv
        self._tasks = tasks
        self._status = status
        self._sender = ProposalSender(host, tasks, timeout_s)

    @property
    def accepted_share(self) -> float | None:
        """Smoothed a / M, once there are enough verdicts for a router to go by."""
        return self._share if self._verdicts >= _VERDICTS_TO_REPORT else None

    async def run(self, session: DraftSession) -> End:
        effect = session.on_start()
        try:
            while not isinstance(effect, End):
                match effect:
                    case MakeDraft():
                        effect = session.on_draft(await self._drafting.draft(session.id, effect))
                    case Send():
                        effect = await self._propose(session, effect.draft)
                    case ReadOutput(start, end):
                        missing = await self.read_output(session.verifier, session.id, start, end)
                        effect = session.on_output(missing)
        except (Problem, NoResponse, CacheError, Diverged, DraftingFailed) as error:
            return session.on_error(error)
        return effect

    async def read_output(self, verifier: str, session: bytes, start: int, end: int) -> list[int]:
        tokens: list[int] = []
        while (at := start + len(tokens)) < end:
            url = f"{session_url(verifier, session)}/output?from={at}"
            output: Output = await self._host.call(
                "verifier", "GET", url, reply="output", lane="output"
            )
            if not output["tokens"] or output["from"] != at:
                raise Diverged("the verifier's output is shorter than its state says")
            tokens += output["tokens"]
        return tokens[: end - start]

    async def _propose(self, session: DraftSession, draft: Draft) -> Effect:
        """Sends one proposal for as long as the session says `Resend`."""
        proposal = self._proposal(session, draft)
        pauses = backoff()
        try:
            while isinstance(effect := await self._attempt(session, proposal, draft), Resend):
                await asyncio.sleep(next(pauses))
            return effect
        finally:
            self._discard_rows(proposal)

    async def _attempt(self, session: DraftSession, proposal: Proposal, draft: Draft) -> Effect:
        try:
            if draft.dense_rows:  # putting them again renews the lease, or restores them
                rows = np.concatenate(draft.dense_rows).astype("<f4", copy=False)
                await self._host.cache.put(proposal["q_rows"], rows.data.cast("B"), _ROWS_LEASE_MS)
            began = self._host.now()
            verdict = await self._sender.send(session.verifier, proposal, session.may_batch)
        except Problem as problem:
            return session.on_refused(problem)
        except (NoResponse, Unavailable) as error:
            return session.on_refused(Problem(503, str(error)))
        if not session.is_predicted:  # a client's prediction says nothing of this drafter
            self._verdicts += 1
            surprise = min(1.0, verdict["accepted"] / len(draft.tokens)) - self._share
            self._share += surprise * max(0.05, 1 / self._verdicts)
        return session.on_verdict(verdict, self._host.now() - began)

    def _proposal(self, session: DraftSession, draft: Draft) -> Proposal:
        proposal: Proposal = {
            "session": session.id,
            "epoch": session.epoch,
            "round": session.round + 1,
            "drafter": self._host.uri,
            "base": session.committed,
            "base_digest": session.digest,
            "tokens": draft.tokens,
            "status": self._status(),
        }
        if (page := self._kv.latest(session.contract.get("scope"))) is not None:
            proposal["draft_kv"] = page
        if draft.sparse_rows:
            proposal["x_q_sparse"] = b"".join(draft.sparse_rows)
        elif draft.dense_rows:
            folder = session_url(self._host.cache.uri, session.id)
            proposal["q_rows"] = f"{folder}/q-{self._host.entropy(12).hex()}"
        return proposal

    def _discard_rows(self, proposal: Proposal) -> None:
        if "q_rows" in proposal:
            self._tasks.spawn(self._delete(proposal["q_rows"]))

    async def _delete(self, ref: str) -> None:
        with contextlib.suppress(CacheError):  # the lease runs out by itself
            await self._host.cache.delete(ref)
