"""Serves the public port, inside the caller's event loop."""

import asyncio
import ipaddress
import logging
import math
import socket
from collections.abc import Sequence

from sdcp.api.app import App
from sdcp.api.http.connections import bounded_protocol
from sdcp.api.http.server import HttpServer, tls_context
from sdcp.api.options import ApiOptions
from sdcp.errors import SdcpError
from sdcp.frontend.completion import ServedModel
from sdcp.router.service import Router

log = logging.getLogger(__name__)

_KEEP_ALIVE_S = 75  # longer than clients' and load balancers', so that they close first


class ApiServer(HttpServer):
    """The public port of a router, at `url`."""

    def __init__(
        self,
        router: Router,
        models: Sequence[ServedModel],
        options: ApiOptions,
        listen: socket.socket,
    ) -> None:
        if not models:
            raise SdcpError("the API needs at least one model to serve")
        context = tls_context(options)  # bad files are an error before the app is made
        host, port = listen.getsockname()[:2]
        loopback = ipaddress.ip_address(host).is_loopback
        scheme = "http" if context is None else "https"
        self.url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        if not loopback and not options.api_keys:
            log.warning("%s has no API key: anyone who can reach it can use it", self.url)
        # Accepted sockets inherit this; asyncio sets it only on those made with IPPROTO_TCP.
        listen.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._app = App(router, models, options)
        self._drain_s = options.drain_s
        super().__init__(
            self._app.asgi(loopback),
            listen,
            context,
            http=bounded_protocol(options.body_timeout_s),
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=math.ceil(options.drain_s) + 2,
        )

    async def close(self) -> None:
        """Refuses new connections, and gives running requests `drain_s` to finish."""
        deadline = asyncio.get_running_loop().call_later(self._drain_s, self._app.jobs.abort)
        try:
            await super().close()
        finally:
            deadline.cancel()
            self._app.close()
