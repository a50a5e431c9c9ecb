"""Runs the public API in front of a router."""

import asyncio
import logging
import socket
from collections.abc import Sequence

from sdcp.api.server import ApiServer
from sdcp.cluster.certificates import Expiry
from sdcp.config.settings import ApiSettings
from sdcp.frontend.completion import ServedModel
from sdcp.router.service import Router

log = logging.getLogger(__name__)


async def serve_api(
    router: Router, models: Sequence[ServedModel], settings: ApiSettings, listener: socket.socket
) -> None:
    """Serves the API until cancelled. It takes over `listener`."""
    router.registry.sole_target = len(models) == 1
    api = ApiServer(router, models, settings, listener)
    await api.start()
    try:
        log.info("serving %s at %s", ", ".join(model.target.name for model in models), api.url)
        if api.tls is not None:
            await router.health.follow("api_certificate", Expiry(api.tls.validity).trouble)
        await asyncio.Future()
    finally:
        await api.close()
