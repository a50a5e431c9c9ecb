"""When to call a draft server, and how long to wait. A round can always do without it."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from sdcp.aio import Tasks
from sdcp.drafter.proposers.remote.address import Address, ServerOptions
from sdcp.drafter.proposers.remote.dialect import PROBE_TOKENS, Dialect, discover
from sdcp.drafter.proposers.remote.link import Failed, Link
from sdcp.drafter.session import Draft, DraftSession, Errand
from sdcp.models import Tokenizer
from sdcp.runner.costs import CostCurve
from sdcp.sampling import grammar as guiding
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
    """One seat's dealings with the server."""

    busy: bool = False
    warm: bool = False  # the server has seen the prompt, so the next call can be timed
    rest_s: float = 0.05
    rests_until: float = -math.inf


class DraftServer:
    """With `insist`, a server that answers within `wait_s` is used even if it does not pay."""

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
        self._options = options
        self._tokenizer = tokenizer
        self._now = now
        self._insist = insist
        self._link = Link(address, options)
        self._tasks = Tasks()
        self._callers: WeakKeyDictionary[DraftSession, _Caller] = WeakKeyDictionary()
        self._dialect: Dialect | None = None
        self._doubted = asyncio.Event()
        self._latency = CostCurve(_LATENCY_MEMORY)
        self._late = False  # a call has overrun, and none has come back in time since
        self._called_at = -math.inf
        self._calls = self._wrong_ids = self._drafts = self._failures = 0

    async def start(self) -> None:
        """A server that is not there yet is no error: services start in any order."""
        first = self._tasks.spawn(self._probe())
        self._tasks.spawn(self._probe_when_in_doubt(first))
        await asyncio.wait([first], timeout=self._options.wait_s)

    async def close(self) -> None:
        await self._tasks.close()
        await self._link.close()

    def readings(self) -> list[Reading]:
        up = self._dialect is not None and not self._late
        return [
            Reading("draft_server_up", "1 while the draft server answers in time.", int(up)),
            Reading("draft_server_drafts", "Proposals from the draft server.", self._drafts),
            Reading("draft_server_failures", "Calls for a draft that failed.", self._failures),
        ]

    async def draft(
        self, compose: Callable[[DraftSession], Awaitable[Draft]], seat: DraftSession
    ) -> Draft:
        """`compose` makes a draft without the server, and says in the errand if one is wanted."""
        caller = self._callers.setdefault(seat, _Caller())
        errand = None
        if self._may_call(caller) and not self._late:
            errand = Errand(self._draft_s(seat.limit), self._insist)
        seat.errand = errand
        draft = await compose(seat)
        if not self._may_call(caller):
            return draft
        if errand is None or not errand.length or self._late:
            if self._now() >= self._called_at + _RETRY_S:  # only to learn how fast it is now
                self._call(caller, seat, PROBE_TOKENS)
            return draft
        call = self._call(caller, seat, errand.length)
        await asyncio.wait([call], timeout=self._options.wait_s)
        if not call.done():
            self._late = True
            self._doubted.set()
            return draft
        if (tokens := call.result()) is None:
            return draft
        tokens = _usable(seat, tokens)
        # A server that has nothing to say is judged by the guess that stands in for it.
        seat.served = tokens or draft.tokens
        if tokens and seat.constraint is not None:
            tokens, _ = await asyncio.to_thread(guiding.conform, seat, tokens, [1.0] * len(tokens))
        self._drafts += bool(tokens)
        return Draft(tokens) if tokens else draft

    def _may_call(self, caller: _Caller) -> bool:
        ready = not caller.busy and self._now() >= caller.rests_until
        return ready and self._dialect is not None and self._calls < self._options.max_calls

    def _draft_s(self, limit: int) -> list[float]:
        times = (self._latency.estimate(count) for count in range(1, limit + 1))
        return [seconds if seconds < self._options.wait_s else math.inf for seconds in times]

    def _call(
        self, caller: _Caller, seat: DraftSession, count: int
    ) -> asyncio.Task[list[int] | None]:
        assert self._dialect is not None
        caller.busy, self._called_at = True, self._now()
        self._calls += 1
        tokens = seat.prompt + seat.output
        return self._tasks.spawn(self._attempt(caller, self._dialect, tokens, count))

    async def _attempt(
        self, caller: _Caller, dialect: Dialect, tokens: list[int], count: int
    ) -> list[int] | None:
        """A failure may be this session's alone, as with too long a text. A probe will tell."""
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
        if seconds < self._options.wait_s:
            self._late = False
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
            self._doubted.set()
            return
        if dialect != self._dialect:
            log.info("drafting with %s: %s", self.name, dialect)
            self._time(PROBE_TOKENS, seconds)
        self._dialect, self.trouble = dialect, None
        self._late = seconds >= self._options.wait_s
        if self._late:
            self._doubted.set()


def _usable(seat: DraftSession, tokens: list[int]) -> list[int]:
    for index, token in enumerate(tokens):
        if token >= (seat.vocab or 2**32):
            return tokens[:index]
        if token in seat.contract["stop"]:
            return tokens[: index + 1]
    return tokens
