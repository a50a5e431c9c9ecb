"""Small HTTP/1.1 servers beside the protocol: metrics, probes, and the public port as it loads."""

import asyncio
import json
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager

import uvicorn
from prometheus_client import CollectorRegistry, generate_latest
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from sdcp.api.http import tls
from sdcp.api.options import ApiOptions

_LOADING = {"message": "the models are loading", "type": "server_error", "param": None}


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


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

    return _serving(answer, listener, tls.context_for(options))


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

    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        limit_concurrency=256,
        timeout_graceful_shutdown=1,
    )
    tls.secure(config, context)
    server = _Uvicorn(config)
    serving = asyncio.create_task(server.serve([listener.dup()]))
    try:
        while not server.started and not serving.done():
            await asyncio.sleep(0.001)
        yield
    finally:
        server.should_exit = True
        await serving
