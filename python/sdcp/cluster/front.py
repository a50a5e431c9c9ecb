"""The public port in front of a router."""

import asyncio
import logging
import socket

from sdcp.api.completion import ServedModel
from sdcp.api.server import ApiServer
from sdcp.cluster.settings import ApiSettings
from sdcp.router.service import Router

log = logging.getLogger(__name__)


async def serve_api(
    router: Router, model: ServedModel, settings: ApiSettings, listener: socket.socket
) -> None:
    """Until cancelled. Takes over `listener`."""
    api = await ApiServer.start(router, [model], settings, listener)
    try:
        log.info("serving %s at %s", model.target.name, api.url)
        await asyncio.Future()
    finally:
        await api.close()
