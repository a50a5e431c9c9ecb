"""The public port: FastAPI on uvicorn, inside the caller's event loop."""

import asyncio
import contextlib
import ipaddress
import logging
import math
import socket
from collections.abc import Iterator, Sequence
from typing import Self

import uvicorn

from sdcp.api.app import App
from sdcp.api.http import tls
from sdcp.api.http.connections import bounded_protocol
from sdcp.api.options import ApiOptions
from sdcp.errors import SdcpError
from sdcp.frontend.completion import ServedModel
from sdcp.router.service import Router

__all__ = ["ApiOptions", "ApiServer"]

log = logging.getLogger(__name__)

_KEEP_ALIVE_S = 75  # longer than clients' and load balancers', so that they close first


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to whoever owns the process."""
        yield


class ApiServer:
    url: str

    def __init__(self, app: App, options: ApiOptions, listen: socket.socket) -> None:
        host, port = listen.getsockname()[:2]
        loopback = ipaddress.ip_address(host).is_loopback
        scheme = "http" if options.tls_cert is None else "https"
        self.url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        if not loopback and not options.api_keys:
            log.warning("%s has no API key: anyone who can reach it can use it", self.url)
        # Accepted sockets inherit this; asyncio sets it only on those made with IPPROTO_TCP.
        listen.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            app.asgi(loopback),
            http=bounded_protocol(options.body_timeout_s),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=math.ceil(options.drain_s) + 2,
        )
        tls.secure(config, tls.context_for(options))
        self._app = app
        self._drain_s = options.drain_s
        self._uvicorn = _Uvicorn(config)
        self._serving = asyncio.create_task(self._uvicorn.serve([listen]))

    @classmethod
    async def start(
        cls,
        router: Router,
        models: Sequence[ServedModel],
        options: ApiOptions,
        listen: socket.socket,
    ) -> Self:
        """Takes over `listen`, a bound TCP socket, and returns once it accepts requests."""
        if not models:
            raise SdcpError("the API needs at least one model to serve")
        tls.context_for(options)  # bad files are an error before the app is made
        server = cls(App(router, models, options), options, listen)
        try:
            while not server._uvicorn.started and not server._serving.done():
                await asyncio.sleep(0.001)
        finally:
            if not server._uvicorn.started:
                await server.close()  # raises whatever stopped it
        return server

    async def close(self) -> None:
        """Refuses new connections, and gives running requests `drain_s` to finish."""
        self._uvicorn.should_exit = True
        try:
            await asyncio.wait([self._serving], timeout=self._drain_s)
            self._app.abort()
            await self._serving
        finally:
            self._app.close()
