"""When to call a draft server, and how long to wait. A round can always do without it."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from sdcp.aio import Tasks
from sdcp.drafter.proposers.remote.address import Address, ServerOptions
from sdcp.drafter.proposers.remote.dialect import PROBE_TOKENS, Dialect, discover
from sdcp.drafter.proposers.remote.link import Failed, Link
from sdcp.models import Tokenizer
from sdcp.protocol.codes import M_LIMIT
from sdcp.runner.costs import CostCurve
from sdcp.service.metrics import Reading

log = logging.getLogger(__name__)

_RETRY_S = 1.0  # between probes, and between trials of a server that is not waited for
_SLOW_RETRIES = 10  # a probe is several calls, so a server that struggles gets fewer
_LONGEST_REST_S = 30.0
_SURPRISE = 4  # a latency that is off by this factor replaces what was learnt
_LATENCY_MEMORY = 40
_WRONG_IDS_IN_A_ROW = 8
_LONG_TEXT_TOKENS = 2048


@dataclass
class _Caller:
    """The state of one assignment's calls."""

    busy: bool = False
    warm: bool = False  # the server has seen the prompt, so the next call can be timed
    rest_s: float = 0.05
    rests_until: float = -math.inf


class DraftServer:
    """A completions server: finds its dialect, times it, and calls it, on the event loop.

    With `insist`, a server that answers within `wait_s` is used even if it does not pay.
    Another thread may read `call_s`, and call `ask` and `time_if_due`.
    """

    def __init__(
        self,
        url: str,
        options: ServerOptions,
        tokenizer: Tokenizer,
        now: Callable[[], float],
        insist: bool = False,
    ) -> None:
        address = Address.parse(url)
        self.name = address.base
        self.trouble: str | None = None  # why the last probe failed
        self.insist = insist
        self.call_s: tuple[float, ...] = ()  # for i + 1 tokens; empty while it is down or late
        self._options = options
        self._tokenizer = tokenizer
        self._now = now
        self._link = Link(address, options)
        self._tasks = Tasks()
        self._callers: WeakKeyDictionary[object, _Caller] = WeakKeyDictionary()
        self._dialect: Dialect | None = None
        self._doubted = asyncio.Event()
        self._latency = CostCurve(_LATENCY_MEMORY)
        self._late = False  # a call has overrun, and none has come back in time since
        self._called_at = -math.inf
        self._calls = self._wrong_ids = self._failures = 0

    async def start(self) -> None:
        """Begins to probe the server. It need not be up yet: services start in any order."""
        self._loop = asyncio.get_running_loop()
        first = self._tasks.spawn(self._probe())
        self._tasks.spawn(self._probe_when_in_doubt(first))
        await asyncio.wait([first], timeout=self._options.wait_s)

    async def close(self) -> None:
        await self._tasks.close()
        await self._link.close()

    def readings(self) -> list[Reading]:
        up = bool(self.call_s)
        return [
            Reading("draft_server_up", "1 while the draft server answers in time.", int(up)),
            Reading("draft_server_failures", "Calls for a draft that failed.", self._failures),
        ]

    def ask(self, caller: object, tokens: list[int], count: int) -> Future[list[int] | None]:
        """Asks for `count` tokens. The result is None if they do not come within `wait_s`."""
        return asyncio.run_coroutine_threadsafe(self._ask(caller, list(tokens), count), self._loop)

    def time_if_due(self, caller: object, tokens: list[int]) -> None:
        """Now and then calls a server that is not being used, to learn how fast it is now."""
        if self._dialect is not None and self._now() >= self._called_at + _RETRY_S:
            self._loop.call_soon_threadsafe(self._call, caller, list(tokens), PROBE_TOKENS)

    async def _ask(self, caller: object, tokens: list[int], count: int) -> list[int] | None:
        if self._late or (call := self._call(caller, tokens, count)) is None:
            return None
        await asyncio.wait([call], timeout=self._options.wait_s)
        if call.done():
            return call.result()
        self._doubted.set()
        self._publish(late=True)
        return None

    def _publish(self, late: bool) -> None:
        self._late, wait_s = late, self._options.wait_s
        counts = () if late or self._dialect is None else range(1, M_LIMIT + 1)
        times = map(self._latency.estimate, counts)
        self.call_s = tuple(seconds if seconds < wait_s else math.inf for seconds in times)

    def _call(
        self, key: object, tokens: list[int], count: int
    ) -> asyncio.Task[list[int] | None] | None:
        """Starts a call, unless the caller is busy or resting, or the server has too many."""
        caller = self._callers.setdefault(key, _Caller())
        ready = not caller.busy and self._now() >= caller.rests_until
        if not ready or self._dialect is None or self._calls >= self._options.max_calls:
            return None
        caller.busy, self._called_at = True, self._now()
        self._calls += 1
        return self._tasks.spawn(self._attempt(caller, self._dialect, tokens, count))

    async def _attempt(
        self, caller: _Caller, dialect: Dialect, tokens: list[int], count: int
    ) -> list[int] | None:
        """Makes one call. A failure may be this session's alone, so a probe decides."""
        began = self._now()
        try:
            if len(tokens) < _LONG_TEXT_TOKENS:
                body = dialect.request(tokens, count)
            else:
                body = await asyncio.to_thread(dialect.request, tokens, count)
            drafted, as_ids = dialect.read(await self._link.call("completions", body), count)
        except Failed as error:
            log.debug("no draft from %s: %s", self.name, error)
            self._failures += 1
            self._doubted.set()
            caller.warm, caller.rests_until = False, self._now() + caller.rest_s
            caller.rest_s = min(2 * caller.rest_s, _LONGEST_REST_S)
            return None
        finally:
            caller.busy = False
            self._calls -= 1
        seconds = self._now() - began
        if caller.warm or seconds < self._latency.estimate(count):
            self._time(count, seconds)
        self._publish(late=self._late and seconds >= self._options.wait_s)
        caller.warm, caller.rest_s = True, _Caller.rest_s
        self._wrong_ids = self._wrong_ids + 1 if dialect.ask_for_ids and not as_ids else 0
        if self._wrong_ids == _WRONG_IDS_IN_A_ROW:  # another model may have been loaded
            self._doubted.set()
        return drafted

    def _time(self, count: int, seconds: float) -> None:
        if (
            self._latency
            and not 1 / _SURPRISE < seconds / self._latency.estimate(count) < _SURPRISE
        ):
            self._latency = CostCurve(_LATENCY_MEMORY)
        self._latency.observe(count, seconds)

    async def _probe_when_in_doubt(self, first: Awaitable[None]) -> None:
        await first
        while True:
            slow = self._late and self._dialect is not None
            await asyncio.sleep(_RETRY_S * (_SLOW_RETRIES if slow else 1))
            await self._doubted.wait()
            await self._probe()

    async def _probe(self) -> None:
        self._doubted.clear()
        try:
            dialect, seconds = await discover(
                self._link, self._tokenizer, self._options.model, self._now
            )
        except Failed as error:
            if str(error) != self.trouble:
                log.warning("drafting without %s for now: %s", self.name, error)
            self._dialect, self.trouble = None, str(error)
            self._publish(self._late)
            self._doubted.set()
            return
        if dialect != self._dialect:
            log.info("drafting with %s: %s", self.name, dialect)
            self._time(PROBE_TOKENS, seconds)
        self._dialect, self.trouble = dialect, None
        self._publish(late=seconds >= self._options.wait_s)
        if self._late:
            self._doubted.set()
