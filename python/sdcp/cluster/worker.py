"""`sdcp worker`: one further machine of a verifier whose vLLM engine spans several."""

import asyncio
import logging
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import NoReturn

from prometheus_client import CollectorRegistry

from sdcp.cluster import engines, plain, ports
from sdcp.cluster.catalog import pinned, target_card
from sdcp.config.settings import Settings
from sdcp.errors import SdcpError

log = logging.getLogger(__name__)


async def run_worker(settings: Settings) -> NoReturn:
    """Runs its ranks until cancelled. Raises once the engine has lost any of its machines."""
    settings = await asyncio.to_thread(pinned, settings)
    card = await asyncio.to_thread(target_card, settings)
    engine = replace(settings.engine, max_model_len=settings.max_model_len or 0)
    async with AsyncExitStack() as stack:
        ranks = await asyncio.to_thread(engines.follow, card, engine)
        stack.push_async_callback(asyncio.to_thread, ranks.close)
        if (port := settings.metrics.port) is not None:
            listener = ports.open_up(
                stack.enter_context(ports.reserve(settings.metrics.host, port))
            )
            checks = dict.fromkeys(("/live", "/ready"), _no_trouble)
            await stack.enter_async_context(plain.metrics(CollectorRegistry(), checks, listener))
        log.info("the worker has joined its verifier's engine")
        cause = await asyncio.shield(asyncio.wrap_future(ranks.lost))
        raise SdcpError(f"the worker has lost its engine: {cause}")


async def _no_trouble() -> None:
    """A worker ends at any trouble, so it is sound if it answers."""
