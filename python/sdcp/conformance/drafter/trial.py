"""The fixture that each check of a drafter is given."""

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
    """Makes one check's sessions and the verifiers to send them to, and ends them afterwards."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.sessions: list[Session] = []
        self._verifier: Endpoint | None = None

    async def new_verifier(self, *, foreign: bool = False) -> Endpoint:
        async def handle(request: Request) -> Response:
            for session in self.sessions:
                route = (request.method, request.path)
                # A malformed proposal must reach its check too, so it is not decoded here.
                mine = session.id in request.body or len(self.sessions) == 1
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
        self.sessions.append(session)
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
        """Ends the sessions by refusing their next proposals, the draft's only way to do so."""
        for session in self.sessions:
            session.close()
        quiet_s = self.stage.subject.quiet_s
        await eventually(lambda: not any(s.expecting for s in self.sessions), 4 * quiet_s)
        await asyncio.sleep(0.02)  # for the last refusals to leave
