"""How a drafter or verifier shows the router that it is alive, and how busy (section 6.1)."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from urllib.parse import parse_qs, quote

from sdcp.aio import Signal
from sdcp.cache.probe import failure_of, reach_log
from sdcp.health import Health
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
_LATE_S = 5.0
_LATE_TIMES = 10  # the longest pass so far
_POLL_S = 0.25
_LOG_CHECK_S = 2.5
_TROUBLE_CHARS = 500


class LoadMeter:
    """Measures the share of recent time that the engine was busy."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._share = 0.0
        self._since = now()
        self._busy = False
        self._longest_s = 0.0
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
            self.busy_s += (spent_s := self._now() - self._since)
            self.expect(min(spent_s, self._late_s / 5))  # so that one freeze does not set the norm
            self._set_busy(False)

    def expect(self, seconds: float) -> None:
        """Notes that a sound pass may take this long."""
        self._longest_s = max(self._longest_s, seconds)

    @property
    def _late_s(self) -> float:
        return max(_LATE_S, _LATE_TIMES * self._longest_s)

    @property
    def is_busy(self) -> bool:
        return self._busy

    @property
    def late(self) -> bool:
        """Whether the present pass has taken far longer than any before it."""
        return self._busy and self._now() - self._since > self._late_s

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
    """Reports status three times a TTL, and at once when a trouble begins or ends.

    It falls silent if the engine is stuck or, without extensions, in trouble: its sessions move.
    """

    def __init__(
        self,
        host: Host,
        reporting: Reporting,
        status: Callable[[], Status],
        load: LoadMeter,
        health: Health,
    ) -> None:
        self._host = host
        self._health = health
        self._discovery = Discovery(reporting.routers) if reporting.routers else None
        self._routers: dict[str, bool] = {}  # whether each took its last report
        self._period_s = reporting.ttl_ms / 3000
        self._status = status
        self._load = load
        self._leaving = False
        self._changed = Signal()
        self._changes = 0
        health.on_change = lambda cause, trouble: self._announce()

    def _announce(self) -> None:
        self._changes += 1
        self._changed.notify()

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
                    self._announce()

    async def leave(self) -> None:
        """Asks every router to take its sessions elsewhere, and to bring no more."""
        self._leaving = True
        await asyncio.gather(*map(self._report, self._routers))

    async def _keep_reporting(self, router: str, discovery: Discovery) -> None:
        """Reports to one router. If DNS drops it, that goes on until it stops answering."""
        failure = None
        while self._host.extensions or not self._leaving:
            due, changes = self._host.now() + self._period_s, self._changes
            earlier, failure = failure, await self._report(router)
            self._routers[router] = failure is None
            if failure is not None:
                if router not in discovery.members:  # while it answered, it could have sessions
                    del self._routers[router]
                    return
                due = min(due, self._host.now() + 0.25)
                if failure != earlier:
                    log.warning("cannot report to the router at %s: %s", router, failure)
            if changes == self._changes:
                await self._changed.wait(max(0.0, due - self._host.now()))

    async def _report(self, router: str) -> str | None:
        """Sends one report, and returns what went wrong, if anything."""
        report, trouble = self._status(), self._health.trouble
        silent = self._load.stuck or (trouble is not None and not self._host.extensions)
        if self._host.extensions and (self.draining or trouble):
            report["x_draining"] = True  # all that a router of the first release understands
            if trouble:
                report["x_trouble"] = trouble[:_TROUBLE_CHARS].encode(errors="replace").decode()
        elif self._leaving:
            report["ttl_ms"] = 1  # the draft's only way to sign off
        url = f"{router}/instances/{quote(report['instance'], safe='')}/status"
        try:
            if not silent:
                await self._host.call("router", "PUT", url, report, timeout_s=self._period_s)
        except (NoResponse, Problem) as error:
            return str(error)
        return None


def watch_route(host: Host) -> Route:
    """The call that a router keeps open, to hear of a death when the connection breaks.

    Given a `log`, it also fails once that log's store is out of reach. `wait=0` checks only once.
    """
    return Route("GET", "x-watch", ("router",), None, partial(_watch, host))


async def _watch(host: Host, call: Call) -> None:
    if (refs := parse_qs(call.query).get("log")) is None:
        await asyncio.sleep(WATCH_S)
        return
    deadline = host.now() + WATCH_S
    while host.now() < deadline:
        if (failure := await failure_of(reach_log(host.cache, refs[0]))) is not None:
            raise Problem(502, unreachable_logs(failure))
        if call.number("wait") == 0:
            return
        await asyncio.sleep(_LOG_CHECK_S)


def unreachable_logs(failure: object) -> str:
    return (
        f"it cannot reach this router's commit logs ({failure}); check that its daemon's "
        "cache.peers has the router's daemon, and that one's cache.trusted_caches has its own"
    )
