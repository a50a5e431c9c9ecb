"""Runs the public API in front of a router."""

import asyncio
import logging
import socket
from collections.abc import Sequence
from contextlib import suppress

from sdcp.aio import together
from sdcp.api.server import ApiServer
from sdcp.cluster.certificates import Expiry
from sdcp.cluster.example import suggestion
from sdcp.config.settings import ApiSettings
from sdcp.errors import SdcpError
from sdcp.frontend.completion import ServedModel
from sdcp.router.service import Router

log = logging.getLogger(__name__)

_POLL_S = 0.1


async def serve_api(
    router: Router, models: Sequence[ServedModel], settings: ApiSettings, listener: socket.socket
) -> None:
    """Serves the API until cancelled. It takes over `listener`."""
    router.registry.sole_target = len(models) == 1
    host, port = listener.getsockname()[:2]
    api = ApiServer(router, models, settings, listener)
    await api.start()

    async def announce() -> None:
        log.info("serving %s at %s", ", ".join(model.target.name for model in models), api.url)
        while not (ready := [model for model in models if router.ready(model.target)]):
            await asyncio.sleep(_POLL_S)
        name, chats = ready[0].target.name, ready[0].tokenizer.has_chat_template
        with suppress(SdcpError):  # the certificate's file is being replaced
            log.info("%s", suggestion(settings, host, port, name, chats))
        await asyncio.Future()

    try:
        watches = []  # they start first, so that a warning of theirs comes before the URL
        if api.tls is not None:
            watches.append(
                router.health.follow("api_certificate", Expiry(api.tls.validity).trouble)
            )
        await together([*watches, announce()])
    finally:
        await api.close()
