"""The event loop's side of the selector: gathers the seats that need a draft into batches."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

from sdcp.aio import Signal
from sdcp.drafter.selector import ProposerSelector
from sdcp.drafter.session import Draft, DraftSession
from sdcp.service.host import Host
from sdcp.service.status import LoadMeter

log = logging.getLogger(__name__)


class DraftingFailed(Exception):
    pass


class DraftRunner:
    def __init__(
        self, host: Host, selector: ProposerSelector, executor: Executor, ahead: bool
    ) -> None:
        self._ahead = ahead
        self.load = LoadMeter(host.now)
        self._host = host
        self._selector = selector
        self._executor = executor
        self._wanted: dict[DraftSession, asyncio.Future[Draft]] = {}
        self._line: dict[
            DraftSession, None
        ] = {}  # those that a batch left without a draft, in order
        self._chores: list[Callable[[], None]] = []
        self._wake = Signal()

    @property
    def waiting(self) -> int:
        return len(self._wanted)

    async def draft(self, seat: DraftSession) -> Draft:
        future: asyncio.Future[Draft] = asyncio.get_running_loop().create_future()
        self._wanted[seat] = future
        self._wake.notify()
        try:
            return await future
        finally:
            self._wanted.pop(seat, None)
            self._line.pop(seat, None)

    def park(self, session: bytes) -> None:
        self._chores.append(partial(self._selector.park, session))
        self._wake.notify()

    def forget(self, session: bytes) -> None:
        self._chores.append(partial(self._selector.forget, session))
        self._wake.notify()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            if self._ahead and not self._is_needed():
                await self._look_ahead()
            while not self._is_needed():
                await self._wake.wait()
            wanted = self._next_batch()
            chores, self._chores = self._chores, []
            work = partial(self._work, chores, list(wanted), self._host.cache.mbps)
            results: dict[DraftSession, Draft | None]
            try:
                with self.load.busy():
                    results = dict(await loop.run_in_executor(self._executor, work))
            except Exception:
                log.exception("drafting failed")
                results = dict.fromkeys(wanted)
            self._line |= {seat: None for seat in wanted if seat in self._wanted}
            for seat, draft in results.items():
                self._wanted.pop(seat, None)
                self._line.pop(seat, None)
                if wanted[seat].done():
                    continue
                if draft is None:
                    wanted[seat].set_exception(DraftingFailed("the draft model failed"))
                else:
                    wanted[seat].set_result(draft)

    def _next_batch(self) -> dict[DraftSession, asyncio.Future[Draft]]:
        """Of those that wait for their prefix to be scored, only the first few can get on."""
        scheduler = self._selector.scheduler
        seats = [*itertools.islice(self._line, scheduler.shortlist if scheduler else None)]
        seats += [seat for seat in self._wanted if seat not in self._line]
        return {seat: self._wanted[seat] for seat in seats if not self._wanted[seat].done()}

    def _is_needed(self) -> bool:
        return bool(self._wanted or self._chores)

    async def _look_ahead(self) -> None:
        """It does not count as load, since it gives way to real work within a step."""
        loop = asyncio.get_running_loop()
        try:
            await loop.run_in_executor(self._executor, self._selector.look_ahead, self._is_needed)
        except Exception:
            log.exception("drafting ahead failed")

    def _work(
        self, chores: list[Callable[[], None]], seats: list[DraftSession], cache_mbps: int | None
    ) -> dict[DraftSession, Draft]:
        for chore in chores:
            chore()
        return self._selector.compose(seats, cache_mbps)
