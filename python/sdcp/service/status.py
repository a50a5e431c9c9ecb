"""How a drafter or verifier shows the router that it is alive, and how busy (section 6.1)."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import quote

from sdcp.protocol.messages import Status
from sdcp.protocol.problems import Problem
from sdcp.service.host import Host
from sdcp.service.routes import Call, Route
from sdcp.transport.base import NoResponse

log = logging.getLogger(__name__)

WATCH_S = 20.0
_LOAD_WINDOW_S = 2.0
_STUCK_S = 600.0


class LoadMeter:
    """The share of recent time that the engine was busy."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._share = 0.0
        self._since = now()
        self._busy = False
        self.busy_s = 0.0  # in all

    def _current(self) -> float:
        kept = math.exp((self._since - self._now()) / _LOAD_WINDOW_S)
        return self._share * kept + self._busy * (1 - kept)

    def _turn(self, busy: bool) -> None:
        self._share, self._since, self._busy = self._current(), self._now(), busy

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._turn(True)
        try:
            yield
        finally:
            self.busy_s += self._now() - self._since
            self._turn(False)

    @property
    def percent(self) -> int:
        return round(100 * self._current())

    @property
    def stuck(self) -> bool:
        return self._busy and self._now() - self._since > _STUCK_S


@dataclass(frozen=True)
class Reporting:
    router: str | None  # None: nobody is told
    ttl_ms: int = 5000


async def report_status(
    host: Host, reporting: Reporting, status: Callable[[], Status], load: LoadMeter
) -> None:
    """Reports three times a TTL. A stuck engine goes silent, so that its sessions move."""
    router = reporting.router
    complaint = ""
    while router is not None:
        report = status()
        period_s = report["ttl_ms"] / 3000
        due = host.now() + period_s
        url = f"{router}/instances/{quote(report['instance'], safe='')}/status"
        try:
            if not load.stuck:
                await host.call("router", "PUT", url, report, timeout_s=period_s)
            complaint = ""
        except (NoResponse, Problem) as error:
            if str(error) != complaint:
                complaint = str(error)
                log.warning("cannot report to the router at %s: %s", router, complaint)
            due = min(due, host.now() + 0.25)
        await asyncio.sleep(max(0.0, due - host.now()))


async def _watch(_call: Call) -> None:
    await asyncio.sleep(WATCH_S)


# The router keeps one of these open, so that it hears of a death when the connection breaks.
WATCH_ROUTE = Route("GET", "x-watch", ("router",), None, _watch)
