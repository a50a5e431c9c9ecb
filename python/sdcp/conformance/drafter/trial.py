"""What a check of a drafter is given: sessions, and verifiers of its own to send them to."""

import asyncio
from typing import Any

from sdcp.conformance.checks import Skipped
from sdcp.conformance.drafter.session import Session, refusal
from sdcp.conformance.exchange import Message
from sdcp.conformance.stage import Endpoint, Stage, eventually
from sdcp.protocol.codes import Rule
from sdcp.protocol.refs import base64url
from sdcp.transport.base import Request, Response


class DrafterTrial:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.scripts: list[Session] = []
        self._verifier: Endpoint | None = None

    async def new_verifier(self, *, foreign: bool = False) -> Endpoint:
        async def handle(request: Request) -> Response:
            for session in self.scripts:
                route = (request.method, request.path)
                # A malformed proposal must reach its check too, so it is not decoded here.
                mine = session.id in request.body or len(self.scripts) == 1
                if route == ("POST", "proposals") and mine:
                    return await session.receive(endpoint.uri, request)
                if route == ("GET", f"sessions/{base64url(session.id)}/output"):
                    return session.output(request)
            return refusal(404)

        endpoint = await self.stage.serve("verifier", handle, foreign=foreign)
        return endpoint

    async def verifier(self) -> Endpoint:
        self._verifier = self._verifier or await self.new_verifier()
        return self._verifier

    async def prepare(self, **terms: Any) -> Session:
        session = Session(self.stage, (await self.verifier()).uri, **terms)
        self.scripts.append(session)
        return session

    async def first_request(self) -> tuple[str, Message]:
        session, uri = await self.prepare(), self.stage.subject.uri
        return f"{uri}/assignments", session.assignment(session.verifier, uri)

    async def start(self, **terms: Any) -> Session:
        session = await self.prepare(**terms)
        await self.assign(session)
        return session

    async def assign(self, session: Session, **members: Any) -> None:
        reply = await session.send_assignment(**members)
        if session.contract["rule"] == Rule.SPECULATIVE and reply.status == 422:
            raise Skipped(f"the drafter does not support this rule 2 contract: {reply}")
        reply.success()

    async def end_sessions(self) -> None:
        """A drafter lets go of a session when its next proposal is told that it has ended."""
        for session in self.scripts:
            session.close()
        quiet_s = self.stage.subject.quiet_s
        await eventually(lambda: not any(s.expecting for s in self.scripts), 4 * quiet_s)
        await asyncio.sleep(0.02)  # for the last refusals to leave
