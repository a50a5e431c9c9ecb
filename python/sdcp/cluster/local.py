"""All roles in one process, speaking to each other as they would across hosts."""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from contextlib import AsyncExitStack
from typing import Any, Self, TypeVar

from sdcp.aio import Tasks
from sdcp.cache.daemon.main import CacheDaemon
from sdcp.cluster import engines
from sdcp.cluster.catalog import Catalog, Progress, gather
from sdcp.cluster.layout import Slot, keep_renewed, lay_out
from sdcp.cluster.roles import Service, reported, start_role
from sdcp.cluster.state import State, claim
from sdcp.config.settings import Settings
from sdcp.drafter.options import Source
from sdcp.drafter.service import Drafter
from sdcp.errors import SdcpError
from sdcp.frontend.completion import ServedModel
from sdcp.router.service import Router
from sdcp.verifier.service import Verifier

T = TypeVar("T")
log = logging.getLogger(__name__)

_REPORT_S = 30.0


class LocalCluster:
    """A cache daemon, a router, drafters and verifiers on this event loop.

    `async with` starts it, and returns once every instance has reported to the router.
    `sources` adds drafters to those of the settings. `model` saves reading the tokenizer again.
    """

    state: State
    catalog: Catalog
    slots: list[Slot]
    router: Router
    drafters: list[Drafter]
    verifiers: list[Verifier]

    def __init__(
        self,
        settings: Settings,
        sources: Sequence[Source] = (),
        *,
        progress: Progress = lambda _: None,
        model: ServedModel | None = None,
    ) -> None:
        self.settings = settings
        self._sources = sources
        self._progress = progress
        self._model = model
        self._stack = AsyncExitStack()
        self._watches = Tasks()
        self._lost_verifiers = 0
        self._loss: SdcpError | None = None  # the one after which nothing can be served
        self._all_lost = asyncio.Event()

    @property
    def model(self) -> ServedModel:
        return self.catalog.model

    async def __aenter__(self) -> Self:
        for factory in (self.settings.engine.factory, self.settings.draft_engine.factory):
            if factory is not None and ":" in factory:  # a misspelt one should not cost a download
                await asyncio.to_thread(engines.find, factory)
        async with AsyncExitStack() as stack:
            self.state = stack.enter_context(claim(self.settings.state_dir))
            self.catalog = await asyncio.to_thread(
                gather, self.settings, self._progress, self._model
            )
            self.slots = lay_out(self.settings, self.state, self.catalog, stack, self._sources)
            running = await stack.enter_async_context(AsyncExitStack())
            await self._start_roles(running, stack)
            try:
                async with asyncio.timeout(_REPORT_S):
                    await reported(self.router, [slot.uri for slot in self.slots if slot.model])
            except TimeoutError:
                raise SdcpError(f"an instance did not report in {_REPORT_S:g} s") from None
            for server in filter(None, (drafter.server for drafter in self.drafters)):
                if server.trouble is not None:
                    self._progress(f"drafting without {server.name} for now: {server.trouble}")
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def unless_lost(self, work: Coroutine[Any, Any, T]) -> T:
        """Awaits the work, but cancels it and raises the cause once nothing can be served."""
        working, lost = asyncio.create_task(work), asyncio.create_task(self._all_lost.wait())
        try:
            done, _ = await asyncio.wait([working, lost], return_when=asyncio.FIRST_COMPLETED)
        finally:
            working.cancel()
            lost.cancel()
            await asyncio.wait([working])
        if working not in done and self._loss is not None:
            raise self._loss
        return working.result()

    async def _watch(self, uri: str, service: Service, own: AsyncExitStack) -> None:
        """Stops an instance that has failed for good, and leaves the others running."""
        try:
            await service.watch()
        except SdcpError as error:
            log.error("stopping %s: %s", uri, error)
            await own.aclose()
            self._lost_verifiers += isinstance(service, Verifier)
            if isinstance(service, CacheDaemon | Router) or (
                self._lost_verifiers == self.settings.verifiers
            ):
                self._loss = self._loss or error
                self._all_lost.set()

    async def _start_roles(self, running: AsyncExitStack, first: AsyncExitStack) -> None:
        """Starts each role. The router stops `first`, or it would fail over from the others."""
        self.drafters, self.verifiers = [], []
        first.push_async_callback(self._watches.close)
        self._watches.spawn(keep_renewed(self.state, self.slots))
        daemon = None
        for slot in self.slots:
            if slot.member.card is not None:
                self._progress(f"loading {slot.member.card.name}")
            own = await running.enter_async_context(AsyncExitStack())
            service = await start_role(slot.member, own, slot.reserved, daemon)
            self._watches.spawn(self._watch(slot.uri, service, own))
            match service:
                case CacheDaemon() as started:
                    daemon = started
                case Router() as router:
                    self.router = router
                    first.push_async_callback(router.close)
                case Drafter() as drafter:
                    self.drafters.append(drafter)
                case Verifier() as verifier:
                    self.verifiers.append(verifier)
