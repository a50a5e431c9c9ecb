"""Runs an ASGI application on uvicorn, inside the caller's event loop."""

import asyncio
import socket
import ssl
from contextlib import nullcontext
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from sdcp.api.options import ApiOptions
from sdcp.transport.tls.credentials import RenewingContext, public_context


def tls_context(options: ApiOptions) -> RenewingContext | None:
    """The public port's TLS context, which follows its files when they are renewed."""
    return public_context(options.tls_cert, options.tls_key) if options.tls_cert else None


class HttpServer(uvicorn.Server):
    """An HTTP/1.1 server on `listen`, a bound socket that it takes over."""

    capture_signals: Any = nullcontext  # signals are left to whoever owns the process

    def __init__(
        self, app: ASGIApp, listen: socket.socket, tls: ssl.SSLContext | None, **settings: Any
    ) -> None:
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            **settings,
        )
        config.load()
        config.ssl = tls  # uvicorn's own context would read the files only once
        super().__init__(config)
        self._listen = listen

    async def start(self) -> None:
        """Returns once it accepts requests."""
        self._serving = asyncio.create_task(self.serve([self._listen]))
        try:
            while not self.started and not self._serving.done():
                await asyncio.sleep(0.001)
        finally:
            if not self.started:
                await self.close()  # raises whatever stopped it

    async def close(self) -> None:
        self.should_exit = True
        await self._serving
