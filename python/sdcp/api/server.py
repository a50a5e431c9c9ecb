"""The public port: FastAPI on uvicorn, inside the caller's event loop."""

import asyncio
import contextlib
import ipaddress
import logging
import math
import socket
import ssl
from collections.abc import Iterator, Sequence
from typing import Self

import uvicorn

from sdcp.api.app import App
from sdcp.api.completion import ServedModel
from sdcp.api.options import ApiOptions
from sdcp.errors import SdcpError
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
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=math.ceil(options.drain_s) + 2,
            ssl_certfile=options.tls_cert,
            ssl_keyfile=options.tls_key,
        )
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
        _check_tls(options)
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


def _check_tls(options: ApiOptions) -> None:
    if options.tls_cert is None:
        return
    key = options.tls_key or options.tls_cert

    def refuse_password() -> bytes:
        raise SdcpError(f"the TLS key {key} is encrypted; give one without a password")

    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(options.tls_cert, key, refuse_password)
    except OSError as error:
        raise SdcpError(
            f"cannot use the TLS certificate {options.tls_cert} with the key {key}: {error}"
        ) from None
