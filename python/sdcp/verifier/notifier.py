"""What the verifier sends to routers unasked: events, and pushed output."""

import asyncio
import itertools

from sdcp.aio import Tasks, backoff
from sdcp.protocol.codes import Action
from sdcp.protocol.messages import Event, Output
from sdcp.protocol.problems import Problem
from sdcp.service.host import Host
from sdcp.transport.base import NoResponse
from sdcp.verifier.session import Session

_EVENT_TRIES = 60
_PUSH_TRIES = 8  # the router polls when it hears nothing
_PUSH_TOKENS = 16_384


class Notifier:
    def __init__(self, host: Host, tasks: Tasks) -> None:
        self._host = host
        self._tasks = tasks
        self._unpushed: dict[str, dict[Session, None]] = {}  # by router, while a task serves it
        self._failing: dict[str, float] = {}  # by router, while it takes no output

    def event(self, session: Session, kind: Action, reason: str | None) -> None:
        event: Event = {
            "session": session.id,
            "epoch": session.epoch,
            "kind": kind,
            "committed": len(session.output),
            "digest": session.digest,
        }
        if session.extended:
            event["x_round"] = session.round
            if session.assignment_seq is not None:
                event["x_seq"] = session.assignment_seq
            if reason is not None:
                event["x_reason"] = reason
        self._tasks.spawn(self._send_event(session, event, session.assignments))

    async def _send_event(self, session: Session, event: Event, assignments: int) -> None:
        for pause_s in itertools.islice(backoff(), _EVENT_TRIES):
            if await self._post(f"{session.router}/events", event):
                return
            await asyncio.sleep(pause_s)
            if session.assignments != assignments or session.fenced:
                return

    def give_up(self, since: float) -> list[str]:
        """Returns, once, the routers that have taken no output from that time on."""
        gone = [router for router, failed_at in self._failing.items() if failed_at < since]
        for router in gone:
            del self._failing[router]
        return gone

    def hear(self, router: str) -> None:
        self._failing.pop(router, None)

    def output(self, session: Session) -> None:
        waiting = self._unpushed.get(session.router)
        if waiting is None:
            waiting = self._unpushed[session.router] = {}
            self._tasks.spawn(self._push(session.router, waiting))
        waiting[session] = None

    async def _push(self, router: str, waiting: dict[Session, None]) -> None:
        """One request at a time, so that output arrives in order and batches form by themselves."""
        try:
            while waiting:
                outputs = self._next_outputs(waiting)
                for pause_s in itertools.islice(backoff(), _PUSH_TRIES):
                    if not outputs:
                        break
                    if await self._post(f"{router}/x-outputs", outputs):
                        self.hear(router)
                        break
                    self._failing.setdefault(router, self._host.now())
                    await asyncio.sleep(pause_s)
        finally:
            del self._unpushed[router]

    def _next_outputs(self, waiting: dict[Session, None]) -> list[Output]:
        outputs = []
        room = _PUSH_TOKENS
        for session in list(waiting):
            if room <= 0:
                break
            if not session.fenced:
                outputs.append(session.output_from(session.delivered))
                session.delivered += len(outputs[-1]["tokens"])
                room -= len(outputs[-1]["tokens"]) + 8
            if session.fenced or session.delivered == len(session.output):
                del waiting[session]
        return outputs

    async def _post(self, url: str, message: object) -> bool:
        """False if it is worth trying again."""
        try:
            await self._host.call("router", "POST", url, message, timeout_s=5.0)
        except NoResponse:
            return False
        except Problem as problem:
            return not problem.retryable
        return True
