"""Small HTTP/1.1 servers beside the protocol: metrics, probes, and the public port as it loads."""

import json
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from prometheus_client import CollectorRegistry, generate_latest
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from sdcp.api.http.server import HttpServer, tls_context
from sdcp.api.options import ApiOptions

_LOADING = {"message": "the models are loading", "type": "server_error", "param": None}


def metrics(
    registry: CollectorRegistry,
    probes: Mapping[str, Callable[[], Awaitable[str | None]]],
    listener: socket.socket,
) -> AbstractAsyncContextManager[None]:
    """Collects on the event loop, which owns the state that the gauges read."""

    async def answer(path: str) -> Response:
        if path in probes:
            trouble = await probes[path]()
            return PlainTextResponse(f"{trouble or 'ok'}\n", 503 if trouble else 200)
        if path != "/metrics":
            return PlainTextResponse(f"only /metrics, {', '.join(probes)} are here\n", 404)
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4")

    return _serving(answer, listener)


def loading(options: ApiOptions, listener: socket.socket) -> AbstractAsyncContextManager[None]:
    """Answers every request with 503."""
    body = json.dumps({"error": _LOADING | {"code": "not_ready"}})
    headers = {"retry-after": "1", "connection": "close"}

    async def answer(_path: str) -> Response:
        return Response(body, 503, headers, "application/json")

    return _serving(answer, listener, tls_context(options))


@asynccontextmanager
async def _serving(
    answer: Callable[[str], Awaitable[Response]],
    listener: socket.socket,
    context: ssl.SSLContext | None = None,
) -> AsyncIterator[None]:
    """The caller keeps `listener`."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        response = await answer(scope["path"])
        await response(scope, receive, send)

    limits = {"limit_concurrency": 256, "timeout_graceful_shutdown": 1}
    server = HttpServer(app, listener.dup(), context, **limits)
    await server.start()
    try:
        yield
    finally:
        await server.close()
