"""Carries proposals to verifiers, together where a verifier takes batches."""

import asyncio
from typing import cast

from sdcp.aio import Tasks
from sdcp.protocol.codes import UNDECIDED
from sdcp.protocol.messages import Proposal, Refusal, Verdict
from sdcp.protocol.problems import Problem
from sdcp.service.host import Host
from sdcp.transport.base import NoResponse

_BATCH_PROPOSALS = 256
_BATCHED_TRIES = 4  # then it waits alone, rather than go back each time another is decided
_ROWS_BYTES = 32 << 10  # a full batch of such proposals is half of a message's limit

_Pending = tuple[Proposal, asyncio.Future[Verdict]]


class ProposalSender:
    """Puts the proposals that are ready in one turn of the event loop into one request."""

    def __init__(self, host: Host, tasks: Tasks, timeout_s: float) -> None:
        self._host = host
        self._tasks = tasks
        self._timeout_s = timeout_s
        self._forming: dict[str, list[_Pending]] = {}

    async def send(self, verifier: str, proposal: Proposal, may_batch: bool) -> Verdict:
        """Sends a proposal once, and returns its verdict. Raises Problem or NoResponse."""
        if may_batch and len(proposal.get("x_q_sparse", b"")) <= _ROWS_BYTES:
            for _ in range(_BATCHED_TRIES):
                try:
                    return await self._send_in_batch(verifier, proposal)
                except Problem as problem:
                    if problem.status != UNDECIDED:
                        raise
        url = f"{verifier}/proposals"
        verdict: Verdict = await self._host.call(
            "verifier", "POST", url, proposal, reply="verdict", timeout_s=self._timeout_s
        )
        return verdict

    async def _send_in_batch(self, verifier: str, proposal: Proposal) -> Verdict:
        batch = self._forming.get(verifier)
        if batch is None or len(batch) >= _BATCH_PROPOSALS:
            # The task starts after the other sessions that were woken in this turn have joined.
            batch = self._forming[verifier] = []
            self._tasks.spawn(self._deliver(verifier, batch))
        future: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        batch.append((proposal, future))
        return await future

    async def _deliver(self, verifier: str, batch: list[_Pending]) -> None:
        if self._forming.get(verifier) is batch:
            del self._forming[verifier]
        results: list[Verdict | Exception]
        try:
            replies: list[Verdict | Refusal] = await self._host.call(
                "verifier",
                "POST",
                f"{verifier}/x-proposals",
                [proposal for proposal, _ in batch],
                reply="replies",
                timeout_s=self._timeout_s,
            )
            if len(replies) != len(batch):
                raise Problem(502, "the verifier answered another number of proposals")
            results = [_open(reply) for reply in replies]
        except (NoResponse, Problem) as error:
            results = [error] * len(batch)
        for (_, future), result in zip(batch, results, strict=True):
            if future.done():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)


def _open(reply: Verdict | Refusal) -> Verdict | Problem:
    if "problem" in reply:
        refusal = cast(Refusal, reply)
        return Problem.parse(refusal["status"], refusal["problem"])
    return reply
