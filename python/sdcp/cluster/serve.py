"""`sdcp serve`: every role on this machine, behind the public port."""

import asyncio
import logging
import os
import socket
from contextlib import AsyncExitStack

from sdcp.aio import together
from sdcp.cluster import plain
from sdcp.cluster.catalog import announce_defaults, gather, with_adapters
from sdcp.cluster.layout import keep_renewed, lay_out, write_roster
from sdcp.cluster.local import LocalCluster
from sdcp.cluster.state import claim
from sdcp.cluster.supervisor import supervise
from sdcp.config.settings import Settings
from sdcp.transport.h2.server import listen

log = logging.getLogger(__name__)


async def serve(settings: Settings) -> None:
    """Serves until cancelled, in this process or in one for each instance."""
    with listen(settings.api.host, settings.api.port) as public:
        host, port = public.getsockname()[:2]
        url = settings.api.url(host, port)
        await (_in_processes if settings.processes else _in_one)(settings, public, url)


async def _in_one(settings: Settings, public: socket.socket, url: str) -> None:
    from sdcp.cluster.front import serve_api  # slow to import, and a supervisor does not need it

    async with AsyncExitStack() as stack:
        async with plain.loading(settings.api, public):
            cluster = await stack.enter_async_context(LocalCluster(settings, progress=log.debug))
            pids = {slot.uri: os.getpid() for slot in cluster.slots}
            write_roster(cluster.state, cluster.slots, cluster.catalog, pids, url)
            log.info("the state folder is %s", cluster.state.folder)
        await asyncio.to_thread(announce_defaults, cluster.catalog.settings)
        models = with_adapters(settings, cluster.model)
        await cluster.unless_lost(serve_api(cluster.router, models, settings.api, public))


async def _in_processes(settings: Settings, public: socket.socket, url: str) -> None:
    async with AsyncExitStack() as stack:
        state = stack.enter_context(claim(settings.state_dir))
        async with plain.loading(settings.api, public):
            catalog = await asyncio.to_thread(gather, settings, log.debug)
        slots = lay_out(settings, state, catalog, stack)
        log.info("the state folder is %s", state.folder)

        def publish(pids: dict[str, int]) -> None:
            write_roster(state, slots, catalog, pids, url)

        await together([supervise(slots, public, publish), keep_renewed(state, slots)])
