"""How a drafter or verifier shows the router that it is alive, and how busy (section 6.1)."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import quote

from sdcp.aio import Signal
from sdcp.protocol.messages import Status
from sdcp.protocol.problems import Problem
from sdcp.service.host import Host
from sdcp.service.routes import Call, Route
from sdcp.transport.base import NoResponse
from sdcp.transport.discovery import Discovery

log = logging.getLogger(__name__)

WATCH_S = 20.0
_LOAD_WINDOW_S = 2.0
_STUCK_S = 600.0
_POLL_S = 0.25


class LoadMeter:
    """Measures the share of recent time that the engine was busy."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._share = 0.0
        self._since = now()
        self._busy = False
        self.busy_s = 0.0  # in all

    def _current(self) -> float:
        kept = math.exp((self._since - self._now()) / _LOAD_WINDOW_S)
        return self._share * kept + self._busy * (1 - kept)

    def _set_busy(self, busy: bool) -> None:
        self._share, self._since, self._busy = self._current(), self._now(), busy

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._set_busy(True)
        try:
            yield
        finally:
            self.busy_s += self._now() - self._since
            self._set_busy(False)

    @property
    def percent(self) -> int:
        return round(100 * self._current())

    @property
    def stuck(self) -> bool:
        return self._busy and self._now() - self._since > _STUCK_S


@dataclass(frozen=True)
class Reporting:
    """Which routers get an instance's status, and how long each report is good for."""

    routers: tuple[str, ...]  # base URIs or patterns
    ttl_ms: int = 5000


class Reporter:
    """Reports status three times a TTL, but not if the engine is stuck, so its sessions move."""

    def __init__(
        self, host: Host, reporting: Reporting, status: Callable[[], Status], load: LoadMeter
    ) -> None:
        self._host = host
        self._discovery = Discovery(reporting.routers) if reporting.routers else None
        self._routers: dict[str, bool] = {}  # whether each took its last report
        self._period_s = reporting.ttl_ms / 3000
        self._status = status
        self._load = load
        self._leaving = False
        self._changed = Signal()

    @property
    def heard(self) -> bool:
        """Whether some router took its last report, or there are no routers to report to."""
        return self._discovery is None or any(self._routers.values())

    @property
    def draining(self) -> bool:
        return self._leaving or self._host.cache.draining

    @property
    def stuck(self) -> bool:
        return self._load.stuck

    async def run(self) -> None:
        if (discovery := self._discovery) is None:
            return
        async with asyncio.TaskGroup() as group:
            group.create_task(discovery.follow())
            was_draining = False
            while True:
                for router in discovery.members:
                    if router not in self._routers:
                        self._routers[router] = False
                        group.create_task(self._keep_reporting(router, discovery))
                await asyncio.sleep(_POLL_S)
                if was_draining != self._host.cache.draining:
                    was_draining = not was_draining
                    self._changed.notify()

    async def leave(self) -> None:
        """Asks every router to take its sessions elsewhere, and to bring no more."""
        self._leaving = True
        await asyncio.gather(*map(self._report, self._routers))

    async def _keep_reporting(self, router: str, discovery: Discovery) -> None:
        """Reports to one router. If DNS drops it, that goes on until it stops answering."""
        failure = None
        while self._host.extensions or not self._leaving:
            due = self._host.now() + self._period_s
            earlier, failure = failure, await self._report(router)
            self._routers[router] = failure is None
            if failure is not None:
                if router not in discovery.members:  # while it answered, it could have sessions
                    del self._routers[router]
                    return
                due = min(due, self._host.now() + 0.25)
                if failure != earlier:
                    log.warning("cannot report to the router at %s: %s", router, failure)
            await self._changed.wait(max(0.0, due - self._host.now()))

    async def _report(self, router: str) -> str | None:
        """Sends one report, and returns what went wrong, if anything."""
        report = self._status()
        if self._host.extensions and self.draining:
            report["x_draining"] = True
        elif self._leaving:
            report["ttl_ms"] = 1  # the draft's only way to sign off
        url = f"{router}/instances/{quote(report['instance'], safe='')}/status"
        try:
            if not self._load.stuck:
                await self._host.call("router", "PUT", url, report, timeout_s=self._period_s)
        except (NoResponse, Problem) as error:
            return str(error)
        return None


async def _watch(_call: Call) -> None:
    await asyncio.sleep(WATCH_S)


# The router keeps one of these open, so that it hears of a death when the connection breaks.
WATCH_ROUTE = Route("GET", "x-watch", ("router",), None, _watch)
