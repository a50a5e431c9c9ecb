"""What the verifier sends to routers unasked: events, and pushed output."""

import asyncio
import itertools
from collections.abc import Callable

from sdcp.aio import Tasks, backoff
from sdcp.protocol.messages import Event, Output
from sdcp.protocol.problems import Problem
from sdcp.service.host import Host
from sdcp.transport.base import NoResponse
from sdcp.verifier.session import FENCED, Session

_EVENT_TRIES = 60
_PUSH_TRIES = 8  # the router polls when it hears nothing
_PUSH_TOKENS = 16_384
# A drafter's engine idles until its verdict comes, so the verdict gets this start on the output.
_VERDICT_LEAD_S = 0.002


class Notifier:
    """Delivers events and output, with retries, and notices a router that takes none."""

    def __init__(self, host: Host, tasks: Tasks, read: Callable[[Session, int], Output]) -> None:
        self._host = host
        self._tasks = tasks
        self._read = read
        # By router, while a task serves it: the first position of each session that is unsent.
        self._unpushed: dict[str, dict[Session, int]] = {}
        self._failing: dict[str, float] = {}  # by router, while it takes no output

    def event(self, session: Session, event: Event) -> None:
        self._tasks.spawn(self._send_event(session, event, session.assignments))

    async def _send_event(self, session: Session, event: Event, assignments: int) -> None:
        for pause_s in itertools.islice(backoff(), _EVENT_TRIES):
            if await self._post(f"{session.router}/events", event):
                return
            await asyncio.sleep(pause_s)
            if session.assignments != assignments or session.phase is FENCED:
                return

    def give_up(self, since: float) -> list[str]:
        """Returns, once, the routers that have taken no output from that time on."""
        gone = [router for router, failed_at in self._failing.items() if failed_at < since]
        for router in gone:
            del self._failing[router]
        return gone

    def hear(self, router: str) -> None:
        self._failing.pop(router, None)

    def output(self, session: Session, start: int) -> None:
        waiting = self._unpushed.get(session.router)
        if waiting is None:
            waiting = self._unpushed[session.router] = {}
            pause_s = _VERDICT_LEAD_S if session.live and session.drafter and start else 0
            self._tasks.spawn(self._push(session.router, waiting, pause_s))
        waiting.setdefault(session, start)

    async def _push(self, router: str, waiting: dict[Session, int], pause_s: float) -> None:
        """Sends one request at a time, so that output arrives in order and batches form."""
        try:
            if pause_s:
                await asyncio.sleep(pause_s)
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

    def _next_outputs(self, waiting: dict[Session, int]) -> list[Output]:
        outputs = []
        room = _PUSH_TOKENS
        for session, start in list(waiting.items()):
            if room <= 0:
                break
            del waiting[session]
            if session.phase is not FENCED:
                outputs.append(self._read(session, start))
                count = len(outputs[-1]["tokens"])
                room -= count + 8
                if start + count < len(session.output):
                    waiting[session] = start + count
        return outputs

    async def _post(self, url: str, message: object) -> bool:
        """Sends a message once. Returns False if it is worth trying again."""
        try:
            await self._host.call("router", "POST", url, message, timeout_s=5.0)
        except NoResponse:
            return False
        except Problem as problem:
            return not problem.retryable
        return True
