"""One session at the drafter under test, with the checker deciding every verdict."""

import asyncio
import json
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs

import cbor2

from sdcp.conformance import store
from sdcp.conformance.checks import Failed, require, same
from sdcp.conformance.exchange import PROBLEM_STATUS, Message, Reply, read
from sdcp.conformance.record import SessionRecord, other_than
from sdcp.conformance.stage import Stage
from sdcp.protocol import problems
from sdcp.protocol.codes import MEDIA_TYPE, Action
from sdcp.protocol.refs import base64url
from sdcp.transport.base import Request, Response, TimedOut

_MAX_WAITING = 256
_STEP_S = 0.02


def refusal(status: int, suffix: str | None = None, **members: Any) -> Response:
    kind = "about:blank" if suffix is None else problems.TYPE_PREFIX + suffix
    document = {"type": kind, "title": "Refused by the conformance checker", "status": status}
    body = json.dumps(document | members, default=base64url).encode()
    return Response(status, {"content-type": problems.MEDIA_TYPE}, body)


CLOSED = refusal(PROBLEM_STATUS["sdcp-session-closed"], "sdcp-session-closed")


@dataclass
class PendingProposal:
    """A proposal that waits for its answer."""

    verifier: str  # where it arrived
    message: Message
    reply: asyncio.Future[Response]

    @property
    def tokens(self) -> list[int]:
        return list(self.message["tokens"])

    def answer(self, response: Response) -> None:
        if not self.reply.done():
            self.reply.set_result(response)

    def repeats(self, other: "PendingProposal") -> bool:
        keys = ("epoch", "round", "base", "base_digest", "tokens")
        return all(self.message[key] == other.message[key] for key in keys)


class Session(SessionRecord):
    """Assigns a session to the drafter, receives its proposals, and answers them as told."""

    def __init__(self, stage: Stage, verifier: str, **terms: Any) -> None:
        super().__init__(stage.subject, **terms)
        self.stage = stage
        self.verifier = verifier
        self.m_cap: int = self.contract["m_max"]
        self.expecting = False  # whether the drafter owes a proposal
        self._arrivals: asyncio.Queue[tuple[str, Request, asyncio.Future[Response]]]
        self._arrivals = asyncio.Queue(_MAX_WAITING)
        self._waiting: set[asyncio.Future[Response]] = set()
        self._closed = False

    async def receive(self, verifier: str, request: Request) -> Response:
        self.expecting = False
        if self._closed or self._arrivals.full():
            return CLOSED
        reply: asyncio.Future[Response] = asyncio.get_running_loop().create_future()
        self._arrivals.put_nowait((verifier, request, reply))
        self._waiting.add(reply)
        try:
            return await reply
        finally:
            self._waiting.discard(reply)

    def output(self, request: Request) -> Response:
        text = parse_qs(request.query).get("from", ["0"])[0]
        if not (text.isdecimal() and len(text) < 10):
            return refusal(400)
        start = int(text)
        output = {"session": self.id, "epoch": self.epoch, "from": start, "final": False}
        body = cbor2.dumps(output | {"tokens": self.tokens[start:]})
        return Response(200, {"content-type": MEDIA_TYPE}, body)

    def close(self) -> None:
        self._closed = True
        for reply in self._waiting:
            if not reply.done():
                reply.set_result(CLOSED)

    async def send_assignment(self, **members: Any) -> Reply:
        stage = self.stage
        assignment = self.assignment(self.verifier, stage.subject.uri)
        if self.tokens:
            ref = await store.put_tokens(stage.router, self.fresh_ref("tokens"), self.tokens)
            assignment["committed_tokens"] = ref
        assignment |= members
        self.m_cap, self.expecting = assignment["m_init"], True
        url = f"{stage.subject.uri}/assignments"
        reply = await stage.router.send("drafter", "POST", url, assignment, asked="the assignment")
        self.expecting &= reply.ok
        return reply

    async def assign(self, **members: Any) -> None:
        (await self.send_assignment(**members)).success()

    async def arrival(self, timeout_s: float) -> PendingProposal | None:
        """The next proposal, if any. Short waits keep a stalled checker from seeing silence."""
        for _ in range(math.ceil(timeout_s / _STEP_S)):
            with suppress(TimeoutError):
                async with asyncio.timeout(_STEP_S):
                    verifier, request, reply = await self._arrivals.get()
                return PendingProposal(verifier, read("proposal", request), reply)
        return None

    async def any_proposal(self, after: str) -> PendingProposal:
        timeout_s = self.stage.subject.timeout_s
        proposal = await self.arrival(timeout_s)
        if proposal is None:
            self.expecting = False
            raise TimedOut(f"no proposal came in the {timeout_s:g} s after {after}")
        return proposal

    def check(self, proposal: PendingProposal) -> PendingProposal:
        """Requires a proposal to extend what the drafter was told, within its limit (6.2)."""
        for key, expected in (
            ("session", self.id),
            ("epoch", self.epoch),
            ("round", self.round + 1),
            ("base", len(self.tokens)),
            ("base_digest", self.digest_after()),
        ):
            same(f"`{key}` in the proposal", proposal.message[key], expected)
        limit = min(self.m_cap, self.contract["m_max"])
        count = len(proposal.tokens)
        require(count <= limit, f"{count} tokens were proposed under a limit of {limit}")
        require(max(proposal.tokens) < 2**32, "a token of over 32 bits was proposed")
        return proposal

    async def proposal(self, after: str = "the last assignment or verdict") -> PendingProposal:
        return self.check(await self.any_proposal(after))

    async def check_silent(self, after: str) -> None:
        proposal = await self.arrival(self.stage.subject.quiet_s)
        if proposal is not None:
            raise Failed(f"it proposed round {proposal.message['round']} after {after}")

    def judge(
        self,
        proposal: PendingProposal,
        accepted: int | None = None,
        *,
        additional: int | None = None,
        status: int = 200,
        **members: Any,
    ) -> None:
        """Sends a verdict. By default it accepts all, and adds a token unlike the proposed one."""
        kept = proposal.tokens[:accepted]
        if additional is None:
            additional = other_than(proposal.tokens[min(len(kept), len(proposal.tokens) - 1)])
        self.advance([*kept, additional])
        verdict: Message = self.state() | {"accepted": len(kept), "emitted": [*kept, additional]}
        verdict |= {"action": 0, "m_cap": self.m_cap, "low": int(not kept), "load": 0} | members
        self.m_cap, self.expecting = verdict["m_cap"], verdict["action"] <= Action.REDUCE
        proposal.answer(Response(status, {"content-type": MEDIA_TYPE}, cbor2.dumps(verdict)))
